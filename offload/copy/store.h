/* Where host copies lie: slabs leased from the pool, pinned while its budget lasts.
 *
 * A copy may lie in many pieces, so the store does not fragment. It reserves at most the most that
 * was ever stored at once, plus one slab. A pinned slab serves one GPU, whose channels' streams
 * order every reuse of it. */
#pragma once

#include "offload/copy/channel.h"
#include "offload/host/pool.h"

/* The first bytes of the data lie in the pinned pieces, and the rest in the pageable ones. */
typedef struct {
    pw_range *pieces[PW_TIERS];
    size_t bytes[PW_TIERS];
} pw_placement;

/* The staging ring, which counts against host_limit. While there is none, each call tries anew. */
pageweave_status pw_store_ring(pw_ring *ring);

pageweave_status pw_store_take(const pw_channel *channels, size_t size, pw_placement *placement);

/* Transfers on the direct streams may still be running. No worker may touch the pieces. */
void pw_store_give(const pw_placement *placement);

/* Waits for such transfers, then returns empty slabs to the pool. */
pageweave_status pw_store_trim(void);

/* What is left of host_limit beside the store, overflow and host pages. */
size_t pw_store_room(void);

/* Gives the figures about memory, and zeros for the rest. */
pageweave_offload_stats pw_store_stats(void);
pageweave_status pw_store_validate(void);
