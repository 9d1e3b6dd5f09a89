/* Blocks that are freed but still in use by streams recorded on them. GPU and host blocks
 * both embed a pw_uses, and their pool keeps a pw_pending under its own lock.
 *
 * A transient stream may be destroyed, and its handle given to another, at any time. So it is
 * touched only during a call that names it. Its event is recorded at the first such call after the
 * free, and without one only a synchronisation of its GPU ends the use. */
#pragma once

#include "allocator/base/context.h"

typedef struct pw_use {
    pw_context *context;
    CUstream stream;
    pw_event *event; /* taken early, so that a free has nothing left to allocate */
    bool recorded, transient;
    uint64_t identity;        /* of a transient stream */
    uint64_t synchronization; /* the last that began before the free */
    struct pw_use *next;      /* of its block */

    /* From the free on, it is in a line of the uses of its stream, which pass in that order. */
    struct pw_uses *block;
    struct pw_use *behind;
    struct pw_line {
        struct pw_use *last;
        struct pw_use *owed;      /* the first whose event may not have been recorded */
        struct pw_use *next_line; /* its first use */
    } line;                       /* kept by the first in it */
} pw_use;

typedef struct pw_uses {
    pw_use *first;
    struct pw_uses *next_pending, *previous_pending;
} pw_uses;

/* Oldest first. */
typedef struct {
    pw_uses *first, *last;
    pw_use *lines;
    size_t waits; /* the uses in all lines */
} pw_pending;

/* A stream that is not transient lives until the free. For one that is, this also records the
 * events that blocks in the pool's queues are owed on it. */
pageweave_status pw_uses_add(pw_uses *uses, pw_context *context, CUstream stream, bool transient,
                             pw_pending *queues, size_t queue_count);

/* Adds up `size_of` for the blocks that nothing but a synchronisation is sure to free, once for
 * each stream of which that is so. */
size_t pw_pending_unwatched(const pw_pending *pending, size_t (*size_of)(const pw_uses *));

/* At the free: records an event on each stream that is not transient, and queues the block. */
void pw_pending_add(pw_pending *pending, pw_uses *uses);

/* Hands each block whose events have passed to `retire`. It asks about one unfinished event of
 * a stream, and looks past at most `patience` streams that have one. */
void pw_pending_reap(pw_pending *pending, size_t patience, void (*retire)(void *pool, pw_uses *),
                     void *pool);

/* Waits for one stream of a queued block, with `lock` released meanwhile. */
pageweave_status pw_uses_wait(pw_uses *uses, pw_mutex *lock);

/* The two names of the legacy default stream are one stream. */
static inline CUstream pw_stream_canonical(CUstream stream) {
    return stream == CU_STREAM_LEGACY ? NULL : stream;
}
