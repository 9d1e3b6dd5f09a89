#include "allocator/base/directory.h"

bool pw_directory_open(pw_directory *directory, size_t size, size_t least) {
    unsigned bits = 63 - (unsigned)__builtin_clzll(least);
    size_t cells = (size >> bits) + 1;
    *directory = (pw_directory){.cell_bits = bits,
                                .holes = calloc(cells, sizeof(pw_range *)),
                                .noted = calloc(cells / 64 + 1, sizeof(uint64_t))};
    return directory->holes && directory->noted;
}

void pw_directory_close(pw_directory *directory) {
    free((void *)directory->holes);
    free(directory->noted);
}

static size_t cell_of(const pw_directory *directory, uintptr_t address) {
    return (address - directory->base) >> directory->cell_bits;
}

/* Records are recycled but never freed, so a stale note can be read. */
static pw_range *hole_noted_in(pw_directory *directory, size_t cell) {
    pw_range *hole = directory->holes[cell];
    if (hole->holes && hole->holes->directory == directory &&
        cell_of(directory, hole->start) == cell && hole->size >> directory->cell_bits)
        return hole;
    directory->noted[cell / 64] &= ~((uint64_t)1 << cell % 64);
    return NULL;
}

static pw_range *last_before(pw_directory *directory, size_t end) {
    pw_range *hole = NULL;
    while (!hole && end) {
        uint64_t below = directory->noted[(end - 1) / 64] << (63 - (end - 1) % 64);
        end = below ? end - 1 - (size_t)__builtin_clzll(below) : (end - 1) / 64 * 64;
        hole = below ? hole_noted_in(directory, end) : NULL;
    }
    return hole;
}

pw_range *pw_directory_find(pw_directory *directory, uintptr_t start, uintptr_t end) {
    if (start >= end)
        return NULL;
    size_t cell = cell_of(directory, start), last = cell_of(directory, end - 1);
    pw_range *hole = last_before(directory, cell + 1);
    if (hole && hole->start > start)
        hole = last_before(directory, cell);
    while (!hole || pw_range_end(hole) <= start) {
        if (cell > last)
            return NULL;
        uint64_t above = directory->noted[cell / 64] >> cell % 64;
        cell = above ? cell + (size_t)__builtin_ctzll(above) : cell | 63;
        hole = above ? hole_noted_in(directory, cell) : NULL;
        cell++;
    }
    return hole->start < end ? hole : NULL;
}
