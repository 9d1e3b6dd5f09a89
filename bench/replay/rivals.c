/* Allocators that have no functions of the plug-in's shape: the CUDA runtime's, and jemalloc's. */
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "allocator/base/table.h"
#include "allocator/base/units.h"
#include "bench/replay/replay.h"
#include "offload/host/jemalloc.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

static struct {
    int (*allocate)(void **, size_t);
    int (*release)(void *);
    int (*allocate_async)(void **, size_t, CUstream);
    int (*release_async)(void *, CUstream);
} runtime;

/* Expects the runtime to have been loaded globally. */
REPLAY_API bool cudart_open(void) {
    const char *names[] = {"cudaMalloc", "cudaFree", "cudaMallocAsync", "cudaFreeAsync"};
    void *found[4];
    for (size_t i = 0; i < 4; i++)
        if (!(found[i] = dlsym(RTLD_DEFAULT, names[i])))
            return false;
    memcpy(&runtime, found, sizeof runtime);
    return true;
}

REPLAY_API void *cudart_malloc(size_t size) {
    void *block = NULL;
    return runtime.allocate(&block, size) ? NULL : block;
}

REPLAY_API void cudart_free(void *block) { runtime.release(block); }

REPLAY_API void *cudart_async_malloc(size_t size, int device, CUstream stream) {
    (void)device;
    void *block = NULL;
    return runtime.allocate_async(&block, size, stream) ? NULL : block;
}

REPLAY_API void cudart_async_free(void *block, size_t size, int device, CUstream stream) {
    (void)size, (void)device;
    runtime.release_async(block, stream);
}

/* An arena whose extents are driver allocations. It knows nothing of streams. */

#define GRANULE (2 * PW_MIB)

static pw_jemalloc jemalloc;
static unsigned arena;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pw_table sizes; /* of the driver's allocations, by address */
static _Thread_local size_t largest_extent;

static size_t size_at(void *address) {
    pthread_mutex_lock(&lock);
    size_t size = (size_t)pw_table_find(&sizes, (uintptr_t)address);
    pthread_mutex_unlock(&lock);
    return size;
}

/* Refusing what jemalloc asks for beyond its need is what lets whole allocations come back. */
static void *alloc_extent(pw_extent_hooks *hooks, void *wanted, size_t size, size_t alignment,
                          bool *zeroed, bool *committed, unsigned index) {
    (void)hooks, (void)alignment, (void)index;
    CUdeviceptr memory = 0;
    if (wanted || *zeroed || size > largest_extent || cuMemAlloc(&memory, size))
        return NULL;
    pthread_mutex_lock(&lock);
    if (pw_table_reserve(&sizes))
        pw_table_add(&sizes, memory, (void *)size);
    pthread_mutex_unlock(&lock);
    *committed = true;
    return (void *)memory;
}

static bool dalloc_extent(pw_extent_hooks *hooks, void *address, size_t size, bool committed,
                          unsigned index) {
    (void)hooks, (void)committed, (void)index;
    if (size_at(address) != size)
        return true;
    pthread_mutex_lock(&lock);
    pw_table_remove(&sizes, (uintptr_t)address);
    pthread_mutex_unlock(&lock);
    cuMemFree((CUdeviceptr)address);
    return false;
}

static bool merge_extents(pw_extent_hooks *hooks, void *left, size_t left_size, void *right,
                          size_t right_size, bool committed, unsigned index) {
    (void)hooks, (void)left, (void)left_size, (void)right_size, (void)committed, (void)index;
    return size_at(right);
}

REPLAY_API bool jemalloc_open(void) {
    static pw_extent_hooks hooks = {
        .alloc = alloc_extent, .dalloc = dalloc_extent, .merge = merge_extents};
    return pw_jemalloc_find(&jemalloc) && pw_jemalloc_create_arena(&jemalloc, &hooks, &arena);
}

REPLAY_API void *jemalloc_malloc(size_t size) {
    largest_extent = pw_max(GRANULE, pw_jemalloc_footprint(&jemalloc, size));
    return pw_jemalloc_allocate(&jemalloc, arena, size);
}

REPLAY_API void jemalloc_free(void *block) { pw_jemalloc_release(&jemalloc, block); }
