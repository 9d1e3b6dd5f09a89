/* jemalloc 5.3, found at run time, with arenas over memory that the caller supplies. Its interface
 * is declared here so that building needs no jemalloc. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct pw_extent_hooks pw_extent_hooks;
struct pw_extent_hooks {
    void *(*alloc)(pw_extent_hooks *, void *, size_t, size_t, bool *, bool *, unsigned);
    bool (*dalloc)(pw_extent_hooks *, void *, size_t, bool, unsigned);
    void *destroy, *commit, *decommit, *purge_lazy, *purge_forced;
    bool (*split)(pw_extent_hooks *, void *, size_t, size_t, size_t, bool, unsigned);
    bool (*merge)(pw_extent_hooks *, void *, size_t, void *, size_t, bool, unsigned);
};

typedef struct {
    int (*control)(const char *, void *, size_t *, void *, size_t);
    void *(*allocate)(size_t, int);
    void (*release)(void *, int);
    size_t (*round)(size_t, int);
} pw_jemalloc;

/* In the process, in the conda environment, or where the loader looks. dlerror says why not. */
bool pw_jemalloc_find(pw_jemalloc *library);

/* Any split is allowed. The hooks run only inside the calls below. */
bool pw_jemalloc_create_arena(const pw_jemalloc *library, pw_extent_hooks *hooks, unsigned *arena);

/* The largest extent that such a block needs. jemalloc first asks for more, to keep; refused, it
 * asks for the exact size. */
size_t pw_jemalloc_footprint(const pw_jemalloc *library, size_t size);

/* Aligned to 512. Purges and tries again before it returns NULL. */
void *pw_jemalloc_allocate(const pw_jemalloc *library, unsigned arena, size_t size);
void pw_jemalloc_release(const pw_jemalloc *library, void *block);

/* Offers the dalloc hook every extent that is not in use. */
void pw_jemalloc_purge(const pw_jemalloc *library, unsigned arena);
