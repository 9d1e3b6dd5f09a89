/* The host pool's memory: chunks pinned by the driver or mapped by the kernel.
 *
 * A copy must lie inside one pinned allocation, so chunks never merge. A large block gets a
 * chunk of its own size plus an eighth: batches that grow a little then pin nothing new, and a
 * chunk that is outgrown falls idle whole, where it can be traded for a larger one. Small
 * blocks share chunks apart from the large, which they would otherwise keep from falling idle.
 *
 * pw_host_lock guards all of it. Pinning and unpinning may wait for the GPU, so those
 * functions release the lock meanwhile. */
#pragma once

#include "allocator/base/context.h"
#include "allocator/base/counter.h"
#include "allocator/base/ranges.h"
#include "offload/host/budget.h"

typedef enum { PW_PINNED, PW_PAGEABLE, PW_TIERS } pw_tier;

typedef struct {
    pw_node by_address, by_size; /* the second while idle */
    pw_range *first;
    size_t size;
    pw_tier tier;
    pw_holes *holes;
    pw_context *context; /* that pinned it */
} pw_chunk;

/* One for the chunks that small blocks share, and one for each power of two. */
enum { PW_CHUNK_CLASSES = 64 };

typedef struct {
    pw_free_list ranges;
    pw_node *all, *idle[PW_TIERS];
    pw_holes holes[PW_TIERS][PW_CHUNK_CLASSES];
    size_t committed[PW_TIERS]; /* reserved, or being obtained by some thread */
    size_t idle_bytes[PW_TIERS];
    pw_pin_budget budget;
    pageweave_host_stats stats;
} pw_host_chunks;

extern pw_mutex pw_host_lock;
extern pw_host_chunks pw_chunks;

static inline bool pw_is_small_block(size_t size) { return size < 128 * PW_KIB; }

/* The least and the preferred size of a new chunk for such a block. */
size_t pw_chunk_least(size_t block_size);
size_t pw_chunk_preferred(size_t block_size);

/* NULL for memory from elsewhere. */
pw_chunk *pw_chunk_at(uintptr_t address);

/* Whether such a block may lie in the chunk, which it would keep from being given back. */
bool pw_chunk_suits(const pw_chunk *chunk, size_t block_size);

/* The smallest hole of at least `size` in the chunks that suit a block of `block_size`. */
pw_range *pw_chunks_fit(pw_tier tier, size_t size, size_t block_size);

/* The hole that is the whole of an idle chunk of just that size, if there is one. */
pw_range *pw_chunks_idle_of(pw_tier tier, size_t size);

/* As pw_holes_carve and pw_holes_give, and they keep track of the idle chunks. */
pw_range *pw_chunks_carve(pw_range *hole, uintptr_t start, size_t size);
pw_range *pw_chunks_give(pw_range *range);

/* Adds a chunk for such a block. The budget learns from the driver's answer. */
pageweave_status pw_chunks_add(pw_tier tier, size_t size, size_t block_size);

bool pw_chunk_is_idle(const pw_chunk *chunk);

/* Gives back an idle chunk. If the driver fails, the chunk stays. */
pageweave_status pw_chunks_remove(pw_chunk *chunk);

/* Gives back idle chunks, smallest first, until the tier reserves no more than `target`. */
pageweave_status pw_chunks_shed(pw_tier tier, size_t target);

/* Recounts the chunks, and sets `taken` to the bytes that are not in holes. */
pageweave_status pw_chunks_validate(size_t *taken);

/* Pins that much and gives it back. It touches nothing of the pool's, and needs no lock. */
pageweave_status pw_chunks_try_pinning(size_t size);
