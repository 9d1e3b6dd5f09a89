#include "offload/residency/queues.h"

#include <string.h>

#include "allocator/base/assertions.h"
#include "allocator/base/units.h"

#define TO(state) (1U << (state))

/* Every state, and every way out of it. */
static const unsigned transitions[PW_STATES] = {
    /* On the device alone. */
    [PW_DIRTY] = TO(PW_WRITING), /* written back */
    /* On the device, with a write-back in flight. */
    [PW_WRITING] = TO(PW_CLEAN)    /* it has ended, or a stream waits for it */
                   | TO(PW_DIRTY), /* it failed, or the data may change */
    /* On both. */
    [PW_CLEAN] = TO(PW_EVICTED)  /* with no copy */
                 | TO(PW_DIRTY), /* the data may change */
    /* On the host alone, as far as the manager knows. */
    [PW_EVICTED] =
        TO(PW_FETCHING), /* given memory, and a transfer unless the data is still there */
    /* On the host, and on its way back ahead of its user. */
    [PW_FETCHING] = TO(PW_CLEAN)      /* a stream waits for it */
                    | TO(PW_EVICTED), /* it failed, or the memory is wanted for something else */
};

static bool is_held_back(const pw_entry *entry) {
    /* An eager buffer would leave at once, between the nodes that share it. */
    bool expected_again = entry->kind == PW_EAGER && entry->acquisitions;
    return entry->leased || entry->users || entry->wired || entry->kind == PW_ESCAPED ||
           !entry->order ||
           (expected_again && (entry->state == PW_CLEAN || entry->state == PW_DIRTY));
}

static pw_node **queue_for(const pw_queues *queues, const pw_entry *entry) {
    bool waits = entry->awaits_flush && (entry->state != PW_DIRTY || queues->only_idle);
    pw_node *const *queue = is_held_back(entry) ? NULL
                            : waits             ? &queues->until_flush
                            : entry->retry      ? &queues->deferred
                                                : &queues->ready[entry->kind][entry->state];
    return (pw_node **)queue;
}

/* Paged buffers are written back in turn, and prefetched when their lead begins. */
static uint64_t key_for(const pw_entry *entry) {
    if (pw_is_paged(entry) && entry->state == PW_WRITING)
        return entry->entered;
    if (pw_is_paged(entry) && entry->state == PW_EVICTED)
        return entry->awaited ? entry->order - entry->lead : 0;
    return entry->order;
}

static void enqueue(pw_queues *queues, pw_entry *entry) {
    entry->queue = queue_for(queues, entry);
    entry->queued.key = entry->queue == &queues->deferred ? entry->retry : key_for(entry);
    if (entry->queue)
        pw_tree_insert(entry->queue, &entry->queued);
}

static void dequeue(pw_entry *entry) {
    if (entry->queue)
        pw_tree_remove(entry->queue, &entry->queued);
    entry->queue = NULL;
}

static void count_in(pw_total (*totals)[PW_STATES], const pw_entry *entry) {
    totals[entry->kind][entry->state].count++;
    totals[entry->kind][entry->state].bytes += entry->size;
}

static void count_out(pw_queues *queues, const pw_entry *entry) {
    PW_ASSERT(entry->leased);
    queues->totals[entry->kind][entry->state].count--;
    queues->totals[entry->kind][entry->state].bytes -= entry->size;
}

void pw_queues_add(pw_queues *queues, pw_entry *entry, size_t size) {
    uint64_t serial = ++queues->serial;
    *entry = (pw_entry){.queued = {.tie = serial},
                        .known = {.key = serial, .tie = serial},
                        .size = size,
                        .kind = queues->history.log ? PW_PAGED : PW_LAZY,
                        .urgency = PAGEWEAVE_MOVE_WHEN_NEEDED};
    pw_tree_insert(&queues->known, &entry->known);
    count_in(queues->totals, entry);
}

pw_entry *pw_queues_find(const pw_queues *queues, uint64_t serial) {
    pw_node *node = pw_tree_from(queues->known, serial, serial);
    return node && node->key == serial ? PW_RECORD_OF(node, pw_entry, known) : NULL;
}

void pw_queues_lease(pw_queues *queues, pw_entry *entry) {
    PW_CHECK(!entry->leased);
    dequeue(entry);
    entry->leased = true;
    queues->leases++;
}

void pw_queues_return(pw_queues *queues, pw_entry *entry) {
    entry->leased = false;
    queues->leases--;
    enqueue(queues, entry);
}

void pw_queues_remove(pw_queues *queues, pw_entry *entry) {
    count_out(queues, entry);
    pw_tree_remove(&queues->known, &entry->known);
    queues->leases--;
    pw_history_death(&queues->history, entry->last_use);
}

static void follow_drift(const pw_queues *queues, pw_entry *entry) {
    uint64_t now = queues->history.now;
    entry->shifted = entry->order + PW_HORIZON - now > 2 * (uint64_t)PW_HORIZON;
    if (entry->shifted)
        entry->order += queues->drift;
}

void pw_queues_move(pw_queues *queues, pw_entry *entry, pw_state state) {
    PW_CHECK(transitions[entry->state] & TO(state));
    count_out(queues, entry);
    entry->state = state;
    entry->entered = queues->round;
    entry->retry = 0;
    count_in(queues->totals, entry);
    if (state == PW_EVICTED) {
        queues->freed_bytes += entry->size;
        queues->last_eviction = queues->history.now;
    }
    if (state == PW_FETCHING && entry->kind == PW_PAGED && !entry->users)
        follow_drift(queues, entry);
    if (state == PW_FETCHING)
        queues->prefetch_paused = 0;
}

void pw_queues_save(pw_queues *queues, pw_entry *entry, pageweave_urgency urgency, uint64_t rank) {
    queues->round++;
    queues->phase = PW_SAVING;
    queues->order += rank != queues->last_rank || !queues->order;
    queues->last_rank = rank;
    count_out(queues, entry);
    if (urgency < entry->urgency)
        entry->urgency = urgency;
    entry->kind = entry->urgency == PAGEWEAVE_MOVE_WHEN_NEEDED ? PW_LAZY : PW_EAGER;
    count_in(queues->totals, entry);
    entry->order = queues->order;
    entry->entered = queues->round;
    entry->retry = entry->acquired_pass = 0;
    entry->acquisitions = 0;
    entry->awaits_flush = entry->urgency == PAGEWEAVE_MOVE_NOW;
}

void pw_queues_acquire(pw_queues *queues, pw_entry *entry, bool missed) {
    queues->round++;
    queues->phase = PW_ACQUIRING;
    bool again = entry->acquired_pass == queues->pass;
    /* A graph that was retained is run from its end once more. */
    if (again && missed && entry->order > queues->cursor)
        queues->pass++;
    /* Data that several nodes saved lies at the last of them, which says nothing of the rest. */
    if (!again || missed)
        queues->cursor = entry->order;
    if (missed && queues->last_miss)
        queues->stale_before = queues->last_miss;
    queues->last_miss = missed ? queues->round : 0;

    entry->acquired_pass = queues->pass;
    entry->acquisitions = entry->acquisitions + 1 < entry->saves ? entry->acquisitions + 1 : 0;
    entry->entered = queues->round;
    entry->retry = 0;
    entry->awaits_flush = false;
}

void pw_queues_set_kind(pw_queues *queues, pw_entry *entry, pw_kind kind) {
    count_out(queues, entry);
    entry->kind = kind;
    count_in(queues->totals, entry);
}

void pw_queues_begin_operator(pw_queues *queues, uint64_t site) {
    queues->round++;
    pw_history_begin_operator(&queues->history, site);
}

void pw_queues_access(pw_queues *queues, pw_entry *entry, uint64_t site) {
    pw_history *history = &queues->history;
    pw_queues_count(queues, entry, 1, 0);
    bool missed = entry->state == PW_EVICTED && entry->awaited;
    if (missed)
        queues->drift = history->now - entry->order;
    if (missed || entry->shifted)
        queues->drift_until = history->now + PW_HORIZON;
    pw_prediction next =
        pw_history_use(history, queues->known, entry->known.key, &entry->last_use, site);
    entry->order = next.time;
    /* Coming back early by some share of its absence adds that share to the traffic. */
    entry->lead = pw_min(PW_HORIZON, 2 + (next.time - history->now) / 128);
    entry->awaited = next.is_use;
    entry->shifted = false;
    entry->entered = queues->round;
}

void pw_queues_defer(const pw_queues *queues, pw_entry *entry) {
    uint64_t age = queues->round - entry->entered;
    /* A lazy buffer is in no hurry: others can go in its place, and a shortage wakes it. */
    uint64_t delay = entry->kind == PW_LAZY ? 3 * age : age / 2;
    entry->retry = queues->round + 1 + (pw_is_paged(entry) ? 0 : delay);
}

void pw_queues_count(pw_queues *queues, pw_entry *entry, int users, int saves) {
    PW_CHECK(entry->users + users >= 0 && entry->saves + saves >= 0);
    dequeue(entry);
    entry->users += users;
    entry->saves += saves;
    /* A save ends once its node has run. */
    if (saves < 0 && entry->acquisitions)
        entry->acquisitions--;
    enqueue(queues, entry);
}

static void offer_again(pw_queues *queues, pw_entry *entry) {
    dequeue(entry);
    entry->retry = 0;
    entry->awaits_flush = false;
    enqueue(queues, entry);
}

void pw_queues_wake(pw_queues *queues, uint64_t round) {
    for (pw_node *node = NULL; (node = pw_tree_first(queues->deferred)) && node->key <= round;)
        offer_again(queues, (pw_entry *)node);
}

void pw_queues_flush(pw_queues *queues) {
    /* Skipping as many rounds again makes all that was saved since the last flush due. */
    queues->round += 1 + queues->round - queues->last_flush;
    queues->last_flush = queues->round;
    queues->phase = PW_FLUSHING;
    for (pw_entry *entry = NULL; (entry = (pw_entry *)queues->until_flush);) {
        entry->entered = queues->round;
        offer_again(queues, entry);
    }
}

void pw_queues_advance(pw_queues *queues) {
    /* A flush skips the rounds since the last one, which ages every save. These need no skipping.
     */
    queues->last_flush += queues->last_flush == queues->round;
    queues->round++;
    queues->phase = PW_ADVANCING;
}

static size_t length_of(pw_node *root) {
    return root ? 1 + length_of(root->smaller) + length_of(root->larger) : 0;
}

pageweave_status pw_queues_validate(const pw_queues *queues) {
    pw_total totals[PW_KINDS][PW_STATES] = {0};
    size_t queued = 0, in_queues = length_of(queues->deferred) + length_of(queues->until_flush);
    for (pw_node *node = pw_tree_first(queues->known); node;
         node = pw_tree_next(queues->known, node)) {
        const pw_entry *entry = PW_RECORD_OF(node, pw_entry, known);
        count_in(totals, entry);
        PW_VERIFY(entry->queue == queue_for(queues, entry));
        if (!entry->queue)
            continue;
        PW_VERIFY(pw_tree_from(*entry->queue, entry->queued.key, node->tie) == &entry->queued);
        queued++;
    }
    for (pw_kind kind = 0; kind < PW_KINDS; kind++)
        for (pw_state state = 0; state < PW_STATES; state++)
            in_queues += length_of(queues->ready[kind][state]);
    PW_VERIFY(queued == in_queues);
    PW_VERIFY(!memcmp(totals, queues->totals, sizeof totals));
    return PAGEWEAVE_OK;
}
