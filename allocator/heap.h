/* Finding room among the heap's holes. A stream may use its own holes and common ones. */
#pragma once

#include "allocator/types.h"

static inline bool pw_is_usable(const pw_device *device, const pw_stream *stream,
                                const pw_range *range) {
    return range && (range->holes == &stream->holes || range->holes == &device->common);
}

static inline bool pw_is_gap(const pw_device *device, const pw_range *range) {
    return range && range->holes == &device->gaps;
}

/* Whether the heap's last gap follows it. */
static inline bool pw_is_top_hole(const pw_device *device, const pw_range *hole) {
    return hole && pw_is_gap(device, hole->after) && !hole->after->after;
}

static inline size_t pw_usable_bytes(const pw_device *device, const pw_stream *stream) {
    return stream->holes.bytes + device->common.bytes;
}

/* Places the block in the best-fitting hole. No driver call and no per-page work. */
bool pw_heap_take(pw_device *device, pw_block *block);

/* Adjacent bytes that a stream may use, and the range that holds the first of them. */
typedef struct {
    uintptr_t start, end;
    pw_range *from; /* NULL if there are none */
} pw_free_bytes;

/* The first of them between two addresses. Those with no hole as long as a page may be missed. */
pw_free_bytes pw_heap_free_bytes(pw_device *device, const pw_stream *stream, uintptr_t start,
                                 uintptr_t end);

/* Lists the stream's whole free pages in device->free_runs, and returns how many there are. */
size_t pw_heap_survey(pw_device *device, const pw_stream *stream);

/* Makes free bytes at or after `from` one more piece of the block. Needs two records reserved. */
void pw_heap_claim(pw_device *device, pw_block *block, pw_range *from, uintptr_t start,
                   size_t size);

/* Returns the pieces of a freed block, and its mapping. */
void pw_heap_give(pw_device *device, const pw_block *block);
