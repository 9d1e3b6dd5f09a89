#include "allocator/heap.h"

#include "allocator/pages.h"

static bool is_usable(const pw_device *device, const pw_stream *stream, const pw_range *range) {
    return range && (range->holes == &stream->holes || range->holes == &device->common);
}

static bool is_gap(const pw_device *device, const pw_range *range) {
    return range && range->holes == &device->gaps;
}

/* The hole at the top comes last, because growth can extend that one. */
static pw_range *best_fit(const pw_device *device, const pw_holes *holes, size_t size) {
    pw_range *hole = pw_holes_fit(holes, size);
    if (hole && is_gap(device, hole->after) && !hole->after->after) {
        pw_range *other = pw_holes_next(hole);
        return other ? other : hole;
    }
    return hole;
}

bool pw_heap_take(pw_device *device, pw_block *block) {
    pw_range *hole = best_fit(device, &block->stream->holes, block->size);
    if (!hole)
        hole = best_fit(device, &device->common, block->size);
    if (!hole)
        return false;
    block->address = hole->start;
    block->pieces = pw_holes_carve(&device->ranges, hole, hole->start, block->size);
    return true;
}

static int by_address(const void *a, const void *b) {
    size_t left = ((const pw_free_run *)a)->pages.first;
    size_t right = ((const pw_free_run *)b)->pages.first;
    return (left > right) - (left < right);
}

/* A stretch of usable holes is listed by the first of them that is a page long. */
static size_t list_stretch(pw_device *device, const pw_stream *stream, pw_range *hole) {
    pw_range *first = hole, *last = hole;
    while (is_usable(device, stream, first->before)) {
        first = first->before;
        if (first->size >= device->page_size)
            return 0;
    }
    while (is_usable(device, stream, last->after))
        last = last->after;
    pw_run pages = pw_whole_pages(device, first->start, pw_range_end(last));
    if (pages.count)
        device->free_runs[device->free_run_count++] = (pw_free_run){pages, first};
    return pages.count;
}

size_t pw_heap_survey(pw_device *device, const pw_stream *stream) {
    const pw_holes *sources[] = {&stream->holes, &device->common};
    size_t pages = 0;
    device->free_run_count = 0;
    for (size_t i = 0; i < 2; i++)
        for (pw_range *hole = pw_holes_fit(sources[i], device->page_size); hole;
             hole = pw_holes_next(hole))
            pages += list_stretch(device, stream, hole);
    qsort(device->free_runs, device->free_run_count, sizeof *device->free_runs, by_address);
    return pages;
}

void pw_heap_claim(pw_device *device, pw_block *block, pw_range *from, uintptr_t start,
                   size_t size) {
    while (pw_range_end(from) <= start)
        from = from->after;
    for (uintptr_t end = start + size; start < end;) {
        size_t length = pw_min(end, pw_range_end(from)) - start;
        pw_range *piece = pw_holes_carve(&device->ranges, from, start, length);
        piece->next_piece = block->pieces;
        block->pieces = piece;
        start += length;
        from = piece->after;
    }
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
    pw_window window = {gap, 0};
    while (is_usable(device, block->stream, window.first->before))
        window.first = window.first->before;
    uintptr_t end = window.first->start + block->size;
    for (const pw_range *range = window.first;
         is_gap(device, range) || is_usable(device, block->stream, range); range = range->after) {
        if (is_gap(device, range))
            window.missing_pages += gap_pages(device, range, end).count;
        if (pw_range_end(range) >= end)
            return window;
    }
    return (pw_window){NULL, SIZE_MAX};
}

pw_window pw_heap_cheapest_window(const pw_device *device, const pw_block *block) {
    pw_window best = {NULL, SIZE_MAX};
    for (pw_range *gap = pw_holes_fit(&device->gaps, 0); gap; gap = pw_holes_next(gap)) {
        pw_window window = window_at(device, block, gap);
        if (window.missing_pages < best.missing_pages)
            best = window;
    }
    return best;
}

pageweave_status pw_heap_fill_window(pw_device *device, pw_block *block, pw_window window,
                                     size_t keep_free) {
    PW_TRY(pw_room_for(device, window.missing_pages * device->page_size, keep_free));
    if (!pw_ranges_reserve(&device->ranges, 3))
        return PW_NO_METADATA();
    uintptr_t start = window.first->start, end = start + block->size;

    pageweave_status status = PAGEWEAVE_OK;
    pw_range *range = window.first;
    for (; range && range->start < end && status == PAGEWEAVE_OK; range = range->after)
        if (is_gap(device, range))
            status = pw_pages_populate(device, gap_pages(device, range, end));

    for (range = window.first; range && range->start < end; range = range->after) {
        if (!is_gap(device, range))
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

pageweave_status pw_heap_grow(pw_device *device, pw_stream *stream, size_t pages,
                              size_t keep_free) {
    PW_TRY(pw_room_for(device, pages * device->page_size, keep_free));
    if (pages * device->page_size > device->gaps.bytes)
        return PW_HEAP_IS_FULL();
    if (!pw_ranges_reserve(&device->ranges, 2))
        return PW_NO_METADATA();

    pageweave_status status = PAGEWEAVE_OK;
    size_t left = pages;
    for (const pw_range *gap = pw_holes_fit(&device->gaps, 0); left && status == PAGEWEAVE_OK;
         gap = pw_holes_next(gap))
        status = pw_pages_populate(device, take_share(device, gap, &left));

    left = pages;
    for (pw_range *gap = pw_holes_fit(&device->gaps, 0), *next = NULL; left; gap = next) {
        next = pw_holes_next(gap);
        pw_run share = take_share(device, gap, &left);
        if (status == PAGEWEAVE_OK)
            open_pages(device, stream, gap, share.count);
        else
            pw_pages_drop(device, share);
    }
    return status;
}
