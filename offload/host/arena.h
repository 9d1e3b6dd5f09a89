/* host_pool:jemalloc. One jemalloc arena for each tier places blocks in the pool's chunks, which
 * it reaches through extent hooks. The hooks never call the driver: the pool adds chunks.
 *
 * All of these expect pw_host_lock held. */
#pragma once

#include "offload/host/chunks.h"

/* Finds jemalloc in the process or on the machine. The error says how to get one. */
pageweave_status pw_arena_open(void);

/* How much of a chunk such a block can need, with jemalloc's rounding and padding. */
size_t pw_arena_footprint(size_t size);

/* Returns 0 if no chunk has room. */
uintptr_t pw_arena_take(pw_tier tier, size_t size);
void pw_arena_give(uintptr_t address);

/* Returns what jemalloc has cached to the chunks, so that they can fall idle. */
void pw_arena_purge(pw_tier tier);
