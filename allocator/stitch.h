#pragma once

#include "allocator/types.h"

/* Gives the block a mapping of pages from the last survey, which must list enough. It refits a
 * mapping that is nearly right if there is one, and otherwise builds a new one. */
pageweave_status pw_stitch(pw_device *device, pw_block *block);
