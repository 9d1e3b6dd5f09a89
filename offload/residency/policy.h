/* What moves, and when: evict what is needed last, and prefetch what is needed next. It is a pure
 * function of the buffers, their expected uses and the room, so it can be run on a recorded
 * sequence. It takes logarithmic time. */
#pragma once

#include "offload/residency/queues.h"

/* The first two are carried out only if the data is idle. The last two are host_policy.h's: a copy
 * is demoted from RAM to the disk. */
typedef enum {
    PW_NO_ACTION,
    PW_WRITE_BACK,
    PW_EVICT,
    PW_PREFETCH,
    PW_DROP_COPY,
    PW_DEMOTE
} pw_action_kind;

typedef struct {
    pw_action_kind kind;
    pw_entry *entry;
} pw_action;

static inline pw_action pw_act(pw_action_kind kind, pw_entry *entry) {
    return (pw_action){entry ? kind : PW_NO_ACTION, entry};
}

/* In bytes. */
typedef struct {
    size_t capacity; /* what can be allocated with headroom free; 0 until the GPU has been short */
    size_t allocated;
    size_t margin;   /* to be left free by prefetches */
    size_t quota;    /* to have on the host by the end of this forward pass */
    size_t shortage; /* what a request that is waiting needs freed */
} pw_room;

pw_action pw_policy(const pw_queues *queues, pw_room room);
