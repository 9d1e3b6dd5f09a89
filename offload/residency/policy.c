#include "offload/residency/policy.h"

#include "offload/residency/tuning.h"

static const pw_action nothing = {PW_NO_ACTION, NULL};

/* Finding buffers */

/* Its neighbour is below it if anything on that side is, which shortens the search. */
static pw_entry *after(const pw_entry *entry) {
    const pw_node *node = &entry->queued;
    return (pw_entry *)pw_tree_from(node->larger ? node->larger : *entry->queue, node->key,
                                    node->tie + 1);
}

static pw_entry *before(const pw_entry *entry) {
    const pw_node *node = &entry->queued;
    return (pw_entry *)pw_tree_up_to(node->smaller ? node->smaller : *entry->queue, node->key,
                                     node->tie - 1);
}

/* The time until its next use, or 0 for NULL. One that is overdue counts as that much later. */
static uint64_t distance(const pw_queues *queues, const pw_entry *entry) {
    uint64_t now = queues->clock.now;
    if (!entry)
        return 0;
    uint64_t far = entry->next_use > now ? entry->next_use - now : now - entry->next_use;
    return 1 + (pw_is_unpredicted(entry) ? pw_less_a_part(far, PW_AGE_PENALTY_PART) : far);
}

static pw_entry *farther(const pw_queues *queues, pw_entry *first, pw_entry *second) {
    return distance(queues, second) > distance(queues, first) ? second : first;
}

static pw_entry *farthest(const pw_queues *queues, pw_state state) {
    pw_entry *found = NULL;
    for (pw_kind kind = 0; kind < PW_KINDS; kind++)
        if (queues->ready[kind][state])
            found = farther(queues, found,
                            farther(queues, queues->last[kind][state], queues->first[kind][state]));
    return found;
}

static pw_entry *farthest_staying(const pw_queues *queues) {
    return farther(queues, (pw_entry *)pw_tree_last(queues->staying),
                   (pw_entry *)pw_tree_first(queues->staying));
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

/* How good a victim it is. Buffers with no prediction go by age alone, so that a first pass over
 * them leaves all of them clean, and later steps have nothing to write. */
static uint64_t worth(const pw_queues *queues, const pw_entry *entry) {
    uint64_t far = distance(queues, entry);
    if (entry && entry->copy.was_useless)
        return 1 + far / PW_STAYING_DIVISOR;
    bool needs_copy = entry && entry->state != PW_CLEAN && !pw_is_unpredicted(entry);
    return needs_copy ? pw_less_a_part(far, PW_DIRTY_PENALTY_PART) : far;
}

/* The write-back that began first, and so ends first, of those that are not needed within `beyond`
 * and could stand in for this dirty buffer. */
static pw_entry *first_written(const pw_queues *queues, const pw_entry *dirty, uint64_t beyond) {
    const pw_clock *clock = &queues->clock;
    uint64_t near =
        pw_max(beyond, pw_min(clock->period, distance(queues, dirty)) / PW_STAND_IN_PART);
    pw_entry *found = NULL;
    for (pw_kind kind = 0; !found && kind < PW_KINDS; kind++)
        found =
            pw_queue_first_outside(queues->ready[kind][PW_WRITING],
                                   pw_saturating_sub(clock->now + 1, near), clock->now + near - 1);
    return found;
}

/* Of this write-back and those that began later. */
static size_t bytes_written_from(const pw_queues *queues, const pw_entry *first) {
    if (!first)
        return 0;
    return bytes_in(queues, PW_WRITING) -
           pw_queue_bytes_up_to(*first->queue, first->queued.key - 1);
}

static bool host_is_full(const pw_queues *queues) {
    return queues->host_refusal && queues->round - queues->host_refusal < PW_HORIZON;
}

/* Room that is freed beyond need lies unused, and its bytes cross the link once more in each step.
 * So of the clean buffers nearly as far as the best, this finds one of those that would free least.
 */
static pw_entry *closest_fit(const pw_queues *queues, pw_entry *best, size_t wanted, size_t window,
                             uint64_t beyond) {
    uint64_t near = pw_max(beyond, pw_less_a_part(distance(queues, best), PW_CLOSE_FIT_PART) - 1);
    size_t spare = pw_max(PW_LEAST_SPARE, window / PW_SPARE_PART);
    size_t least_excess = window, in_smaller = 0;
    pw_entry *entry = best;
    for (int i = 0; i < PW_CLOSE_FIT_WALK && distance(queues, entry) > near;
         i++, entry = before(entry)) {
        size_t freed = entry->size >= wanted ? entry->size : (in_smaller += entry->size);
        if (freed < wanted || freed - wanted >= least_excess)
            continue;
        best = entry;
        least_excess = freed - wanted;
        if (least_excess <= spare || entry->size < wanted)
            break;
    }
    return best;
}

/* The oldest buffer has been fetched once already, so the job is cycling through more than fits.
 * Going on by age would evict a run of neighbours, and later steps would keep that shape, since
 * each fetch displaces what was used just before it. The link would then idle for most of a step,
 * and the GPU for the rest. So these victims are taken from evenly spread ages. */
static pw_entry *scattered(const pw_queues *queues, pw_entry *oldest, size_t largest) {
    uint64_t now = queues->clock.now, age = now - oldest->next_use;
    uint64_t span = age - age * PW_SPARED_EIGHTHS / 8;
    /* Multiples of the golden ratio, here in 16 bits, fill an interval evenly. */
    uint64_t share = (uint16_t)(queues->evictions * 40503);
    uint64_t time = now - span + (span * share >> 16);
    pw_entry *other = (pw_entry *)pw_tree_from(*oldest->queue, time, 0);
    return other && pw_is_unpredicted(other) && other->size <= largest ? other : oldest;
}

/* What is being fetched will soon have been used, and can then make room with no write-back. */
static pw_entry *best_to_write(const pw_queues *queues, pw_room room, size_t largest) {
    pw_entry *dirty = best_victim(queues, PW_DIRTY, largest);
    pw_entry *staying =
        room.shortage || !bytes_in(queues, PW_FETCHING) ? farthest_staying(queues) : NULL;
    return worth(queues, staying) > worth(queues, dirty) ? staying : dirty;
}

/* A step towards freeing `wanted` bytes, at the cost of buffers not needed within `beyond`. */
static pw_action displace(const pw_queues *queues, pw_room room, size_t wanted, uint64_t beyond) {
    size_t window = pw_window(room.capacity), largest = wanted + window;
    pw_entry *dirty = host_is_full(queues) ? NULL : best_to_write(queues, room, largest);
    pw_entry *written = first_written(queues, dirty, beyond);
    pw_entry *clean = best_victim(queues, PW_CLEAN, largest), *victim = clean;
    if (worth(queues, written) > worth(queues, clean) || distance(queues, clean) <= beyond)
        victim = written;
    if (worth(queues, dirty) > worth(queues, victim))
        victim = dirty;
    if (distance(queues, victim) <= beyond)
        return nothing;
    if (victim == clean && !pw_is_unpredicted(clean))
        return pw_act(PW_EVICT, closest_fit(queues, clean, wanted, window, beyond));
    if (victim == clean)
        return pw_act(PW_EVICT, clean->was_written ? clean : scattered(queues, clean, largest));
    /* Enough write-backs are started before any is waited for. */
    return victim == written || bytes_written_from(queues, written) >= wanted
               ? pw_act(PW_EVICT, written)
               : pw_act(PW_WRITE_BACK, dirty);
}

static pw_action relieve_shortage(const pw_queues *queues, pw_room room) {
    pw_action action = displace(queues, room, room.shortage, queues->clock.horizon);
    if (action.kind)
        return action;
    action = displace(queues, room, room.shortage, 0);
    pw_entry *fetching = farthest(queues, PW_FETCHING);
    if (distance(queues, fetching) > distance(queues, action.entry))
        return pw_act(PW_EVICT, fetching);
    /* The host may have room by now, or room for a smaller one. */
    return action.kind ? action
                       : pw_act(PW_WRITE_BACK, farther(queues, farthest(queues, PW_DIRTY),
                                                       farthest_staying(queues)));
}

/* How much could go before this buffer's turn comes, with no write-back started. */
static size_t bytes_ahead_of(const pw_queues *queues, const pw_entry *dirty) {
    uint64_t now = queues->clock.now, near = worth(queues, dirty) - 1;
    size_t bytes = bytes_written_from(queues, first_written(queues, dirty, 0));
    for (pw_kind kind = 0; kind < PW_KINDS; kind++) {
        const pw_node *clean = queues->ready[kind][PW_CLEAN];
        bytes += pw_queue_bytes(clean) - pw_queue_bytes_up_to(clean, now + near - 1) +
                 pw_queue_bytes_up_to(clean, pw_saturating_sub(now, near));
    }
    return bytes;
}

/* How much should have been written back by now for bursts, going by the last period's largest. */
static size_t bytes_for_bursts(const pw_queues *queues, pw_room room) {
    const pw_clock *clock = &queues->clock;
    pw_burst largest = queues->largest_burst;
    size_t always = pw_min(largest.bytes / PW_LESSER_BURST_PART, pw_window(room.capacity));
    uint64_t left = pw_saturating_sub(largest.began + clock->period, clock->now);
    uint64_t lead = clock->period / PW_BURST_LEAD_PART;
    if (!left || left >= lead)
        return always;
    return always + pw_min(largest.bytes, room.capacity / PW_BURST_PART) / lead * (lead - left);
}

/* Writes the next victims back early, so that compute hides it. It stops once the job fits. */
static pw_action write_behind(const pw_queues *queues, pw_room room) {
    const pw_clock *clock = &queues->clock;
    size_t window = pw_window(room.capacity);
    size_t due = pw_saturating_sub(room.quota, pw_lazily_evicted(queues));
    pw_entry *clean = due ? farthest(queues, PW_CLEAN) : NULL;
    if (clean)
        return pw_act(PW_EVICT, clean);
    size_t reserve = window + bytes_for_bursts(queues, room);
    size_t wanted = pw_max(due, pw_saturating_sub(room.allocated + reserve, room.capacity));
    if (host_is_full(queues) || clock->now > queues->last_eviction + clock->period + clock->horizon)
        return nothing;
    /* A sparse buffer will have to make way for parts, and the link is idle in that direction. */
    pw_entry *last = queues->last[PW_LAZY][PW_DIRTY];
    if (last && pw_is_ranked_last(last) && bytes_in(queues, PW_WRITING) < window)
        return pw_act(PW_WRITE_BACK, last);
    if (!wanted)
        return nothing;
    pw_entry *dirty = best_victim(queues, PW_DIRTY, window);
    uint64_t unused_for =
        pw_max(distance(queues, dirty), pw_saturating_sub(clock->quiet_until, clock->now));
    bool is_next = dirty && unused_for > PW_FAR_HORIZONS * clock->horizon &&
                   bytes_ahead_of(queues, dirty) < wanted;
    return pw_act(PW_WRITE_BACK, is_next ? dirty : NULL);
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
    pw_entry *first = queues->first[PW_EAGER][state];
    /* What backward has gone past lies at the front, so it needs no search. */
    if (state == PW_DIRTY && queues->phase == PW_ACQUIRING)
        return first && may_leave(queues, first) ? first : NULL;
    pw_entry *entry = state == PW_WRITING ? first : queues->last[PW_EAGER][state];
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
        return pw_act(PW_EVICT, entry);
    return pw_act(PW_WRITE_BACK, next_to_leave(queues, PW_DIRTY));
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
    size_t window = (queues->disk_bytes ? PW_DISK_WINDOWS : 1) * pw_window(room.capacity);
    if (entry->urgency == PAGEWEAVE_MOVE_WHEN_NEEDED)
        return !ahead.count || ahead.bytes + entry->size <= window;
    if (entry->urgency == PAGEWEAVE_MOVE_WHEN_IDLE)
        return !exceeds_eager_window(ahead.count + 1, ahead.bytes + entry->size);
    /* A whole layer's compute hides the transfer, so one layer ahead is enough. */
    const pw_entry *last = queues->last[PW_EAGER][PW_FETCHING];
    return !last || last->next_use == entry->next_use;
}

/* Evicting a buffer that is being written makes the next operator wait for that. A prefetch is not
 * worth it if the copy has only just begun, or outlasts the prefetches that are in flight. */
static bool would_stall(const pw_queues *queues, pw_room room, const pw_entry *victim) {
    return victim->state == PW_WRITING &&
           (victim->entered == queues->round ||
            (victim->size > pw_window(room.capacity) && bytes_in(queues, PW_FETCHING)));
}

static pw_action prefetch(const pw_queues *queues, pw_room room) {
    const pw_clock *clock = &queues->clock;
    pw_entry *wrong = farthest(queues, PW_FETCHING);
    if (wrong && (distance(queues, wrong) > PW_FAR_HORIZONS * clock->horizon ||
                  wrong->entered < queues->stale_before))
        return pw_act(PW_EVICT, wrong);
    if (queues->prefetch_paused == queues->round || clock->now < clock->quiet_until)
        return nothing;
    pw_entry *entry =
        clock->now < clock->drift_until ? due_at(queues, clock->now - clock->drift) : NULL;
    if ((!entry && !(entry = due_at(queues, clock->now))) || !fits_window(queues, room, entry))
        return nothing;
    size_t lacking = pw_saturating_sub(room.allocated + entry->size + room.margin, room.capacity);
    if (!lacking || pw_kind_of(entry) == PW_EAGER)
        return pw_act(PW_PREFETCH, entry);
    uint64_t due = pw_min(distance(queues, entry), clock->horizon);
    pw_action action =
        displace(queues, room, lacking, PW_DISPLACEMENT_FACTOR * due + PW_DISPLACEMENT_GAP);
    return action.kind == PW_EVICT && would_stall(queues, room, action.entry) ? nothing : action;
}

pw_action pw_policy(const pw_queues *queues, pw_room room) {
    if (room.shortage)
        return relieve_shortage(queues, room);
    pw_action action = send_eager_away(queues);
    if (!action.kind)
        action = prefetch(queues, room);
    return action.kind || !room.capacity ? action : write_behind(queues, room);
}
