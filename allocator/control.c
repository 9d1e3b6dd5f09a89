/* The public calls that act on a whole GPU. */
#include "allocator/device.h"
#include "allocator/heap.h"
#include "allocator/mappings.h"
#include "allocator/pages.h"
#include "allocator/trim.h"

static pageweave_status enter(pw_device *device) {
    PW_TRY(pw_context_enter(device->context));
    pw_lock(&device->lock);
    return PAGEWEAVE_OK;
}

static pageweave_status leave(pw_device *device, pageweave_status status) {
    pw_unlock(&device->lock);
    pw_context_leave();
    return status;
}

pageweave_status pageweave_empty_cache(void) {
    pw_device *device = NULL;
    for (int ordinal = 0; (device = pw_device_next(&ordinal));) {
        PW_TRY(enter(device));
        PW_TRY(leave(device, pw_trim(device, 0)));
    }
    return PAGEWEAVE_OK;
}

static bool is_backed(const pw_device *device, const pw_range *range) {
    return range && range->holes != &device->gaps && !range->vacant;
}

static pageweave_status grant_everywhere(const pw_device *device) {
    for (size_t at = 0; at < device->imports.capacity; at++) {
        const pw_import *import = device->imports.slots[at].record;
        if (import)
            PW_TRY(pw_grant_access(device, import->address, import->size));
    }
    uintptr_t start = device->heap ? device->heap->start : 0;
    for (const pw_range *range = device->heap; range; range = range->after) {
        if (!is_backed(device, range))
            start = pw_range_end(range);
        else if (!is_backed(device, range->after))
            PW_TRY(pw_grant_access(device, start, pw_range_end(range) - start));
    }
    for (const pw_mapping *mapping = device->newest_mapping; mapping; mapping = mapping->older)
        PW_TRY(pw_mapping_grant_access(device, mapping));
    pw_node *homes = device->homes.by_address;
    for (pw_node *node = pw_tree_first(homes); node; node = pw_tree_next(homes, node)) {
        const pw_home *home = (const pw_home *)node;
        if (home->backing.page.mapped)
            PW_TRY(pw_grant_access(device, home->start, home->size));
    }
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_enable_peer(int device, int peer) {
    pw_device *owner = NULL;
    pw_context *peer_context = NULL;
    PW_TRY(pw_device_get(device, &owner));
    PW_TRY(pw_context_get(peer, &peer_context));
    PW_TRY(enter(owner));
    uint64_t before = owner->peers;
    owner->peers |= (uint64_t)1 << peer;
    /* Segments are covered by the peer access that the caller enables between the contexts. */
    pageweave_status status = owner->peers != before ? grant_everywhere(owner) : PAGEWEAVE_OK;
    if (status != PAGEWEAVE_OK)
        owner->peers = before;
    return leave(owner, status);
}

pageweave_status pageweave_set_memory_fraction(int device, double fraction) {
    if (!(fraction >= 0 && fraction <= 1))
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "memory fraction %g is not between 0 and 1",
                       fraction);
    pw_device *target = NULL;
    PW_TRY(pw_device_get(device, &target));
    pw_lock(&target->lock);
    pw_set_fraction(target, fraction);
    pw_unlock(&target->lock);
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_get_memory_fraction(int device, double *fraction) {
    pw_device *target = pw_device_peek(device);
    if (!target) {
        const pw_options *options = NULL;
        PW_REFUSE_IN_CHILD();
        PW_TRY(pw_options_fix(&options));
        *fraction = options->memory_fraction;
        return PAGEWEAVE_OK;
    }
    pw_lock(&target->lock);
    *fraction = target->fraction;
    pw_unlock(&target->lock);
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_divide_limit(int device, size_t reserved_elsewhere, double *fraction) {
    pw_device *target = NULL;
    PW_TRY(pw_device_get(device, &target));
    pw_lock(&target->lock);
    target->reserved_elsewhere = pw_min(reserved_elsewhere, target->total);
    /* Half a byte more, so that multiplying it out again loses none. */
    *fraction = target->limit == target->total
                    ? 1
                    : ((double)pw_saturating_sub(target->limit, pw_reserved(target)) + 0.5) /
                          (double)target->total;
    pw_unlock(&target->lock);
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_largest_block(int device, size_t *size) {
    pw_device *target = NULL;
    size_t driver_free = 0, total = 0;
    PW_TRY(pw_device_get(device, &target));
    PW_TRY(enter(target));
    pageweave_status status = PW_CALL(memory_info, &driver_free, &total);
    size_t growth = pw_round_down(
        pw_min(pw_saturating_sub(driver_free, target->headroom), pw_room_under_limit(target)),
        target->page_size);
    *size = growth;
    for (const pw_stream *stream = target->streams; stream; stream = stream->next) {
        if (target->ability != PW_SEGMENTS)
            *size = pw_max(*size, growth + pw_heap_survey(target, stream) * target->page_size);
        for (const pw_range *hole = pw_holes_fit(&stream->holes, *size); hole;
             hole = pw_holes_next(hole))
            *size = hole->size;
    }
    return leave(target, status);
}

void pageweave_get_device_stats(int device, pageweave_device_stats *stats, size_t size) {
    pageweave_device_stats copy = {0};
    pw_device *target = pw_device_peek(device);
    if (target) {
        pw_lock(&target->lock);
        copy = target->stats;
        pw_unlock(&target->lock);
    }
    pw_copy_stats(stats, size, &copy, sizeof copy);
}

void pageweave_reset_device_stats(int device, unsigned what) {
    pw_device *target = pw_device_peek(device);
    if (!target)
        return;
    pw_lock(&target->lock);
    pageweave_device_stats *stats = &target->stats;
    pageweave_counter *by_class[] = {stats->blocks,
                                     stats->requested_bytes,
                                     stats->allocated_bytes,
                                     stats->active_blocks,
                                     stats->active_bytes,
                                     stats->held_bytes,
                                     NULL};
    for (size_t i = 0; by_class[i]; i++)
        pw_counters_reset(by_class[i], PAGEWEAVE_CLASSES, what);
    pw_counters_reset(&stats->handles, 1, what);
    pw_counters_reset(&stats->views, 1, what);
    pw_counters_reset(&stats->overflow_blocks, 1, what);
    pw_counters_reset(&stats->overflow_bytes, 1, what);
    pw_counters_reset(&stats->host_page_bytes, 1, what);
    if (what & PAGEWEAVE_RESET_TOTALS) {
        stats->stitched_blocks = stats->map_calls = stats->unmap_calls = 0;
        stats->synchronizations = stats->retries = stats->failures = 0;
    }
    pw_unlock(&target->lock);
}
