/* Blocks that are freed but still in use by streams recorded on them. Device and host blocks
 * both embed a pw_uses, and their pool keeps a pw_pending under its own lock.
 *
 * A transient stream may be destroyed, and its handle given to another, at any time. So it is
 * touched only during a call that names it. Its event is recorded at the first such call after the
 * free, and without one only a synchronisation of its device ends the use. */
#pragma once

#include "allocator/base/context.h"

typedef struct pw_use {
    pw_context *context;
    CUstream stream;
    pw_event *event; /* taken early, so that a free has nothing left to allocate */
    bool recorded, transient;
    uint64_t identity;        /* of a transient stream */
    uint64_t synchronization; /* the last that began before the free */
    struct pw_use *next;
} pw_use;

typedef struct pw_uses {
    pw_use *first;
    struct pw_uses *next_pending;
} pw_uses;

/* Oldest first. */
typedef struct {
    pw_uses *first, *last;
} pw_pending;

/* A stream that is not transient lives until the free. For one that is, this also records the
 * events that blocks in the pool's queues are owed on it. */
pageweave_status pw_uses_add(pw_uses *uses, pw_context *context, CUstream stream, bool transient,
                             pw_pending *queues, size_t queue_count);

/* Whether nothing but a synchronisation is sure to free this queued block. */
bool pw_uses_are_unwatched(const pw_uses *uses);

/* At the free: records an event on each stream that is not transient, and queues the block. */
void pw_pending_add(pw_pending *pending, pw_uses *uses);

/* Hands each block whose events have passed to `retire`. It looks past at most `patience` blocks
 * that have not, so that the cost need not grow with the queue. */
void pw_pending_reap(pw_pending *pending, size_t patience, void (*retire)(void *pool, pw_uses *),
                     void *pool);

/* Waits for one stream of a queued block, with `lock` released meanwhile. */
pageweave_status pw_uses_wait(pw_uses *uses, pw_mutex *lock);

/* The two names of the legacy default stream are one stream. */
static inline CUstream pw_stream_canonical(CUstream stream) {
    return stream == CU_STREAM_LEGACY ? NULL : stream;
}
