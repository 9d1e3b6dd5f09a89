#include "offload/arena.h"

#include <dlfcn.h>

#include "offload/jemalloc.h"

static pw_jemalloc jemalloc;
static pw_chunks *pool;
static unsigned arenas[PW_TIERS];
static pw_holes *open_holes; /* with open_size: what the request in progress may take */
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
    if (wanted || *zeroed || size > open_size || !pw_ranges_reserve(&pool->ranges, 2))
        return NULL;
    pw_range *hole = pw_holes_fit(open_holes, size);
    while (hole && pw_round_up(hole->start, alignment) + size > pw_range_end(hole))
        hole = pw_holes_next(hole);
    if (!hole)
        return NULL;
    *committed = true;
    return (void *)pw_holes_carve(&pool->ranges, hole, pw_round_up(hole->start, alignment), size)
        ->start;
}

/* The extent may be a part of what was taken, or span several takings from one chunk. */
static void take_back(void *address, size_t size) {
    if (!pw_ranges_reserve(&pool->ranges, 4)) {
        *(waiting_extent *)address = (waiting_extent){size, waiting};
        waiting = address;
        return;
    }
    uintptr_t start = (uintptr_t)address, end = start + size;
    const pw_chunk *chunk = pw_chunks_find(pool, start);
    for (uintptr_t at = start; at < end;) {
        pw_range *range = chunk->first;
        while (pw_range_end(range) <= at)
            range = range->after;
        uintptr_t first = range->start;
        at = pw_range_end(range);
        pw_range *hole = pw_holes_give(&pool->ranges, chunk->holes, range, 0);
        if (at > end)
            pw_holes_carve(&pool->ranges, hole, end, at - end);
        if (first < start)
            pw_holes_carve(&pool->ranges, hole, first, start - first);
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
    return pw_chunks_find(pool, (uintptr_t)left) != pw_chunks_find(pool, (uintptr_t)right);
}

pageweave_status pw_arena_open(pw_chunks *chunks) {
    static pw_extent_hooks hooks = {
        .alloc = alloc_extent, .dalloc = dalloc_extent, .merge = merge_extents};
    pool = chunks;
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
    open_holes = pw_chunks_holes(pool, tier, open_size);
    void *block = pw_jemalloc_allocate(&jemalloc, arenas[tier], size);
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
