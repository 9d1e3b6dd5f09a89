/* Plain driver allocations, for a GPU without virtual memory management. */
#pragma once

#include "allocator/types.h"

/* Gives the block's stream a hole that the block fits in, and leaves a record to carve it with. */
pageweave_status pw_segments_grow(pw_device *device, const pw_block *block, size_t keep_free);

/* Gives back a segment that is one hole. */
pageweave_status pw_segment_drop(pw_device *device, pw_segment **link);
