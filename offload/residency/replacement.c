#include "offload/residency/replacement.h"

enum { LONGEST_WALK = 64 };

static const pw_action nothing = {PW_NO_ACTION, NULL};

/* In operators. A buffer that is overdue counts as needed that much later. */
static uint64_t distance(const pw_queues *queues, const pw_entry *entry) {
    uint64_t now = queues->history.now;
    return !entry ? 0 : 1 + (entry->order > now ? entry->order - now : now - entry->order);
}

static pw_entry *farther(const pw_queues *queues, pw_entry *first, pw_entry *second) {
    return distance(queues, second) > distance(queues, first) ? second : first;
}

static pw_entry *farthest(const pw_queues *queues, pw_kind kind, pw_state state) {
    pw_node *root = queues->ready[kind][state];
    return farther(queues, (pw_entry *)pw_tree_up_to(root, UINT64_MAX, UINT64_MAX),
                   (pw_entry *)pw_tree_first(root));
}

static pw_entry *next_nearer(const pw_entry *entry) {
    return (pw_entry *)pw_tree_up_to(*entry->queue, entry->queued.key, entry->queued.tie - 1);
}

/* Evicting far more than is wanted wastes traffic, so one that is needed a little sooner may do. */
static pw_entry *best_victim(const pw_queues *queues, pw_state state, size_t largest) {
    pw_entry *best = farthest(queues, PW_PAGED, state), *other = best;
    for (int i = 0; other && other->size > largest && i < LONGEST_WALK; i++)
        other = next_nearer(other);
    return distance(queues, other) >= distance(queues, best) / 8 * 7 && other ? other : best;
}

/* A dirty buffer crosses the link twice, although the two directions work at once. */
static uint64_t worth(const pw_queues *queues, const pw_entry *entry) {
    uint64_t far = distance(queues, entry);
    return entry && entry->state == PW_DIRTY ? far - far / 16 : far;
}

static pw_entry *worthier(const pw_queues *queues, pw_entry *first, pw_entry *second) {
    return worth(queues, second) > worth(queues, first) ? second : first;
}

/* The write-back that began first, and so ends first, of those not needed within `beyond`. */
static pw_entry *first_written(const pw_queues *queues, uint64_t beyond) {
    pw_node *root = queues->ready[PW_PAGED][PW_WRITING], *node = pw_tree_first(root);
    for (int i = 0; node && i < LONGEST_WALK; i++, node = pw_tree_next(root, node))
        if (distance(queues, (pw_entry *)node) > beyond)
            return (pw_entry *)node;
    return NULL;
}

static bool host_is_full(const pw_queues *queues) {
    return queues->host_refusal && queues->round - queues->host_refusal < PW_HORIZON;
}

/* A step towards freeing `wanted` bytes, at the cost of buffers not needed within `beyond`. */
static pw_action displace(const pw_queues *queues, pw_room room, size_t wanted, uint64_t beyond) {
    size_t largest = wanted + pw_paging_window(room.capacity);
    pw_entry *clean = best_victim(queues, PW_CLEAN, largest);
    pw_entry *dirty = host_is_full(queues) ? NULL : best_victim(queues, PW_DIRTY, largest);
    pw_entry *written = first_written(queues, beyond);
    pw_entry *victim = worthier(queues, farther(queues, clean, written), dirty);
    if (distance(queues, victim) <= beyond)
        return nothing;
    if (victim != dirty)
        return (pw_action){PW_EVICT, victim};
    /* Enough write-backs are started before any is waited for. */
    return written && queues->totals[PW_PAGED][PW_WRITING].bytes >= wanted
               ? (pw_action){PW_EVICT, written}
               : (pw_action){PW_WRITE_BACK_IF_IDLE, dirty};
}

static pw_action relieve_shortage(const pw_queues *queues, pw_room room) {
    pw_action action = displace(queues, room, room.shortage, PW_HORIZON);
    if (!action.kind)
        action = displace(queues, room, room.shortage, 0);
    if (action.kind)
        return action;
    pw_entry *entry = NULL;
    if ((entry = farthest(queues, PW_PAGED, PW_FETCHING)))
        return (pw_action){PW_EVICT, entry};
    /* The host may have room by now, or room for a smaller one. */
    entry = farthest(queues, PW_PAGED, PW_DIRTY);
    return entry ? (pw_action){PW_WRITE_BACK_IF_IDLE, entry} : nothing;
}

static pw_entry *due_around(const pw_queues *queues, uint64_t time) {
    uint64_t earliest = time > PW_HORIZON ? time - PW_HORIZON : 1;
    pw_node *node = pw_tree_from(queues->ready[PW_PAGED][PW_EVICTED], earliest, 0);
    return node && node->key <= time ? (pw_entry *)node : NULL;
}

static pw_action prefetch(const pw_queues *queues, pw_room room) {
    uint64_t now = queues->history.now;
    pw_entry *wrong = farthest(queues, PW_PAGED, PW_FETCHING);
    if (distance(queues, wrong) > 2 * (uint64_t)PW_HORIZON)
        return (pw_action){PW_EVICT, wrong};
    if (queues->prefetch_paused == queues->round || now < queues->quiet_until)
        return nothing;
    pw_entry *entry = now < queues->drift_until ? due_around(queues, now - queues->drift) : NULL;
    if (!entry && !(entry = due_around(queues, now)))
        return nothing;
    size_t ahead = queues->totals[PW_PAGED][PW_FETCHING].bytes;
    if (ahead && ahead + entry->size > pw_paging_window(room.capacity))
        return nothing;
    if (room.allocated + entry->size <= room.capacity)
        return (pw_action){PW_PREFETCH, entry};
    uint64_t due = distance(queues, entry) < PW_HORIZON ? distance(queues, entry) : PW_HORIZON;
    pw_action action =
        displace(queues, room, room.allocated + entry->size - room.capacity, 2 * due + 16);
    /* The operator that is about to run would wait for a write-back that has only just begun. */
    bool stalls = action.kind == PW_EVICT && action.entry->state == PW_WRITING &&
                  action.entry->entered == queues->round;
    return stalls ? nothing : action;
}

/* Whether `bytes` could go, with no write-back started, before this buffer's turn comes. */
static bool others_go_first(const pw_queues *queues, const pw_entry *dirty, size_t bytes) {
    size_t ready = queues->totals[PW_PAGED][PW_WRITING].bytes;
    pw_entry *clean = farthest(queues, PW_PAGED, PW_CLEAN);
    for (int i = 0; ready < bytes && i < LONGEST_WALK; i++, clean = next_nearer(clean)) {
        if (worth(queues, clean) < worth(queues, dirty))
            return false;
        ready += clean->size;
    }
    return true;
}

/* Writes the next victims back early, so that compute hides it. A job that has come to fit stops.
 */
static pw_action write_behind(const pw_queues *queues, pw_room room) {
    const pw_history *history = &queues->history;
    size_t window = pw_paging_window(room.capacity);
    pw_entry *dirty = best_victim(queues, PW_DIRTY, window);
    bool wanted = room.allocated + window > room.capacity && !host_is_full(queues) &&
                  history->now - queues->last_eviction <= history->period + PW_HORIZON &&
                  distance(queues, dirty) > 2 * (uint64_t)PW_HORIZON &&
                  !others_go_first(queues, dirty, room.allocated + window - room.capacity);
    return wanted ? (pw_action){PW_WRITE_BACK_IF_IDLE, dirty} : nothing;
}

pw_action pw_replacement(const pw_queues *queues, pw_room room) {
    if (room.shortage)
        return relieve_shortage(queues, room);
    if (!room.capacity)
        return nothing;
    pw_action action = prefetch(queues, room);
    return action.kind ? action : write_behind(queues, room);
}
