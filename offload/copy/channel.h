/* What the copies between one device and the host share. Routes are never closed. */
#pragma once

#include "allocator/base/context.h"
#include "allocator/base/ranges.h"

enum { PW_RING_SLOTS = 4 };

/* Each stream carries both directions. That orders every reuse of host memory behind the copies
 * that touched it, with no event and no wait: the route's own pinned memory is only ever reached
 * from `direct`, and pageable memory only by the worker. */
typedef struct {
    pw_context *context;
    CUstream direct, staged;
    CUevent slot_events[PW_RING_SLOTS];
    pw_holes pinned; /* under the store's lock */
} pw_route;
