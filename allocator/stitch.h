#pragma once

#include "allocator/types.h"

/* Gives the block a new or a refitted mapping. The last survey must have found enough pages. With
 * margins the mapping is a new one, laid out so that it still serves when the holes shift. */
pageweave_status pw_stitch(pw_device *device, pw_block *block, bool with_margins);
