#include "allocator/trim.h"

#include "allocator/mappings.h"
#include "allocator/pages.h"
#include "allocator/retire.h"
#include "allocator/segments.h"
#include "allocator/slabs.h"
#include "allocator/streams.h"

/* In frees. A training step makes some thousands. */
enum { LONGEST_TRIM_INTERVAL = 1 << 13 };

/* Another thread may have freed more during the wait; those holes have later epochs. */
static bool is_idle(const pw_device *device, const pw_range *range) {
    return range->holes && range->holes != &device->gaps && range->epoch <= device->settled;
}

static pageweave_status trim_segments(pw_device *device, size_t target) {
    for (pw_segment **link = &device->segments; *link && pw_reserved(device) > target;) {
        if (pw_range_fills_span((*link)->first) && is_idle(device, (*link)->first))
            PW_TRY(pw_segment_drop(device, link));
        else
            link = &(*link)->next;
    }
    return PAGEWEAVE_OK;
}

static void mark_leaving(pw_device *device, pw_run run, bool leaving) {
    for (size_t page = run.first; page < run.first + run.count; page++)
        device->pages[page].marked = leaving;
}

static void choose_leaving(pw_device *device, size_t wanted) {
    pw_range *range = device->heap;
    while (range->after)
        range = range->after;
    device->free_run_count = 0;
    for (; range && wanted; range = range->before) {
        pw_run run = pw_whole_pages(device, range->start, pw_range_end(range));
        if (!is_idle(device, range) || !run.count)
            continue;
        size_t count = pw_min(run.count, wanted);
        run = (pw_run){run.first + run.count - count, count};
        wanted -= count;
        mark_leaving(device, run, true);
        device->free_runs[device->free_run_count++] = (pw_free_run){run, range};
    }
}

static void drop_stranded(pw_device *device) {
    device->stranded_pages = false;
    for (const pw_range *gap = pw_holes_fit(&device->gaps, 0); gap; gap = pw_holes_next(gap))
        pw_pages_drop(device, pw_whole_pages(device, gap->start, pw_range_end(gap)));
}

static pageweave_status trim_heap(pw_device *device, size_t target) {
    if (device->stranded_pages)
        drop_stranded(device);
    choose_leaving(device, pw_pages_for(device, pw_saturating_sub(pw_reserved(device), target)));
    pageweave_status status = pw_ranges_reserve(&device->ranges, 2 * device->free_run_count)
                                  ? pw_mappings_drop_marked(device)
                                  : PW_NO_METADATA();
    bool refused = status != PAGEWEAVE_OK;
    for (size_t i = 0; i < device->free_run_count; i++) {
        pw_free_run run = device->free_runs[i];
        mark_leaving(device, run.pages, false);
        /* What cannot be unmapped stays a hole, and so in use. */
        size_t wanted = run.pages.count;
        run.pages = refused ? (pw_run){0} : pw_pages_unmap(device, run.pages);
        refused = run.pages.count < wanted;
        if (!run.pages.count)
            continue;
        pw_range *range =
            pw_holes_carve(&device->ranges, run.from, pw_page_address(device, run.pages.first),
                           run.pages.count * device->page_size);
        pw_holes_give(&device->ranges, &device->gaps, range, 0);
        pw_pages_drop(device, run.pages);
    }
    if (status == PAGEWEAVE_OUT_OF_HOST_MEMORY)
        return status;
    if (refused || device->stranded_pages)
        PW_SAY_ONCE("the driver would not take back some pages (%s), so they stay reserved",
                    pageweave_last_error());
    return PAGEWEAVE_OK;
}

static pageweave_status trim_settled(pw_device *device, size_t target) {
    pw_retire_finished(device, true);
    pw_retire_from_homes(device);
    pw_slabs_close_empty(device, false);
    /* Holes of different owners do not merge, which could hide a free page. */
    if (device->common.bytes || (device->streams && device->streams->next))
        pw_streams_share(device, NULL);
    return device->heap ? trim_heap(device, target) : PAGEWEAVE_OK;
}

pageweave_status pw_trim(pw_device *device, size_t target) {
    PW_TRY(pw_streams_synchronize(device));
    PW_TRY(trim_settled(device, target));
    return trim_segments(device, target);
}

PW_OFF_PATH void pw_trim_for_headroom(pw_device *device, bool may_wait) {
    /* A job whose peak needs the headroom takes it again each step. Wait until it is well past
     * that peak, and less and less often, or it would pay a synchronisation at every layer. */
    size_t comfortable = pw_saturating_sub(device->ceiling, device->headroom);
    if (pw_active(device) > comfortable || device->clock < device->next_trim ||
        pw_context_enter(device->context) != PAGEWEAVE_OK)
        return;
    /* The driver itself waits for the GPU before it frees a segment. */
    if (may_wait || (!device->segments && pw_streams_settle(device))) {
        device->next_trim = device->clock + device->trim_interval;
        device->trim_interval = pw_min(2 * device->trim_interval + 1, LONGEST_TRIM_INTERVAL);
        /* Asking for no room brings the ceiling up to date. */
        if (pw_room_for(device, 0, device->headroom) == PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
            (may_wait ? pw_trim : trim_settled)(device, device->ceiling);
    }
    pw_context_leave();
}
