#include "offload/copy/host_copy.h"

#include "allocator/base/profiler.h"

/* The pinned part goes by the channel's direct stream, and the pageable part by the workers. */
typedef struct {
    pw_event *ready, *direct_done;
    bool direct; /* direct_done has been recorded */
    pw_job job;
} transfer;

struct pageweave_host_copy {
    pw_channel *channels;
    size_t size;
    pw_placement placement;
    transfer transfers[PW_DIRECTIONS];
    transfer *pending;
};

static atomic_int_fast64_t bytes_moved[PW_DIRECTIONS], bytes_staged, refusals;

pageweave_status pw_stream_follow(CUstream stream, CUevent event) {
    bool ordered =
        !pw_stream_is_capturing(stream) && pw_driver.stream_wait(stream, event, 0) == CUDA_SUCCESS;
    return ordered ? PAGEWEAVE_OK : PW_WAIT(event_synchronize, event);
}

static pageweave_status queue_direct(pw_host_copy *copy, pw_direction direction,
                                     uintptr_t address) {
    const pw_channel *channel = &copy->channels[direction];
    transfer *own = &copy->transfers[direction];
    PW_TRY(pw_event_need(channel->context, &own->direct_done));
    PW_TRY(PW_CALL(stream_wait, channel->direct, own->ready->handle, 0));
    if (direction == PW_TO_DEVICE)
        PW_TRY(PW_CALL(stream_wait, channel->direct,
                       copy->transfers[PW_TO_HOST].direct_done->handle, 0));
    size_t left = copy->placement.bytes[PW_PINNED];
    for (const pw_range *piece = copy->placement.pieces[PW_PINNED]; piece;
         piece = piece->next_piece) {
        size_t size = pw_min(left, piece->size);
        PW_TRY(pw_channel_copy(channel, address, (void *)piece->start, size, channel->direct));
        address += size;
        left -= size;
    }
    PW_TRY(PW_CALL(event_record, own->direct_done->handle, channel->direct));
    own->direct = true;
    return PAGEWEAVE_OK;
}

static pageweave_status queue_staged(pw_host_copy *copy, pw_direction direction,
                                     uintptr_t address) {
    pw_job *job = &copy->transfers[direction].job;
    job->channel = &copy->channels[direction];
    job->device_address = address + copy->placement.bytes[PW_PINNED];
    job->size = copy->placement.bytes[PW_PAGEABLE];
    job->pieces = copy->placement.pieces[PW_PAGEABLE];
    job->ready = copy->transfers[direction].ready->handle;
    job->source = direction == PW_TO_DEVICE ? &copy->transfers[PW_TO_HOST].job : NULL;
    PW_TRY(pw_store_ring(&job->ring));
    return pw_job_submit(job);
}

static pageweave_status queue(pw_host_copy *copy, pw_direction direction, uintptr_t address,
                              CUstream stream) {
    transfer *own = &copy->transfers[direction];
    PW_TRY(pw_event_need(copy->channels->context, &own->ready));
    PW_TRY(PW_CALL(event_record, own->ready->handle, stream));
    if (copy->placement.bytes[PW_PINNED])
        PW_TRY(queue_direct(copy, direction, address));
    return copy->placement.bytes[PW_PAGEABLE] ? queue_staged(copy, direction, address)
                                              : PAGEWEAVE_OK;
}

static pageweave_status abandon(pw_host_copy *copy, pageweave_status status) {
    pw_job_cancel(&copy->pending->job);
    pw_channels_lose_order(copy->channels);
    copy->pending = NULL;
    /* It is not the owner's allocation that ran out. */
    return status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY ? PAGEWEAVE_DRIVER_ERROR : status;
}

static pageweave_status start(pw_host_copy *copy, pw_direction direction, const void *address,
                              CUstream stream) {
    PW_CHECK(!copy->pending);
    /* The graph would use, at each replay, memory that was filled only once. */
    if (pw_stream_is_capturing(stream))
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                       "a graph is being captured that needs an offloaded tensor; capture the "
                       "forward pass too, or run that without offload");
    copy->pending = &copy->transfers[direction];
    void *span = pw_profile_begin(direction == PW_TO_HOST ? "pageweave::copy_to_host"
                                                          : "pageweave::copy_to_device");
    pageweave_status status = queue(copy, direction, (uintptr_t)address, stream);
    pw_profile_end(span);
    if (status != PAGEWEAVE_OK)
        return abandon(copy, status);
    bytes_moved[direction] += (int64_t)copy->size;
    bytes_staged += (int64_t)copy->placement.bytes[PW_PAGEABLE];
    return PAGEWEAVE_OK;
}

pageweave_status pw_host_copy_make(pw_host_copy **made, pw_channel *channels, const void *source,
                                   size_t size, CUstream stream) {
    pw_host_copy *copy = malloc(sizeof *copy);
    if (!copy)
        return PW_NO_METADATA();
    *copy = (pw_host_copy){.channels = channels, .size = size};
    pageweave_status status = pw_store_take(channels, size, &copy->placement);
    if (status == PAGEWEAVE_OK)
        status = start(copy, PW_TO_HOST, source, stream);
    if (status == PAGEWEAVE_OUT_OF_HOST_MEMORY) {
        refusals++;
        PW_SAY_ONCE("some tensors stay on the GPU, because %s", pageweave_last_error());
    }
    if (status == PAGEWEAVE_OK)
        *made = copy;
    else
        pw_host_copy_free(copy);
    return status;
}

pageweave_status pw_host_copy_restore(pw_host_copy *copy, void *target, CUstream stream) {
    return start(copy, PW_TO_DEVICE, target, stream);
}

static void read_stretch(const pw_placement *placement, size_t offset, size_t size, char *target) {
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS; tier++) {
        for (const pw_range *piece = placement->pieces[tier]; piece && size;
             piece = piece->next_piece) {
            size_t part = pw_min(size, pw_saturating_sub(piece->size, offset));
            if (part)
                memcpy(target, (const char *)piece->start + offset, part);
            offset = pw_saturating_sub(offset, piece->size);
            target += part;
            size -= part;
        }
    }
}

pageweave_status pw_host_copy_gather(const pw_host_copy *copy, const size_t *offsets, size_t count,
                                     size_t size, void *target) {
    const transfer *writing = &copy->transfers[PW_TO_HOST];
    PW_TRY(pw_job_finish(&writing->job));
    if (writing->direct)
        PW_TRY(PW_WAIT(event_synchronize, writing->direct_done->handle));
    for (size_t i = 0; i < count; i++) {
        if (offsets[i] > copy->size || size > copy->size - offsets[i])
            return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "a stretch lies outside its buffer");
        read_stretch(&copy->placement, offsets[i], size, (char *)target + i * size);
    }
    return PAGEWEAVE_OK;
}

bool pw_host_copy_is_pending(const pw_host_copy *copy) { return copy->pending; }

static bool has_passed(const pw_event *event) {
    return pw_driver.event_query(event->handle) == CUDA_SUCCESS;
}

bool pw_host_copy_has_ended(const pw_host_copy *copy) {
    const transfer *last = copy->pending;
    PW_ASSERT(last);
    bool ended = pw_job_is_queued(&last->job) && (!last->direct || has_passed(last->direct_done));
    for (size_t i = 0; ended && i < last->job.stripe_count; i++)
        ended = has_passed(last->job.stripes[i].done);
    return ended;
}

/* The job is queued, or cancelled. */
static pageweave_status follow(const transfer *last, bool cancelled, CUstream stream) {
    if (last->direct)
        PW_TRY(pw_stream_follow(stream, last->direct_done->handle));
    for (size_t i = 0; i < last->job.stripe_count; i++) {
        const pw_stripe *stripe = &last->job.stripes[i];
        if (cancelled && !stripe->begun)
            continue;
        if (cancelled && !stripe->queued)
            PW_TRY(PW_CALL(event_record, stripe->done->handle, pw_stripe_stream(stripe)));
        PW_TRY(pw_stream_follow(stream, stripe->done->handle));
    }
    return PAGEWEAVE_OK;
}

pageweave_status pw_host_copy_join(pw_host_copy *copy, CUstream stream) {
    pageweave_status status = pw_job_wait(&copy->pending->job);
    if (status == PAGEWEAVE_OK)
        status = follow(copy->pending, false, stream);
    if (status != PAGEWEAVE_OK)
        return abandon(copy, status);
    copy->pending = NULL;
    return PAGEWEAVE_OK;
}

void pw_host_copy_stop(pw_host_copy *copy, CUstream stream) {
    pw_job_cancel(&copy->pending->job);
    if (follow(copy->pending, true, stream) != PAGEWEAVE_OK)
        abandon(copy, PAGEWEAVE_OK);
    copy->pending = NULL;
}

void pw_host_copy_free(pw_host_copy *copy) {
    PW_CHECK(!copy->pending);
    /* Whatever is written to these pinned pieces next must follow their last reading. That costs
     * nothing, since its source follows the stream that joined the reading. */
    transfer *reading = &copy->transfers[PW_TO_DEVICE];
    if (reading->direct && pw_driver.stream_wait(copy->channels[PW_TO_HOST].direct,
                                                 reading->direct_done->handle, 0) != CUDA_SUCCESS)
        pw_channels_lose_order(copy->channels);

    pw_context *context = copy->channels->context;
    for (transfer *each = copy->transfers + PW_DIRECTIONS; each-- > copy->transfers;) {
        pw_job_cancel(&each->job);
        pw_event_drop(context, &each->ready);
        pw_event_drop(context, &each->direct_done);
        for (size_t i = 0; i < PW_WORKERS; i++)
            pw_event_drop(context, &each->job.stripes[i].done);
    }
    pw_store_give(&copy->placement);
    free(copy);
}

pw_channel *pw_host_copy_channels(const pw_host_copy *copy) { return copy->channels; }

void pw_count_traffic(pw_direction direction, size_t bytes) {
    bytes_moved[direction] += (int64_t)bytes;
}

void pw_host_copy_stats(pageweave_offload_stats *stats) {
    stats->bytes_to_host = bytes_moved[PW_TO_HOST];
    stats->bytes_to_device = bytes_moved[PW_TO_DEVICE];
    stats->staged_bytes = bytes_staged;
    stats->refused_sends = refusals;
    stats->stalled_nanoseconds = pw_staging_stalled_nanoseconds();
}
