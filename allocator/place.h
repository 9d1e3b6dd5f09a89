/* The way of an allocation: what is tried, and in which order. */
#pragma once

#include "allocator/types.h"

/* Gives the block an address. Enters the context only on a miss, and may release the lock
 * while it waits. Running out of GPU memory sets no last error. An `optional` block may not
 * eat into headroom. */
pageweave_status pw_place(pw_device *device, pw_block *block, bool optional);
