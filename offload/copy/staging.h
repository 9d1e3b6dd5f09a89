/* The thread that moves data between devices and pageable memory, in chunks through the pinned
 * ring, so that the training thread need not. It does one job at a time, in order. */
#pragma once

#include "offload/copy/channel.h"

typedef struct pw_job {
    const pw_route *route;
    bool outward;
    uintptr_t device_address;
    size_t size;
    const pw_range *pieces;
    CUevent ready, done; /* the copy follows the first; the second follows the copy */

    /* Once `queued`, the worker no longer reads the job, and `done` may be waited on. Before,
     * that wait would be a no-op. */
    bool queued;
    pageweave_status status;
    char error[128];
    struct pw_job *next;
} pw_job;

/* Before the first job. A ring of size 0 leaves the staging to the driver. */
void pw_worker_open(char *ring, size_t ring_bytes);

pageweave_status pw_worker_submit(pw_job *job);
bool pw_job_is_queued(const pw_job *job);

/* Returns once the job's last chunk is queued on the card, or it has failed and stopped. */
pageweave_status pw_job_wait(pw_job *job);

/* Returns once no job that is already queued touches pageable memory any more. */
void pw_worker_catch_up(void);

int64_t pw_worker_stalled_nanoseconds(void);

/* One copy between the device and memory at `host`. Expects the context entered. */
pageweave_status pw_copy(bool outward, uintptr_t device_address, uintptr_t host, size_t size,
                         CUstream stream);
