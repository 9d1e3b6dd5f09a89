#include "offload/residency/policy.h"

#include "offload/residency/tuning.h"

static const pw_action nothing = {PW_NO_ACTION, NULL};

static pw_action act(pw_action_kind kind, pw_entry *entry) {
    return entry ? (pw_action){kind, entry} : nothing;
}

/* Finding buffers */

static pw_entry *first_in(pw_node *queue) { return (pw_entry *)pw_tree_first(queue); }

static pw_entry *last_in(pw_node *queue) {
    return (pw_entry *)pw_tree_up_to(queue, UINT64_MAX, UINT64_MAX);
}

/* If an entry has larger ones below it, the next is among them, which shortens the search. */
static pw_entry *after(pw_entry *entry) {
    pw_node *below = entry->queued.larger;
    return (pw_entry *)pw_tree_next(below ? below : *entry->queue, &entry->queued);
}

static pw_entry *before(const pw_entry *entry) {
    return (pw_entry *)pw_tree_up_to(*entry->queue, entry->queued.key, entry->queued.tie - 1);
}

/* The time until its next use, or 0 for NULL. One that is overdue counts as that much later. */
static uint64_t distance(const pw_queues *queues, const pw_entry *entry) {
    uint64_t now = queues->clock.now;
    return !entry ? 0 : 1 + (entry->next_use > now ? entry->next_use - now : now - entry->next_use);
}

static pw_entry *farther(const pw_queues *queues, pw_entry *first, pw_entry *second) {
    return distance(queues, second) > distance(queues, first) ? second : first;
}

static pw_entry *farthest(const pw_queues *queues, pw_state state) {
    pw_entry *found = NULL;
    for (pw_kind kind = 0; kind < PW_KINDS; kind++) {
        pw_node *queue = queues->ready[kind][state];
        if (queue)
            found = farther(queues, found, farther(queues, last_in(queue), first_in(queue)));
    }
    return found;
}

static size_t bytes_in(const pw_queues *queues, pw_state state) {
    return queues->totals[PW_EAGER][state].bytes + queues->totals[PW_LAZY][state].bytes;
}

/* Making room */

/* Evicting far more than is wanted wastes traffic, so one that is needed a little sooner may do. */
static pw_entry *best_victim(const pw_queues *queues, pw_state state, size_t largest) {
    pw_entry *best = farthest(queues, state), *other = best;
    for (int i = 0; other && other->size > largest && i < PW_LONGEST_WALK; i++)
        other = before(other);
    uint64_t nearest = pw_less_a_part(distance(queues, best), PW_FIT_TOLERANCE_PART);
    return other && distance(queues, other) >= nearest ? other : best;
}

/* How good a victim it is. */
static uint64_t worth(const pw_queues *queues, const pw_entry *entry) {
    uint64_t far = distance(queues, entry);
    return entry && entry->state == PW_DIRTY ? pw_less_a_part(far, PW_DIRTY_PENALTY_PART) : far;
}

/* The write-back that began first, and so ends first, of those not needed within `beyond`. */
static pw_entry *first_written(const pw_queues *queues, uint64_t beyond) {
    for (pw_kind kind = 0; kind < PW_KINDS; kind++) {
        pw_entry *entry = first_in(queues->ready[kind][PW_WRITING]);
        for (int i = 0; entry && i < PW_LONGEST_WALK; i++, entry = after(entry))
            if (distance(queues, entry) > beyond)
                return entry;
    }
    return NULL;
}

static bool host_is_full(const pw_queues *queues) {
    return queues->host_refusal && queues->round - queues->host_refusal < PW_HORIZON;
}

/* A step towards freeing `wanted` bytes, at the cost of buffers not needed within `beyond`. */
static pw_action displace(const pw_queues *queues, pw_room room, size_t wanted, uint64_t beyond) {
    size_t largest = wanted + pw_window(room.capacity);
    pw_entry *dirty = host_is_full(queues) ? NULL : best_victim(queues, PW_DIRTY, largest);
    pw_entry *written = first_written(queues, beyond);
    pw_entry *victim = farther(queues, best_victim(queues, PW_CLEAN, largest), written);
    if (worth(queues, dirty) > worth(queues, victim))
        victim = dirty;
    if (distance(queues, victim) <= beyond)
        return nothing;
    if (victim != dirty)
        return act(PW_EVICT, victim);
    /* Enough write-backs are started before any is waited for. */
    return written && bytes_in(queues, PW_WRITING) >= wanted ? act(PW_EVICT, written)
                                                             : act(PW_WRITE_BACK, dirty);
}

static pw_action relieve_shortage(const pw_queues *queues, pw_room room) {
    pw_action action = displace(queues, room, room.shortage, queues->clock.horizon);
    if (action.kind)
        return action;
    action = displace(queues, room, room.shortage, 0);
    pw_entry *fetching = farthest(queues, PW_FETCHING);
    if (distance(queues, fetching) > distance(queues, action.entry))
        return act(PW_EVICT, fetching);
    /* The host may have room by now, or room for a smaller one. */
    return action.kind ? action : act(PW_WRITE_BACK, farthest(queues, PW_DIRTY));
}

/* Whether `bytes` could go, with no write-back started, before this buffer's turn comes. */
static bool others_go_first(const pw_queues *queues, const pw_entry *dirty, size_t bytes) {
    size_t ready = bytes_in(queues, PW_WRITING);
    pw_entry *clean = farthest(queues, PW_CLEAN);
    /* The walk is spared if even the nearest of many is a better victim. */
    const pw_entry *nearest = clean ? first_in(*clean->queue) : NULL;
    if (nearest && queues->totals[pw_kind_of(nearest)][PW_CLEAN].count > PW_LONGEST_WALK &&
        nearest->next_use > queues->clock.now && worth(queues, nearest) >= worth(queues, dirty))
        return true;
    for (int i = 0; ready < bytes && i < PW_LONGEST_WALK; i++, clean = before(clean)) {
        if (worth(queues, clean) < worth(queues, dirty))
            return false;
        ready += clean->size;
    }
    return true;
}

/* Writes the next victims back early, so that compute hides it. It stops once the job fits. */
static pw_action write_behind(const pw_queues *queues, pw_room room) {
    const pw_clock *clock = &queues->clock;
    size_t window = pw_window(room.capacity);
    size_t due = pw_saturating_sub(room.quota, pw_lazily_evicted(queues));
    pw_entry *clean = due ? farthest(queues, PW_CLEAN) : NULL;
    if (clean)
        return act(PW_EVICT, clean);
    size_t wanted = pw_max(due, pw_saturating_sub(room.allocated + window, room.capacity));
    if (!wanted || host_is_full(queues) ||
        clock->now > queues->last_eviction + clock->period + clock->horizon)
        return nothing;
    pw_entry *dirty = best_victim(queues, PW_DIRTY, window);
    uint64_t unused_for =
        pw_max(distance(queues, dirty), pw_saturating_sub(clock->quiet_until, clock->now));
    bool is_next = dirty && unused_for > PW_FAR_HORIZONS * clock->horizon &&
                   !others_go_first(queues, dirty, wanted);
    return act(PW_WRITE_BACK, is_next ? dirty : NULL);
}

/* Eager buffers, which leave whether or not the GPU is short */

static bool exceeds_eager_window(size_t count, size_t bytes) {
    return count > 1 && (count > PW_EAGER_WINDOW_BUFFERS || bytes > PW_EAGER_WINDOW);
}

/* After a block, only a checkpoint's inputs leave. A mask that all of its layers share is idle then
 * too, but backward needs it first. Backward sends away only what it has gone past, which is still
 * open if its graph is to run again. */
static bool may_leave(const pw_queues *queues, const pw_entry *entry) {
    if (queues->phase == PW_ADVANCING)
        return entry->urgency == PAGEWEAVE_MOVE_NOW;
    return queues->phase != PW_ACQUIRING || entry->state == PW_CLEAN ||
           (entry->next_use < queues->clock.now && entry->entered < queues->round);
}

static pw_entry *next_to_leave(const pw_queues *queues, pw_state state) {
    pw_node *queue = queues->ready[PW_EAGER][state];
    /* What backward has gone past lies at the front, so it needs no search. */
    if (state == PW_DIRTY && queues->phase == PW_ACQUIRING)
        return queue && may_leave(queues, first_in(queue)) ? first_in(queue) : NULL;
    pw_entry *entry = state == PW_WRITING ? first_in(queue) : last_in(queue);
    while (entry && !may_leave(queues, entry))
        entry = state == PW_WRITING ? after(entry) : before(entry);
    return entry;
}

static bool should_await_copy(const pw_queues *queues, const pw_entry *entry) {
    pw_total writing = queues->totals[PW_EAGER][PW_WRITING];
    if (queues->phase == PW_ADVANCING)
        return queues->round - entry->entered >=
               pw_min(PW_HIDING_OPERATORS, entry->size / PW_HIDDEN_BY_A_LAUNCH);
    return queues->phase != PW_SAVING || exceeds_eager_window(writing.count, writing.bytes);
}

static pw_action send_eager_away(const pw_queues *queues) {
    pw_entry *entry = next_to_leave(queues, PW_CLEAN);
    if (entry || ((entry = next_to_leave(queues, PW_WRITING)) && should_await_copy(queues, entry)))
        return act(PW_EVICT, entry);
    return act(PW_WRITE_BACK, next_to_leave(queues, PW_DIRTY));
}

/* Prefetching */

/* The evicted buffer whose lead began first, unless that was too long before this time. */
static pw_entry *due_at(const pw_queues *queues, uint64_t time) {
    uint64_t earliest = pw_max(1, pw_saturating_sub(time, queues->clock.horizon));
    pw_node *found = NULL;
    for (pw_kind kind = 0; kind < PW_KINDS; kind++) {
        pw_node *node = pw_tree_from(queues->ready[kind][PW_EVICTED], earliest, 0);
        if (node && node->key <= time && (!found || node->key < found->key))
            found = node;
    }
    return (pw_entry *)found;
}

static bool fits_window(const pw_queues *queues, pw_room room, const pw_entry *entry) {
    pw_total ahead = queues->totals[pw_kind_of(entry)][PW_FETCHING];
    if (entry->urgency == PAGEWEAVE_MOVE_WHEN_NEEDED)
        return !ahead.count || ahead.bytes + entry->size <= pw_window(room.capacity);
    if (entry->urgency == PAGEWEAVE_MOVE_WHEN_IDLE)
        return !exceeds_eager_window(ahead.count + 1, ahead.bytes + entry->size);
    /* A whole layer's compute hides the transfer, so one layer ahead is enough. */
    const pw_entry *last = last_in(queues->ready[PW_EAGER][PW_FETCHING]);
    return !last || last->next_use == entry->next_use;
}

static pw_action prefetch(const pw_queues *queues, pw_room room) {
    const pw_clock *clock = &queues->clock;
    pw_entry *wrong = farthest(queues, PW_FETCHING);
    if (wrong && (distance(queues, wrong) > PW_FAR_HORIZONS * clock->horizon ||
                  wrong->entered < queues->stale_before))
        return act(PW_EVICT, wrong);
    if (queues->prefetch_paused == queues->round || clock->now < clock->quiet_until)
        return nothing;
    pw_entry *entry =
        clock->now < clock->drift_until ? due_at(queues, clock->now - clock->drift) : NULL;
    if ((!entry && !(entry = due_at(queues, clock->now))) || !fits_window(queues, room, entry))
        return nothing;
    size_t lacking = pw_saturating_sub(room.allocated + entry->size + room.margin, room.capacity);
    if (!lacking || pw_kind_of(entry) == PW_EAGER)
        return act(PW_PREFETCH, entry);
    uint64_t due = pw_min(distance(queues, entry), clock->horizon);
    pw_action action =
        displace(queues, room, lacking, PW_DISPLACEMENT_FACTOR * due + PW_DISPLACEMENT_GAP);
    /* The operator that is about to run would wait for a write-back that has only just begun. */
    bool stalls = action.kind == PW_EVICT && action.entry->state == PW_WRITING &&
                  action.entry->entered == queues->round;
    return stalls ? nothing : action;
}

pw_action pw_policy(const pw_queues *queues, pw_room room) {
    if (room.shortage)
        return relieve_shortage(queues, room);
    pw_action action = send_eager_away(queues);
    if (!action.kind)
        action = prefetch(queues, room);
    return action.kind || !room.capacity ? action : write_behind(queues, room);
}
