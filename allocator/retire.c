#include "allocator/retire.h"

#include "allocator/mappings.h"

static void return_to_heap(pw_device *device, const pw_block *block) {
    for (pw_range *piece = block->pieces, *next = NULL; piece; piece = next) {
        next = piece->next_piece;
        bool vacant = piece->vacant;
        piece->vacant = false;
        /* The driver may have refused to take some page of it back. */
        device->stranded_pages |= vacant;
        pw_holes_give(&device->ranges, vacant ? &device->gaps : &block->stream->holes, piece,
                      block->epoch);
    }
    free(block->vacated_pages);
    if (block->mapping)
        pw_mapping_leave(device, block);
}

static void return_to_slab(pw_device *device, const pw_block *block) {
    pw_block *slab = block->pieces->span;
    pw_range *hole =
        pw_holes_give(&device->ranges, &block->stream->slab_holes, block->pieces, block->epoch);
    if (!pw_range_fills_span(hole))
        return;
    slab->epoch = hole->epoch;
    pw_span_close(&device->ranges, hole);
    pw_count_down(&device->stats.held_bytes[PAGEWEAVE_SMALL], slab->size);
    pw_count_up(&device->stats.held_bytes[PAGEWEAVE_LARGE], slab->size);
    return_to_heap(device, slab);
    pw_free_list_put(&device->blocks, slab);
}

void pw_retire(pw_device *device, pw_block *block) {
    if (block->pieces->span)
        return_to_slab(device, block);
    else
        return_to_heap(device, block);
    pw_class_down(device->stats.active_blocks, pw_size_class(block), 1);
    pw_class_down(device->stats.active_bytes, pw_size_class(block), pw_backed_size(block));
    block->stream->references--;
    pw_free_list_put(&device->blocks, block);
}

static void retire_queued(void *device, pw_uses *uses) { pw_retire(device, (pw_block *)uses); }

void pw_retire_finished(pw_device *device, bool thorough) {
    pw_pending_reap(&device->pending, thorough ? SIZE_MAX : 0, retire_queued, device);
}
