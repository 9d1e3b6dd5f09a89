/* Buffers whose address has escaped to code that announces nothing. That code may read or write at
 * any time and on any stream. So such a buffer is never clean and never prefetched, and it moves
 * only while the device is idle. In between it keeps its address with no pages behind it.
 *
 * All need the buffer leased and a scope open. */
#pragma once

#include "offload/residency/buffer.h"

/* For a dirty buffer. One that shares all of its pages with neighbours is wired. */
void pw_escape(pageweave_buffer *buffer);

/* Whether a buffer that is about to escape should first move to pages of its own. */
bool pw_escape_wants_own_pages(pageweave_buffer *buffer);

/* Does nothing if the buffer is in use, or the host has no room. */
pageweave_status pw_escaped_evict(pageweave_buffer *buffer);

/* Leaves it dirty, or after a failure evicted. It evicts no other. */
pageweave_status pw_escaped_restore(pageweave_buffer *buffer);
