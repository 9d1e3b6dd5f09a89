/* Keeping small blocks that may live long out of the way of large ones.
 *
 * One such block, left where a step's temporaries were, splits the free memory for good. Each
 * length of input then has a layout of its own, and needs mappings of its own. */
#pragma once

#include "allocator/types.h"

/* As large as cuBLAS's workspace gets. A thread makes that in the middle of its first step. */
#define PW_LASTING_LIMIT (32 * PW_MIB)

static inline size_t pw_size_bit(const pw_block *block) {
    return (block->size * 0x9E3779B97F4A7C15ULL >> 32) % PW_SIZE_BITS;
}

static inline bool pw_size_was_freed(const pw_device *device, const pw_block *block) {
    return device->freed_sizes[pw_size_bit(block) / 64] >> pw_size_bit(block) % 64 & 1;
}

/* Written only when it changes, since threads share it. */
static inline void pw_note_freed_size(pw_device *device, const pw_block *block) {
    if (!pw_size_was_freed(device, block))
        device->freed_sizes[pw_size_bit(block) / 64] |= (uint64_t)1 << pw_size_bit(block) % 64;
}

/* A guess for a block too large for a slab: temporaries come in sizes that have been freed before.
 */
static inline bool pw_may_last(const pw_device *device, const pw_block *block) {
    return !pw_size_was_freed(device, block) && block->size <= PW_LASTING_LIMIT;
}

/* Places the block in the lasting zone, if that is worth its pages. Enters the context itself. */
bool pw_lasting_place(pw_device *device, pw_block *block);
