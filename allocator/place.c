#include "allocator/place.h"

#include <stdio.h>

#include "allocator/gaps.h"
#include "allocator/heap.h"
#include "allocator/lasting.h"
#include "allocator/mappings.h"
#include "allocator/pages.h"
#include "allocator/retire.h"
#include "allocator/reuse.h"
#include "allocator/segments.h"
#include "allocator/slabs.h"
#include "allocator/slack.h"
#include "allocator/streams.h"
#include "allocator/trim.h"

static pageweave_status place_in_new_segment(pw_device *device, pw_block *block, size_t keep_free) {
    PW_TRY(pw_segments_grow(device, block, keep_free));
    PW_CHECK(pw_heap_take(device, block));
    return PAGEWEAVE_OK;
}

static pageweave_status attempt(pw_device *device, pw_block *block, size_t keep_free) {
    if (pw_heap_take(device, block) || pw_reuse_mapping(device, block))
        return PAGEWEAVE_OK;
    if (device->ability == PW_STITCHING)
        return pw_stitch_or_grow(device, block, keep_free);
    if (device->ability == PW_MAPPING)
        return pw_gaps_fill_window(device, block,
                                   pw_gaps_cheapest_window(device, block, PW_MAIN_ZONE), keep_free);
    return place_in_new_segment(device, block, keep_free);
}

static pageweave_status attempt_with_everything(pw_device *device, pw_block *block, bool optional) {
    pw_slabs_close_empty(device, optional);
    if (device->streams->next || device->common.bytes)
        pw_streams_borrow(device, block->stream);
    return attempt(device, block, optional ? device->headroom : 0);
}

static void gather_finished(pw_device *device, const pw_block *block) {
    pw_retire_finished(device, true);
    pw_streams_share(device, block->stream);
}

/* What a destroyed stream has freed comes back only by a synchronisation. Live streams look the
 * same, so there is none until twice the job's peak is reserved. */
static bool has_outgrown_its_peak(const pw_device *device, const pw_block *block) {
    size_t peak = pw_max((size_t)device->stats.allocated_bytes[PAGEWEAVE_ALL].peak,
                         pw_allocated(device) + block->size);
    return pw_reserved(device) + block->size > 2 * pw_max(peak, 16 * PW_MIB);
}

static pageweave_status place_with_driver(pw_device *device, pw_block *block, bool optional) {
    pw_mappings_enforce_budget(device);
    gather_finished(device, block);
    if (has_outgrown_its_peak(device, block) &&
        pw_streams_unwatched_bytes(device, block->stream) >= block->size) {
        PW_TRY(pw_streams_synchronize(device));
        gather_finished(device, block);
    }
    pageweave_status status = attempt(device, block, device->headroom);
    if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY &&
        pw_streams_unwatched_bytes(device, block->stream)) {
        PW_TRY(pw_streams_synchronize(device));
        gather_finished(device, block);
    }
    if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        status = attempt_with_everything(device, block, optional);

    /* Counted first, so that other threads' frees cannot keep a hopeless request waiting. */
    size_t waits = device->pending.waits;
    for (; waits && device->pending.first && status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY; waits--) {
        PW_TRY(pw_uses_wait(device->pending.first, &device->lock));
        pw_retire_finished(device, true);
        status = attempt_with_everything(device, block, optional);
    }
    if (status == PAGEWEAVE_OK || status == PAGEWEAVE_DRIVER_ERROR ||
        pw_reserved(device) == pw_active(device) || (optional && device->ability == PW_STITCHING))
        return status;

    /* Free pages that could not be stitched can still be traded for new ones, and the
     * addresses of cached mappings come back with them. */
    device->stats.retries++;
    PW_TRY(pw_trim(device, 0));
    return attempt_with_everything(device, block, optional);
}

/* Not all of the driver's free figure can be had, so a refusal at the brim is honest. */
static bool mapping_is_to_blame(pw_device *device, const pw_block *block, pageweave_status status) {
    if (device->ability == PW_SEGMENTS)
        return false;
    if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        return status == PAGEWEAVE_DRIVER_ERROR;
    size_t needed = pw_pages_for(device, block->size) * device->page_size;
    return pw_room_for(device, needed, pw_max(device->headroom, 2 * device->page_size)) ==
           PAGEWEAVE_OK;
}

/* Giving up is for good, so it takes two failures, and a plain allocation that works. */
static pageweave_status place_or_give_up_mapping(pw_device *device, pw_block *block,
                                                 bool optional) {
    pageweave_status status = place_with_driver(device, block, optional);
    if (!mapping_is_to_blame(device, block, status))
        return status;
    /* From the start, since what failed may have been the wait that frees the memory. */
    status = place_with_driver(device, block, optional);
    if (!mapping_is_to_blame(device, block, status))
        return status;
    char cause[128];
    snprintf(cause, sizeof cause, "%.127s", pageweave_last_error());
    PW_TRY(pw_trim(device, 0));
    /* Another thread may have given up during the trim's wait. */
    if (device->ability == PW_SEGMENTS)
        return attempt_with_everything(device, block, optional);
    PW_TRY(place_in_new_segment(device, block, optional ? device->headroom : 0));
    pw_say("GPU %d can no longer map pages (%s); going on with plain allocations, as vmm:off "
           "does, so memory can fragment",
           device->context->ordinal, cause);
    device->ability = PW_SEGMENTS;
    device->stats.stitching = false;
    return PAGEWEAVE_OK;
}

PW_OFF_PATH static pageweave_status place_without_hole(pw_device *device, pw_block *block,
                                                       bool optional) {
    if (pw_reuse_mapping(device, block))
        return PAGEWEAVE_OK;
    PW_TRY(pw_context_enter(device->context));
    pageweave_status status = place_or_give_up_mapping(device, block, optional);
    pw_context_leave();
    return status;
}

static pageweave_status place_in_heap(pw_device *device, pw_block *block, bool optional) {
    return pw_heap_take(device, block) ? PAGEWEAVE_OK : place_without_hole(device, block, optional);
}

static pageweave_status place_slab(pw_device *device, pw_block *slab, bool optional) {
    pw_slab_kind kind = slab->slab_kind;
    /* A slab that cannot be evicted keeps every page that it touches, so it is as long as one. But
     * side streams can be many, and most have few tiny blocks, so the first of theirs is short. */
    bool is_short =
        kind != PW_COMMON_SLAB && slab->stream->handle && !slab->stream->slab_counts[kind];
    slab->size = is_short ? PW_FIRST_TINY_SLAB_SIZE : device->page_size;
    slab->stays = !is_short && slab->stream->kind == PW_PERMANENT;
    if (pw_lasting_place(device, slab))
        return PAGEWEAVE_OK;
    if (kind == PW_COMMON_SLAB) {
        slab->size = PW_SLAB_SIZE;
        slab->stays = false;
    }
    return place_in_heap(device, slab, optional);
}

static pageweave_status place_in_new_slab(pw_device *device, pw_block *block, bool optional) {
    pw_free_list records = {0};
    if (!pw_ranges_reserve(&device->ranges, 2) ||
        !pw_free_list_reserve(&device->blocks, 1, sizeof(pw_block)))
        return PW_NO_METADATA();
    /* Set aside, because other threads may use the free list while this one waits. */
    pw_free_list_put(&records, pw_free_list_take(&device->ranges));
    pw_free_list_put(&records, pw_free_list_take(&device->ranges));
    pw_block *slab = pw_free_list_take(&device->blocks);
    *slab = (pw_block){.stream = block->stream, .slab_kind = pw_slab_kind_for(device, block)};

    pageweave_status status = place_slab(device, slab, optional);
    while (records.count)
        pw_free_list_put(&device->ranges, pw_free_list_take(&records));
    if (status == PAGEWEAVE_OK)
        pw_slab_open(device, slab, block);
    else
        pw_free_list_put(&device->blocks, slab);
    return status;
}

PW_OFF_PATH static pageweave_status place_without_slab(pw_device *device, pw_block *block,
                                                       bool optional) {
    pageweave_status status = place_in_new_slab(device, block, optional);
    if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        return status;
    pw_slab_kind kind = pw_slab_kind_for(device, block);
    if (pw_slabs_take(device, block, kind))
        return PAGEWEAVE_OK;
    /* A tiny block keeps the page that it lands on. So it takes other holes only in the last
     * attempt, when nothing more can be evicted to make room for a slab. */
    if (kind != PW_COMMON_SLAB && optional)
        return status;
    bool is_placed = pw_heap_take(device, block);
    for (kind = 0; !is_placed && !optional && kind < PW_SLAB_KINDS; kind++)
        is_placed = pw_slabs_take(device, block, kind);
    return is_placed ? PAGEWEAVE_OK : status;
}

pageweave_status pw_place(pw_device *device, pw_block *block, bool optional) {
    if (device->pending.first)
        pw_retire_finished(device, false);
    if (block->size > device->limit)
        return PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
    if (pw_size_class(block) == PAGEWEAVE_LARGE)
        return pw_may_last(device, block) && pw_lasting_place(device, block)
                   ? PAGEWEAVE_OK
                   : place_in_heap(device, block, optional);
    return pw_slabs_take(device, block, pw_slab_kind_for(device, block))
               ? PAGEWEAVE_OK
               : place_without_slab(device, block, optional);
}
