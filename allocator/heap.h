/* Finding room in the heap, and growing it. A stream may use its own holes and common ones. */
#pragma once

#include "allocator/types.h"

#define PW_HEAP_IS_FULL() PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "the heap has no addresses left")

/* Places the block in the best-fitting hole. No driver call and no per-page work; needs one
 * range record reserved. */
bool pw_heap_take(pw_device *device, pw_block *block);

/* Lists the stream's whole free pages in device->free_runs, and returns how many there are. */
size_t pw_heap_survey(pw_device *device, const pw_stream *stream);

/* Adds free bytes at or after `from` to the block's pieces. Needs two records reserved. */
void pw_heap_claim(pw_device *device, pw_block *block, pw_range *from, uintptr_t start,
                   size_t size);

/* Adjacent holes and gaps that would hold a block once `missing_pages` were added. */
typedef struct {
    pw_range *first; /* NULL if there is no such place */
    size_t missing_pages;
} pw_window;

pw_window pw_heap_cheapest_window(const pw_device *device, const pw_block *block);
pageweave_status pw_heap_fill_window(pw_device *device, pw_block *block, pw_window window,
                                     size_t keep_free);

/* Adds pages for the stream wherever there are gaps: all of them, or none. */
pageweave_status pw_heap_grow(pw_device *device, pw_stream *stream, size_t pages, size_t keep_free);
