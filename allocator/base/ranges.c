#include "allocator/base/ranges.h"

#include "allocator/base/units.h"

static uint32_t bin_of(size_t size) {
    size_t units = size >> 9;
    if (units < 16)
        return (uint32_t)units;
    uint32_t shift = 59 - (uint32_t)__builtin_clzll(units);
    uint32_t bin = 16 * shift + (uint32_t)(units >> shift);
    return bin < PW_BINS ? bin : PW_BINS - 1;
}

static void note(pw_directory *directory, pw_range *hole) {
    size_t cell = (hole->start - directory->base) >> directory->cell_bits;
    if (hole->size >> directory->cell_bits && cell < directory->cells) {
        directory->holes[cell] = hole;
        directory->noted[cell / 64] |= (uint64_t)1 << cell % 64;
    }
}

static void insert(pw_holes *holes, pw_range *range) {
    range->holes = holes;
    range->bin = bin_of(range->size);
    holes->bytes += range->size;
    pw_node **root = &holes->roots[range->bin];
    if (*root) {
        pw_tree_insert(root, &range->node);
    } else {
        pw_tree_plant(root, &range->node);
        holes->filled[range->bin / 64] |= (uint64_t)1 << range->bin % 64;
    }
    if (holes->directory)
        note(holes->directory, range);
}

static void withdraw(pw_range *range) {
    pw_holes *holes = range->holes;
    pw_node **root = &holes->roots[range->bin];
    if (pw_tree_is_alone(*root)) {
        *root = NULL;
        holes->filled[range->bin / 64] &= ~((uint64_t)1 << range->bin % 64);
    } else {
        pw_tree_remove(root, &range->node);
    }
    holes->bytes -= range->size;
    range->holes = NULL;
}

static pw_node *first_above(const pw_holes *holes, uint32_t bin) {
    uint32_t word = bin / 64;
    uint64_t filled = holes->filled[word] & ~(uint64_t)1 << bin % 64;
    while (!filled && ++word < PW_BIN_WORDS)
        filled = holes->filled[word];
    return filled ? pw_tree_first(holes->roots[64 * word + (uint32_t)__builtin_ctzll(filled)])
                  : NULL;
}

static pw_range *first_from(const pw_holes *holes, size_t size, uintptr_t start) {
    uint32_t bin = bin_of(size);
    pw_node *found = pw_tree_from(holes->roots[bin], size, start);
    return (pw_range *)(found ? found : first_above(holes, bin));
}

pw_range *pw_range_split(pw_free_list *records, pw_range *range, size_t size) {
    pw_range *rest = pw_free_list_take(records);
    /* Field by field: clearing the whole record would take as long as all the rest. */
    rest->start = range->start + size;
    rest->size = range->size - size;
    rest->vacant = false;
    rest->holes = NULL;
    rest->before = range;
    rest->after = range->after;
    rest->epoch = range->epoch;
    rest->span = range->span;
    if (rest->after)
        rest->after->before = rest;
    range->after = rest;
    range->size = size;
    return rest;
}

void pw_range_absorb_next(pw_free_list *records, pw_range *range) {
    pw_range *next = range->after;
    range->size += next->size;
    if (next->epoch > range->epoch)
        range->epoch = next->epoch;
    range->after = next->after;
    if (range->after)
        range->after->before = range;
    pw_free_list_put(records, next);
}

pw_range *pw_span_open(pw_free_list *records, pw_holes *holes, uintptr_t start, size_t size,
                       void *span) {
    pw_range *range = pw_free_list_take(records);
    *range = (pw_range){.start = start, .size = size, .span = span};
    insert(holes, range);
    return range;
}

void pw_span_close(pw_free_list *records, pw_range *hole) {
    withdraw(hole);
    pw_free_list_put(records, hole);
}

pw_range *pw_holes_fit(const pw_holes *holes, size_t size) { return first_from(holes, size, 0); }

pw_range *pw_holes_next(const pw_range *hole) {
    return first_from(hole->holes, hole->size, hole->start + 1);
}

pw_range *pw_holes_largest(const pw_holes *holes) {
    size_t bin = PW_BINS - 1;
    while (bin && !holes->roots[bin])
        bin--;
    return (pw_range *)pw_tree_up_to(holes->roots[bin], UINT64_MAX, UINT64_MAX);
}

pw_range *pw_holes_carve(pw_free_list *records, pw_range *hole, uintptr_t start, size_t size) {
    pw_holes *holes = hole->holes;
    pw_range *taken = hole;
    withdraw(hole);
    if (start > hole->start) {
        taken = pw_range_split(records, hole, start - hole->start);
        insert(holes, hole);
    }
    if (taken->size > size)
        insert(holes, pw_range_split(records, taken, size));
    taken->next_piece = NULL;
    return taken;
}

pw_range *pw_holes_carve_pieces(pw_free_list *records, pw_holes *holes, size_t size) {
    pw_range *first = NULL;
    for (pw_range **link = &first; size; link = &(*link)->next_piece) {
        pw_range *hole = pw_holes_fit(holes, size);
        hole = hole ? hole : pw_holes_largest(holes);
        *link = pw_holes_carve(records, hole, hole->start, pw_min(size, hole->size));
        size -= (*link)->size;
    }
    return first;
}

pw_range *pw_holes_give(pw_free_list *records, pw_holes *holes, pw_range *range, uint64_t epoch) {
    if (range->holes)
        withdraw(range);
    range->epoch = epoch;
    if (range->after && range->after->holes == holes) {
        withdraw(range->after);
        pw_range_absorb_next(records, range);
    }
    if (range->before && range->before->holes == holes) {
        range = range->before;
        withdraw(range);
        pw_range_absorb_next(records, range);
    }
    insert(holes, range);
    return range;
}

pageweave_status pw_span_validate(const pw_range *first, size_t size, size_t *taken) {
    size_t tiled = 0;
    PW_VERIFY(!first->before);
    for (const pw_range *range = first; range; range = range->after) {
        PW_VERIFY(range->size > 0 && range->start == first->start + tiled);
        PW_VERIFY(range->span == first->span);
        PW_VERIFY(!range->after || range->after->before == range);
        if (range->holes) {
            PW_VERIFY(first_from(range->holes, range->size, range->start) == range);
            PW_VERIFY(!range->after || range->after->holes != range->holes);
        } else {
            *taken += range->size;
        }
        tiled += range->size;
    }
    PW_VERIFY(tiled == size);
    return PAGEWEAVE_OK;
}

pageweave_status pw_holes_validate(const pw_holes *holes) {
    size_t bytes = 0;
    for (const pw_range *hole = pw_holes_fit(holes, 0); hole; hole = pw_holes_next(hole)) {
        PW_VERIFY(hole->holes == holes);
        bytes += hole->size;
    }
    PW_VERIFY(bytes == holes->bytes);
    return PAGEWEAVE_OK;
}
