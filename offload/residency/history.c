#include "offload/residency/history.h"

#include <stdlib.h>

#include "offload/residency/queues.h"
#include "offload/residency/tuning.h"

/* A step of a large model logs some tens of thousands. */
enum { LOG_LENGTH = 1 << 20, LONGEST_SEARCH = 32 };

typedef struct pw_logged {
    uint64_t site, time;
    uint64_t serial;    /* 0 for an operator */
    uint64_t previous;  /* the place of the same buffer's use before */
    uint32_t into;      /* how far it lies behind its operator */
    uint32_t gap : 31;  /* to its next use or its death; 0 until then */
    uint32_t fatal : 1; /* it was the last */
} logged;

pageweave_status pw_history_open(pw_history *history) {
    *history = (pw_history){.log = calloc(LOG_LENGTH, sizeof(logged)), .now = 1};
    return history->log ? PAGEWEAVE_OK : PW_NO_METADATA();
}

/* NULL if it has been overwritten, or is yet to come. */
static logged *at(const pw_history *history, uint64_t place) {
    bool kept = place && place <= history->length && place + LOG_LENGTH > history->length;
    return kept ? &history->log[place % LOG_LENGTH] : NULL;
}

static uint64_t append(pw_history *history, logged added) {
    history->log[++history->length % LOG_LENGTH] = added;
    return history->length;
}

void pw_history_begin_operator(pw_history *history, uint64_t site) {
    history->current = append(history, (logged){.site = site, .time = ++history->now});
    uint64_t place = history->twin ? history->unseen : 0;
    const logged *next = NULL;
    while ((next = at(history, place)) && next->serial)
        place++;
    history->twin = next && next->site == site && place != history->current ? place : 0;
    history->unseen = place + 1;
}

/* Some uses have no twin, since small tensors are not paged and sizes vary. */
static uint64_t in_twin_operator(const pw_history *history, uint64_t site) {
    for (uint64_t i = 0; history->twin && i < LONGEST_SEARCH; i++) {
        const logged *use = at(history, history->unseen + i);
        if (!use || !use->serial)
            break;
        if (use->site == site)
            return history->unseen + i;
    }
    return 0;
}

static uint64_t in_own_past(const pw_history *history, uint64_t place, uint64_t site) {
    const logged *use = NULL;
    for (int i = 0; i < LONGEST_SEARCH && (use = at(history, place)); i++, place = use->previous)
        if (use->site == site && use->time < history->now)
            return place;
    return 0;
}

static bool is_living(pw_node *living, uint64_t serial) {
    const pw_node *found = pw_tree_from(living, serial, serial);
    return found && found->key == serial;
}

/* A buffer that lasts, such as a weight, finds the period anew in its own past. But a mask that
 * every layer reads would take a layer for the period, although last step's mask is its twin. */
static const logged *find_twin(pw_history *history, pw_node *living, uint64_t serial, uint64_t last,
                               uint64_t site) {
    uint64_t place = in_twin_operator(history, site);
    const logged *twin = at(history, place);
    uint64_t own = twin && twin->serial == serial ? 0 : in_own_past(history, last, site);
    if (own > place ? !twin || is_living(living, twin->serial) : own)
        twin = at(history, place = own);
    if (twin) {
        history->twin = place - twin->into;
        history->unseen = place + 1;
        history->period = history->now - twin->time;
    }
    return twin;
}

static void end_gap(const pw_history *history, uint64_t place, bool fatal) {
    logged *use = at(history, place);
    if (!use)
        return;
    use->gap = pw_min(pw_max(1, history->now - use->time), INT32_MAX) & INT32_MAX;
    use->fatal = fatal;
}

static bool is_about(uint64_t gap, uint64_t period) {
    uint64_t tolerance = period / PW_PERIOD_TOLERANCE_PART;
    return gap + tolerance >= period && gap < period + tolerance;
}

pw_prediction pw_history_use(pw_history *history, pw_node *living, uint64_t serial, uint64_t *last,
                             uint64_t site) {
    end_gap(history, *last, false);
    const logged *twin = find_twin(history, living, serial, *last, site);
    const logged *before = at(history, *last);
    /* A new site, as in the first token after a prompt, for a buffer that is used once a period. */
    if (!twin && before && is_about(before->gap, history->period))
        twin = before;
    /* With no twin it is due now, and so ages as under LRU. If the twin still waits for its next
     * use, the oldest of such buffers goes first, as suits what waits for backward. */
    pw_prediction next = !twin        ? (pw_prediction){history->now, false}
                         : !twin->gap ? (pw_prediction){PW_NEVER - history->now, false}
                                      : (pw_prediction){history->now + twin->gap, !twin->fatal};
    *last = append(history, (logged){.site = site,
                                     .time = history->now,
                                     .serial = serial,
                                     .previous = *last,
                                     .into = (uint32_t)(history->length + 1 - history->current)});
    return next;
}

void pw_history_death(pw_history *history, uint64_t last) { end_gap(history, last, true); }
