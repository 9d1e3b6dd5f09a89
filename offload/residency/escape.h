/* Buffers whose address has escaped to code that announces nothing. That code may read or write at
 * any time and on any stream. So such a buffer is never clean and never evicted: it keeps its
 * block, and host_pages.c decides what memory is behind that. All need a scope open. */
#pragma once

#include "offload/residency/buffer.h"

/* As pageweave_buffer_place, but a lack of room on the GPU sets no last error. */
pageweave_status pw_buffer_place(pageweave_buffer *buffer, uintptr_t address, CUstream stream,
                                 unsigned flags);

/* For a dirty buffer that the caller has accessed, and may already have escaped. */
pageweave_status pw_escape(pageweave_buffer *buffer, unsigned flags);

pageweave_status pw_end_escape(pageweave_buffer *buffer);
