#include "allocator/heap.h"

#include "allocator/mappings.h"

/* The hole at the top comes last, because growth can extend that one. */
static pw_range *best_fit(const pw_device *device, const pw_holes *holes, size_t size) {
    pw_range *hole = pw_holes_fit(holes, size);
    if (pw_is_top_hole(device, hole)) {
        pw_range *other = pw_holes_next(hole);
        return other ? other : hole;
    }
    return hole;
}

/* A stream that took common memory block by block would leave it in slivers of two owners, which
 * do not merge. One that took all of it would keep it from the others. */
PW_OFF_PATH static pw_range *adopt_common_hole(pw_device *device, const pw_block *block) {
    enum { LARGEST_BLOCKS_TO_ADOPT = 8 };
    pw_stream *stream = block->stream;
    stream->largest_miss = pw_max(stream->largest_miss, block->size);
    pw_range *hole = best_fit(device, &device->common, block->size);
    if (!hole)
        return NULL;
    size_t size = pw_min(hole->size, LARGEST_BLOCKS_TO_ADOPT * stream->largest_miss);
    return pw_holes_give(&device->ranges, &stream->holes,
                         pw_holes_carve(&device->ranges, hole, hole->start, size), 0);
}

bool pw_heap_take(pw_device *device, pw_block *block) {
    if (!pw_ranges_reserve(&device->ranges, 2))
        return false;
    pw_range *hole = best_fit(device, &block->stream->holes, block->size);
    if (!hole && !(hole = adopt_common_hole(device, block)))
        return false;
    block->address = hole->start;
    block->pieces = pw_holes_carve(&device->ranges, hole, hole->start, block->size);
    return true;
}

pw_free_bytes pw_heap_free_bytes(pw_device *device, const pw_stream *stream, uintptr_t start,
                                 uintptr_t end) {
    pw_range *first = pw_directory_find(&device->directory, start, end);
    while (first && !pw_is_usable(device, stream, first))
        first = pw_directory_find(&device->directory, pw_range_end(first), end);
    if (!first)
        return (pw_free_bytes){0};
    const pw_range *last = first;
    while (first->start > start && pw_is_usable(device, stream, first->before))
        first = first->before;
    while (pw_range_end(last) < end && pw_is_usable(device, stream, last->after))
        last = last->after;
    return (pw_free_bytes){pw_max(start, first->start), pw_min(end, pw_range_end(last)), first};
}

size_t pw_heap_survey(pw_device *device, const pw_stream *stream) {
    size_t pages = 0;
    device->free_run_count = 0;
    pw_free_bytes bytes = {.end = device->heap->start};
    uintptr_t end = pw_page_address(device, device->page_count);
    while ((bytes = pw_heap_free_bytes(device, stream, bytes.end, end)).from) {
        pw_run run = pw_whole_pages(device, bytes.start, bytes.end);
        if (run.count)
            device->free_runs[device->free_run_count++] = (pw_free_run){run, bytes.from};
        pages += run.count;
    }
    return pages;
}

void pw_heap_claim(pw_device *device, pw_block *block, pw_range *from, uintptr_t start,
                   size_t size) {
    while (pw_range_end(from) <= start)
        from = from->after;
    pw_range *piece =
        pw_holes_carve(&device->ranges, from, start, pw_min(size, pw_range_end(from) - start));
    while (piece->size < size) {
        from = piece->after;
        pw_holes_carve(&device->ranges, from, from->start, pw_min(size - piece->size, from->size));
        pw_range_absorb_next(&device->ranges, piece);
    }
    piece->next_piece = block->pieces;
    block->pieces = piece;
}

void pw_heap_give(pw_device *device, const pw_block *block) {
    for (pw_range *piece = block->pieces, *next = NULL; piece; piece = next) {
        next = piece->next_piece;
        bool vacant = piece->vacant;
        piece->vacant = false;
        /* The driver may have refused to take some page of it back. */
        device->stranded_pages |= vacant;
        pw_holes_give(&device->ranges, vacant ? &device->gaps : &block->stream->holes, piece,
                      block->epoch);
    }
    if (block->mapping)
        pw_mapping_leave(device, block);
}
