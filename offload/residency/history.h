/* When a paged buffer will be used next, going by the period before.
 *
 * Time is counted in operators, whose number does not vary with a batch's length. Each use has a
 * twin: the use at the same site one period earlier, perhaps of a buffer that is gone. The next use
 * is expected as long after this one as the twin's was. That predicts new activations too.
 *
 * That fails where the program picks its buffers as it goes, as a router picks experts. A site is
 * irregular while its buffers keep coming in a new order, and nothing is predicted there.
 *
 * Every call takes bounded time, but for a replay. The manager's lock guards it. */
#pragma once

#include <stdbool.h>

#include "allocator/base/report.h"
#include "allocator/base/tree.h"

/* Operators and uses share a log. Places in it count from 1, and 0 is none. */
typedef struct {
    struct pw_logged *log;
    struct pw_site *sites;
    uint64_t length, now;
    uint64_t current;      /* the place of the latest operator */
    uint64_t twin, unseen; /* of its twin, and of that one's first use not yet matched */
    uint64_t period;       /* when there last was a twin */
    uint64_t replayed;     /* the longest period that has been replayed */
    uint64_t unsettled;    /* the last time that a period or a regular gap was longer than that */
} pw_history;

typedef struct {
    uint64_t time;
    bool is_use;       /* or else it is the buffer's death, or a guess that only ranks it */
    bool is_irregular; /* so there is no time */
} pw_prediction;

/* The uses of something that follows no period. */
typedef struct {
    uint64_t last, last_gap, mean_gap;
    uint64_t equal_gaps; /* in a row */
} pw_recurrence;

/* Notes a use. Returns a time in the past, which ranks it behind all that is used in each period.
 */
uint64_t pw_recur(pw_recurrence *recurrence, const pw_history *history);

pageweave_status pw_history_open(pw_history *history);
void pw_history_begin_operator(pw_history *history, uint64_t site);

/* `living` has the buffers' serial numbers as keys. `last` is the place of this one's latest use.
 */
pw_prediction pw_history_use(pw_history *history, pw_node *living, uint64_t serial, uint64_t *last,
                             uint64_t site);

/* The uses in a job's first period have no twins. Once the period is found, replaying them predicts
 * the second. This returns the place to start from, or 0 if no replay is due. Another is due when a
 * much longer period is found, since the first may have been only a layer's. */
uint64_t pw_history_begin_replay(pw_history *history);

/* Returns the serial number of the buffer in the next use at a regular site, or 0 at the end. Sets
 * `time` to when that use is due again. */
uint64_t pw_history_replay(const pw_history *history, uint64_t *place, uint64_t *time);

/* False while a longer period may be about to show. In a job's first step the layers look like
 * periods, and recomputation then makes ever longer ones appear. */
bool pw_history_has_settled(const pw_history *history);

void pw_history_death(pw_history *history, uint64_t last);
