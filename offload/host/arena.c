#include "offload/host/arena.h"

#include <dlfcn.h>

#include "offload/host/jemalloc.h"

static pw_jemalloc jemalloc;
static unsigned arenas[PW_TIERS];
static pw_tier open_tier; /* with open_size: what the request in progress may take */
static size_t open_size;

/* jemalloc offers an extent back only once. If malloc fails just then, the extent waits for the
 * next purge, in a list that lies in the extents themselves. */
typedef struct waiting_extent {
    size_t size;
    struct waiting_extent *next;
} waiting_extent;

static waiting_extent *waiting;

static void *alloc_extent(pw_extent_hooks *hooks, void *wanted, size_t size, size_t alignment,
                          bool *zeroed, bool *committed, unsigned arena) {
    (void)hooks, (void)arena;
    if (wanted || *zeroed || size > open_size || !pw_ranges_reserve(&pw_chunks.ranges, 2))
        return NULL;
    pw_range *hole = pw_chunks_fit(open_tier, size, open_size);
    while (hole && pw_round_up(hole->start, alignment) + size > pw_range_end(hole))
        hole = pw_holes_next(hole);
    if (!hole)
        return NULL;
    *committed = true;
    return (void *)pw_chunks_carve(hole, pw_round_up(hole->start, alignment), size)->start;
}

/* The extent may be a part of what was taken, or span several takings from one chunk. */
static void take_back(void *address, size_t size) {
    if (!pw_ranges_reserve(&pw_chunks.ranges, 4)) {
        *(waiting_extent *)address = (waiting_extent){size, waiting};
        waiting = address;
        return;
    }
    uintptr_t start = (uintptr_t)address, end = start + size;
    const pw_chunk *chunk = pw_chunk_at(start);
    for (uintptr_t at = start; at < end;) {
        pw_range *range = chunk->first;
        while (pw_range_end(range) <= at)
            range = range->after;
        uintptr_t first = range->start;
        at = pw_range_end(range);
        pw_range *hole = pw_chunks_give(range);
        if (at > end)
            pw_chunks_carve(hole, end, at - end);
        if (first < start)
            pw_chunks_carve(hole, first, start - first);
    }
}

static bool dalloc_extent(pw_extent_hooks *hooks, void *address, size_t size, bool committed,
                          unsigned arena) {
    (void)hooks, (void)committed, (void)arena;
    take_back(address, size);
    return false;
}

/* A copy must lie inside one pinned allocation. */
static bool merge_extents(pw_extent_hooks *hooks, void *left, size_t left_size, void *right,
                          size_t right_size, bool committed, unsigned arena) {
    (void)hooks, (void)left_size, (void)right_size, (void)committed, (void)arena;
    return pw_chunk_at((uintptr_t)left) != pw_chunk_at((uintptr_t)right);
}

pageweave_status pw_arena_open(void) {
    static pw_extent_hooks hooks = {
        .alloc = alloc_extent, .dalloc = dalloc_extent, .merge = merge_extents};
    bool found = pw_jemalloc_find(&jemalloc);
    if (found && pw_jemalloc_create_arena(&jemalloc, &hooks, &arenas[PW_PINNED]) &&
        pw_jemalloc_create_arena(&jemalloc, &hooks, &arenas[PW_PAGEABLE]))
        return PAGEWEAVE_OK;
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                   "there is no usable jemalloc (%s). Run `conda install -c conda-forge "
                   "libjemalloc`, or `apt install libjemalloc2` and start with "
                   "LD_PRELOAD=libjemalloc.so.2",
                   found ? "this one is older than 5.3" : dlerror());
}

size_t pw_arena_footprint(size_t size) { return pw_jemalloc_footprint(&jemalloc, size); }

uintptr_t pw_arena_take(pw_tier tier, size_t size) {
    open_size = pw_arena_footprint(size);
    open_tier = tier;
    void *block = pw_jemalloc_allocate(&jemalloc, arenas[tier], size);
    /* What jemalloc has cached it reuses without asking, whichever chunk that lies in. */
    if (block && !pw_chunk_suits(pw_chunk_at((uintptr_t)block), open_size)) {
        pw_jemalloc_release(&jemalloc, block);
        pw_arena_purge(tier);
        block = pw_jemalloc_allocate(&jemalloc, arenas[tier], size);
    }
    open_size = 0;
    return (uintptr_t)block;
}

void pw_arena_give(uintptr_t address) { pw_jemalloc_release(&jemalloc, (void *)address); }

void pw_arena_purge(pw_tier tier) {
    waiting_extent *extent = waiting;
    waiting = NULL;
    for (waiting_extent *next = NULL; extent; extent = next) {
        next = extent->next;
        take_back(extent, extent->size);
    }
    pw_jemalloc_purge(&jemalloc, arenas[tier]);
}
