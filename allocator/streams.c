#include "allocator/streams.h"

/* Unlike a pthread_t, never given to a later thread. */
static uint64_t thread_number(void) {
    static atomic_uint_fast64_t last;
    static _Thread_local uint64_t number;
    if (!number)
        number = ++last;
    return number;
}

static pw_fence *latest_fence(pw_stream *stream) {
    return &stream->fences[stream->fences[1].epoch > stream->fences[0].epoch];
}

/* An older fence is left alone until it passes, or a busy stream would never settle anything.
 * If this fails, the frees stay uncovered until a later fence or a synchronisation. */
PW_OFF_PATH static void record_fence(pw_device *device, pw_stream *stream) {
    pw_fence *fence = latest_fence(stream);
    if (fence->epoch == stream->last_epoch)
        return;
    pw_fence *older = &stream->fences[fence == stream->fences];
    if (pw_stream_has_settled(device, stream, older->epoch))
        fence = older;
    if (!fence->event && pw_event_take(device->context, &fence->event) != PAGEWEAVE_OK)
        return;
    if (pw_driver.event_record(fence->event->handle, stream->handle) == CUDA_SUCCESS)
        fence->epoch = stream->last_epoch;
}

/* The link to the record, or the list's end. */
static pw_stream **find(pw_device *device, CUstream handle, pw_stream_kind kind,
                        uint64_t identity) {
    pw_stream **link = &device->streams;
    while (*link &&
           ((*link)->handle != handle || (*link)->kind != kind || (*link)->identity != identity))
        link = &(*link)->next;
    return link;
}

static pw_stream *hold(pw_device *device, CUstream handle, pw_stream_kind kind, uint64_t identity) {
    pw_stream **link = find(device, handle, kind, identity);
    if (!*link) {
        if (!(*link = calloc(1, sizeof **link)))
            return NULL;
        (*link)->handle = handle;
        (*link)->kind = kind;
        (*link)->identity = identity;
        (*link)->holes.directory = &device->directory;
    }
    (*link)->references++;
    return *link;
}

PW_OFF_PATH static pw_stream *hold_transient(pw_device *device, CUstream handle) {
    if (pw_context_enter(device->context) != PAGEWEAVE_OK)
        return hold(device, handle, PW_ANONYMOUS, 0);
    uint64_t identity = pw_stream_identity(handle);
    pw_stream *stream = hold(device, handle, identity ? PW_TRANSIENT : PW_ANONYMOUS, identity);
    if (stream && identity)
        record_fence(device, stream);
    pw_context_leave();
    return stream;
}

pw_stream *pw_stream_hold(pw_device *device, CUstream handle, bool permanent) {
    handle = pw_stream_canonical(handle);
    if (handle == CU_STREAM_PER_THREAD)
        return hold(device, handle, PW_PER_THREAD, thread_number());
    if (permanent || !handle || *find(device, handle, PW_PERMANENT, 0))
        return hold(device, handle, PW_PERMANENT, 0);
    return hold_transient(device, handle);
}

uint64_t pw_stream_epoch(pw_device *device, pw_stream *stream) {
    stream->last_epoch = ++device->clock;
    if (stream->kind == PW_PER_THREAD && stream->identity == thread_number() &&
        pw_context_enter(device->context) == PAGEWEAVE_OK) {
        record_fence(device, stream);
        pw_context_leave();
    }
    return stream->last_epoch;
}

void pw_stream_poll(pw_device *device, pw_stream *stream) {
    for (const pw_fence *fence = stream->fences; fence < stream->fences + 2; fence++)
        if (!pw_stream_has_settled(device, stream, fence->epoch) &&
            pw_driver.event_query(fence->event->handle) == CUDA_SUCCESS)
            stream->settled = fence->epoch;

    if (stream->kind != PW_PERMANENT || pw_stream_has_settled(device, stream, stream->last_epoch))
        return;
    if (pw_driver.stream_query(stream->handle) == CUDA_SUCCESS)
        stream->settled = stream->last_epoch;
    else
        record_fence(device, stream);
}

static void move_holes(pw_device *device, pw_holes *from, uint64_t up_to, pw_holes *to,
                       uint64_t epoch) {
    for (pw_range *hole = pw_holes_fit(from, 0), *next = NULL; hole; hole = next) {
        next = pw_holes_next(hole);
        if (hole->epoch <= up_to)
            pw_holes_give(&device->ranges, to, hole, epoch);
    }
}

static uint64_t settled_epoch(const pw_device *device, const pw_stream *stream) {
    return stream->settled > device->settled ? stream->settled : device->settled;
}

void pw_streams_share(pw_device *device, const pw_stream *except) {
    for (pw_stream **link = &device->streams; *link;) {
        pw_stream *stream = *link;
        if (stream != except && stream->holes.bytes) {
            pw_stream_poll(device, stream);
            move_holes(device, &stream->holes, settled_epoch(device, stream), &device->common, 0);
        }
        if (stream->references || stream->holes.bytes || pw_free_in_slabs(stream)) {
            link = &stream->next;
            continue;
        }
        *link = stream->next;
        for (const pw_fence *fence = stream->fences; fence < stream->fences + 2; fence++)
            if (fence->event)
                pw_event_put(device->context, fence->event);
        free(stream);
    }
}

static size_t size_of_queued(const pw_uses *uses) { return ((const pw_block *)uses)->size; }

size_t pw_streams_unwatched_bytes(pw_device *device, const pw_stream *except) {
    size_t bytes = pw_pending_unwatched(&device->pending, size_of_queued);
    for (pw_stream *stream = device->streams; stream; stream = stream->next)
        if (stream != except && stream->kind != PW_PERMANENT &&
            latest_fence(stream)->epoch < stream->last_epoch &&
            !pw_stream_has_settled(device, stream, stream->last_epoch))
            bytes += stream->holes.bytes;
    return bytes;
}

void pw_streams_borrow(pw_device *device, pw_stream *borrower) {
    /* pw_stream_epoch below hands out this epoch, after all the waits have been queued. */
    uint64_t epoch = device->clock + 1;
    for (pw_stream *lender = device->streams; lender; lender = lender->next) {
        if (lender == borrower || !lender->holes.bytes)
            continue;
        pw_stream_poll(device, lender);
        uint64_t covered = settled_epoch(device, lender);
        const pw_fence *fence = latest_fence(lender);
        /* A wait would not bind the next stream with an anonymous one's handle. */
        if (fence->epoch > covered && borrower->kind != PW_ANONYMOUS &&
            pw_driver.stream_wait(borrower->handle, fence->event->handle, 0) == CUDA_SUCCESS)
            covered = fence->epoch;
        move_holes(device, &lender->holes, covered, &borrower->holes, epoch);
    }
    move_holes(device, &device->common, 0, &borrower->holes, 0);
    pw_stream_epoch(device, borrower);
}

bool pw_streams_settle(pw_device *device) {
    for (pw_stream *stream = device->streams; stream; stream = stream->next) {
        pw_stream_poll(device, stream);
        if (!pw_stream_has_settled(device, stream, stream->last_epoch))
            return false;
    }
    device->settled = device->clock;
    return true;
}

pageweave_status pw_streams_synchronize(pw_device *device) {
    uint64_t reached = device->clock;
    device->stats.synchronizations++;
    pw_unlock(&device->lock);
    pageweave_status status = pw_context_synchronize(device->context);
    pw_lock(&device->lock);
    if (status == PAGEWEAVE_OK && reached > device->settled)
        device->settled = reached;
    return status;
}
