/* Small blocks share slabs, so that those that live long do not each hold on to a page. */
#pragma once

#include "allocator/types.h"

static inline pw_slab_kind pw_slab_kind_for(const pw_device *device, const pw_block *block) {
    if (device->options->offload < PAGEWEAVE_OFFLOAD_AUTO ||
        block->requested >= PAGEWEAVE_SMALLEST_MOVED)
        return PW_COMMON_SLAB;
    /* While one slab holds all the tiny blocks, keeping scalars apart would only cost a page. */
    const size_t *counts = block->stream->slab_counts;
    bool are_apart = counts[PW_TINY_SLAB] > 1 || counts[PW_SCALAR_SLAB];
    return are_apart && block->size == PW_ALIGNMENT ? PW_SCALAR_SLAB : PW_TINY_SLAB;
}

/* Places the block in a slab of this kind that exists. */
bool pw_slabs_take(pw_device *device, pw_block *block, pw_slab_kind kind);

/* Starts a slab, which has just been placed, with this block. Needs two range records reserved. */
void pw_slab_open(pw_device *device, pw_block *slab, pw_block *block);

/* An emptied slab goes back to the heap, unless it stays. Those that stay are a page long. */
void pw_slabs_give(pw_device *device, const pw_block *block);

/* Returns whether there were any. A stream's only slab for tiny blocks, or for scalars, can be
 * spared: on a full GPU, the next operator would have to evict something to open it again. */
bool pw_slabs_close_empty(pw_device *device, bool spares_last);
