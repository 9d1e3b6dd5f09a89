/* A keeper's parcels on one device, each in the list of its state.
 *
 * waiting  On the card alone.
 * leaving  On the card, with a copy out started.
 * away     On the host alone.
 * back     On the host, with a copy in started ahead of its claim.
 *
 * A parcel is in no list before its first save, once claimed, and during any call on it. So
 * whoever holds the ledger's lock may read the transfers of listed parcels. */
#pragma once

#include "offload/copy/transfer.h"
#include "offload/residency/forecast.h"

typedef enum { PW_WAITING, PW_LEAVING, PW_AWAY, PW_BACK, PW_UNLISTED } pw_parcel_state;

struct pageweave_parcel {
    pageweave_ledger *ledger;
    pw_transfer transfer;
    uint64_t tag;
    pageweave_urgency urgency;
    pw_parcel_state state;
    pageweave_parcel *older, *newer;
    uint64_t order;        /* its place among the saves */
    uint64_t entered;      /* the round in which it got its state */
    uint64_t asked;        /* the last round with an errand for it, in this state */
    uint64_t claimed_pass; /* the last backward pass that claimed it */
};

/* Sorted by order. */
typedef struct {
    pageweave_parcel *oldest, *newest;
    size_t count, bytes;
} pw_parcels;

struct pageweave_ledger {
    pw_mutex lock; /* taken before the device's, and never held across a wait */
    pw_route *route;
    pw_parcels lists[PW_UNLISTED];

    /* Each save, claim, flush and shortage begins a round, in which no errand is given twice. */
    uint64_t round;
    enum { PW_SAVING, PW_FLUSHING, PW_CLAIMING } phase;
    uint64_t order, last_rank;

    uint64_t cursor; /* the order of the last claim: what lies below it is wanted next */
    uint64_t pass;
    uint64_t last_miss;    /* the round of the last claim, if that was not prefetched */
    uint64_t stale_before; /* prefetches from earlier rounds guessed wrong */

    size_t released_bytes;
    pw_forecast forecast;
    void (*run_errands)(pageweave_ledger *ledger);
    pageweave_ledger *next_spillable, *opened_before;
};

/* Whether some ledger on the device answers shortages. */
bool pw_can_spill(int device);

/* Has the device's keepers free about `bytes`. Returns whether they freed any. Hold no lock. */
bool pw_spill(int device, size_t bytes);

/* What such ledgers have on the host alone. */
size_t pw_spilled_bytes(int device);
