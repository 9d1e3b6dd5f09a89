/* Carrying out the policy's actions through an owner's functions. This is the whole protocol
 * between a manager and its owner, which only has to swap memory in and out of its storages. */
#pragma once

#include "offload/residency/buffer.h"

/* Until there are none. Prefetches allocate on `stream`. Needs a scope open. */
pageweave_status pw_run_actions(pageweave_manager *manager, CUstream stream, unsigned flags);

/* Makes the data ready for `stream`, for a caller who counts among the buffer's users. */
pageweave_status pw_acquire(pageweave_buffer *buffer, CUstream stream, unsigned flags);

/* Gives a paged buffer this block, and waits until its data is there. A failure frees the block. */
pageweave_status pw_move_into(pageweave_buffer *buffer, void *block);
