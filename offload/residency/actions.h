/* Carrying out the policy's actions through an owner's functions. This is the whole protocol
 * between a manager and its owner, which only has to swap memory in and out of its storages. */
#pragma once

#include "offload/residency/buffer.h"

/* Until there are none. Prefetches allocate on `stream`. Needs a scope open. */
pageweave_status pw_run_actions(pageweave_manager *manager, CUstream stream, unsigned flags);

/* Runs them for a request that is short of memory. */
pageweave_status pw_run_actions_in_shortage(pageweave_manager *manager);

/* As pageweave_buffer_save and pageweave_buffer_acquire, with a scope open. */
pageweave_status pw_save(pageweave_buffer *buffer, pageweave_save save, CUstream stream,
                         unsigned flags);
pageweave_status pw_acquire(pageweave_buffer *buffer, CUstream stream, unsigned flags);

/* Gives a paged buffer this block, and waits until its data is there. A failure frees the block. */
pageweave_status pw_move_into(pageweave_buffer *buffer, void *block);
