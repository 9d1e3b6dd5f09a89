#include "offload/arena.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

/* jemalloc 5's interface, declared here so that building needs no jemalloc. */
typedef struct extent_hooks extent_hooks;
struct extent_hooks {
    void *(*alloc)(extent_hooks *, void *, size_t, size_t, bool *, bool *, unsigned);
    bool (*dalloc)(extent_hooks *, void *, size_t, bool, unsigned);
    void *destroy, *commit, *decommit, *purge_lazy, *purge_forced;
    bool (*split)(extent_hooks *, void *, size_t, size_t, size_t, bool, unsigned);
    bool (*merge)(extent_hooks *, void *, size_t, void *, size_t, bool, unsigned);
};

enum { ALIGN_512 = 9, NO_THREAD_CACHE = 1 << 8, ARENA_SHIFT = 20 };

/* No slab of jemalloc's small sizes is larger. */
#define LARGEST_SLAB (32 * PW_KIB)

static struct {
    int (*control)(const char *, void *, size_t *, void *, size_t);
    void *(*allocate)(size_t, int);
    void (*release)(void *, int);
    size_t (*round)(size_t, int);
} jemalloc;

static pw_chunks *pool;
static unsigned arenas[PW_TIERS];
static pw_holes *open_holes; /* with open_size: what the request in progress may take */
static size_t open_size;

/* jemalloc first asks for more than it needs, to keep. Refused, it asks for the exact size. */
static void *alloc_extent(extent_hooks *hooks, void *wanted, size_t size, size_t alignment,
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
static bool dalloc_extent(extent_hooks *hooks, void *address, size_t size, bool committed,
                          unsigned arena) {
    (void)hooks, (void)committed, (void)arena;
    if (!pw_ranges_reserve(&pool->ranges, 4))
        return true;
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
    return false;
}

static bool split_extent(extent_hooks *hooks, void *address, size_t size, size_t left, size_t right,
                         bool committed, unsigned arena) {
    (void)hooks, (void)address, (void)size, (void)left, (void)right, (void)committed, (void)arena;
    return false;
}

/* A copy must lie inside one pinned allocation. */
static bool merge_extents(extent_hooks *hooks, void *left, size_t left_size, void *right,
                          size_t right_size, bool committed, unsigned arena) {
    (void)hooks, (void)left_size, (void)right_size, (void)committed, (void)arena;
    return pw_chunks_find(pool, (uintptr_t)left) != pw_chunks_find(pool, (uintptr_t)right);
}

static int command(pw_tier tier, const char *name, void *value, size_t size) {
    char full[64];
    snprintf(full, sizeof full, "arena.%u.%s", arenas[tier], name);
    return jemalloc.control(full, NULL, NULL, value, size);
}

static bool bind_to(void *library) {
    const char *names[] = {"mallctl", "mallocx", "dallocx", "nallocx"};
    void *found[4];
    for (size_t i = 0; i < 4; i++)
        if (!(found[i] = dlsym(library, names[i])))
            return false;
    memcpy(&jemalloc, found, sizeof jemalloc);
    return true;
}

static pageweave_status find_jemalloc(void) {
    if (bind_to(RTLD_DEFAULT))
        return PAGEWEAVE_OK;
    void *library = NULL;
    const char *conda = getenv("CONDA_PREFIX");
    if (conda) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/lib/libjemalloc.so.2", conda);
        library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    }
    if (!library)
        library = dlopen("libjemalloc.so.2", RTLD_NOW | RTLD_LOCAL);
    if (library && bind_to(library))
        return PAGEWEAVE_OK;
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "%s", dlerror());
}

static pageweave_status create_arena(pw_tier tier) {
    static extent_hooks hooks = {.alloc = alloc_extent,
                                 .dalloc = dalloc_extent,
                                 .split = split_extent,
                                 .merge = merge_extents};
    /* Metadata stays out of the chunks, which a forked child may not have. */
    struct {
        extent_hooks *hooks;
        bool holds_metadata;
    } settings = {&hooks, false};
    size_t size = sizeof *arenas;
    /* With no decay, the hooks run only inside our own calls, and so under the pool's lock. */
    ssize_t never = -1;
    if (jemalloc.control("experimental.arenas_create_ext", &arenas[tier], &size, &settings,
                         sizeof settings) ||
        command(tier, "dirty_decay_ms", &never, sizeof never) ||
        command(tier, "muzzy_decay_ms", &(ssize_t){0}, sizeof never))
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "the one that was found is older than 5.3");
    return PAGEWEAVE_OK;
}

pageweave_status pw_arena_open(pw_chunks *chunks) {
    pool = chunks;
    if (find_jemalloc() == PAGEWEAVE_OK && create_arena(PW_PINNED) == PAGEWEAVE_OK &&
        create_arena(PW_PAGEABLE) == PAGEWEAVE_OK)
        return PAGEWEAVE_OK;
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                   "there is no usable jemalloc (%s). Run `conda install -c conda-forge "
                   "libjemalloc`, or `apt install libjemalloc2` and start with "
                   "LD_PRELOAD=libjemalloc.so.2",
                   pageweave_last_error());
}

size_t pw_arena_footprint(size_t size) {
    /* One page pads a large block, and one may be lost to alignment. */
    size_t rounded = pw_max(size, jemalloc.round(size, ALIGN_512));
    return pw_max(LARGEST_SLAB, rounded + 2 * (size_t)sysconf(_SC_PAGESIZE));
}

uintptr_t pw_arena_take(pw_tier tier, size_t size) {
    int flags = ALIGN_512 | NO_THREAD_CACHE | (int)(arenas[tier] + 1) << ARENA_SHIFT;
    open_size = pw_arena_footprint(size);
    open_holes = pw_chunks_holes(pool, tier, open_size);
    void *block = jemalloc.allocate(size, flags);
    if (!block) {
        pw_arena_purge(tier);
        block = jemalloc.allocate(size, flags);
    }
    open_size = 0;
    return (uintptr_t)block;
}

void pw_arena_give(uintptr_t address) { jemalloc.release((void *)address, NO_THREAD_CACHE); }

void pw_arena_purge(pw_tier tier) { command(tier, "purge", NULL, 0); }
