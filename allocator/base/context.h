/* Each GPU's primary context, and its free list of events. */
#pragma once

#include "allocator/base/driver.h"

enum { PW_MAX_DEVICES = 64 };

typedef struct pw_event {
    CUevent handle;
    struct pw_event *next;
} pw_event;

typedef struct {
    int ordinal;
    CUdevice device;
    CUcontext handle;
    pw_mutex events_lock;
    pw_event *spare_events;
    /* Our synchronisations are numbered from 1 as they begin. */
    _Atomic uint64_t last_begun, last_finished;
} pw_context;

/* Opens the driver and the context on first use. Contexts are never released. */
pageweave_status pw_context_get(int ordinal, pw_context **context);

/* A context that the process already has, so that pinning starts none on an unused GPU. */
pageweave_status pw_context_any(pw_context **context);

/* Leave only what was entered. */
pageweave_status pw_context_enter(const pw_context *context);
void pw_context_leave(void);

/* Between these, the thread may pin, query and wait without spoiling any stream capture. */
CUstreamCaptureMode pw_capture_relax(void);
void pw_capture_restore(CUstreamCaptureMode mode);

/* Such a stream can be neither asked nor given an event of ours. Needs the context entered. */
bool pw_stream_is_capturing(CUstream stream);

/* These block: hold no lock. */
pageweave_status pw_context_synchronize(pw_context *context);
pageweave_status pw_contexts_synchronize_active(void);

/* Tells a live stream from every other that has had its handle, or gives 0 if the driver cannot.
 * Needs the context entered. */
uint64_t pw_stream_identity(CUstream stream);

/* Needs the context entered. */
pageweave_status pw_event_take(pw_context *context, pw_event **event);
void pw_event_put(pw_context *context, pw_event *event);

/* The same for a place that holds an event or NULL. */
static inline pageweave_status pw_event_need(pw_context *context, pw_event **event) {
    return *event ? PAGEWEAVE_OK : pw_event_take(context, event);
}

void pw_event_drop(pw_context *context, pw_event **event);

/* True in the child of a fork after the driver was opened. CUDA is unusable there and a lock
 * may be held by a thread that no longer exists, so every entry point asks first. */
extern bool pw_forked;
#define PW_REFUSE_IN_CHILD()                                                                       \
    do {                                                                                           \
        if (pw_forked)                                                                             \
            return PW_FAIL(PAGEWEAVE_DRIVER_ERROR,                                                 \
                           "CUDA cannot be used in a forked child; use the spawn start method");   \
    } while (0)
