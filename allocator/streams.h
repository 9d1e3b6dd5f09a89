/* Stream order: when memory that one stream freed may be unmapped, or used by another. */
#pragma once

#include "allocator/types.h"

/* Finds or makes the record and takes a reference. NULL without host memory. Enters the context
 * itself if it has to. */
pw_stream *pw_stream_hold(pw_device *device, CUstream handle, bool permanent);

static inline bool pw_stream_has_settled(const pw_device *device, const pw_stream *stream,
                                         uint64_t tick) {
    return tick <= stream->settled || tick <= device->settled;
}

/* Returns the tick for a free happening now. Enters the context itself if it has to. */
uint64_t pw_stream_tick(pw_device *device, pw_stream *stream);

/* Finds out how far the stream has got, without waiting. */
void pw_stream_poll(pw_device *device, pw_stream *stream);

/* Makes common the settled holes of every stream but `except`, and forgets unused streams. */
void pw_streams_share(pw_device *device, const pw_stream *except);

/* Freed bytes that no event covers, and that only a synchronisation would give to `except`. */
size_t pw_streams_unwatched_bytes(pw_device *device, const pw_stream *except);

/* Gives `borrower` every hole, making it wait on the card for the streams that freed them. */
void pw_streams_borrow(pw_device *device, pw_stream *borrower);

/* Waits for the whole device, with the lock released meanwhile. */
pageweave_status pw_streams_synchronize(pw_device *device);
