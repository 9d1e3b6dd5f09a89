#include "allocator/base/ranges.h"

static bool precedes(const pw_range *range, size_t size, uintptr_t start) {
    return range->size != size ? range->size < size : range->start < start;
}

static pw_range **child_towards(pw_range *parent, const pw_range *range) {
    return precedes(parent, range->size, range->start) ? &parent->larger : &parent->smaller;
}

static uint32_t bin_of(size_t size) {
    size_t units = size >> 9;
    if (units < 16)
        return (uint32_t)units;
    uint32_t shift = 59 - (uint32_t)__builtin_clzll(units);
    uint32_t bin = 16 * shift + (uint32_t)(units >> shift);
    return bin < PW_BINS ? bin : PW_BINS - 1;
}

static uint32_t scramble(uint64_t value) {
    value = (value ^ (value >> 29)) * 0x9E3779B97F4A7C15ULL;
    return (uint32_t)(((value ^ (value >> 32)) * 0x9E3779B97F4A7C15ULL) >> 32);
}

static void insert(pw_holes *holes, pw_range *range) {
    range->holes = holes;
    range->priority = scramble(range->start);
    range->bin = bin_of(range->size);
    holes->bytes += range->size;
    holes->filled[range->bin / 64] |= (uint64_t)1 << range->bin % 64;

    pw_range **link = &holes->roots[range->bin];
    while (*link && (*link)->priority > range->priority)
        link = child_towards(*link, range);

    pw_range **smaller = &range->smaller, **larger = &range->larger;
    for (pw_range *rest = *link; rest;) {
        if (precedes(rest, range->size, range->start)) {
            *smaller = rest;
            smaller = &rest->larger;
            rest = rest->larger;
        } else {
            *larger = rest;
            larger = &rest->smaller;
            rest = rest->smaller;
        }
    }
    *smaller = *larger = NULL;
    *link = range;
}

static void withdraw(pw_range *range) {
    pw_range **link = &range->holes->roots[range->bin];
    while (*link != range)
        link = child_towards(*link, range);

    pw_range *smaller = range->smaller, *larger = range->larger;
    while (smaller && larger) {
        if (smaller->priority > larger->priority) {
            *link = smaller;
            link = &smaller->larger;
            smaller = smaller->larger;
        } else {
            *link = larger;
            link = &larger->smaller;
            larger = larger->smaller;
        }
    }
    *link = smaller ? smaller : larger;
    uint64_t emptied = !range->holes->roots[range->bin];
    range->holes->filled[range->bin / 64] &= ~(emptied << range->bin % 64);
    range->holes->bytes -= range->size;
    range->holes = NULL;
}

static pw_range *first_above(const pw_holes *holes, uint32_t bin) {
    uint32_t word = bin / 64;
    uint64_t filled = holes->filled[word] & ~(uint64_t)1 << bin % 64;
    while (!filled && ++word < PW_BIN_WORDS)
        filled = holes->filled[word];
    if (!filled)
        return NULL;
    pw_range *range = holes->roots[64 * word + (uint32_t)__builtin_ctzll(filled)];
    while (range->smaller)
        range = range->smaller;
    return range;
}

static pw_range *first_from(const pw_holes *holes, size_t size, uintptr_t start) {
    uint32_t bin = bin_of(size);
    pw_range *found = NULL;
    for (pw_range *range = holes->roots[bin]; range;) {
        if (precedes(range, size, start)) {
            range = range->larger;
        } else {
            found = range;
            range = range->smaller;
        }
    }
    return found ? found : first_above(holes, bin);
}

/* Leaves `size` bytes in a range that is in no tree, and returns the rest. */
static pw_range *split(pw_stock *records, pw_range *range, size_t size) {
    pw_range *rest = pw_stock_take(records);
    *rest = (pw_range){.start = range->start + size,
                       .size = range->size - size,
                       .before = range,
                       .after = range->after,
                       .tick = range->tick,
                       .span = range->span};
    if (rest->after)
        rest->after->before = rest;
    range->after = rest;
    range->size = size;
    return rest;
}

static void absorb_next(pw_stock *records, pw_range *range) {
    pw_range *next = range->after;
    range->size += next->size;
    if (next->tick > range->tick)
        range->tick = next->tick;
    range->after = next->after;
    if (range->after)
        range->after->before = range;
    pw_stock_put(records, next);
}

pw_range *pw_span_open(pw_stock *records, pw_holes *holes, uintptr_t start, size_t size,
                       void *span) {
    pw_range *range = pw_stock_take(records);
    *range = (pw_range){.start = start, .size = size, .span = span};
    insert(holes, range);
    return range;
}

void pw_span_close(pw_stock *records, pw_range *hole) {
    withdraw(hole);
    pw_stock_put(records, hole);
}

pw_range *pw_holes_fit(const pw_holes *holes, size_t size) { return first_from(holes, size, 0); }

pw_range *pw_holes_next(const pw_range *hole) {
    return first_from(hole->holes, hole->size, hole->start + 1);
}

pw_range *pw_holes_largest(const pw_holes *holes) {
    size_t bin = PW_BINS - 1;
    while (bin && !holes->roots[bin])
        bin--;
    pw_range *range = holes->roots[bin];
    while (range && range->larger)
        range = range->larger;
    return range;
}

pw_range *pw_holes_carve(pw_stock *records, pw_range *hole, uintptr_t start, size_t size) {
    pw_holes *holes = hole->holes;
    pw_range *taken = hole;
    withdraw(hole);
    if (start > hole->start) {
        taken = split(records, hole, start - hole->start);
        insert(holes, hole);
    }
    if (taken->size > size)
        insert(holes, split(records, taken, size));
    taken->next_piece = NULL;
    return taken;
}

pw_range *pw_holes_give(pw_stock *records, pw_holes *holes, pw_range *range, uint64_t tick) {
    if (range->holes)
        withdraw(range);
    range->tick = tick;
    if (range->after && range->after->holes == holes) {
        withdraw(range->after);
        absorb_next(records, range);
    }
    if (range->before && range->before->holes == holes) {
        range = range->before;
        withdraw(range);
        absorb_next(records, range);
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
