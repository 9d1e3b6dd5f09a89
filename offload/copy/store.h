/* Where parcels lie on the host: slabs leased from the pool, pinned while its budget lasts.
 *
 * A parcel may lie in many pieces, so the store does not fragment. It holds at most the most that
 * was ever stored at once, plus one slab. */
#pragma once

#include "allocator/base/options.h"
#include "offload/copy/channel.h"
#include "offload/host/chunks.h"

/* The first bytes of the data lie in the pinned pieces, and the rest in the pageable ones. */
typedef struct {
    pw_range *pieces[PW_TIERS];
    size_t bytes[PW_TIERS];
} pw_lodging;

/* Before the first use. The ring counts against host_limit. */
void pw_store_open(const pw_options *options, size_t ring_bytes);

pageweave_status pw_store_take(pw_route *route, size_t size, pw_lodging *lodging);

/* Copies that have been queued on the route, or given to the worker, may still be running. */
void pw_store_give(pw_lodging *lodging);

/* Waits for such copies, then returns empty slabs to the pool. */
pageweave_status pw_store_trim(void);

/* Fills in the figures about memory. */
void pw_store_stats(pageweave_offload_stats *stats);
pageweave_status pw_store_validate(void);
