/* Shrinking the store. Only a whole slab can be unpinned, so the emptiest slabs are drained first:
 * their pieces move to the holes of the others. One thread at a time may do this. */
#pragma once

#include "offload/copy/store.h"

/* Starts to drain slabs of about `bytes`, if the others can take their pieces. Returns whether any
 * piece has to move. */
bool pw_compaction_begin(size_t bytes);

bool pw_must_move(const pw_placement *placement);

/* Moves its pieces out of the draining slabs, as far as there is still room. No worker may touch
 * them. */
pageweave_status pw_compaction_move(pw_placement *placement);

/* Ends the draining, and gives empty slabs of up to about `bytes` back to the machine. */
pageweave_status pw_compaction_end(size_t bytes);
