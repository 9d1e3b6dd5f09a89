/* Stream order: when memory that one stream freed may be unmapped, or used by another. */
#pragma once

#include "allocator/types.h"

/* Finds or makes the record and takes a reference. NULL without host memory. Enters the context
 * itself if it has to. */
pw_stream *pw_stream_hold(pw_device *device, CUstream handle, bool permanent);

static inline bool pw_stream_has_settled(const pw_device *device, const pw_stream *stream,
                                         uint64_t epoch) {
    return epoch <= stream->settled || epoch <= device->settled;
}

/* Returns the epoch for a free happening now. Enters the context itself if it has to. */
uint64_t pw_stream_epoch(pw_device *device, pw_stream *stream);

/* Finds out how far the stream has got, without waiting. */
void pw_stream_poll(pw_device *device, pw_stream *stream);

/* Makes common the settled holes of every stream but `except`, and forgets unused streams. */
void pw_streams_share(pw_device *device, const pw_stream *except);

/* Freed bytes that no event covers, and that only a synchronisation would give to `except`. */
size_t pw_streams_unwatched_bytes(pw_device *device, const pw_stream *except);

/* Gives `borrower` every hole, making it wait on the GPU for the streams that freed them. */
void pw_streams_borrow(pw_device *device, pw_stream *borrower);

/* Returns whether every stream is past all of its frees, without waiting. */
bool pw_streams_settle(pw_device *device);

/* Waits for the whole GPU, with the lock released meanwhile. */
pageweave_status pw_streams_synchronize(pw_device *device);
