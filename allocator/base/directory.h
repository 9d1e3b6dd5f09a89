/* Finds the large holes of one span by address, in a time that does not depend on their number. */
#pragma once

#include "allocator/base/ranges.h"

/* Makes room for a span of up to `size`. Every hole of `least` bytes or more will be found. */
bool pw_directory_open(pw_directory *directory, size_t size, size_t least);
void pw_directory_close(pw_directory *directory);

static inline void pw_directory_place(pw_directory *directory, uintptr_t base, size_t size) {
    directory->base = base;
    directory->cells = ((size - 1) >> directory->cell_bits) + 1;
}

/* The lowest large hole that overlaps these addresses of the span, or NULL. */
pw_range *pw_directory_find(pw_directory *directory, uintptr_t start, uintptr_t end);
