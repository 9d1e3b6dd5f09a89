#pragma once

#include "allocator/types.h"

/* Allocates from the card alone. Running out of it sets no last error: the caller decides what
 * else to try and what to say. */
pageweave_status pw_block_allocate(pw_device *device, size_t size, CUstream stream, bool permanent,
                                   void **pointer);
