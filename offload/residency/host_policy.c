#include "offload/residency/host_policy.h"

#include "offload/residency/tuning.h"

static pw_entry *entry_at(pw_node *node) {
    return node ? PW_RECORD_OF(node, pw_entry, copy.queued) : NULL;
}

static bool has_a_period_passed(const pw_clock *clock, uint64_t since) {
    uint64_t period = clock->longest_period;
    return clock->now > since + period + period / PW_PERIOD_TOLERANCE_PART;
}

/* It is false until the period is known for sure. */
static bool is_a_period_ago(const pw_queues *queues, uint64_t time) {
    return queues->clock.has_settled && has_a_period_passed(&queues->clock, time);
}

/* An open window counts as a user, and may be about to write to the copy. */
static pw_entry *first_idle(pw_node *queue, bool newest_first) {
    pw_node *node = newest_first ? pw_tree_last(queue) : pw_tree_first(queue);
    for (int i = 0; node && i < PW_LONGEST_WALK; i++) {
        if (!entry_at(node)->leased && !entry_at(node)->users)
            return entry_at(node);
        node = newest_first ? pw_tree_up_to(queue, node->key, node->tie - 1)
                            : pw_tree_next(queue, node);
    }
    return NULL;
}

pw_entry *pw_next_unused(const pw_queues *queues) {
    for (pw_copy_queue each = PW_UNPROVEN; each <= PW_UNCHANGING; each++) {
        pw_entry *oldest = first_idle(queues->copies[each], false);
        if (oldest && is_a_period_ago(queues, oldest->copy.queued.key))
            return oldest;
    }
    return NULL;
}

/* What the job has stopped using costs no reads either. Of the rest, what is evicted least often is
 * read least often. */
pw_entry *pw_next_to_demote(const pw_queues *queues, bool only_unchanging) {
    pw_entry *best = pw_next_unused(queues);
    best = best ? best : first_idle(queues->copies[PW_UNCHANGING], true);
    return best || only_unchanging ? best : first_idle(queues->copies[PW_UNPROVEN], false);
}

/* One that has just been written back is about to be evicted. */
static pw_entry *oldest_fetched(const pw_queues *queues) {
    pw_node *spare = queues->copies[PW_SPARE], *node = pw_tree_first(spare);
    for (int i = 0; node && i < PW_LONGEST_WALK; i++, node = pw_tree_next(spare, node))
        if (!entry_at(node)->leased && !entry_at(node)->was_written)
            return entry_at(node);
    return NULL;
}

static bool can_evict_without_room(const pw_queues *queues) {
    bool can = false;
    for (pw_kind kind = 0; kind < PW_KINDS; kind++)
        can |= queues->ready[kind][PW_CLEAN] || queues->ready[kind][PW_WRITING];
    return can;
}

static bool has_stopped_changing(const pw_queues *queues, const pw_entry *entry) {
    return entry->announced && !pw_is_unpredicted(entry) && queues->clock.longest_period &&
           has_a_period_passed(&queues->clock, entry->copy.changed);
}

bool pw_belongs_on_disk(const pw_queues *queues, const pw_entry *entry) {
    return queues->disk_bytes && !entry->copy.is_promoted && has_stopped_changing(queues, entry);
}

/* While a model loads, nothing is known of any buffer. If RAM kept the first layers, the disk would
 * idle in each step while those run. So it keeps an even sample: the buffers whose nodes have the
 * lowest priorities, which are pseudo-random. A tree's root has its highest. */
static pw_entry *outside_sample(const pw_queues *queues, const pw_entry *entry) {
    pw_entry *root = entry_at(queues->copies[PW_UNPROVEN]);
    bool gives_way = root && !root->copy.is_written_by_rows && !root->leased && !root->users &&
                     pw_is_unpredicted(entry) &&
                     root->copy.queued.priority > pw_tree_priority(&entry->known);
    return gives_way ? root : NULL;
}

static pw_entry *to_demote_for(const pw_queues *queues, pw_host_room room, const pw_entry *entry) {
    if (has_stopped_changing(queues, entry) ||
        entry->size > room.to_spare + queues->demotable_bytes)
        return NULL;
    size_t ahead = pw_min(room.to_clear, queues->totals[PW_LAZY][PW_DIRTY].bytes);
    pw_entry *victim = entry->size + ahead > room.to_spare ? pw_next_to_demote(queues, true) : NULL;
    return victim || entry->size <= room.to_spare ? victim : outside_sample(queues, entry);
}

/* At host_limit, spare copies stay as long as there is any other way. Their buffers then take turns
 * on the GPU with no write-back, which fetches no more than the best victims would. */
pw_action pw_make_way(const pw_queues *queues, pw_host_room room, const pw_entry *entry) {
    if (queues->making_way_failed == queues->round)
        return (pw_action){0};
    /* A job whose excess fits in RAM should never touch the disk. */
    bool spares_the_disk = room.has_disk && !queues->disk_bytes && entry->size > room.to_spare;
    pw_entry *spare = spares_the_disk ? oldest_fetched(queues) : NULL;
    if (spare)
        return pw_act(PW_DROP_COPY, spare);
    if (room.has_disk)
        return pw_act(PW_DEMOTE, to_demote_for(queues, room, entry));
    if (entry->size <= room.to_spare)
        return (pw_action){0};
    bool is_last_resort = room.is_short && !can_evict_without_room(queues);
    return pw_act(PW_DROP_COPY, room.to_spare < room.within_limit || is_last_resort
                                    ? oldest_fetched(queues)
                                    : NULL);
}

/* A buffer whose uses are predicted, and that has stayed for a whole period, will stay in the next
 * one too. Any other may be the next victim for as long as the job evicts at all. */
static bool is_useless(const pw_queues *queues, const pw_entry *entry) {
    uint64_t period = queues->clock.longest_period, patience = entry->copy.patience;
    if (entry->absence >= pw_less_a_part(period, PW_PERIOD_TOLERANCE_PART))
        patience += PW_PERIODS_TO_CHOOSE * period;
    return is_a_period_ago(queues, entry->copy.since + patience) &&
           (entry->awaited || is_a_period_ago(queues, queues->last_eviction));
}

pw_entry *pw_next_spare(const pw_queues *queues, pw_node *place, bool only_useless) {
    for (pw_node *node = NULL; (node = pw_tree_next(queues->copies[PW_SPARE], place));) {
        if (only_useless && !is_a_period_ago(queues, node->key))
            break;
        *place = *node;
        pw_entry *entry = entry_at(node);
        if (!entry->leased && entry->copy.place == PW_IN_RAM &&
            (!only_useless || is_useless(queues, entry)))
            return entry;
    }
    return NULL;
}
