/* What an operator's use of a paged buffer says about the next one, and whether it is better served
 * by the whole buffer or by some rows.
 *
 * A buffer is sparse while operators keep using small shares of it, as decoding does with a stack
 * of experts. It is then the first to be evicted and is never prefetched, and its parts take its
 * place. Views that between them cover a buffer, one soon after the other, count as a use of the
 * whole. */
#pragma once

#include "offload/residency/manager.h"

/* Such rows are not kept as parts. */
static inline bool pw_are_small(pageweave_rows rows) {
    return rows.size < PAGEWEAVE_SMALLEST_MOVED;
}

/* These two need the manager's lock. The second is for a use of the whole. */
void pw_follow_history(pageweave_manager *manager);
void pw_note_use(pageweave_buffer *buffer, uint64_t site);

/* As pageweave_buffer_choose. */
pageweave_extent_of_use pw_choose_extent(pageweave_buffer *buffer, uint64_t site,
                                         pageweave_rows rows, unsigned flags);
