#include "offload/residency/queues.h"

#include <string.h>

#include "allocator/base/assertions.h"
#include "offload/residency/tuning.h"

#define TO(state) (1U << (state))

/* Every state, and every way out of it. */
static const unsigned transitions[PW_STATES] = {
    /* On the GPU alone. */
    [PW_DIRTY] = TO(PW_WRITING), /* written back */
    /* On the GPU, with a write-back in flight. */
    [PW_WRITING] = TO(PW_CLEAN)    /* it has ended, or a stream waits for it */
                   | TO(PW_DIRTY), /* it failed, or the data may change */
    /* On both. */
    [PW_CLEAN] = TO(PW_EVICTED)  /* with no copy */
                 | TO(PW_DIRTY), /* the data may change */
    /* On the host alone. */
    [PW_EVICTED] = TO(PW_FETCHING), /* given memory and a transfer */
    /* On the host, and on its way back ahead of its user. */
    [PW_FETCHING] = TO(PW_CLEAN)      /* a stream waits for it */
                    | TO(PW_EVICTED), /* it failed, or the memory is wanted for something else */
};

static pw_node **queue_for(const pw_queues *queues, const pw_entry *entry) {
    if (entry->leased || entry->users || entry->wired || entry->held || !entry->next_use)
        return NULL;
    return (pw_node **)(entry->awaits_flush ? &queues->until_flush
                        : entry->retry      ? &queues->deferred
                        : entry->copy.was_useless
                            ? &queues->staying
                            : &queues->ready[pw_kind_of(entry)][entry->state]);
}

/* Write-backs end in turn, and a buffer is prefetched when its lead begins. */
static uint64_t key_for(const pw_entry *entry) {
    if (entry->state == PW_WRITING)
        return entry->turn;
    if (entry->state == PW_EVICTED)
        return entry->awaited ? entry->next_use - entry->lead : 0;
    return entry->next_use;
}

/* Summaries */

static void add_summary(pw_summary *sum, const pw_node *child) {
    if (!child)
        return;
    const pw_summary *part = &((const pw_entry *)child)->summary;
    sum->bytes += part->bytes;
    sum->earliest = pw_min(sum->earliest, part->earliest);
    sum->latest = pw_max(sum->latest, part->latest);
}

static pw_summary summary_of(const pw_entry *entry) {
    pw_summary sum = {entry->size, entry->next_use, entry->next_use};
    add_summary(&sum, entry->queued.smaller);
    add_summary(&sum, entry->queued.larger);
    return sum;
}

/* An insertion or a removal changes only the nodes on the way to either side of its place. */
static void summarize(pw_node *node, const pw_node *changed) {
    if (!node)
        return;
    if (!pw_tree_precedes(node, changed->key, changed->tie))
        summarize(node->smaller, changed);
    if (!pw_tree_precedes(changed, node->key, node->tie))
        summarize(node->larger, changed);
    ((pw_entry *)node)->summary = summary_of((pw_entry *)node);
}

size_t pw_queue_bytes_up_to(const pw_node *queue, uint64_t key) {
    size_t bytes = 0;
    for (const pw_node *node = queue; node; node = node->key <= key ? node->larger : node->smaller)
        if (node->key <= key)
            bytes += pw_queue_bytes(node) - pw_queue_bytes(node->larger);
    return bytes;
}

static bool has_one_outside(const pw_node *queue, uint64_t from, uint64_t to) {
    const pw_entry *root = (const pw_entry *)queue;
    return root && (root->summary.earliest < from || root->summary.latest > to);
}

pw_entry *pw_queue_first_outside(pw_node *queue, uint64_t from, uint64_t to) {
    while (has_one_outside(queue, from, to)) {
        pw_entry *entry = (pw_entry *)queue;
        if (has_one_outside(queue->smaller, from, to))
            queue = queue->smaller;
        else if (entry->next_use < from || entry->next_use > to)
            return entry;
        else
            queue = queue->larger;
    }
    return NULL;
}

/* Queues */

static bool is_ready(const pw_queues *queues, const pw_entry *entry) {
    return entry->queue == &queues->ready[pw_kind_of(entry)][entry->state];
}

/* No decision needs the summaries of the other queues. */
static bool is_summarized(pw_state state) { return state == PW_WRITING || state == PW_CLEAN; }

/* A clean buffer that will die before any further use is the best victim: it costs no copy in
 * either direction. It need not be told from one whose use is too far off to predict. */
static void rank_if_spent(const pw_clock *clock, pw_entry *entry) {
    if (entry->state == PW_CLEAN && !entry->awaited && entry->next_use > clock->now)
        entry->next_use = pw_max(entry->next_use, PW_NEVER / 2);
}

static void enqueue(pw_queues *queues, pw_entry *entry) {
    pw_node *node = &entry->queued;
    if (!(entry->queue = queue_for(queues, entry)))
        return;
    rank_if_spent(&queues->clock, entry);
    node->key = entry->queue == &queues->deferred ? entry->retry : key_for(entry);
    pw_tree_insert(entry->queue, node);
    if (!is_ready(queues, entry))
        return;
    pw_entry **first = &queues->first[pw_kind_of(entry)][entry->state];
    pw_entry **last = &queues->last[pw_kind_of(entry)][entry->state];
    if (!*first || !pw_tree_precedes(&(*first)->queued, node->key, node->tie))
        *first = entry;
    if (!*last || pw_tree_precedes(&(*last)->queued, node->key, node->tie))
        *last = entry;
    if (is_summarized(entry->state))
        summarize(*entry->queue, node);
}

static void dequeue(pw_queues *queues, pw_entry *entry) {
    if (!entry->queue)
        return;
    pw_tree_remove(entry->queue, &entry->queued);
    if (is_ready(queues, entry)) {
        pw_entry **first = &queues->first[pw_kind_of(entry)][entry->state];
        pw_entry **last = &queues->last[pw_kind_of(entry)][entry->state];
        if (*first == entry)
            *first = (pw_entry *)pw_tree_first(*entry->queue);
        if (*last == entry)
            *last = (pw_entry *)pw_tree_last(*entry->queue);
        if (is_summarized(entry->state))
            summarize(*entry->queue, &entry->queued);
    }
    entry->queue = NULL;
}

static void count_in(pw_total (*totals)[PW_STATES], const pw_entry *entry) {
    totals[pw_kind_of(entry)][entry->state].count++;
    totals[pw_kind_of(entry)][entry->state].bytes += entry->size;
}

static void count_out(pw_queues *queues, const pw_entry *entry) {
    PW_ASSERT(entry->leased);
    queues->totals[pw_kind_of(entry)][entry->state].count--;
    queues->totals[pw_kind_of(entry)][entry->state].bytes -= entry->size;
}

/* Host copies */

static pw_node **copy_queue_for(const pw_queues *queues, const pw_entry *entry) {
    const pw_copy_entry *copy = &entry->copy;
    if (entry->state == PW_EVICTED && copy->place == PW_IN_RAM)
        return (pw_node **)&queues->copies[copy->is_unchanging ? PW_UNCHANGING : PW_UNPROVEN];
    bool is_spare = entry->state == PW_WRITING || entry->state == PW_CLEAN;
    return is_spare && copy->place && entry->announced ? (pw_node **)&queues->copies[PW_SPARE]
                                                       : NULL;
}

static size_t demotable_size(const pw_queues *queues, const pw_entry *entry) {
    return entry->copy.queue && entry->copy.queue != &queues->copies[PW_SPARE] ? entry->size : 0;
}

void pw_queues_place_copy(pw_queues *queues, pw_entry *entry, pw_copy_place place) {
    pw_copy_entry *copy = &entry->copy;
    if (copy->queue)
        pw_tree_remove(copy->queue, &copy->queued);
    queues->demotable_bytes -= demotable_size(queues, entry);
    queues->disk_bytes -= copy->place == PW_ON_DISK ? entry->size : 0;
    copy->place = place;
    copy->queue = copy_queue_for(queues, entry);
    bool is_unchanging = copy->queue == &queues->copies[PW_UNCHANGING];
    copy->queued = (pw_node){.key = copy->since + (is_unchanging ? copy->interval : 0),
                             .tie = entry->known.key};
    queues->demotable_bytes += demotable_size(queues, entry);
    queues->disk_bytes += place == PW_ON_DISK ? entry->size : 0;
    if (copy->queue)
        pw_tree_insert(copy->queue, &copy->queued);
}

void pw_queues_use_copy(pw_queues *queues, pw_entry *entry, bool writes) {
    const pw_clock *clock = &queues->clock;
    pw_copy_entry *copy = &entry->copy;
    if (writes)
        copy->changed = clock->now;
    copy->is_written_by_rows |= writes;
    copy->is_unchanging = clock->now > copy->changed + clock->longest_period;
    copy->interval = clock->now - copy->since;
    copy->since = clock->now;
    pw_queues_place_copy(queues, entry, copy->place);
}

/* Before the buffer changes to this state. */
static void follow_copy(const pw_clock *clock, pw_entry *entry, pw_state state) {
    pw_copy_entry *copy = &entry->copy;
    if (state == PW_WRITING && copy->was_useless)
        copy->patience = PW_PATIENCE_FACTOR * (clock->now - copy->since);
    if (state == PW_WRITING)
        copy->is_unchanging = copy->is_written_by_rows = copy->is_promoted = copy->was_useless =
            false;
    if (state == PW_EVICTED && entry->state == PW_CLEAN) {
        copy->is_unchanging = entry->announced && !entry->was_written;
        copy->interval = clock->now - copy->evicted;
        copy->evicted = clock->now;
    }
    if (state != PW_CLEAN && state != PW_DIRTY)
        copy->since = clock->now;
}

/* Buffers */

void pw_queues_add(pw_queues *queues, pw_entry *entry, size_t size) {
    uint64_t serial = ++queues->serial;
    *entry = (pw_entry){.queued = {.tie = serial},
                        .known = {.key = serial, .tie = serial},
                        .size = size,
                        .copy = {.changed = queues->clock.now},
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
    dequeue(queues, entry);
    entry->leased = true;
    queues->leases++;
}

void pw_queues_return(pw_queues *queues, pw_entry *entry) {
    /* A use with no twin is reported as due at once. */
    if (entry->users && entry->announced && entry->next_use == queues->clock.now)
        entry->untwinned = entry->next_use;
    entry->leased = false;
    queues->leases--;
    enqueue(queues, entry);
}

void pw_queues_remove(pw_queues *queues, pw_entry *entry) {
    count_out(queues, entry);
    pw_queues_place_copy(queues, entry, PW_NO_COPY);
    pw_tree_remove(&queues->known, &entry->known);
    queues->leases--;
}

/* A prefetch for a time beyond the horizon can only have been made because of the drift. */
static void follow_drift(const pw_clock *clock, pw_entry *entry) {
    entry->shifted = entry->next_use + clock->horizon < clock->now ||
                     entry->next_use > clock->now + clock->horizon;
    if (entry->shifted)
        entry->next_use += clock->drift;
}

/* The largest burst is forgotten once it should have come again. */
static void add_to_burst(pw_queues *queues, size_t bytes) {
    const pw_clock *clock = &queues->clock;
    pw_burst *burst = &queues->burst, *largest = &queues->largest_burst;
    if (clock->now - burst->began >= PW_BURST_OPERATORS)
        *burst = (pw_burst){.began = clock->now};
    burst->bytes += bytes;
    if (burst->bytes >= largest->bytes ||
        burst->began + PW_BURST_OPERATORS >= largest->began + clock->period)
        *largest = *burst;
}

static void note_eviction(pw_queues *queues, pw_entry *entry) {
    if (entry->was_written && queues->round - entry->dirtied > PW_HORIZON)
        add_to_burst(queues, entry->size);
    entry->was_written = false;
    queues->evictions++;
    queues->freed_bytes += entry->size;
    queues->last_eviction = queues->clock.now;
}

void pw_queues_move(pw_queues *queues, pw_entry *entry, pw_state state) {
    PW_CHECK(transitions[entry->state] & TO(state));
    count_out(queues, entry);
    follow_copy(&queues->clock, entry, state);
    if (state == PW_WRITING) {
        entry->turn = ++queues->write_backs;
        entry->dirtied = entry->entered;
        entry->was_written = entry->announced;
    }
    entry->state = state;
    entry->entered = queues->round;
    entry->retry = 0;
    count_in(queues->totals, entry);
    if (state == PW_EVICTED)
        note_eviction(queues, entry);
    if (state == PW_FETCHING && !entry->users)
        follow_drift(&queues->clock, entry);
    if (state == PW_FETCHING)
        queues->prefetch_paused = 0;
}

void pw_queues_hasten(pw_queues *queues, pw_entry *entry, pageweave_urgency urgency) {
    count_out(queues, entry);
    if (urgency < entry->urgency)
        entry->urgency = urgency;
    count_in(queues->totals, entry);
}

void pw_queues_update(pw_queues *queues, pw_entry *entry) {
    dequeue(queues, entry);
    enqueue(queues, entry);
}

void pw_queues_defer(const pw_queues *queues, pw_entry *entry) {
    uint64_t age = entry->announced ? 0 : queues->round - entry->entered;
    uint64_t delay =
        pw_kind_of(entry) == PW_LAZY ? PW_LAZY_BACKOFF * age : age / PW_EAGER_BACKOFF_PART;
    entry->retry = queues->round + 1 + delay;
}

static void offer_again(pw_queues *queues, pw_entry *entry) {
    entry->retry = 0;
    entry->awaits_flush = false;
    pw_queues_update(queues, entry);
}

void pw_queues_wake(pw_queues *queues, uint64_t round) {
    for (pw_node *node = NULL; (node = pw_tree_first(queues->deferred)) && node->key <= round;)
        offer_again(queues, (pw_entry *)node);
}

void pw_queues_flush(pw_queues *queues) {
    for (pw_entry *entry = NULL; (entry = (pw_entry *)queues->until_flush);) {
        entry->entered = queues->round;
        offer_again(queues, entry);
    }
}

static size_t length_of(pw_node *root) {
    return root ? 1 + length_of(root->smaller) + length_of(root->larger) : 0;
}

pageweave_status pw_queues_validate(const pw_queues *queues) {
    pw_total totals[PW_KINDS][PW_STATES] = {0};
    size_t demotable = 0;
    size_t queued = 0, in_queues = length_of(queues->deferred) + length_of(queues->until_flush) +
                                   length_of(queues->staying);
    for (pw_node *node = pw_tree_first(queues->known); node;
         node = pw_tree_next(queues->known, node)) {
        const pw_entry *entry = PW_RECORD_OF(node, pw_entry, known);
        count_in(totals, entry);
        PW_VERIFY(entry->queue == queue_for(queues, entry));
        PW_VERIFY(entry->copy.queue == copy_queue_for(queues, entry));
        demotable += demotable_size(queues, entry);
        if (!entry->queue)
            continue;
        PW_VERIFY(pw_tree_from(*entry->queue, entry->queued.key, node->tie) == &entry->queued);
        queued++;
    }
    for (pw_kind kind = 0; kind < PW_KINDS; kind++)
        for (pw_state state = 0; state < PW_STATES; state++)
            in_queues += length_of(queues->ready[kind][state]);
    PW_VERIFY(queued == in_queues);
    PW_VERIFY(demotable == queues->demotable_bytes);
    PW_VERIFY(!memcmp(totals, queues->totals, sizeof totals));
    return PAGEWEAVE_OK;
}
