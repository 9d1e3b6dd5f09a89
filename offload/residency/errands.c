/* What moves, and when. */
#include "offload/residency/ledger.h"

/* Data that leaves as soon as it is idle may have this much on the card, going each way. */
#define WINDOW_BYTES (128 * PW_MIB)
enum { WINDOW_PARCELS = 4 };

/* Data that left only for lack of room comes back this far ahead, where there is room. */
#define SPILL_WINDOW_BYTES (256 * PW_MIB)

/* The shortage that this thread is trying to relieve. */
static _Thread_local struct {
    const pageweave_ledger *ledger;
    size_t goal; /* for released_bytes */
} shortage;

static pageweave_ledger *_Atomic spillable[PW_MAX_DEVICES];

typedef struct {
    pageweave_errand kind;
    pageweave_parcel *parcel;
} errand;

static pageweave_parcel *unasked(const pageweave_ledger *ledger, pageweave_parcel *parcel) {
    while (parcel && parcel->asked == ledger->round)
        parcel = parcel->newer;
    return parcel;
}

static pageweave_parcel *oldest_unasked(const pageweave_ledger *ledger, pw_parcel_state state) {
    return unasked(ledger, ledger->lists[state].oldest);
}

/* The oldest data is needed last. Giving up a prefetch costs no copy out. */
static errand relieve_shortage(const pageweave_ledger *ledger) {
    size_t wanted = pw_excess(shortage.goal, ledger->released_bytes);
    pageweave_parcel *parcel = NULL;
    if (!wanted)
        return (errand){0};
    if ((parcel = oldest_unasked(ledger, PW_BACK)))
        return (errand){PAGEWEAVE_RELEASE, parcel};
    if (ledger->lists[PW_LEAVING].bytes < wanted && (parcel = oldest_unasked(ledger, PW_WAITING)))
        return (errand){PAGEWEAVE_SEND_IF_IDLE, parcel};
    return (errand){PAGEWEAVE_RELEASE, oldest_unasked(ledger, PW_LEAVING)};
}

static bool exceeds_window(size_t count, size_t bytes) {
    return count > 1 && (count > WINDOW_PARCELS || bytes > WINDOW_BYTES);
}

static pageweave_parcel *next_to_release(const pageweave_ledger *ledger) {
    const pw_parcels *leaving = &ledger->lists[PW_LEAVING];
    pageweave_parcel *parcel = oldest_unasked(ledger, PW_LEAVING);
    if (ledger->phase == PW_FLUSHING)
        return parcel;
    /* Such data is in use until the flush, so nothing would be freed. */
    while (parcel && parcel->urgency == PAGEWEAVE_MOVE_NOW)
        parcel = unasked(ledger, parcel->newer);
    if (!parcel || (parcel->urgency == PAGEWEAVE_MOVE_WHEN_IDLE &&
                    exceeds_window(leaving->count, leaving->bytes)))
        return parcel;
    return pw_transfer_has_ended(&parcel->transfer) ? parcel : NULL;
}

/* Data that stays in use, such as a weight, is asked about less and less often. */
static bool is_due(const pageweave_ledger *ledger, const pageweave_parcel *parcel) {
    return !parcel->asked || ledger->phase == PW_FLUSHING ||
           ledger->round > parcel->asked + pw_excess(parcel->asked, parcel->entered) / 2;
}

static errand next_to_send(const pageweave_ledger *ledger) {
    bool spilling = ledger->run_errands &&
                    pw_forecast_wants_more(&ledger->forecast, ledger->lists[PW_LEAVING].bytes,
                                           ledger->lists[PW_AWAY].bytes);
    if (ledger->run_errands && !spilling)
        return (errand){0};
    for (pageweave_parcel *parcel = oldest_unasked(ledger, PW_WAITING); parcel;
         parcel = unasked(ledger, parcel->newer)) {
        if (parcel->urgency == PAGEWEAVE_MOVE_NOW && !parcel->asked)
            return (errand){PAGEWEAVE_SEND, parcel};
        if ((spilling || parcel->urgency != PAGEWEAVE_MOVE_WHEN_NEEDED) && is_due(ledger, parcel))
            return (errand){PAGEWEAVE_SEND_IF_IDLE, parcel};
    }
    return (errand){0};
}

static bool may_fetch(const pageweave_ledger *ledger, const pageweave_parcel *parcel) {
    const pw_parcels *back = &ledger->lists[PW_BACK];
    size_t size = parcel->transfer.size;
    if (parcel->urgency == PAGEWEAVE_MOVE_WHEN_NEEDED)
        return (!back->count || back->bytes + size <= SPILL_WINDOW_BYTES) &&
               pw_forecast_has_room(&ledger->forecast, size);
    if (parcel->urgency == PAGEWEAVE_MOVE_WHEN_IDLE)
        return !exceeds_window(back->count + 1, back->bytes + size);
    /* A whole layer's compute hides the copy, so one layer ahead is enough. */
    return !back->count || back->oldest->order == parcel->order;
}

static errand next_to_fetch(const pageweave_ledger *ledger) {
    for (pageweave_parcel *parcel = oldest_unasked(ledger, PW_BACK); parcel;
         parcel = unasked(ledger, parcel->newer))
        if (parcel->entered < ledger->stale_before && parcel->urgency != PAGEWEAVE_MOVE_WHEN_NEEDED)
            return (errand){PAGEWEAVE_RELEASE, parcel};

    pageweave_parcel *parcel = ledger->lists[PW_AWAY].newest;
    while (parcel && (parcel->order > ledger->cursor || parcel->claimed_pass == ledger->pass))
        parcel = parcel->older;
    bool fetches = parcel && parcel->asked != ledger->round && may_fetch(ledger, parcel);
    return (errand){PAGEWEAVE_FETCH, fetches ? parcel : NULL};
}

static errand choose(const pageweave_ledger *ledger) {
    if (shortage.ledger == ledger)
        return relieve_shortage(ledger);
    if (ledger->phase == PW_CLAIMING)
        return next_to_fetch(ledger);
    pageweave_parcel *leaving = next_to_release(ledger);
    return leaving ? (errand){PAGEWEAVE_RELEASE, leaving} : next_to_send(ledger);
}

pageweave_errand pageweave_next_errand(pageweave_ledger *ledger, uint64_t *tag) {
    if (pw_forked)
        return PAGEWEAVE_NO_ERRAND;
    pw_lock(&ledger->lock);
    errand chosen = choose(ledger);
    if (chosen.parcel) {
        chosen.parcel->asked = ledger->round;
        *tag = chosen.parcel->tag;
    }
    pw_unlock(&ledger->lock);
    return chosen.parcel ? chosen.kind : PAGEWEAVE_NO_ERRAND;
}

void pageweave_ledger_answer_shortages(pageweave_ledger *ledger,
                                       void (*run_errands)(pageweave_ledger *ledger)) {
    pw_lock(&ledger->lock);
    pageweave_ledger *_Atomic *first = &spillable[ledger->route->context->ordinal];
    if (!ledger->run_errands && run_errands) {
        ledger->run_errands = run_errands;
        do
            ledger->next_spillable = *first;
        while (!atomic_compare_exchange_weak(first, &ledger->next_spillable, ledger));
    }
    pw_unlock(&ledger->lock);
}

bool pw_can_spill(int device) { return spillable[device]; }

size_t pw_spilled_bytes(int device) {
    size_t bytes = 0;
    for (pageweave_ledger *ledger = spillable[device]; ledger; ledger = ledger->next_spillable) {
        pw_lock(&ledger->lock);
        bytes += ledger->lists[PW_AWAY].bytes;
        pw_unlock(&ledger->lock);
    }
    return bytes;
}

bool pw_spill(int device, size_t bytes) {
    size_t freed = 0;
    for (pageweave_ledger *ledger = spillable[device]; ledger && freed < bytes && !shortage.ledger;
         ledger = ledger->next_spillable) {
        pw_lock(&ledger->lock);
        size_t before = ledger->released_bytes;
        ledger->round++;
        pw_forecast_shortage(&ledger->forecast);
        pw_unlock(&ledger->lock);

        shortage.ledger = ledger;
        shortage.goal = before + bytes - freed;
        ledger->run_errands(ledger);
        shortage.ledger = NULL;

        pw_lock(&ledger->lock);
        freed += ledger->released_bytes - before;
        pw_unlock(&ledger->lock);
    }
    return freed;
}
