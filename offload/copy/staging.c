#include "offload/copy/staging.h"

#include <stdio.h>
#include <time.h>

#include "allocator/base/profiler.h"
#include "allocator/base/thread.h"

/* Smaller chunks cost more in driver calls than more workers gain. */
#define GOOD_SLOT (512 * PW_KIB)
#define CHUNK_WITHOUT_RING (16 * PW_MIB)
#define PAGEABLE_SLOT PW_MIB

enum { FEWEST_WORKERS = 2, EXIT_PATIENCE_SECONDS = 5, WAIT_ATTEMPTS = 3, ERROR_BYTES = 256 };

typedef struct pw_worker {
    pw_stripe *first, *last;
    pw_stripe
        *current; /* taken away by a cancellation, so read only under the lock or `touching` */
    bool started, working, touching;
    pthread_cond_t work_added;
    const pw_lane *undrained; /* the worker's own: where a copy may still use its slot */
    char *pageable_slot;      /* between the disk and the driver, while there is no ring */
} pw_worker;

/* What a worker keeps of its stripe, which may be gone whenever it is not touching it. */
typedef struct {
    pw_worker *worker;
    const pw_channel *channel;
    const pw_lane *lane;
    char *slot;
    bool is_slot_pinned;
    size_t offset, chunk_size, stride, end;
    const pw_range *piece; /* with piece_offset, at or before `offset` */
    size_t piece_offset;
} pw_task;

static pw_mutex lock = PW_MUTEX(PW_RANK_STAGING);
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static pw_worker workers[PW_DIRECTIONS][PW_WORKERS];
static size_t working;
static int64_t stalled;
static bool exiting;

static void end_stripe(pw_worker *self) {
    self->current->ended = true;
    self->current = NULL;
    pthread_cond_broadcast(&progress);
}

static void fail_stripe(pw_worker *self, pageweave_status status, const char *reason) {
    pw_job *job = self->current->job;
    job->failure = status == PAGEWEAVE_DISK_ERROR ? status : PAGEWEAVE_DRIVER_ERROR;
    snprintf(job->error, ERROR_BYTES, "%.*s", ERROR_BYTES - 1, reason);
    end_stripe(self);
}

/* Gives NULL if the stripe is over. Otherwise it stays until stop_touching. */
static pw_stripe *start_touching(pw_worker *self) {
    pw_lock(&lock);
    if (self->current && exiting)
        fail_stripe(self, PAGEWEAVE_DRIVER_ERROR, "the process is exiting");
    if (self->current && self->current->job->cancelled)
        end_stripe(self);
    pw_stripe *stripe = self->current;
    self->touching = stripe;
    pw_unlock(&lock);
    return stripe;
}

static void stop_touching(pw_worker *self, bool queued, bool ended) {
    pw_lock(&lock);
    self->touching = false;
    self->current->begun = true;
    self->current->queued |= queued;
    if (ended)
        end_stripe(self);
    else if (queued || self->current->job->cancelled)
        pthread_cond_broadcast(&progress);
    pw_unlock(&lock);
}

/* The source may have been freed by now, so a chunk that cannot be waited for is lost. */
static pageweave_status drain(pw_worker *self) {
    pageweave_status status = PAGEWEAVE_OK;
    for (int attempt = 0; self->undrained && attempt < WAIT_ATTEMPTS; attempt++) {
        const pw_lane *lane = self->undrained;
        status = attempt ? PW_WAIT(stream_synchronize, lane->stream)
                         : PW_CALL(event_record, lane->drained, lane->stream);
        if (status == PAGEWEAVE_OK && !attempt)
            status = PW_WAIT(event_synchronize, lane->drained);
        if (status == PAGEWEAVE_OK)
            self->undrained = NULL;
    }
    return status;
}

static size_t chunk_size(const pw_task *task) {
    return pw_min(task->chunk_size, task->end - task->offset);
}

static bool is_wanted(const pw_job *job, size_t offset) {
    uintptr_t address = job->device_address + offset;
    const pw_stretch *first = job->wanted, *last = first + job->wanted_count - 1;
    while (first < last) {
        const pw_stretch *middle = first + (last - first) / 2;
        if (pw_end_of(*middle) <= address)
            first = middle + 1;
        else
            last = middle;
    }
    return first->start < address + job->chunk_size;
}

/* Between the pieces and the slot, or with no slot between the pieces and the GPU. */
static pageweave_status move_pieces(pw_task *task, const pw_job *job) {
    for (size_t done = 0, size = 0; done < chunk_size(task); done += size) {
        size_t offset = task->offset + done;
        for (; offset >= task->piece_offset + task->piece->size;
             task->piece = task->piece->next_piece)
            task->piece_offset += task->piece->size;
        char *host = (char *)task->piece->start + (offset - task->piece_offset);
        size = pw_min(chunk_size(task) - done, task->piece_offset + task->piece->size - offset);
        if (!task->slot)
            PW_TRY(pw_channel_copy(task->channel, job->device_address + offset, host, size,
                                   task->lane->stream));
        else if (task->channel->direction == PW_TO_HOST)
            memcpy(host, task->slot + done, size);
        else
            memcpy(task->slot + done, host, size);
    }
    return PAGEWEAVE_OK;
}

static pageweave_status fill_slot(pw_task *task, const pw_job *job) {
    return job->on_disk ? pw_disk_read(job->on_disk, task->offset, task->slot, chunk_size(task))
                        : move_pieces(task, job);
}

static pageweave_status empty_slot(pw_task *task, const pw_job *job) {
    return job->on_disk ? pw_disk_write(job->on_disk, task->offset, task->slot, chunk_size(task))
                        : move_pieces(task, job);
}

static pageweave_status copy_chunk(pw_task *task, const pw_job *job) {
    task->worker->undrained = task->lane;
    if (!task->slot) {
        /* The driver does not promise to be done with pageable memory when it returns. */
        pageweave_status status = move_pieces(task, job), drained = drain(task->worker);
        PW_TRY(status);
        return drained;
    }
    if (task->channel->direction == PW_TO_DEVICE)
        PW_TRY(fill_slot(task, job));
    return pw_channel_copy(task->channel, job->device_address + task->offset, task->slot,
                           chunk_size(task), task->lane->stream);
}

static pageweave_status queue_chunk(pw_task *task, const pw_stripe *stripe, bool last) {
    if (is_wanted(stripe->job, task->offset))
        PW_TRY(copy_chunk(task, stripe->job));
    return last ? PW_CALL(event_record, stripe->done->handle, task->lane->stream) : PAGEWEAVE_OK;
}

static pageweave_status move_stripe(pw_task *task, CUevent ready) {
    pw_worker *self = task->worker;
    PW_TRY(drain(self));
    /* A cancellation may have recycled the event, which makes the wait longer at worst. */
    PW_TRY(PW_CALL(stream_wait, task->lane->stream, ready, 0));
    if (!task->is_slot_pinned) {
        /* The copy itself would wait for it, and keep a cancellation waiting too. */
        self->undrained = task->lane;
        PW_TRY(drain(self));
    }
    bool ends_in_slot = task->slot && task->channel->direction == PW_TO_HOST;
    for (pw_stripe *stripe = NULL; (stripe = start_touching(self)); task->offset += task->stride) {
        bool last = task->offset + task->stride >= task->end;
        pageweave_status status = queue_chunk(task, stripe, last);
        bool queued = last && status == PAGEWEAVE_OK;
        bool awaits_disk = ends_in_slot && stripe->job->on_disk;
        stop_touching(self, queued && !awaits_disk, queued && !ends_in_slot);
        PW_TRY(status);
        PW_TRY(drain(self));
        if (ends_in_slot && (stripe = start_touching(self))) {
            status = empty_slot(task, stripe->job);
            bool ended = last && status == PAGEWEAVE_OK;
            stop_touching(self, ended, ended);
            PW_TRY(status);
        }
    }
    return PAGEWEAVE_OK;
}

/* A disk reaches its rate only with several requests at a time. */
static size_t worker_count(const pw_job *job) {
    size_t good = job->ring.size / PW_DIRECTIONS / GOOD_SLOT;
    if (!job->ring.size)
        return job->on_disk ? PW_WORKERS : 1;
    return pw_min(pw_max(good, FEWEST_WORKERS), PW_WORKERS);
}

static pw_task task_of(pw_stripe *stripe) {
    const pw_job *job = stripe->job;
    pw_direction direction = job->channel->direction;
    size_t index = (size_t)(stripe->worker - workers[direction]);
    size_t slot = direction * worker_count(job) + index;
    char *without_ring = job->on_disk ? stripe->worker->pageable_slot : NULL;
    return (pw_task){.worker = stripe->worker,
                     .channel = job->channel,
                     .lane = &job->channel->lanes[index],
                     .slot =
                         job->ring.size ? job->ring.memory + slot * job->chunk_size : without_ring,
                     .is_slot_pinned = job->ring.size > 0,
                     .offset = job->start + (size_t)(stripe - job->stripes) * job->chunk_size,
                     .chunk_size = job->chunk_size,
                     .stride = job->stripe_count * job->chunk_size,
                     .end = job->end,
                     .piece = job->pieces};
}

static bool has_ended(const pw_job *job) {
    bool ended = true;
    for (size_t i = 0; i < job->stripe_count; i++)
        ended &= job->stripes[i].ended;
    return ended;
}

/* Releases the lock meanwhile. */
static void serve(pw_worker *self) {
    const pw_job *source = self->current->job->source;
    while (self->current && source && !has_ended(source))
        pw_await(&progress, &lock);
    if (self->current && (exiting || (source && source->failure)))
        fail_stripe(self, PAGEWEAVE_DRIVER_ERROR, "an earlier copy to the host did not finish");
    if (!self->current)
        return;
    pw_task task = task_of(self->current);
    CUevent ready = self->current->job->ready;
    working++;
    pw_unlock(&lock);
    pageweave_status status = pw_context_enter(task.channel->context);
    if (status == PAGEWEAVE_OK) {
        status = move_stripe(&task, ready);
        pw_context_leave();
    }
    pw_lock(&lock);
    if (status != PAGEWEAVE_OK && self->current)
        fail_stripe(self, status, pageweave_last_error());
    working--;
    pthread_cond_broadcast(&progress);
}

static void *work(void *worker) {
    pw_worker *self = worker;
    pw_capture_relax();
    pw_lock(&lock);
    for (;;) {
        while (!self->first)
            pw_await(&self->work_added, &lock);
        self->current = self->first;
        self->first = self->first->next;
        serve(self);
    }
    return NULL;
}

/* Gets the workers out of the driver before that is torn down, unless the GPU is stuck. */
static void stop_at_exit(void) {
    if (pw_forked)
        return;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += EXIT_PATIENCE_SECONDS;
    pw_lock(&lock);
    exiting = true;
    while (working && !pthread_cond_timedwait(&progress, &lock.mutex, &deadline))
        continue;
    pw_unlock(&lock);
}

static void watch_for_exit(void) { atexit(stop_at_exit); }

static pageweave_status start(pw_worker *worker) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (worker->started)
        return PAGEWEAVE_OK;
    pthread_once(&once, watch_for_exit);
    pthread_cond_init(&worker->work_added, NULL);
    int error = pw_thread_start("pageweave copy", work, worker);
    worker->started = !error;
    return error ? PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "a copying thread cannot start: %s",
                           strerror(error))
                 : PAGEWEAVE_OK;
}

/* Each job begins where the last one ended, so that small ones spread over the workers too. */
static pageweave_status deal(pw_job *job, size_t count) {
    static size_t turns[PW_DIRECTIONS];
    pw_direction direction = job->channel->direction;
    size_t crew = worker_count(job);
    for (pw_worker *worker = workers[direction]; worker < workers[direction] + crew; worker++) {
        PW_TRY(start(worker));
        if (job->on_disk && !job->ring.size && !worker->pageable_slot &&
            !(worker->pageable_slot = malloc(PAGEABLE_SLOT)))
            return PW_NO_METADATA();
    }
    job->stripe_count = count;
    for (pw_stripe *stripe = job->stripes; stripe < job->stripes + count; stripe++) {
        pw_worker *worker = &workers[direction][turns[direction]++ % crew];
        *stripe = (pw_stripe){.job = job, .worker = worker, .done = stripe->done};
        *(worker->first ? &worker->last->next : &worker->first) = stripe;
        worker->last = stripe;
        pthread_cond_signal(&worker->work_added);
    }
    return PAGEWEAVE_OK;
}

pageweave_status pw_job_submit(pw_job *job) {
    size_t crew = worker_count(job),
           without_ring = job->on_disk ? PAGEABLE_SLOT : CHUNK_WITHOUT_RING;
    job->chunk_size = job->ring.size ? job->ring.size / PW_DIRECTIONS / crew : without_ring;
    PW_ASSERT(job->chunk_size % PW_DISK_BLOCK == 0);
    size_t count = pw_min(crew, (job->end - job->start + job->chunk_size - 1) / job->chunk_size);
    if (!job->stripes &&
        !(job->stripes = calloc(1, PW_WORKERS * sizeof *job->stripes + ERROR_BYTES)))
        return PW_NO_METADATA();
    job->error = (char *)(job->stripes + PW_WORKERS);
    PW_TRY(pw_channel_add_lanes(job->channel, crew));
    for (size_t i = 0; i < count; i++)
        PW_TRY(pw_event_need(job->channel->context, &job->stripes[i].done));
    pw_lock(&lock);
    pageweave_status status = deal(job, count);
    pw_unlock(&lock);
    return status;
}

void pw_job_clear(pw_job *job) {
    job->start = job->end = job->stripe_count = 0;
    job->failure = PAGEWEAVE_OK;
    job->cancelled = false;
}

size_t pw_job_bytes(const pw_job *job) {
    size_t bytes = 0;
    for (size_t offset = job->start; offset < job->end; offset += job->chunk_size)
        bytes += is_wanted(job, offset) ? pw_min(job->chunk_size, job->end - offset) : 0;
    return bytes;
}

static bool is_queued(const pw_job *job) {
    bool queued = true;
    for (size_t i = 0; i < job->stripe_count; i++)
        queued &= job->stripes[i].queued;
    return queued;
}

bool pw_job_is_queued(const pw_job *job) {
    if (!job->stripe_count)
        return true;
    pw_lock(&lock);
    bool queued = is_queued(job);
    pw_unlock(&lock);
    return queued;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static pageweave_status wait_until(const pw_job *job, bool (*is_done)(const pw_job *)) {
    if (!job->stripe_count)
        return PAGEWEAVE_OK;
    pw_lock(&lock);
    bool stalls = !is_done(job) && !job->failure;
    pw_unlock(&lock);
    void *span = stalls ? pw_profile_begin("pageweave::stall") : NULL;
    pw_lock(&lock);
    while (!is_done(job) && !job->failure) {
        int64_t began = nanoseconds();
        pw_await(&progress, &lock);
        stalled += nanoseconds() - began;
    }
    pageweave_status status = job->failure ? PW_FAIL(job->failure, "%s", job->error) : PAGEWEAVE_OK;
    pw_unlock(&lock);
    pw_profile_end(span);
    return status;
}

pageweave_status pw_job_wait(pw_job *job) { return wait_until(job, is_queued); }

pageweave_status pw_job_finish(const pw_job *job) { return wait_until(job, has_ended); }

static void withdraw(pw_stripe *stripe) {
    pw_worker *worker = stripe->worker;
    while (worker->current == stripe && worker->touching)
        pw_await(&progress, &lock);
    if (worker->current == stripe)
        end_stripe(worker);
    if (stripe->ended)
        return;
    pw_stripe **link = &worker->first, *before = NULL;
    for (; *link != stripe; link = &before->next)
        before = *link;
    *link = stripe->next;
    if (worker->last == stripe)
        worker->last = before;
    stripe->ended = true;
}

void pw_job_cancel(pw_job *job) {
    if (!job->stripe_count)
        return;
    pw_lock(&lock);
    job->cancelled = true;
    for (size_t i = 0; i < job->stripe_count; i++)
        withdraw(&job->stripes[i]);
    pw_unlock(&lock);
}

void pw_job_free(pw_job *job, pw_context *context) {
    pw_job_cancel(job);
    for (size_t i = 0; job->stripes && i < PW_WORKERS; i++)
        pw_event_drop(context, &job->stripes[i].done);
    free(job->stripes);
}

CUstream pw_stripe_stream(const pw_stripe *stripe) {
    const pw_channel *channel = stripe->job->channel;
    return channel->lanes[stripe->worker - workers[channel->direction]].stream;
}

int64_t pw_staging_stalled_nanoseconds(void) {
    pw_lock(&lock);
    int64_t total = stalled;
    pw_unlock(&lock);
    return total;
}
