/* Finds the large holes of one span by address, in a time that does not depend on their number.
 *
 * The span is cut into cells, and a hole at least a cell long is noted in the cell where it starts.
 * Nothing is done when a hole goes: a search drops the notes that it finds stale. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct pw_range pw_range;

typedef struct {
    uintptr_t base;
    size_t cells; /* 0 until it is placed */
    unsigned cell_bits;
    pw_range **holes;
    uint64_t *noted; /* a bit for each cell */
} pw_directory;

/* Makes room for a span of up to `size`. Every hole of `least` bytes or more will be found. */
bool pw_directory_open(pw_directory *directory, size_t size, size_t least);
void pw_directory_close(pw_directory *directory);

static inline void pw_directory_place(pw_directory *directory, uintptr_t base, size_t size) {
    directory->base = base;
    directory->cells = ((size - 1) >> directory->cell_bits) + 1;
}

static inline void pw_directory_note(pw_directory *directory, pw_range *hole, uintptr_t start,
                                     size_t size) {
    size_t cell = (start - directory->base) >> directory->cell_bits;
    if (size >> directory->cell_bits && cell < directory->cells) {
        directory->holes[cell] = hole;
        directory->noted[cell / 64] |= (uint64_t)1 << cell % 64;
    }
}

/* The lowest large hole that overlaps these addresses of the span, or NULL. */
pw_range *pw_directory_find(pw_directory *directory, uintptr_t start, uintptr_t end);
