/* Copy channels: each GPU has one to the host and one back, so that both directions of the link
 * work at once. Their streams are non-blocking, and are never closed. */
#pragma once

#include "allocator/base/context.h"

typedef enum { PW_TO_HOST, PW_TO_DEVICE, PW_DIRECTIONS } pw_direction;

/* For each direction. One thread's memcpy moves about a sixth of what PCIe 5 carries. */
enum { PW_WORKERS = 8 };

/* A staging worker's own stream, and the event on which it sleeps. */
typedef struct {
    CUstream stream;
    CUevent drained;
} pw_lane;

typedef struct {
    pw_context *context;
    pw_direction direction;
    CUstream direct; /* for pinned memory */
    pw_lane lanes[PW_WORKERS];
    _Atomic uint64_t order_lost, order_restored; /* counts, kept in the first of the two */
} pw_channel;

/* Gives the GPU's two, indexed by direction. */
pageweave_status pw_channels_open(int device, pw_channel **channels);

/* When ordering by events has failed, the host has to see the GPU finish. Until that succeeds,
 * which the second tries again, no memory that a transfer was using may be freed. */
void pw_channels_lose_order(pw_channel *channels);
pageweave_status pw_channels_settle(pw_channel *channels);

/* The context entered, the channels settled, and the thread free to wait and query beside a stream
 * capture. One that did not open may be closed too. */
typedef struct {
    bool open, has_entered; /* the second unless the context was current already */
    CUstreamCaptureMode mode;
} pw_scope;

pageweave_status pw_scope_open(pw_channel *channels, pw_scope *scope);
void pw_scope_close(pw_scope scope);

/* Returns, from the calling function, what `call` gives inside a scope. */
#define PW_RETURN_IN_SCOPE(channels, call)                                                         \
    do {                                                                                           \
        pw_scope scope;                                                                            \
        PW_TRY(pw_scope_open(channels, &scope));                                                   \
        pageweave_status result = (call);                                                          \
        pw_scope_close(scope);                                                                     \
        return result;                                                                             \
    } while (0)

/* The rest need the context entered. Lanes are made only once a copy is staged. */
pageweave_status pw_channel_add_lanes(pw_channel *channel, size_t count);

pageweave_status pw_channel_copy(const pw_channel *channel, uintptr_t device_address, void *host,
                                 size_t size, CUstream stream);
