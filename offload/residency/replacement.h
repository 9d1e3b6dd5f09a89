/* The policy for paged buffers: evict what is needed last, and prefetch what is needed next. Like
 * pw_policy it is a pure function, and takes logarithmic time. */
#pragma once

#include "offload/residency/policy.h"

pw_action pw_replacement(const pw_queues *queues, pw_room room);

/* How much may be on its way in each direction. A larger window adds traffic and no overlap. */
static inline size_t pw_paging_window(size_t capacity) { return capacity / 32; }
