#include "offload/host/jemalloc.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "allocator/base/units.h"

enum { ALIGN_512 = 9, NO_THREAD_CACHE = 1 << 8, ARENA_SHIFT = 20 };

/* No slab of jemalloc's small sizes is larger. */
#define LARGEST_SLAB (32 * PW_KIB)

static bool bind_to(pw_jemalloc *library, void *loaded) {
    const char *names[] = {"mallctl", "mallocx", "dallocx", "nallocx"};
    void *found[4];
    for (size_t i = 0; i < 4; i++)
        if (!(found[i] = dlsym(loaded, names[i])))
            return false;
    memcpy(library, found, sizeof *library);
    return true;
}

bool pw_jemalloc_find(pw_jemalloc *library) {
    if (bind_to(library, RTLD_DEFAULT))
        return true;
    void *loaded = NULL;
    const char *conda = getenv("CONDA_PREFIX");
    if (conda) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/lib/libjemalloc.so.2", conda);
        loaded = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    }
    if (!loaded)
        loaded = dlopen("libjemalloc.so.2", RTLD_NOW | RTLD_LOCAL);
    return loaded && bind_to(library, loaded);
}

static bool command(const pw_jemalloc *library, unsigned arena, const char *name, ssize_t *value) {
    char full[64];
    snprintf(full, sizeof full, "arena.%u.%s", arena, name);
    return !library->control(full, NULL, NULL, value, value ? sizeof *value : 0);
}

static bool allow_split(pw_extent_hooks *hooks, void *address, size_t size, size_t left,
                        size_t right, bool committed, unsigned arena) {
    (void)hooks, (void)address, (void)size, (void)left, (void)right, (void)committed, (void)arena;
    return false;
}

bool pw_jemalloc_create_arena(const pw_jemalloc *library, pw_extent_hooks *hooks, unsigned *arena) {
    /* Metadata stays out of the extents, which the CPU, or a forked child, may not reach. */
    struct {
        pw_extent_hooks *hooks;
        bool holds_metadata;
    } settings = {hooks, false};
    size_t size = sizeof *arena;
    hooks->split = allow_split;
    return !library->control("experimental.arenas_create_ext", arena, &size, &settings,
                             sizeof settings) &&
           command(library, *arena, "dirty_decay_ms", &(ssize_t){-1}) &&
           command(library, *arena, "muzzy_decay_ms", &(ssize_t){0});
}

size_t pw_jemalloc_footprint(const pw_jemalloc *library, size_t size) {
    /* One page pads a large block, and one may be lost to alignment. */
    size_t rounded = pw_max(size, library->round(size, ALIGN_512));
    return pw_max(LARGEST_SLAB, rounded + 2 * (size_t)sysconf(_SC_PAGESIZE));
}

void *pw_jemalloc_allocate(const pw_jemalloc *library, unsigned arena, size_t size) {
    int flags = ALIGN_512 | NO_THREAD_CACHE | (int)(arena + 1) << ARENA_SHIFT;
    void *block = library->allocate(size, flags);
    if (block)
        return block;
    pw_jemalloc_purge(library, arena);
    return library->allocate(size, flags);
}

void pw_jemalloc_release(const pw_jemalloc *library, void *block) {
    library->release(block, NO_THREAD_CACHE);
}

void pw_jemalloc_purge(const pw_jemalloc *library, unsigned arena) {
    command(library, arena, "purge", NULL);
}
