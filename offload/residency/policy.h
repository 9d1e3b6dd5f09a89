/* What moves, and when: a pure function of the buffers, their expected uses and the room. It takes
 * logarithmic time, and can be run on a recorded sequence. */
#pragma once

#include "offload/residency/queues.h"

typedef enum {
    PW_NO_ACTION,
    PW_WRITE_BACK,
    PW_WRITE_BACK_IF_IDLE, /* if nothing else refers to the data */
    PW_EVICT,
    PW_PREFETCH,
} pw_action_kind;

typedef struct {
    pw_action_kind kind;
    pw_entry *entry;
} pw_action;

/* In bytes. */
typedef struct {
    size_t
        capacity; /* what can be allocated with headroom free; 0 while nothing says it is short */
    size_t allocated;
    size_t quota;    /* to have on the host by the end of this forward pass */
    size_t shortage; /* what a request that is waiting needs freed */
} pw_room;

pw_action pw_policy(const pw_queues *queues, pw_room room);
