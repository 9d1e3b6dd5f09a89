/* Placement as plain arithmetic.
 *
 * A span is a stretch of addresses tiled by ranges. A free range is a hole, and sits in one
 * pw_holes, ordered by size and then address. Adjacent holes of one pw_holes always merge.
 * A span's first pw_range record stays its first for as long as the span lives. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "allocator/base/free_list.h"
#include "allocator/base/report.h"
#include "allocator/base/tree.h"

typedef struct pw_range {
    union {
        pw_node node; /* while a hole. Its key and its tie are the two below */
        struct {
            size_t size;
            uintptr_t start;
        };
    };
    uint32_t bin;
    bool vacant;                     /* taken, but with no pages behind it */
    struct pw_holes *holes;          /* NULL while taken */
    struct pw_range *before, *after; /* NULL at the span's ends */
    uint64_t epoch;                  /* the latest free that went into this hole */
    void *span;                      /* whoever owns the span */
    struct pw_range *next_piece;     /* while taken: more of the same block */
} pw_range;

/* A span cut into cells. A hole at least a cell long is noted in the cell where it starts. Nothing
 * is done when a hole goes: a search drops the notes that it finds stale. */
typedef struct {
    uintptr_t base;
    size_t cells; /* 0 until it is placed */
    unsigned cell_bits;
    pw_range **holes;
    uint64_t *noted; /* a bit for each cell */
} pw_directory;

/* Sizes within a sixteenth of each other share a bin, so most trees hold a hole or two. */
enum { PW_BINS = 640, PW_BIN_WORDS = PW_BINS / 64 };

typedef struct pw_holes {
    uint64_t filled[PW_BIN_WORDS];
    pw_node *roots[PW_BINS];
    size_t bytes;
    pw_directory *directory; /* where its large holes are noted, or NULL */
} pw_holes;

static inline uintptr_t pw_range_end(const pw_range *range) { return range->start + range->size; }

static inline bool pw_range_fills_span(const pw_range *range) {
    return !range->before && !range->after;
}

/* A new span takes one record, and a carve up to two. */
static inline bool pw_ranges_reserve(pw_free_list *records, size_t count) {
    return pw_free_list_reserve(records, count, sizeof(pw_range));
}

/* Starts a span as a single hole. */
pw_range *pw_span_open(pw_free_list *records, pw_holes *holes, uintptr_t start, size_t size,
                       void *span);
/* Ends a span that is a single hole. */
void pw_span_close(pw_free_list *records, pw_range *hole);

/* The smallest hole of at least `size`, the lowest among equals; or NULL. */
pw_range *pw_holes_fit(const pw_holes *holes, size_t size);
pw_range *pw_holes_next(const pw_range *hole);
pw_range *pw_holes_largest(const pw_holes *holes);

/* Takes part of a hole. The hole's record stays at the hole's first address. */
pw_range *pw_holes_carve(pw_free_list *records, pw_range *hole, uintptr_t start, size_t size);

/* Takes `size` bytes from holes that hold enough, as a chain of pieces. It takes the best fit, or
 * else the largest hole, so that the pieces are few. Only the last piece splits a hole, which takes
 * one record. */
pw_range *pw_holes_carve_pieces(pw_free_list *records, pw_holes *holes, size_t size);

/* For ranges that are in no pw_holes. The first leaves `size` bytes, returns the rest, and takes a
 * record. The second adds the next range to this one. */
pw_range *pw_range_split(pw_free_list *records, pw_range *range, size_t size);
void pw_range_absorb_next(pw_free_list *records, pw_range *range);

/* Makes a taken range, or a hole from elsewhere, a hole here. Returns the merged hole. */
pw_range *pw_holes_give(pw_free_list *records, pw_holes *holes, pw_range *range, uint64_t epoch);

/* Checks tiling and merging, and adds the bytes that are taken to `taken`. */
pageweave_status pw_span_validate(const pw_range *first, size_t size, size_t *taken);
pageweave_status pw_holes_validate(const pw_holes *holes);
