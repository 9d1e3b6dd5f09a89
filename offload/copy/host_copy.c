#include "offload/copy/host_copy.h"

#include "allocator/base/profiler.h"
#include "offload/copy/compaction.h"

/* The pinned part goes by the channel's direct stream, and all else by the workers. */
typedef struct {
    pw_event *ready, *direct_done;
    bool direct; /* direct_done has been recorded */
    pw_job job;
    pw_stretch *wanted, whole; /* GPU addresses; the first is owned, and NULL for the second */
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

/* The host memory that has the first of these bytes, and as many of the others as follow there. */
static pw_stretch piece_of(const pw_placement *placement, size_t offset, size_t size) {
    bool is_pinned = offset < placement->bytes[PW_PINNED];
    const pw_range *piece = placement->pieces[is_pinned ? PW_PINNED : PW_PAGEABLE];
    offset -= is_pinned ? 0 : placement->bytes[PW_PINNED];
    for (; offset >= piece->size; piece = piece->next_piece)
        offset -= piece->size;
    return (pw_stretch){piece->start + offset, pw_min(size, piece->size - offset)};
}

static pageweave_status read_bytes(const pw_placement *placement, size_t offset, char *target,
                                   size_t size) {
    if (placement->on_disk)
        return pw_disk_read(placement->on_disk, offset, target, size);
    for (size_t done = 0; done < size;) {
        pw_stretch piece = piece_of(placement, offset + done, size - done);
        memcpy(target + done, (const void *)piece.start, piece.size);
        done += piece.size;
    }
    return PAGEWEAVE_OK;
}

/* `origin` is the GPU address that matches the copy's first byte. */
static pageweave_status copy_pieces(const pw_host_copy *copy, pw_direction direction,
                                    uintptr_t origin, pw_stretch rest, CUstream stream) {
    while (rest.size) {
        pw_stretch piece = piece_of(&copy->placement, rest.start - origin, rest.size);
        PW_TRY(pw_channel_copy(&copy->channels[direction], rest.start, (void *)piece.start,
                               piece.size, stream));
        bytes_moved[direction] += (int64_t)piece.size;
        rest = (pw_stretch){rest.start + piece.size, rest.size - piece.size};
    }
    return PAGEWEAVE_OK;
}

static pageweave_status queue_direct(pw_host_copy *copy, pw_direction direction, uintptr_t origin) {
    const pw_channel *channel = &copy->channels[direction];
    transfer *own = &copy->transfers[direction];
    PW_TRY(pw_event_need(channel->context, &own->direct_done));
    PW_TRY(PW_CALL(stream_wait, channel->direct, own->ready->handle, 0));
    if (direction == PW_TO_DEVICE)
        PW_TRY(PW_CALL(stream_wait, channel->direct,
                       copy->transfers[PW_TO_HOST].direct_done->handle, 0));
    for (size_t i = 0; i < own->job.wanted_count; i++) {
        pw_stretch pinned = own->job.wanted[i];
        pinned.size = pw_min(pinned.size, pw_saturating_sub(copy->placement.bytes[PW_PINNED],
                                                            pinned.start - origin));
        PW_TRY(copy_pieces(copy, direction, origin, pinned, channel->direct));
    }
    PW_TRY(PW_CALL(event_record, own->direct_done->handle, channel->direct));
    own->direct = true;
    return PAGEWEAVE_OK;
}

static pageweave_status queue_staged(pw_host_copy *copy, pw_direction direction, uintptr_t origin,
                                     size_t start, size_t end) {
    pw_job *job = &copy->transfers[direction].job;
    size_t pinned = copy->placement.bytes[PW_PINNED];
    job->channel = &copy->channels[direction];
    job->pieces = copy->placement.pieces[PW_PAGEABLE];
    job->on_disk = copy->placement.on_disk;
    job->device_address = origin + pinned;
    job->start = pw_saturating_sub(start, pinned);
    job->end = end - pinned;
    job->ready = copy->transfers[direction].ready->handle;
    job->source = direction == PW_TO_DEVICE ? &copy->transfers[PW_TO_HOST].job : NULL;
    PW_TRY(pw_store_ring(&job->ring));
    PW_TRY(pw_job_submit(job));
    int64_t bytes = (int64_t)pw_job_bytes(job);
    bytes_moved[direction] += bytes;
    bytes_staged += job->on_disk ? 0 : bytes;
    return PAGEWEAVE_OK;
}

static pageweave_status queue(pw_host_copy *copy, pw_direction direction, uintptr_t origin,
                              CUstream stream) {
    transfer *own = &copy->transfers[direction];
    size_t start = own->job.wanted[0].start - origin, pinned = copy->placement.bytes[PW_PINNED];
    size_t end = pw_end_of(own->job.wanted[own->job.wanted_count - 1]) - origin;
    PW_TRY(pw_event_need(copy->channels->context, &own->ready));
    PW_TRY(PW_CALL(event_record, own->ready->handle, stream));
    if (start < pinned)
        PW_TRY(queue_direct(copy, direction, origin));
    return end > pinned ? queue_staged(copy, direction, origin, start, end) : PAGEWEAVE_OK;
}

static pageweave_status abandon(pw_host_copy *copy, pageweave_status status) {
    pw_job_cancel(&copy->pending->job);
    pw_channels_lose_order(copy->channels);
    copy->pending = NULL;
    /* It is not the owner's allocation that ran out. */
    return status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY ? PAGEWEAVE_DRIVER_ERROR : status;
}

/* It takes over `wanted`, which is NULL for the whole. */
static pageweave_status start(pw_host_copy *copy, pw_direction direction, uintptr_t origin,
                              pw_stretch *wanted, size_t count, CUstream stream) {
    PW_CHECK(!copy->pending);
    transfer *own = &copy->transfers[direction];
    free(own->wanted);
    own->wanted = wanted;
    own->whole = (pw_stretch){origin, copy->size};
    pw_job_clear(&own->job);
    own->job.wanted = wanted ? wanted : &own->whole;
    own->job.wanted_count = count;
    /* The graph would use, at each replay, memory that was filled only once. */
    if (pw_stream_is_capturing(stream))
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                       "a graph is being captured that needs an offloaded tensor; capture the "
                       "forward pass too, or run that without offload");
    copy->pending = own;
    void *span = pw_profile_begin(direction == PW_TO_HOST ? "pageweave::copy_to_host"
                                                          : "pageweave::copy_to_device");
    pageweave_status status = count ? queue(copy, direction, origin, stream) : PAGEWEAVE_OK;
    pw_profile_end(span);
    return status == PAGEWEAVE_OK ? status : abandon(copy, status);
}

pageweave_status pw_host_copy_make(pw_host_copy **made, pw_channel *channels, const void *source,
                                   size_t size, CUstream stream, bool prefers_disk) {
    pw_host_copy *copy = malloc(sizeof *copy);
    if (!copy)
        return PW_NO_METADATA();
    *copy = (pw_host_copy){.channels = channels, .size = size};
    pageweave_status status = pw_store_take(channels, size, prefers_disk, &copy->placement);
    if (status == PAGEWEAVE_OK)
        status = start(copy, PW_TO_HOST, (uintptr_t)source, NULL, 1, stream);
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
    return start(copy, PW_TO_DEVICE, (uintptr_t)target, NULL, 1, stream);
}

pageweave_status pw_host_copy_restore_some(pw_host_copy *copy, uintptr_t origin, pw_stretch *wanted,
                                           size_t count, CUstream stream) {
    return start(copy, PW_TO_DEVICE, origin, wanted, count, stream);
}

/* The last transfer in that direction has been joined or stopped, but may still be running. */
static pageweave_status await_end(const pw_host_copy *copy, pw_direction direction) {
    const transfer *last = &copy->transfers[direction];
    if (direction == PW_TO_HOST)
        PW_TRY(pw_job_finish(&last->job));
    return last->direct ? PW_WAIT(event_synchronize, last->direct_done->handle) : PAGEWEAVE_OK;
}

/* Copies on the caller's own stream are part of no transfer, so nothing could wait for them later.
 * They may also use pageable memory, which the driver need not be done with when it returns. */
static pageweave_status await_copies(const pw_host_copy *copy, CUstream stream,
                                     pageweave_status status) {
    pageweave_status awaited = PW_WAIT(stream_synchronize, stream);
    if (awaited != PAGEWEAVE_OK)
        pw_channels_lose_order(copy->channels);
    PW_TRY(status);
    return awaited;
}

/* The caller frees `*gathered`, even after a failure. */
static pageweave_status gather(const pw_host_copy *copy, pageweave_rows rows, char **gathered) {
    PW_TRY(await_end(copy, PW_TO_HOST));
    if (!(*gathered = malloc(rows.count * rows.size)))
        return PW_NO_METADATA();
    for (size_t i = 0; i < rows.count; i++)
        PW_TRY(read_bytes(&copy->placement, rows.offsets[i], *gathered + i * rows.size, rows.size));
    return PAGEWEAVE_OK;
}

static pageweave_status send(uintptr_t target, const char *source, size_t size, CUstream stream) {
    bytes_moved[PW_TO_DEVICE] += (int64_t)size;
    return PW_CALL(copy_to_device, target, source, size, stream);
}

pageweave_status pw_host_copy_gather(const pw_host_copy *copy, pageweave_rows rows, void *target,
                                     CUstream stream) {
    char *gathered = NULL;
    pageweave_status status = gather(copy, rows, &gathered);
    if (status == PAGEWEAVE_OK)
        status = await_copies(copy, stream,
                              send((uintptr_t)target, gathered, rows.count * rows.size, stream));
    free(gathered);
    return status;
}

static pageweave_status scatter_from_disk(const pw_host_copy *copy, pageweave_rows rows,
                                          uintptr_t origin, CUstream stream) {
    char *gathered = NULL;
    pageweave_status status = gather(copy, rows, &gathered);
    for (size_t i = 0; i < rows.count && status == PAGEWEAVE_OK; i++)
        status = send(origin + rows.offsets[i], gathered + i * rows.size, rows.size, stream);
    status = await_copies(copy, stream, status);
    free(gathered);
    return status;
}

pageweave_status pw_host_copy_move_rows(const pw_host_copy *copy, pw_direction direction,
                                        pageweave_rows rows, uintptr_t origin, CUstream stream) {
    if (copy->placement.on_disk) {
        PW_CHECK(direction == PW_TO_DEVICE);
        return scatter_from_disk(copy, rows, origin, stream);
    }
    PW_TRY(await_end(copy, PW_TO_HOST));
    if (direction == PW_TO_HOST)
        PW_TRY(await_end(copy, PW_TO_DEVICE));
    pageweave_status status = PAGEWEAVE_OK;
    for (size_t i = 0; i < rows.count && status == PAGEWEAVE_OK; i++)
        status = copy_pieces(copy, direction, origin,
                             (pw_stretch){origin + rows.offsets[i], rows.size}, stream);
    return await_copies(copy, stream, status);
}

bool pw_host_copy_is_on_disk(const pw_host_copy *copy) { return copy->placement.on_disk; }

static pageweave_status write_to_disk(const pw_host_copy *copy, pw_disk_space *space) {
    char *straddling = malloc(PW_DISK_BLOCK); /* a block that lies in more than one piece */
    pageweave_status status = straddling ? PAGEWEAVE_OK : PW_NO_METADATA();
    for (size_t done = 0, size = 0; status == PAGEWEAVE_OK && done < copy->size; done += size) {
        pw_stretch piece = piece_of(&copy->placement, done, copy->size - done);
        const void *source = (const void *)piece.start;
        if (!(size = pw_round_down(piece.size, PW_DISK_BLOCK))) {
            size = pw_min(PW_DISK_BLOCK, copy->size - done);
            read_bytes(&copy->placement, done, straddling, size);
            source = straddling;
        }
        status = pw_disk_write(space, done, source, size);
    }
    free(straddling);
    return status;
}

pageweave_status pw_host_copy_demote(pw_host_copy *copy) {
    PW_CHECK(!copy->pending);
    PW_TRY(await_end(copy, PW_TO_HOST));
    PW_TRY(await_end(copy, PW_TO_DEVICE));
    pw_placement moved = {0};
    PW_TRY(pw_disk_take(copy->size, &moved.on_disk));
    pageweave_status status = write_to_disk(copy, moved.on_disk);
    pw_store_give(status == PAGEWEAVE_OK ? &copy->placement : &moved);
    if (status == PAGEWEAVE_OK)
        copy->placement = moved;
    return status;
}

pageweave_status pw_host_copy_compact(pw_host_copy *copy) {
    if (!pw_must_move(&copy->placement))
        return PAGEWEAVE_OK;
    PW_TRY(pw_job_finish(&copy->transfers[PW_TO_HOST].job));
    if (copy->pending)
        PW_TRY(pw_job_finish(&copy->pending->job));
    return pw_compaction_move(&copy->placement);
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
        pw_job_free(&each->job, context);
        free(each->wanted);
        pw_event_drop(context, &each->ready);
        pw_event_drop(context, &each->direct_done);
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
