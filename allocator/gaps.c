#include "allocator/gaps.h"

#include "allocator/heap.h"
#include "allocator/pages.h"

/* A page of addresses that is taken for good keeps the ranges of two zones from merging. */
void pw_gaps_divide(pw_device *device, size_t side_pages) {
    pw_range *rest = device->heap;
    for (size_t zone = 1; side_pages && zone < PW_ZONES; zone++) {
        pw_range *divider =
            pw_holes_carve(&device->ranges, rest, pw_page_address(device, zone * side_pages - 1),
                           device->page_size);
        divider->vacant = true;
        rest = divider->after;
        device->zone_starts[zone] = rest->start;
    }
}

static pw_range *gap_from(const pw_device *device, pw_range *gap, pw_zone zone) {
    while (gap && pw_zone_of(device, gap->start) != zone)
        gap = pw_holes_next(gap);
    return gap;
}

/* A zone's gaps, smallest first. */
static pw_range *first_gap(const pw_device *device, pw_zone zone) {
    return gap_from(device, pw_holes_fit(&device->gaps, 0), zone);
}

static pw_range *next_gap(const pw_device *device, const pw_range *gap) {
    return gap_from(device, pw_holes_next(gap), pw_zone_of(device, gap->start));
}

/* The pages of a gap that lie below `end`. */
static pw_run gap_pages(const pw_device *device, const pw_range *gap, uintptr_t end) {
    pw_run pages = pw_whole_pages(device, gap->start, pw_range_end(gap));
    pages.count = pw_min(pages.count, pw_pages_for(device, end - gap->start));
    return pages;
}

/* Turns the populated start of a gap into a hole, and returns the merged hole. */
static pw_range *open_pages(pw_device *device, pw_stream *stream, pw_range *gap, size_t count) {
    pw_range *fresh = pw_holes_carve(&device->ranges, gap, gap->start, count * device->page_size);
    return pw_holes_give(&device->ranges, &stream->holes, fresh, 0);
}

static pw_window window_at(const pw_device *device, const pw_block *block, pw_range *gap) {
    pw_window window = {.first = gap};
    while (pw_is_usable(device, block->stream, window.first->before))
        window.first = window.first->before;
    uintptr_t end = window.first->start + block->size;
    for (const pw_range *range = window.first;
         pw_is_gap(device, range) || pw_is_usable(device, block->stream, range);
         range = range->after) {
        if (pw_is_gap(device, range))
            window.missing_pages += gap_pages(device, range, end).count;
        if (pw_range_end(range) >= end)
            return window;
    }
    return (pw_window){.missing_pages = SIZE_MAX};
}

pw_window pw_gaps_cheapest_window(const pw_device *device, const pw_block *block, pw_zone zone) {
    pw_window best = {.missing_pages = SIZE_MAX};
    for (pw_range *gap = first_gap(device, zone); gap; gap = next_gap(device, gap)) {
        pw_window window = window_at(device, block, gap);
        if (window.missing_pages < best.missing_pages)
            best = window;
    }
    return best;
}

pageweave_status pw_gaps_fill_window(pw_device *device, pw_block *block, pw_window window,
                                     size_t keep_free) {
    if (!window.first)
        return PW_HEAP_IS_FULL();
    PW_TRY(pw_room_for(device, window.missing_pages * device->page_size, keep_free));
    if (!pw_ranges_reserve(&device->ranges, 4))
        return PW_NO_METADATA();
    uintptr_t start = window.first->start + window.skip, end = start + block->size;

    pageweave_status status = PAGEWEAVE_OK;
    pw_range *range = window.first;
    for (; range && range->start < end && status == PAGEWEAVE_OK; range = range->after)
        if (pw_is_gap(device, range))
            status = pw_pages_populate(device, gap_pages(device, range, end));

    for (range = window.first; range && range->start < end; range = range->after) {
        if (!pw_is_gap(device, range))
            continue;
        pw_run pages = gap_pages(device, range, end);
        if (status == PAGEWEAVE_OK)
            range = open_pages(device, block->stream, range, pages.count);
        else
            pw_pages_drop(device, pages);
    }
    PW_TRY(status);
    /* Nothing usable precedes the window, so merging has kept its first record. */
    block->address = start;
    pw_heap_claim(device, block, window.first, start, block->size);
    return PAGEWEAVE_OK;
}

/* The next pages of a growth that has `left` to go. Small gaps fill first, so the top is last. */
static pw_run take_share(const pw_device *device, const pw_range *gap, size_t *left) {
    pw_run pages = gap_pages(device, gap, gap->start + *left * device->page_size);
    *left -= pages.count;
    return pages;
}

pageweave_status pw_gaps_fill(pw_device *device, pw_stream *stream, size_t pages,
                              size_t keep_free) {
    PW_TRY(pw_room_for(device, pages * device->page_size, keep_free));
    size_t room = 0;
    for (const pw_range *gap = first_gap(device, PW_MAIN_ZONE); gap; gap = next_gap(device, gap))
        room += gap->size;
    if (pages * device->page_size > room)
        return PW_HEAP_IS_FULL();
    if (!pw_ranges_reserve(&device->ranges, 2))
        return PW_NO_METADATA();

    pageweave_status status = PAGEWEAVE_OK;
    size_t left = pages;
    for (const pw_range *gap = first_gap(device, PW_MAIN_ZONE); left && status == PAGEWEAVE_OK;
         gap = next_gap(device, gap))
        status = pw_pages_populate(device, take_share(device, gap, &left));

    left = pages;
    for (pw_range *gap = first_gap(device, PW_MAIN_ZONE), *next = NULL; left; gap = next) {
        next = next_gap(device, gap);
        pw_run share = take_share(device, gap, &left);
        if (status == PAGEWEAVE_OK)
            open_pages(device, stream, gap, share.count);
        else
            pw_pages_drop(device, share);
    }
    return status;
}
