/* The steps of a buffer's life. Each keeps its state, its host copy and the order of its streams
 * in agreement, and leaves the GPU memory to the caller.
 *
 * All but the first two need the buffer leased and a scope open. `flags` are the public ones. */
#pragma once

#include "offload/residency/manager.h"

pageweave_status pw_buffer_open(pageweave_buffer **buffer, pageweave_manager *manager, size_t size,
                                void *storage);

/* If it succeeds, the GPU memory may be freed. */
pageweave_status pw_buffer_close(pageweave_buffer *buffer);

/* A block's kind passes to its buffer before a write-back, and back after a prefetch. */
void pw_buffer_keep_kind(pageweave_buffer *buffer, const void *block);

/* Of a dirty buffer, after all that its anchor has been given. */
pageweave_status pw_buffer_write_back(pageweave_buffer *buffer, const void *source);

/* Frees a spare copy, which leaves the buffer dirty. It touches no stream of the owner's. Returns
 * false if the copy is still being written. */
bool pw_buffer_drop_copy(pageweave_buffer *buffer);

/* Moves the copy of an evicted buffer that has no users from RAM to the disk. */
pageweave_status pw_buffer_demote(pageweave_buffer *buffer);

/* Readies a buffer that is not dirty for eviction: the GPU memory may then be freed in the anchor's
 * order. That leaves it clean; evicted, if a prefetch had to be stopped; or dirty, if its
 * write-back failed. */
pageweave_status pw_buffer_quiesce(pageweave_buffer *buffer);

/* Of an evicted buffer, into memory that was allocated on `stream`. */
pageweave_status pw_buffer_prefetch(pageweave_buffer *buffer, void *target, CUstream stream,
                                    unsigned flags);

/* Makes the data ready for `stream`. It is fetched into `target` first if need be. After a failure
 * the buffer may be evicted. */
pageweave_status pw_buffer_acquire(pageweave_buffer *buffer, void *target, CUstream stream,
                                   unsigned flags);

/* Acquisitions that found nothing prefetched. */
int64_t pw_late_fetches(void);

/* Of spare copies. */
int64_t pw_dropped_bytes(void);
