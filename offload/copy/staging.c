#include "offload/copy/staging.h"

#include <stdio.h>
#include <time.h>

#include "allocator/base/thread.h"
#include "allocator/base/units.h"

enum { EXIT_PATIENCE_SECONDS = 5, WAIT_ATTEMPTS = 3 };

typedef struct {
    char *memory;
    const pw_route *route; /* while a copy uses the slot */
    char *destination;     /* where the slot's data has yet to go, after a copy out */
    size_t size;
} slot;

static pw_mutex lock = PW_MUTEX(PW_RANK_STAGING);
static pthread_cond_t work_added = PTHREAD_COND_INITIALIZER, progress = PTHREAD_COND_INITIALIZER;
static pw_job *first_job, **job_end = &first_job;
static uint64_t jobs_started, jobs_ended;
static int64_t stalled;
static bool running;
static atomic_bool exiting;

/* These are the worker's own. */
static slot slots[PW_RING_SLOTS];
static size_t slot_size, next_slot;
static bool lost_data;
static const pw_route *unsettled; /* whose chunks may be in flight with no event behind them */

pageweave_status pw_copy(bool outward, uintptr_t device_address, uintptr_t host, size_t size,
                         CUstream stream) {
    return outward ? PW_CALL(copy_to_host, (void *)host, device_address, size, stream)
                   : PW_CALL(copy_to_device, device_address, (void *)host, size, stream);
}

/* The keeper may have freed the source by now, so a chunk that cannot be waited for is lost. */
static void vacate(slot *used) {
    if (!used->route)
        return;
    pageweave_status status = PAGEWEAVE_DRIVER_ERROR;
    for (int attempt = 0; attempt < WAIT_ATTEMPTS && status != PAGEWEAVE_OK; attempt++)
        status = PW_WAIT(event_synchronize, used->route->slot_events[used - slots]);
    if (status != PAGEWEAVE_OK)
        lost_data = true;
    else if (used->destination)
        memcpy(used->destination, used->memory, used->size);
    used->route = NULL;
}

static pageweave_status move_chunk(const pw_job *job, size_t offset, char *host, size_t size) {
    CUstream stream = job->route->staged;
    if (!slot_size)
        return pw_copy(job->outward, job->device_address + offset, (uintptr_t)host, size, stream);

    size_t index = next_slot++ % PW_RING_SLOTS;
    slot *used = &slots[index];
    vacate(used);
    if (lost_data)
        return PAGEWEAVE_DRIVER_ERROR;
    if (!job->outward)
        memcpy(used->memory, host, size);
    PW_TRY(
        pw_copy(job->outward, job->device_address + offset, (uintptr_t)used->memory, size, stream));
    PW_TRY(PW_CALL(event_record, job->route->slot_events[index], stream));
    *used = (slot){used->memory, job->route, job->outward ? host : NULL, size};
    return PAGEWEAVE_OK;
}

static pageweave_status settle(void) {
    if (unsettled)
        PW_TRY(PW_WAIT(stream_synchronize, unsettled->staged));
    unsettled = NULL;
    return PAGEWEAVE_OK;
}

static pageweave_status queue_chunks(const pw_job *job) {
    PW_TRY(settle());
    if (lost_data)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "an earlier copy to the host did not finish");
    PW_TRY(PW_CALL(stream_wait, job->route->staged, job->ready, 0));
    size_t offset = 0;
    for (const pw_range *piece = job->pieces; piece; piece = piece->next_piece) {
        size_t end = pw_min(job->size, offset + piece->size);
        for (char *host = (char *)piece->start; offset < end;) {
            if (exiting)
                return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "the process is exiting");
            size_t size = slot_size ? pw_min(slot_size, end - offset) : end - offset;
            PW_TRY(move_chunk(job, offset, host, size));
            offset += size;
            host += size;
        }
    }
    return PW_CALL(event_record, job->done, job->route->staged);
}

static void announce(pw_job *job, pageweave_status status) {
    pw_lock(&lock);
    job->status = status;
    snprintf(job->error, sizeof job->error, "%.127s", pageweave_last_error());
    job->queued = true;
    pthread_cond_broadcast(&progress);
    pw_unlock(&lock);
}

static void run(pw_job *job) {
    const pw_route *route = job->route;
    pageweave_status status = pw_context_enter(route->context);
    if (status != PAGEWEAVE_OK) {
        announce(job, status);
        return;
    }
    status = queue_chunks(job);
    /* The driver does not promise to be done with pageable memory when it returns. */
    if (!unsettled && (status != PAGEWEAVE_OK || !slot_size))
        unsettled = route;
    if (status != PAGEWEAVE_OK)
        settle();
    announce(job, status);

    for (size_t i = 0; i < PW_RING_SLOTS; i++)
        vacate(&slots[(next_slot + i) % PW_RING_SLOTS]);
    settle();
    pw_context_leave();
}

static void *work(void *unused) {
    pw_lock(&lock);
    for (;;) {
        while (!first_job)
            pw_await(&work_added, &lock);
        pw_job *job = first_job;
        first_job = job->next;
        if (!first_job)
            job_end = &first_job;
        jobs_started++;
        pw_unlock(&lock);
        if (exiting)
            announce(job, PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "the process is exiting"));
        else
            run(job);
        pw_lock(&lock);
        jobs_ended++;
        pthread_cond_broadcast(&progress);
    }
    return unused;
}

/* Gets the worker out of the driver before that is torn down, unless the card is stuck. */
static void stop_at_exit(void) {
    if (pw_forked)
        return;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += EXIT_PATIENCE_SECONDS;
    exiting = true;
    pw_lock(&lock);
    while (jobs_ended < jobs_started && !pthread_cond_timedwait(&progress, &lock.mutex, &deadline))
        continue;
    pw_unlock(&lock);
}

static pageweave_status start(void) {
    int error = pw_thread_start("pageweave copy", work);
    if (error)
        return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "the copying thread cannot start: %s",
                       strerror(error));
    atexit(stop_at_exit);
    running = true;
    return PAGEWEAVE_OK;
}

void pw_worker_open(char *ring, size_t ring_bytes) {
    slot_size = ring_bytes / PW_RING_SLOTS;
    for (size_t i = 0; slot_size && i < PW_RING_SLOTS; i++)
        slots[i].memory = ring + i * slot_size;
}

pageweave_status pw_worker_submit(pw_job *job) {
    pw_lock(&lock);
    pageweave_status status = running ? PAGEWEAVE_OK : start();
    if (status == PAGEWEAVE_OK) {
        *job_end = job;
        job_end = &job->next;
        pthread_cond_signal(&work_added);
    }
    pw_unlock(&lock);
    return status;
}

bool pw_job_is_queued(const pw_job *job) {
    pw_lock(&lock);
    bool queued = job->queued;
    pw_unlock(&lock);
    return queued;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

pageweave_status pw_job_wait(pw_job *job) {
    pw_lock(&lock);
    if (!job->queued) {
        int64_t began = nanoseconds();
        while (!job->queued)
            pw_await(&progress, &lock);
        stalled += nanoseconds() - began;
    }
    pw_unlock(&lock);
    return job->status == PAGEWEAVE_OK ? PAGEWEAVE_OK
                                       : PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "%s", job->error);
}

void pw_worker_catch_up(void) {
    pw_lock(&lock);
    for (uint64_t started = jobs_started; jobs_ended < started;)
        pw_await(&progress, &lock);
    pw_unlock(&lock);
}

int64_t pw_worker_stalled_nanoseconds(void) {
    pw_lock(&lock);
    int64_t total = stalled;
    pw_unlock(&lock);
    return total;
}
