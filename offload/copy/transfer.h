/* Moving one range of device memory to the host and back, ordered by events. This is mechanism
 * alone: the ledger decides when. Calls on one transfer must not overlap. */
#pragma once

#include "offload/copy/staging.h"
#include "offload/copy/store.h"

typedef struct {
    pw_route *route;
    size_t size;
    pw_lodging lodging;
    pw_event *ready, *done[PW_TIERS]; /* held as long as the lodging */
    bool in_flight[PW_TIERS];         /* the last copy has a part in this tier */
    CUstream stream;                  /* that the last copy followed */
    pw_job job;
} pw_transfer;

/* The first route pins the ring. */
pageweave_status pw_route_get(int ordinal, pw_route **route);

static inline bool pw_transfer_has_copy(const pw_transfer *transfer) {
    return transfer->lodging.pieces[PW_PINNED] || transfer->lodging.pieces[PW_PAGEABLE];
}

/* Each copy follows all that `stream` has been given. The one before must have been joined. A
 * failed call leaves no copy running. */
pageweave_status pw_transfer_out(pw_transfer *transfer, uintptr_t source, CUstream stream);
pageweave_status pw_transfer_in(pw_transfer *transfer, uintptr_t target, CUstream stream);

/* Makes `stream` wait for the last copy. The caller waits only until the worker has queued its
 * last chunk. After a failure the copy has stopped, and is incomplete. */
pageweave_status pw_transfer_join(pw_transfer *transfer, CUstream stream);

/* Whether the last copy is known to have ended. Never waits. */
bool pw_transfer_has_ended(const pw_transfer *transfer);

/* Gives up the host copy, after a join. */
void pw_transfer_drop(pw_transfer *transfer);

void pw_count_late_fetch(void);
