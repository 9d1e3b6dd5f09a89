/* A parcel's life, as its keeper reports it. */
#include <stdatomic.h>

#include "offload/residency/ledger.h"

/* Keeps every ledger reachable, so that a user's leak checker reports none. */
static pageweave_ledger *_Atomic newest_ledger;

pageweave_status pageweave_ledger_open(pageweave_ledger **ledger, int device) {
    pw_route *route = NULL;
    *ledger = NULL;
    PW_TRY(pw_route_get(device, &route));
    *ledger = malloc(sizeof **ledger);
    if (!*ledger)
        return PW_NO_METADATA();
    **ledger = (pageweave_ledger){.route = route, .pass = 1, .forecast = pw_forecast_for(device)};
    (*ledger)->lock = (pw_mutex)PW_MUTEX(PW_RANK_RESIDENCY);
    (*ledger)->opened_before = atomic_exchange(&newest_ledger, *ledger);
    return PAGEWEAVE_OK;
}

void pageweave_ledger_flush(pageweave_ledger *ledger) {
    if (pw_forked)
        return;
    pw_lock(&ledger->lock);
    ledger->round++;
    ledger->phase = PW_FLUSHING;
    pw_unlock(&ledger->lock);
}

static void before_away_changes(pageweave_ledger *ledger) {
    if (ledger->run_errands)
        pw_forecast_observe(&ledger->forecast, ledger->lists[PW_AWAY].bytes);
}

/* Returns the state that the parcel had. */
static pw_parcel_state withdraw(pageweave_parcel *parcel) {
    pageweave_ledger *ledger = parcel->ledger;
    pw_parcel_state state = parcel->state;
    if (state == PW_UNLISTED)
        return state;
    pw_lock(&ledger->lock);
    if (state == PW_AWAY)
        before_away_changes(ledger);
    pw_parcels *list = &ledger->lists[state];
    *(parcel->older ? &parcel->older->newer : &list->oldest) = parcel->newer;
    *(parcel->newer ? &parcel->newer->older : &list->newest) = parcel->older;
    list->count--;
    list->bytes -= parcel->transfer.size;
    parcel->state = PW_UNLISTED;
    pw_unlock(&ledger->lock);
    return state;
}

static void enlist(pageweave_parcel *parcel, pw_parcel_state state) {
    pageweave_ledger *ledger = parcel->ledger;
    if (state == PW_UNLISTED)
        return;
    pw_lock(&ledger->lock);
    if (state == PW_AWAY)
        before_away_changes(ledger);
    pw_parcels *list = &ledger->lists[state];
    pageweave_parcel *older = list->newest, *newer = NULL;
    for (; older && older->order > parcel->order; older = older->older)
        newer = older;
    parcel->older = older;
    parcel->newer = newer;
    *(older ? &older->newer : &list->oldest) = parcel;
    *(newer ? &newer->older : &list->newest) = parcel;
    list->count++;
    list->bytes += parcel->transfer.size;
    parcel->state = state;
    pw_unlock(&ledger->lock);
}

/* For a change that went through: the parcel may be asked for again in this round. */
static void advance(pageweave_parcel *parcel, pw_parcel_state state) {
    pw_lock(&parcel->ledger->lock);
    parcel->entered = parcel->ledger->round;
    parcel->asked = 0;
    pw_unlock(&parcel->ledger->lock);
    enlist(parcel, state);
}

/* A copy that failed leaves the data where it was before. */
static pageweave_status join(pageweave_parcel *parcel, pw_parcel_state state, CUstream stream) {
    pageweave_status status = pw_transfer_join(&parcel->transfer, stream);
    if (status != PAGEWEAVE_OK && state == PW_LEAVING)
        pw_transfer_drop(&parcel->transfer);
    return status;
}

static pageweave_status drop_copy(pageweave_parcel *parcel, pw_parcel_state state) {
    pw_transfer *transfer = &parcel->transfer;
    bool unjoined = state == PW_LEAVING || state == PW_BACK;
    pageweave_status status =
        unjoined ? pw_transfer_join(transfer, transfer->stream) : PAGEWEAVE_OK;
    pw_transfer_drop(transfer);
    return status;
}

static pageweave_status out_of_turn(const char *action) {
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "this parcel cannot be %s now", action);
}

pageweave_status pageweave_parcel_open(pageweave_parcel **parcel, pageweave_ledger *ledger,
                                       size_t size, uint64_t tag) {
    *parcel = NULL;
    if (!size)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "a parcel cannot be empty");
    *parcel = malloc(sizeof **parcel);
    if (!*parcel)
        return PW_NO_METADATA();
    **parcel = (pageweave_parcel){.ledger = ledger,
                                  .transfer = {.route = ledger->route, .size = size},
                                  .tag = tag,
                                  .urgency = PAGEWEAVE_MOVE_WHEN_NEEDED,
                                  .state = PW_UNLISTED};
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_parcel_close(pageweave_parcel *parcel) {
    if (!parcel || pw_forked)
        return PAGEWEAVE_OK;
    pageweave_status status = drop_copy(parcel, withdraw(parcel));
    free(parcel);
    return status;
}

pageweave_status pageweave_parcel_save(pageweave_parcel *parcel, pageweave_urgency urgency,
                                       uint64_t rank, unsigned flags) {
    PW_REFUSE_IN_CHILD();
    pageweave_ledger *ledger = parcel->ledger;
    pw_parcel_state state = withdraw(parcel);
    bool keeps_copy = flags & PAGEWEAVE_UNCHANGED && (state == PW_LEAVING || state == PW_AWAY);
    pageweave_status status = keeps_copy ? PAGEWEAVE_OK : drop_copy(parcel, state);

    pw_lock(&ledger->lock);
    if (ledger->run_errands && !(flags & PAGEWEAVE_RECOMPUTED))
        pw_forecast_forward(&ledger->forecast, ledger->lists[PW_AWAY].bytes);
    ledger->round++;
    ledger->phase = PW_SAVING;
    ledger->order += rank != ledger->last_rank;
    ledger->last_rank = rank;
    parcel->order = ledger->order;
    parcel->claimed_pass = 0;
    if (urgency < parcel->urgency)
        parcel->urgency = urgency;
    pw_unlock(&ledger->lock);
    advance(parcel, keeps_copy ? PW_LEAVING : PW_WAITING);
    return status;
}

pageweave_status pageweave_parcel_send(pageweave_parcel *parcel, const void *source,
                                       pageweave_stream stream) {
    PW_REFUSE_IN_CHILD();
    bool was_saved = parcel->entered;
    if (parcel->state != PW_WAITING)
        return was_saved ? PAGEWEAVE_OK : out_of_turn("sent");
    withdraw(parcel);
    pageweave_status status = pw_transfer_out(&parcel->transfer, (uintptr_t)source, stream);
    if (status == PAGEWEAVE_OK)
        advance(parcel, PW_LEAVING);
    else
        enlist(parcel, PW_WAITING);
    return status;
}

pageweave_status pageweave_parcel_release(pageweave_parcel *parcel) {
    PW_REFUSE_IN_CHILD();
    if (!pw_transfer_has_copy(&parcel->transfer))
        return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "the host has no copy of this parcel");
    pw_parcel_state state = withdraw(parcel);
    pageweave_status status = join(parcel, state, parcel->transfer.stream);
    if (!pw_transfer_has_copy(&parcel->transfer)) {
        enlist(parcel, PW_WAITING);
        return status;
    }
    /* A copy in that failed does not matter to data that nobody will read. */
    pw_lock(&parcel->ledger->lock);
    parcel->ledger->released_bytes += state == PW_AWAY ? 0 : parcel->transfer.size;
    pw_unlock(&parcel->ledger->lock);
    advance(parcel, PW_AWAY);
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_parcel_fetch(pageweave_parcel *parcel, void *target,
                                        pageweave_stream stream) {
    PW_REFUSE_IN_CHILD();
    if (parcel->state != PW_AWAY)
        return out_of_turn("fetched");
    withdraw(parcel);
    pageweave_status status = pw_transfer_in(&parcel->transfer, (uintptr_t)target, stream);
    if (status == PAGEWEAVE_OK)
        advance(parcel, PW_BACK);
    else
        enlist(parcel, PW_AWAY);
    return status;
}

static void note_claim(pageweave_parcel *parcel, bool missed) {
    pageweave_ledger *ledger = parcel->ledger;
    pw_lock(&ledger->lock);
    ledger->round++;
    ledger->phase = PW_CLAIMING;
    pw_forecast_backward(&ledger->forecast);
    bool again = parcel->claimed_pass == ledger->pass;
    /* A graph that was retained is run from its end once more. */
    if (again && missed && parcel->order > ledger->cursor)
        ledger->pass++;
    /* Data that several nodes saved lies at the last of them, which says nothing of the rest. */
    if (!again || missed)
        ledger->cursor = parcel->order;
    parcel->claimed_pass = ledger->pass;
    if (missed && ledger->last_miss)
        ledger->stale_before = ledger->last_miss;
    ledger->last_miss = missed ? ledger->round : 0;
    pw_unlock(&ledger->lock);
}

static pageweave_status hand_out(pageweave_parcel *parcel, bool missed) {
    note_claim(parcel, missed);
    /* Whoever claimed it may write to it, so it can only leave again with a new copy. */
    if (parcel->urgency == PAGEWEAVE_MOVE_WHEN_NEEDED) {
        pw_transfer_drop(&parcel->transfer);
        advance(parcel, PW_WAITING);
    }
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_parcel_claim(pageweave_parcel *parcel, void *target,
                                        pageweave_stream stream) {
    PW_REFUSE_IN_CHILD();
    /* A prefetch that failed is simply made again. */
    if (parcel->state == PW_BACK) {
        withdraw(parcel);
        if (join(parcel, PW_BACK, stream) == PAGEWEAVE_OK)
            return hand_out(parcel, false);
        enlist(parcel, PW_AWAY);
    }
    bool missed = parcel->state == PW_AWAY && target;
    if (missed) {
        pw_count_late_fetch();
        PW_TRY(pageweave_parcel_fetch(parcel, target, stream));
    }
    pw_parcel_state state = withdraw(parcel);
    pageweave_status status = join(parcel, state, stream);
    if (status != PAGEWEAVE_OK && state != PW_LEAVING) {
        enlist(parcel, PW_AWAY);
        return status;
    }
    return hand_out(parcel, missed);
}
