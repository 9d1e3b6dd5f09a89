#include "allocator/slack.h"

#include "allocator/gaps.h"
#include "allocator/heap.h"
#include "allocator/slabs.h"
#include "allocator/stitch.h"

/* Each is the pages needed, divided by this. */
enum {
    /* Every job's slack. A stitch wastes parts of pages, and spoils holes that later blocks would
     * have fitted exactly, so it must save more than that. */
    BASE = 250,
    /* The most for a repeating job's margin, and the saving that earns it one. */
    MARGIN = 25,
    SAVING_FOR_MARGIN = 64,
    /* The most for the lasting zone, and the saving that earns it. */
    LASTING = 32,
    /* What may be stitched on a plateau before it counts as churn. */
    BEFORE_CHURN = 2,
    /* The most that is ever skipped to start blocks on a page. */
    ALIGNMENT = 1000,
};

enum { STITCHED_PER_GROWN = 2, REPLACEMENTS_IN_A_SERIES = 3 };

static size_t saved(const pw_slack *slack) {
    return pw_saturating_sub(slack->in_place, slack->needed);
}

bool pw_relies_on_stitching(const pw_device *device) {
    return device->ability == PW_STITCHING &&
           saved(&device->slack) > device->slack.needed / LASTING;
}

size_t pw_slack_for_lasting(const pw_device *device) {
    const pw_slack *slack = &device->slack;
    size_t allowed = slack->has_margin ? 0 : slack->needed + slack->needed / LASTING;
    /* By what is known already, so that on a full GPU a new slab costs no driver call. */
    size_t room = pw_min(pw_saturating_sub(device->ceiling, pw_reserved(device)),
                         pw_room_under_limit(device));
    return pw_min(pw_saturating_sub(allowed, pw_reserved_pages(device)), room / device->page_size);
}

/* Large blocks of random sizes miss every mapping, so churn earns pages until they fit holes. */
static size_t allowed_pages(const pw_slack *slack) {
    return slack->needed + slack->needed / BASE +
           pw_saturating_sub(slack->stitched, slack->needed / BEFORE_CHURN) / STITCHED_PER_GROWN;
}

/* A block that no longer fits the mapping that it had last time shows a job that repeats, over
 * holes that drift. Its margin costs less than the stitching saves. */
static size_t margin_for(const pw_device *device, const pw_block *block, size_t saving) {
    const pw_slack *slack = &device->slack;
    const pw_mapping *mapping = device->newest_mapping;
    if (saving <= slack->needed / SAVING_FOR_MARGIN)
        return 0;
    while (mapping && (mapping->busy || mapping->tenant_size != block->size))
        mapping = mapping->older;
    return mapping ? pw_min(slack->needed / MARGIN, 2 * saved(slack) / 3) : 0;
}

/* Each version of a growing tensor is made while the last is live. If they take turns in two zones,
 * each extends the hole of the one before last. */
static bool continue_series(pw_device *device, pw_block *block) {
    const pw_block *last = device->growth.newest;
    if (device->growth.replacements < REPLACEMENTS_IN_A_SERIES || block->size <= last->size)
        return false;
    pw_zone zone =
        pw_zone_of(device, last->pieces->start) == PW_SERIES_ZONE ? PW_MAIN_ZONE : PW_SERIES_ZONE;
    pw_window window = pw_gaps_cheapest_window(device, block, zone);
    return pw_gaps_fill_window(device, block, window, device->headroom) == PAGEWEAVE_OK;
}

/* A block of whole pages that starts on one will leave a hole with no part pages, and so will those
 * of its kind that follow it. */
static void align(pw_device *device, const pw_block *block, pw_window *window) {
    pw_slack *slack = &device->slack;
    const pw_range *hole = window->first;
    if (block->size % device->page_size || !pw_is_top_hole(device, hole))
        return;
    size_t skip = hole->size % device->page_size;
    if (slack->skipped_bytes + skip <= slack->needed * device->page_size / ALIGNMENT) {
        slack->skipped_bytes += skip;
        window->skip = skip;
    }
}

static void note_need(pw_slack *slack, size_t needed) {
    slack->needed = pw_max(slack->needed, needed);
    if (slack->needed > slack->plateau + slack->plateau / 100) {
        slack->plateau = slack->needed;
        slack->stitched = 0;
    }
}

static pageweave_status stitch_or_grow(pw_device *device, pw_block *block, size_t keep_free) {
    pw_slack *slack = &device->slack;
    size_t pages = pw_pages_for(device, block->size), reserved = pw_reserved_pages(device);
    size_t free_pages = pw_heap_survey(device, block->stream);
    if (free_pages < pages && pw_slabs_close_empty(device, true)) {
        if (pw_heap_take(device, block))
            return PAGEWEAVE_OK;
        free_pages = pw_heap_survey(device, block->stream);
    }
    size_t shortfall = pw_saturating_sub(pages, free_pages);
    note_need(slack, reserved - free_pages + pages);
    slack->has_margin &= !shortfall;

    pw_window window = pw_gaps_cheapest_window(device, block, PW_MAIN_ZONE);
    align(device, block, &window);
    if (window.missing_pages <= shortfall)
        return pw_gaps_fill_window(device, block, window, keep_free);
    if (continue_series(device, block))
        return PAGEWEAVE_OK;

    size_t in_place = window.first ? window.missing_pages : pages;
    slack->in_place = pw_max(slack->in_place, reserved + in_place);
    size_t margin = margin_for(device, block, in_place - shortfall);
    size_t room = pw_saturating_sub(pw_max(allowed_pages(slack), slack->needed + margin), reserved);
    if (in_place <= room &&
        pw_gaps_fill_window(device, block, window, device->headroom) == PAGEWEAVE_OK)
        return PAGEWEAVE_OK;

    bool widened = margin && room > shortfall + margin / 4 &&
                   pw_gaps_fill(device, block->stream, room, device->headroom) == PAGEWEAVE_OK;
    slack->has_margin |= widened;
    if (shortfall && !widened)
        PW_TRY(pw_gaps_fill(device, block->stream, shortfall, keep_free));
    if (pw_heap_take(device, block))
        return PAGEWEAVE_OK;
    if (shortfall || widened)
        pw_heap_survey(device, block->stream);
    return pw_stitch(device, block, widened);
}

/* A request that fails says nothing of what the job needs. */
pageweave_status pw_stitch_or_grow(pw_device *device, pw_block *block, size_t keep_free) {
    pw_slack before = device->slack;
    pageweave_status status = stitch_or_grow(device, block, keep_free);
    if (status != PAGEWEAVE_OK)
        device->slack = before;
    return status;
}
