/* The feed of what a program saves for backward, and then acquires. Backward wants buffers in the
 * reverse order of their saves, so the time of a use is its place in that order.
 *
 * These are the public functions of the same names. Those with a stream need a scope open. */
#pragma once

#include "offload/residency/manager.h"

pageweave_status pw_save(pageweave_buffer *buffer, pageweave_save save, CUstream stream,
                         unsigned flags);
pageweave_status pw_acquire_saved(pageweave_buffer *buffer, CUstream stream, unsigned flags);

/* Begins or ends one of the buffer's saves. */
void pw_count_saves(pageweave_buffer *buffer, int change);

pageweave_status pw_flush(pageweave_manager *manager, CUstream stream);
pageweave_status pw_advance(pageweave_manager *manager, CUstream stream);
