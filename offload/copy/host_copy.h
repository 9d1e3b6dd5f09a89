/* A range of GPU memory's copy on the host, and the transfers that fill and read it. This is
 * mechanism alone: the residency manager decides when.
 *
 * Calls on one host copy must not overlap, and need a scope open. A stream is touched only by the
 * call that names it. */
#pragma once

#include "offload/copy/staging.h"
#include "offload/copy/store.h"

typedef pageweave_host_copy pw_host_copy;

/* Makes `stream` wait for the event. If it cannot, as during a capture, the host waits instead. */
pageweave_status pw_stream_follow(CUstream stream, CUevent event);

/* Each transfer follows all that `stream` has been given. A failed call leaves none running. Past
 * host_limit and disk_limit the first gives PAGEWEAVE_OUT_OF_HOST_MEMORY, and says so once. */
pageweave_status pw_host_copy_make(pw_host_copy **copy, pw_channel *channels, const void *source,
                                   size_t size, CUstream stream, bool prefers_disk);
pageweave_status pw_host_copy_restore(pw_host_copy *copy, void *target, CUstream stream);

/* Restores some stretches, which are GPU addresses in rising order. `origin` is the address that
 * matches the copy's first byte. What lies between them may be restored too. The array comes from
 * malloc, and is the host copy's from now on. */
pageweave_status pw_host_copy_restore_some(pw_host_copy *copy, uintptr_t origin, pw_stretch *wanted,
                                           size_t count, CUstream stream);

/* For rows that are not worth a transfer. These need none pending, and wait for `stream`. The first
 * puts the rows side by side on the GPU, and the second keeps each at its offset from `origin`.
 * Rows cannot be written to a copy that is on the disk. */
pageweave_status pw_host_copy_gather(const pw_host_copy *copy, pageweave_rows rows, void *target,
                                     CUstream stream);
pageweave_status pw_host_copy_move_rows(const pw_host_copy *copy, pw_direction direction,
                                        pageweave_rows rows, uintptr_t origin, CUstream stream);

/* Whether the last transfer has been neither joined nor stopped. */
bool pw_host_copy_is_pending(const pw_host_copy *copy);

/* Whether the last transfer is known to have ended. Never waits. */
bool pw_host_copy_has_ended(const pw_host_copy *copy);

/* Makes `stream` wait for the last transfer. The caller waits only until the workers have queued
 * its last chunk. After a failure the transfer has stopped, and is incomplete. */
pageweave_status pw_host_copy_join(pw_host_copy *copy, CUstream stream);

/* Gives up a pending transfer, and makes `stream` wait for the part that is on its way. */
void pw_host_copy_stop(pw_host_copy *copy, CUstream stream);

bool pw_host_copy_is_on_disk(const pw_host_copy *copy);

/* Moves a copy from RAM to the disk, and waits for that. It needs no transfer pending. A failure
 * leaves the copy in RAM. */
pageweave_status pw_host_copy_demote(pw_host_copy *copy);

/* Takes part in a compaction of the store. It waits for the copy's transfers if it has to move. */
pageweave_status pw_host_copy_compact(pw_host_copy *copy);

/* After a join or a stop. It needs no scope. */
void pw_host_copy_free(pw_host_copy *copy);

pw_channel *pw_host_copy_channels(const pw_host_copy *copy);

/* For data that crosses the link in another way. */
void pw_count_traffic(pw_direction direction, size_t bytes);

/* Fills in the figures about traffic. */
void pw_host_copy_stats(pageweave_offload_stats *stats);
