/* Growing the heap: putting pages behind its gaps. */
#pragma once

#include "allocator/types.h"

#define PW_HEAP_IS_FULL() PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "the heap has no addresses left")

/* Cuts a new heap into zones, with this many pages in each but the main one. Needs two range
 * records reserved for each. */
void pw_gaps_divide(pw_device *device, size_t side_pages);

/* Adjacent holes and gaps that would hold a block once `missing_pages` were added. */
typedef struct {
    pw_range *first; /* NULL if there is no such place */
    size_t missing_pages;
    size_t skip; /* bytes to leave free before the block, if the same pages still hold it */
} pw_window;

pw_window pw_gaps_cheapest_window(const pw_device *device, const pw_block *block, pw_zone zone);
pageweave_status pw_gaps_fill_window(pw_device *device, pw_block *block, pw_window window,
                                     size_t keep_free);

/* Adds pages for the stream wherever the main zone has gaps: all of them, or none. */
pageweave_status pw_gaps_fill(pw_device *device, pw_stream *stream, size_t pages, size_t keep_free);
