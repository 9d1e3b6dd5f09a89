/* The threads that move data between GPUs and pageable memory or the disk, so that the training
 * thread need not. Each has a slot of the pinned ring, and serves one direction.
 *
 * A job is cut into chunks of a slot's size, which are dealt out in turn. One worker's share is a
 * stripe. With no ring the driver does the staging, and pageable memory gets one worker each way.
 */
#pragma once

#include "offload/copy/channel.h"
#include "offload/host/disk.h"
#include "offload/host/pool.h"

typedef struct pw_stripe {
    struct pw_job *job;
    struct pw_worker *worker;
    struct pw_stripe *next; /* in the worker's queue */
    pw_event *done;
    bool begun; /* something of it may be on the worker's stream */
    /* All of it is, with `done` behind it. Before, a wait for that event would be a no-op. A write
     * to the disk can still fail then, so it counts as queued only once it has been made. */
    bool queued;
    bool ended; /* the worker will not look at the job again */
} pw_stripe;

typedef struct pw_job {
    pw_channel *channel;
    const pw_range *pieces;
    pw_disk_space *on_disk;   /* in their place */
    uintptr_t device_address; /* of the first byte of the pieces */
    size_t start, end;        /* of what is copied, in the pieces */
    const pw_stretch *wanted; /* GPU addresses. A chunk that has none of them is left out */
    size_t wanted_count;
    pw_ring ring;
    CUevent ready;               /* that the copy follows */
    const struct pw_job *source; /* that wrote the pieces, for a job that reads them */

    pw_stripe *stripes; /* one for each worker, or NULL until the job is first submitted */
    char *error;        /* why it failed. It lies behind the stripes */
    size_t stripe_count, chunk_size;
    pageweave_status failure;
    bool cancelled;
} pw_job;

/* Makes a job that has ended, or has been cancelled, one with nothing to do. */
void pw_job_clear(pw_job *job);

/* Of a clear job. Needs the context entered. */
pageweave_status pw_job_submit(pw_job *job);

/* Of a job that has been submitted. */
size_t pw_job_bytes(const pw_job *job);

bool pw_job_is_queued(const pw_job *job);

/* Returns once the job's last chunk is queued on the GPU, or it has failed. */
pageweave_status pw_job_wait(pw_job *job);

/* Returns once the workers are done with the job's pieces, or it has failed. */
pageweave_status pw_job_finish(const pw_job *job);

/* Afterwards no worker touches the job, its pieces or its stripes, and what has been queued is all
 * that will be. It waits for one chunk's memcpy, read or write at most, never for the GPU's other
 * work. */
void pw_job_cancel(pw_job *job);

/* Cancels it too. */
void pw_job_free(pw_job *job, pw_context *context);

CUstream pw_stripe_stream(const pw_stripe *stripe);

int64_t pw_staging_stalled_nanoseconds(void);
