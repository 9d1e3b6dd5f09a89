/* Blocks that keep their addresses while their pages go, so that a stale pointer faults and never
 * finds another block's bytes. Only a block's owner calls these, and holds no lock. */
#pragma once

#include "allocator/types.h"

typedef struct {
    uintptr_t start;
    size_t size;
} pw_stretch;

/* What vacating would unmap: all but the ends that share a page with neighbours. May be empty. */
pw_stretch pw_block_vacancy(const void *pointer);

/* Needs the context entered, and the device done with the block. Even after a failure the stretch
 * has lost its data, and the block must be refilled before its next use. */
pageweave_status pw_block_vacate(const void *pointer);

/* Puts new pages behind it, outside headroom. Needs the context entered. */
pageweave_status pw_block_refill(const void *pointer);

/* As pw_place, on whole pages that no other block shares. Needs the device's lock. */
pageweave_status pw_place_on_own_pages(pw_device *device, pw_block *block, bool optional);
