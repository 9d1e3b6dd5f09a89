#include "offload/copy/transfer.h"

#include "offload/host/machine.h"
#include "offload/host/pool.h"

static pw_mutex opening = PW_MUTEX(PW_RANK_DEVICE_START);
static pw_route routes[PW_MAX_DEVICES];
static atomic_int_fast64_t bytes_out, bytes_in, bytes_staged, late_fetches, refused_sends;

static pageweave_status open_engine(void) {
    static bool opened;
    if (opened)
        return PAGEWEAVE_OK;
    const pw_options *options = NULL;
    pw_ring ring;
    PW_TRY(pw_options_fix(&options));
    PW_TRY(pw_host_ring(pw_ring_limit(pw_host_limit(options)), &ring));
    size_t ring_bytes = ring.size;
    pw_worker_open(ring.memory, ring_bytes);
    pw_store_open(options, ring_bytes);
    if (!ring_bytes && options->host_limit)
        pw_say("no memory could be pinned for offload, so its copies are slower; they still run "
               "beside the training thread");
    else if (options->verbose)
        pw_say("offload: a ring of %s", PW_SIZE(ring_bytes));
    opened = true;
    return PAGEWEAVE_OK;
}

/* What a failed attempt made is kept for the next. */
static pageweave_status equip(pw_route *route) {
    if (!route->direct)
        PW_TRY(PW_CALL(stream_create, &route->direct, CU_STREAM_NON_BLOCKING));
    if (!route->staged)
        PW_TRY(PW_CALL(stream_create, &route->staged, CU_STREAM_NON_BLOCKING));
    /* The worker often waits a whole layer for one of these, and should not spin meanwhile. */
    for (CUevent *event = route->slot_events; event < route->slot_events + PW_RING_SLOTS; event++)
        if (!*event)
            PW_TRY(PW_CALL(event_create, event, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC));
    return open_engine();
}

pageweave_status pw_route_get(int ordinal, pw_route **route) {
    PW_REFUSE_IN_CHILD();
    pw_context *context = NULL;
    PW_TRY(pw_context_get(ordinal, &context));
    PW_TRY(pw_context_enter(context));
    pw_lock(&opening);
    *route = &routes[ordinal];
    if (!(*route)->context)
        (*route)->context = context;
    pageweave_status status = equip(*route);
    pw_unlock(&opening);
    pw_context_leave();
    return status;
}

static pageweave_status queue_direct(pw_transfer *transfer, bool outward, uintptr_t address) {
    CUstream direct = transfer->route->direct;
    size_t left = transfer->lodging.bytes[PW_PINNED];
    PW_TRY(PW_CALL(stream_wait, direct, transfer->ready->handle, 0));
    for (const pw_range *piece = transfer->lodging.pieces[PW_PINNED]; piece;
         piece = piece->next_piece) {
        size_t size = pw_min(left, piece->size);
        PW_TRY(pw_copy(outward, address, piece->start, size, direct));
        address += size;
        left -= size;
    }
    PW_TRY(PW_CALL(event_record, transfer->done[PW_PINNED]->handle, direct));
    transfer->in_flight[PW_PINNED] = true;
    return PAGEWEAVE_OK;
}

static pageweave_status queue_staged(pw_transfer *transfer, bool outward, uintptr_t address) {
    transfer->job = (pw_job){.route = transfer->route,
                             .outward = outward,
                             .device_address = address + transfer->lodging.bytes[PW_PINNED],
                             .size = transfer->lodging.bytes[PW_PAGEABLE],
                             .pieces = transfer->lodging.pieces[PW_PAGEABLE],
                             .ready = transfer->ready->handle,
                             .done = transfer->done[PW_PAGEABLE]->handle};
    PW_TRY(pw_worker_submit(&transfer->job));
    transfer->in_flight[PW_PAGEABLE] = true;
    return PAGEWEAVE_OK;
}

static pageweave_status need_event(const pw_transfer *transfer, pw_event **event) {
    return *event ? PAGEWEAVE_OK : pw_event_take(transfer->route->context, event);
}

static pageweave_status queue(pw_transfer *transfer, bool outward, uintptr_t address) {
    PW_TRY(need_event(transfer, &transfer->ready));
    PW_TRY(PW_CALL(event_record, transfer->ready->handle, transfer->stream));
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS; tier++) {
        if (!transfer->lodging.bytes[tier])
            continue;
        PW_TRY(need_event(transfer, &transfer->done[tier]));
        PW_TRY((tier == PW_PINNED ? queue_direct : queue_staged)(transfer, outward, address));
    }
    return PAGEWEAVE_OK;
}

/* When ordering by events has failed, the host has to see the copies end. */
static pageweave_status abandon(pw_transfer *transfer, pageweave_status status) {
    pw_driver.stream_synchronize(transfer->route->direct);
    pw_driver.stream_synchronize(transfer->route->staged);
    transfer->in_flight[PW_PINNED] = transfer->in_flight[PW_PAGEABLE] = false;
    /* It is not the keeper's allocation that ran out. */
    return status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY ? PAGEWEAVE_DRIVER_ERROR : status;
}

static pageweave_status start(pw_transfer *transfer, bool outward, uintptr_t address,
                              CUstream stream) {
    PW_TRY(pw_context_enter(transfer->route->context));
    transfer->stream = stream;
    pageweave_status status = queue(transfer, outward, address);
    if (status == PAGEWEAVE_OK) {
        *(outward ? &bytes_out : &bytes_in) += (int64_t)transfer->size;
        bytes_staged += (int64_t)transfer->lodging.bytes[PW_PAGEABLE];
    } else {
        status = abandon(transfer, status);
    }
    pw_context_leave();
    return status;
}

pageweave_status pw_transfer_out(pw_transfer *transfer, uintptr_t source, CUstream stream) {
    pageweave_status status = pw_store_take(transfer->route, transfer->size, &transfer->lodging);
    if (status == PAGEWEAVE_OK)
        status = start(transfer, true, source, stream);
    if (status == PAGEWEAVE_OUT_OF_HOST_MEMORY) {
        refused_sends++;
        PW_SAY_ONCE("some tensors stay on the card, because %s", pageweave_last_error());
    }
    if (status != PAGEWEAVE_OK)
        pw_transfer_drop(transfer);
    return status;
}

pageweave_status pw_transfer_in(pw_transfer *transfer, uintptr_t target, CUstream stream) {
    return start(transfer, false, target, stream);
}

pageweave_status pw_transfer_join(pw_transfer *transfer, CUstream stream) {
    if (!transfer->in_flight[PW_PINNED] && !transfer->in_flight[PW_PAGEABLE])
        return PAGEWEAVE_OK;
    pageweave_status status =
        transfer->in_flight[PW_PAGEABLE] ? pw_job_wait(&transfer->job) : PAGEWEAVE_OK;
    pageweave_status entered = pw_context_enter(transfer->route->context);
    if (status == PAGEWEAVE_OK)
        status = entered;
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS && status == PAGEWEAVE_OK; tier++)
        if (transfer->in_flight[tier])
            status = PW_CALL(stream_wait, stream, transfer->done[tier]->handle, 0);
    if (status != PAGEWEAVE_OK)
        status = abandon(transfer, status);
    if (entered == PAGEWEAVE_OK)
        pw_context_leave();
    return status;
}

bool pw_transfer_has_ended(const pw_transfer *transfer) {
    if ((transfer->in_flight[PW_PAGEABLE] && !pw_job_is_queued(&transfer->job)) ||
        pw_context_enter(transfer->route->context) != PAGEWEAVE_OK)
        return false;
    bool ended = true;
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS && ended; tier++)
        ended = !transfer->in_flight[tier] ||
                pw_driver.event_query(transfer->done[tier]->handle) == CUDA_SUCCESS;
    pw_context_leave();
    return ended;
}

void pw_transfer_drop(pw_transfer *transfer) {
    if (pw_transfer_has_copy(transfer))
        pw_store_give(&transfer->lodging);
    pw_event *events[] = {transfer->ready, transfer->done[PW_PINNED], transfer->done[PW_PAGEABLE]};
    for (size_t i = 0; i < sizeof events / sizeof(pw_event *); i++)
        if (events[i])
            pw_event_put(transfer->route->context, events[i]);
    transfer->ready = transfer->done[PW_PINNED] = transfer->done[PW_PAGEABLE] = NULL;
    transfer->in_flight[PW_PINNED] = transfer->in_flight[PW_PAGEABLE] = false;
}

void pw_count_late_fetch(void) { late_fetches++; }

void pageweave_get_offload_stats(pageweave_offload_stats *stats, size_t size) {
    pageweave_offload_stats copy = {0};
    if (!pw_forked) {
        pw_store_stats(&copy);
        /* The budget is known before the first offload. */
        if (!copy.host_limit && pw_options_if_fixed())
            copy.host_limit =
                (int64_t)pw_min(pw_host_limit(pw_options_if_fixed()), PW_LARGEST_REQUEST);
        copy.bytes_to_host = bytes_out;
        copy.bytes_to_device = bytes_in;
        copy.staged_bytes = bytes_staged;
        copy.late_fetches = late_fetches;
        copy.refused_sends = refused_sends;
        copy.stalled_nanoseconds = pw_worker_stalled_nanoseconds();
    }
    pw_copy_stats(stats, size, &copy, sizeof copy);
}
