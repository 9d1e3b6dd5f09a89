/* Placing a block in a mapping that exists, with no driver call. */
#pragma once

#include "allocator/types.h"

/* Looks through the idle mappings, newest first, for a stretch whose pages are free. */
bool pw_reuse_mapping(pw_device *device, pw_block *block);

/* The stream must be free to use all the heap bytes behind the block, `offset` into the mapping.
 * Fails only for lack of host memory. */
bool pw_occupy_mapping(pw_device *device, pw_mapping *mapping, size_t offset, pw_block *block);
