#include "allocator/slabs.h"

#include "allocator/heap.h"

static void carve(pw_device *device, pw_range *hole, pw_block *block) {
    block->address = hole->start;
    block->pieces = pw_holes_carve(&device->ranges, hole, hole->start, block->size);
}

bool pw_slabs_take(pw_device *device, pw_block *block, pw_slab_kind kind) {
    pw_range *hole = pw_holes_fit(&block->stream->slab_holes[kind], block->size);
    if (!hole || !pw_ranges_reserve(&device->ranges, 1))
        return false;
    carve(device, hole, block);
    return true;
}

void pw_slab_open(pw_device *device, pw_block *slab, pw_block *block) {
    block->stream->slab_counts[slab->slab_kind]++;
    pw_holes *holes = &block->stream->slab_holes[slab->slab_kind];
    carve(device, pw_span_open(&device->ranges, holes, slab->address, slab->size, slab), block);
    pw_count_down(&device->stats.held_bytes[PAGEWEAVE_LARGE], slab->size);
    pw_count_up(&device->stats.held_bytes[PAGEWEAVE_SMALL], slab->size);
}

PW_OFF_PATH static void close_slab(pw_device *device, pw_range *hole) {
    pw_block *slab = hole->span;
    slab->epoch = hole->epoch;
    slab->stream->slab_counts[slab->slab_kind]--;
    pw_span_close(&device->ranges, hole);
    pw_count_down(&device->stats.held_bytes[PAGEWEAVE_SMALL], slab->size);
    pw_count_up(&device->stats.held_bytes[PAGEWEAVE_LARGE], slab->size);
    pw_heap_give(device, slab);
    pw_free_list_put(&device->blocks, slab);
}

void pw_slabs_give(pw_device *device, const pw_block *block) {
    const pw_block *slab = pw_slab_of(block);
    pw_range *hole = pw_holes_give(&device->ranges, &block->stream->slab_holes[slab->slab_kind],
                                   block->pieces, block->epoch);
    if (pw_range_fills_span(hole) && !slab->stays)
        close_slab(device, hole);
}

bool pw_slabs_close_empty(pw_device *device, bool spares_last) {
    bool any = false;
    for (const pw_stream *stream = device->streams; stream; stream = stream->next) {
        for (pw_slab_kind kind = 0; kind < PW_SLAB_KINDS; kind++) {
            size_t spared = spares_last && kind != PW_COMMON_SLAB;
            pw_range *hole = NULL;
            while (stream->slab_counts[kind] > spared &&
                   (hole = pw_holes_fit(&stream->slab_holes[kind], device->page_size))) {
                close_slab(device, hole);
                any = true;
            }
        }
    }
    return any;
}
