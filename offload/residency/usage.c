#include "offload/residency/usage.h"

#include "allocator/device.h"
#include "offload/residency/tuning.h"

void pw_follow_history(pageweave_manager *manager) {
    pw_clock *clock = &manager->queues.clock;
    if (manager->queues.phase != PW_OPERATING)
        *clock = (pw_clock){0};
    manager->queues.phase = PW_OPERATING;
    clock->now = manager->history.now;
    clock->period = manager->history.period;
    clock->longest_period = pw_max(manager->history.replayed, clock->period);
    uint64_t for_disk = pw_min(clock->longest_period / PW_DISK_LEAD_PART, PW_DISK_HORIZON);
    clock->horizon = pw_max(PW_HORIZON, manager->queues.disk_bytes ? for_disk : 0);
    clock->has_settled = pw_history_has_settled(&manager->history);
}

static uint64_t lead_for(const pw_queues *queues, uint64_t absence) {
    uint64_t part = queues->disk_bytes ? PW_DISK_LEAD_PART : PW_LEAD_PART;
    return pw_min(queues->clock.horizon, PW_LEAST_LEAD + absence / part);
}

/* Without this, a job's second step would evict what it is about to use, and prefetch nothing. */
static void predict_by_replay(pageweave_manager *manager) {
    pw_history *history = &manager->history;
    uint64_t place = pw_history_begin_replay(history), time = 0;
    for (uint64_t serial = 0; place && (serial = pw_history_replay(history, &place, &time));) {
        pw_entry *entry = pw_queues_find(&manager->queues, serial);
        if (!entry || entry->leased || entry->users || pw_is_ranked_last(entry))
            continue;
        bool is_expected_sooner = entry->next_use >= history->now && entry->next_use <= time;
        if (is_expected_sooner)
            continue;
        entry->next_use = time;
        entry->lead =
            lead_for(&manager->queues, time - ((pageweave_buffer *)entry)->usage.recurrence.last);
        entry->awaited = true;
        pw_queues_update(&manager->queues, entry);
    }
}

static void predict(pageweave_buffer *buffer, uint64_t site) {
    pageweave_manager *manager = buffer->manager;
    pw_clock *clock = &manager->queues.clock;
    pw_entry *entry = &buffer->entry;
    pw_prediction next = pw_history_use(&manager->history, manager->queues.known, entry->known.key,
                                        &buffer->last_use, site);
    uint64_t rank = pw_recur(&buffer->usage.recurrence, &manager->history);
    pw_follow_history(manager);
    bool missed = entry->state == PW_EVICTED && entry->awaited && !next.is_irregular;
    if (missed)
        clock->drift = clock->now - entry->next_use;
    if (missed || entry->shifted)
        clock->drift_until = clock->now + PW_HORIZON;
    entry->next_use = next.is_irregular ? rank : next.time;
    entry->absence = next.time - clock->now;
    entry->lead = lead_for(&manager->queues, entry->absence);
    entry->awaited = next.is_use;
    entry->announced = true;
    entry->shifted = false;
    entry->entered = manager->queues.round;
    predict_by_replay(manager);
}

static bool is_sparse(const pageweave_buffer *buffer) {
    return buffer->usage.visits >= buffer->usage.usual_visits + PW_SPARSE_VISITS;
}

static bool is_covered(const pageweave_buffer *buffer) {
    return buffer->usage.covered >= pw_less_a_part(buffer->entry.size, PW_UNCOVERED_PART);
}

/* Of sparse buffers, the one that was used last goes first, since the others' turn comes sooner. */
static void rank_last(pageweave_buffer *buffer) {
    buffer->entry.next_use = PW_NEVER + buffer->manager->history.now;
    buffer->entry.awaited = false;
}

/* A prompt after tokens follows no period, but it uses the buffers in the tokens' order. */
static void read_ahead(const pageweave_buffer *buffer) {
    pageweave_manager *manager = buffer->manager;
    pw_entry *next = pw_queues_find(&manager->queues, buffer->usage.successor);
    if (!next || next->leased || next->state != PW_EVICTED)
        return;
    /* The last buffer's successor is the first, which this prompt has used already. */
    const pw_usage *its = &((pageweave_buffer *)next)->usage;
    if (!its->visits && its->prompts >= buffer->usage.prompts)
        return;
    next->lead = PW_HORIZON / 2;
    next->next_use = manager->history.now + next->lead;
    next->awaited = true;
    pw_queues_update(&manager->queues, next);
}

/* Returns how much of other buffers has been used since this one was. */
static uint64_t count_use(pageweave_buffer *buffer) {
    uint64_t between = buffer->manager->bytes_used - buffer->usage.bytes_used;
    buffer->usage.bytes_used = buffer->manager->bytes_used += buffer->entry.size;
    return between;
}

void pw_note_use(pageweave_buffer *buffer, uint64_t site) {
    pw_usage *usage = &buffer->usage;
    predict(buffer, site);
    count_use(buffer);
    bool follows_tokens = usage->visits > PW_MOST_USUAL_VISITS;
    if (usage->visits)
        usage->usual_visits = follows_tokens ? 0 : usage->visits;
    bool repeats = !usage->visits && usage->prompts && usage->prompts < PW_PROMPTS_TO_LEARN;
    usage->prompts = follows_tokens ? 1 : repeats ? usage->prompts + 1 : 0;
    usage->visits = usage->covered = 0;
    if (usage->prompts)
        read_ahead(buffer);
    /* Its parts then outlast the prompt. */
    if (usage->prompts && usage->prompts < PW_PROMPTS_TO_LEARN)
        rank_last(buffer);
}

/* Rows that are picked by indices are a visit by themselves. Views are one for as long as the
 * buffer could easily have stayed on the GPU between them. Returns whether this use begins one. */
static bool add_to_visit(pageweave_buffer *buffer, pageweave_rows rows, size_t cost) {
    pw_usage *usage = &buffer->usage;
    bool begins = count_use(buffer) > buffer->manager->forecast.capacity / PW_VISIT_GAP_PART ||
                  !rows.offsets || !usage->covered;
    size_t offset = rows.offsets ? rows.offsets[0] : SIZE_MAX;
    if (begins) {
        usage->covered_before = usage->covered;
        usage->covered = pw_are_small(rows) ? cost : rows.count * rows.size;
        usage->visits++;
    } else if (pw_are_small(rows)) {
        usage->covered += PW_LOOP_FACTOR * cost;
    } else if (offset != usage->last_offset) {
        usage->covered += rows.count * rows.size;
    }
    usage->last_offset = offset;
    if (is_covered(buffer))
        usage->visits = 0;
    return begins;
}

static void note_sparse_use(pageweave_buffer *buffer, pageweave_rows rows) {
    pageweave_manager *manager = buffer->manager;
    rank_last(buffer);
    /* No prompt needs the whole of a table of small rows. */
    if (pw_are_small(rows))
        return;
    pageweave_buffer *before =
        (pageweave_buffer *)pw_queues_find(&manager->queues, manager->last_sparse);
    if (before && before != buffer)
        before->usage.successor = buffer->entry.known.key;
    manager->last_sparse = buffer->entry.known.key;
}

/* A visit is one use to the history. What that predicts holds once the visit is about to end, and
 * until then the buffer counts as needed now. */
static void note_use_in_visit(pageweave_buffer *buffer, uint64_t site, bool begins) {
    pw_usage *usage = &buffer->usage;
    pw_entry *entry = &buffer->entry;
    if (begins) {
        predict(buffer, site);
        usage->next_visit = (pw_prediction){.time = entry->next_use, .is_use = entry->awaited};
    }
    bool ends = is_covered(buffer) && usage->next_visit.time &&
                usage->covered >= pw_less_a_part(usage->covered_before, PW_VISIT_TOLERANCE_PART);
    entry->next_use = ends ? usage->next_visit.time : buffer->manager->history.now;
    entry->awaited = ends && usage->next_visit.is_use;
}

/* Returns false if the use is better made whole after all. */
static bool note_use_of_rows(pageweave_buffer *buffer, uint64_t site, pageweave_rows rows,
                             size_t cost, bool writes) {
    bool begins = add_to_visit(buffer, rows, cost);
    if (is_covered(buffer) && (pw_are_small(rows) || writes))
        return false;
    if (begins)
        buffer->usage.next_visit.time = 0;
    /* A lookup leaves the prediction alone, since the table may also be the model's head. */
    if (is_sparse(buffer))
        note_sparse_use(buffer, rows);
    else if (rows.offsets || writes)
        note_use_in_visit(buffer, site, begins);
    pw_queues_update(&buffer->manager->queues, &buffer->entry);
    return true;
}

/* In bytes that the link could have carried: all that is not the rows' own first transfer. */
static size_t overhead_of(pageweave_rows rows, unsigned flags) {
    bool is_small = pw_are_small(rows), writes = flags & PAGEWEAVE_WRITES;
    size_t waits = (size_t)!rows.offsets + (is_small || writes);
    return waits * PW_COST_OF_A_WAIT + (is_small && flags & PAGEWEAVE_SIDE_BY_SIDE
                                            ? PW_GATHER_RATE_PART * rows.count * rows.size
                                            : rows.count * PW_COST_OF_A_COPY);
}

/* As with renting skis, paying by the row ends once that has cost as much as the whole would. */
static bool has_cost_enough(const pageweave_buffer *buffer) {
    const pageweave_manager *manager = buffer->manager;
    size_t size = buffer->entry.size, capacity = manager->forecast.capacity;
    return buffer->usage.overhead >= size &&
           (buffer->entry.state != PW_EVICTED ||
            pw_device_allocated(manager->context->ordinal) + size <=
                pw_less_a_part(capacity, PW_ROOMY_PART));
}

static pageweave_extent_of_use choose(pageweave_buffer *buffer, uint64_t site, pageweave_rows rows,
                                      unsigned flags) {
    const pw_entry *entry = &buffer->entry;
    bool writes = flags & PAGEWEAVE_WRITES, is_small = pw_are_small(rows);
    size_t bytes = rows.count * rows.size, overhead = overhead_of(rows, flags);
    /* As many indices as there are rows still leave out a third of them, and hit some parts. */
    size_t cost = overhead + (rows.offsets || writes ? bytes : bytes / 2);
    if (cost > entry->size / PW_ROWS_COST_PART || !entry->announced || entry->held ||
        entry->wired || has_cost_enough(buffer) || (writes && entry->copy.place == PW_ON_DISK))
        return PAGEWEAVE_WHOLE;
    if (!(flags & PAGEWEAVE_IN_PASSING) && !note_use_of_rows(buffer, site, rows, cost, writes))
        return PAGEWEAVE_WHOLE;
    /* Writing the rows through to the host spares a clean buffer its next write-back. */
    if (entry->state != PW_EVICTED && (!writes || entry->state == PW_DIRTY))
        return PAGEWEAVE_IN_PLACE;
    if (entry->state == PW_EVICTED)
        pw_queues_use_copy(&buffer->manager->queues, &buffer->entry, writes);
    buffer->usage.overhead += writes     ? cost
                              : is_small ? overhead
                                         : !rows.offsets * PW_COST_OF_A_WAIT;
    return PAGEWEAVE_BY_ROWS;
}

pageweave_extent_of_use pw_choose_extent(pageweave_buffer *buffer, uint64_t site,
                                         pageweave_rows rows, unsigned flags) {
    pageweave_manager *manager = buffer->manager;
    if (!rows.count || !rows.size || rows.count > buffer->entry.size / rows.size)
        return PAGEWEAVE_WHOLE;
    pw_lock_unleased(buffer);
    pageweave_extent_of_use extent = choose(buffer, site, rows, flags);
    pw_unlock(&manager->lock);
    return extent;
}
