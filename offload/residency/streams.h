/* The streams that use a buffer, and those that may do so unannounced.
 *
 * Of a buffer's streams, the last permanent one is its anchor: transfers follow it, and it waits
 * for them. A transient stream may be destroyed at any time, so an event stands in for it.
 *
 * All but pw_streams_switch need a scope open. */
#pragma once

#include "allocator/base/context.h"

typedef struct pw_user {
    CUstream stream;
    pw_event *event; /* for a transient stream */
    uint64_t identity;
    struct pw_user *next;
} pw_user;

typedef struct {
    CUstream anchor; /* the default stream, until another is known */
    bool anchored;
    pw_user *others;
} pw_users;

pageweave_status pw_users_add(pw_users *users, pw_context *context, CUstream stream,
                              bool transient);
void pw_users_clear(pw_users *users, pw_context *context);

/* Makes the anchor wait for all that the buffer's other streams have been given. It sets
 * `capturing` and stops if one of them is being captured. */
pageweave_status pw_users_follow(const pw_users *users, pw_context *context, bool *capturing);

/* The same for every stream that a thread has made current, and that has not been idle since. If
 * an unknown stream is among them, the host waits for the GPU. */
pageweave_status pw_streams_follow(CUstream anchor, pw_context *context, bool *capturing);

/* Whether an unknown stream may be at work, and waiting for the GPU would spoil no capture. */
bool pw_streams_may_await_unknown(const pw_context *context);

/* A thread leaves one stream for another. Each is permanent, or PAGEWEAVE_UNKNOWN_STREAM. */
pageweave_status pw_streams_switch(int device, CUstream from, CUstream to);
