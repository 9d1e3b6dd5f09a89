/* Where host copies lie: in slabs, pinned while the pool's budget lasts, and then on the disk.
 *
 * A copy may lie in many pieces, so the store does not fragment. It reserves at most the most that
 * was ever stored at once, plus one slab. */
#pragma once

#include "offload/copy/channel.h"
#include "offload/host/disk.h"
#include "offload/host/pool.h"

/* The data lies wholly on the disk, or wholly in RAM. There its first bytes lie in the pinned
 * pieces, and the rest in the pageable ones. */
typedef struct {
    pw_range *pieces[PW_TIERS];
    size_t bytes[PW_TIERS];
    pw_disk_space *on_disk;
} pw_placement;

/* The staging ring, which counts against host_limit. While there is none, each call tries anew. */
pageweave_status pw_store_ring(pw_ring *ring);

/* It also chooses the disk for what exceeds pw_store_ram_room. Only if the disk has no room either
 * does it take RAM that the machine is short of. */
pageweave_status pw_store_take(const pw_channel *channels, size_t size, bool prefers_disk,
                               pw_placement *placement);

/* Transfers on the direct streams may still be running. No worker may touch the data. */
void pw_store_give(const pw_placement *placement);

/* What is left of host_limit beside the store, overflow and host pages. */
size_t pw_store_room(void);

typedef struct {
    size_t limit;        /* host_limit */
    size_t within_limit; /* how much a GPU could store in RAM now */
    size_t to_spare;     /* how much of that, without leaving the machine short */
} pw_ram_room;

pw_ram_room pw_store_ram_room(const pw_channel *channels);

/* As pw_ram_to_spare. The store goes by the last answer until it grows, or is asked again. */
int64_t pw_store_survey_ram(void);

/* Gives the figures about memory, and zeros for the rest. */
pageweave_offload_stats pw_store_stats(void);
pageweave_status pw_store_validate(void);

static inline size_t pw_reserved_in(pageweave_offload_stats store) {
    return (size_t)(store.pinned_bytes.current + store.pageable_bytes.current);
}

static inline size_t pw_idle_in(pageweave_offload_stats store) {
    return pw_reserved_in(store) - (size_t)store.stored_bytes.current;
}
