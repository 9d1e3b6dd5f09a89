/* The host pool's memory: chunks pinned by the driver or mapped by the kernel.
 *
 * A copy must lie inside one pinned allocation, so chunks never merge. A large block gets a
 * chunk of its own size plus an eighth: batches that grow a little then pin nothing new, and a
 * chunk that is outgrown falls idle whole, where it can be traded for a larger one. Small
 * blocks share chunks apart from the large, which they would otherwise keep from falling idle.
 *
 * pw_chunks.lock guards all of it. Pinning and unpinning may wait for the device, so those
 * functions release the lock meanwhile. */
#pragma once

#include "allocator/base/context.h"
#include "allocator/base/counter.h"
#include "allocator/base/ranges.h"

typedef enum { PW_PINNED, PW_PAGEABLE, PW_TIERS } pw_tier;

typedef struct pw_chunk {
    pw_range *first;
    size_t size;
    pw_tier tier;
    pw_holes *holes;
    pw_context *context; /* that pinned it */
    struct pw_chunk *next;
} pw_chunk;

typedef struct {
    pthread_mutex_t lock;
    pw_stock ranges;
    pw_chunk *list;
    pw_holes holes[PW_TIERS][2];
    size_t committed[PW_TIERS]; /* held, or being obtained by some thread */
    size_t pinned_limit;
    pageweave_host_stats stats;
} pw_chunks;

/* Where a block of this size is placed. */
pw_holes *pw_chunks_holes(pw_chunks *chunks, pw_tier tier, size_t block_size);

/* The least and the preferred size of a new chunk for such a block. */
size_t pw_chunk_least(size_t block_size);
size_t pw_chunk_preferred(size_t block_size);

/* NULL for memory from elsewhere. */
pw_chunk *pw_chunks_find(const pw_chunks *chunks, uintptr_t address);

size_t pw_chunks_idle_bytes(const pw_chunks *chunks, pw_tier tier);

/* Adds a chunk for such a block. A pin that the driver refuses lowers pinned_limit. */
pageweave_status pw_chunks_add(pw_chunks *chunks, pw_tier tier, size_t size, size_t block_size);

/* Gives back idle chunks, smallest first, until the tier holds no more than `target`. */
pageweave_status pw_chunks_shed(pw_chunks *chunks, pw_tier tier, size_t target);
