#include "offload/residency/saves.h"

#include "offload/residency/actions.h"

/* Each save is needed one step before the one that precedes it, so times count down from here. */
#define FIRST_SAVE_TIME ((uint64_t)1 << 50)

/* The whole order is known, so no use is too far ahead to prefetch. Only the windows limit that. */
#define WHOLE_PASS ((uint64_t)1 << 40)

/* Nothing is used until backward begins, and nobody knows when that will be. */
static void begin_round(pw_queues *queues, pw_phase phase, uint64_t now) {
    queues->round++;
    queues->phase = phase;
    queues->clock = (pw_clock){.now = now,
                               .horizon = WHOLE_PASS,
                               .period = PW_NEVER,
                               .quiet_until = phase == PW_ACQUIRING ? 0 : PW_NEVER};
}

/* An eager buffer would otherwise leave between the nodes that share it. */
static void hold_if_shared(pageweave_buffer *buffer) {
    buffer->entry.held = pw_kind_of(&buffer->entry) == PW_EAGER && buffer->saved.acquisitions;
}

static void note_save(pageweave_buffer *buffer, pageweave_save save) {
    pageweave_manager *manager = buffer->manager;
    pw_queues *queues = &manager->queues;
    pw_saves *saves = &manager->saves;
    pw_entry *entry = &buffer->entry;
    if (!(save.flags & PAGEWEAVE_RECOMPUTED))
        pw_forecast_forward(&manager->forecast, pw_lazily_evicted(queues), queues->round);
    saves->ranks += save.rank != saves->last_rank || !saves->ranks;
    saves->last_rank = save.rank;
    begin_round(queues, PW_SAVING, FIRST_SAVE_TIME - saves->ranks);
    pw_queues_hasten(queues, entry, save.urgency);
    entry->next_use = queues->clock.now;
    entry->lead = WHOLE_PASS;
    entry->awaited = true;
    entry->awaits_flush = entry->urgency == PAGEWEAVE_MOVE_NOW;
    buffer->saved = (pw_saved){.count = buffer->saved.count};
    buffer->use = PAGEWEAVE_ACTIVATIONS;
}

static void note_acquisition(pageweave_buffer *buffer) {
    pw_queues *queues = &buffer->manager->queues;
    pw_saves *saves = &buffer->manager->saves;
    pw_entry *entry = &buffer->entry;
    pw_saved *saved = &buffer->saved;
    bool missed = entry->state == PW_EVICTED, again = saved->last_pass == saves->pass;
    /* A graph that was retained is run from its end once more. */
    if (again && missed && entry->next_use < saves->reached)
        saves->pass++;
    /* Data that several nodes saved lies at the last of them, which says nothing of the rest. */
    if (!again || missed)
        saves->reached = entry->next_use;
    pw_forecast_backward(&buffer->manager->forecast);
    begin_round(queues, PW_ACQUIRING, saves->reached);
    /* Two misses in a row show that the prefetches were for another graph. */
    if (missed && saves->last_miss)
        queues->stale_before = saves->last_miss;
    saves->last_miss = missed ? queues->round : 0;
    saved->last_pass = saves->pass;
    saved->acquisitions = saved->acquisitions + 1 < saved->count ? saved->acquisitions + 1 : 0;
    entry->awaits_flush = false;
}

/* Notes a save, or else an acquisition, and counts one more user. The user may write unseen. */
static pageweave_status begin_use(pageweave_buffer *buffer, const pageweave_save *save,
                                  CUstream stream, unsigned flags) {
    pageweave_manager *manager = buffer->manager;
    pw_lease(buffer);
    bool is_paged = buffer->entry.announced;
    pw_lock(&manager->lock);
    buffer->entry.users++;
    if (!is_paged) {
        save ? note_save(buffer, *save) : note_acquisition(buffer);
        hold_if_shared(buffer);
        buffer->entry.entered = manager->queues.round;
        buffer->entry.retry = 0;
    }
    pw_unlock(&manager->lock);
    pw_return(buffer);
    return is_paged ? PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "a buffer that is paged cannot be saved")
                    : pw_acquire(buffer, stream, flags | PAGEWEAVE_WRITES);
}

pageweave_status pw_save(pageweave_buffer *buffer, pageweave_save save, CUstream stream,
                         unsigned flags) {
    pageweave_status status = begin_use(buffer, &save, stream, flags);
    /* It could not be ordered after a stream that is not on record. */
    if (status != PAGEWEAVE_OK)
        pw_wire(buffer);
    pw_buffer_end_use(buffer);
    PW_TRY(status);
    return pw_run_actions(buffer->manager, stream, flags);
}

pageweave_status pw_acquire_saved(pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    pageweave_status status = begin_use(buffer, NULL, stream, flags);
    if (status != PAGEWEAVE_OK)
        pw_buffer_end_use(buffer);
    return status;
}

void pw_count_saves(pageweave_buffer *buffer, int change) {
    if (pw_forked)
        return;
    pw_lock(&buffer->manager->lock);
    buffer->saved.count += change;
    PW_CHECK(buffer->saved.count >= 0);
    /* A save ends once its node has run. */
    if (change < 0 && buffer->saved.acquisitions) {
        buffer->saved.acquisitions--;
        hold_if_shared(buffer);
        pw_queues_update(&buffer->manager->queues, &buffer->entry);
    }
    pw_unlock(&buffer->manager->lock);
}

pageweave_status pw_flush(pageweave_manager *manager, CUstream stream) {
    pw_queues *queues = &manager->queues;
    pw_lock(&manager->lock);
    /* Skipping as many rounds again makes all that was saved since the last flush due. */
    queues->round += queues->round - manager->saves.last_flush;
    begin_round(queues, PW_FLUSHING, queues->clock.now);
    manager->saves.last_flush = queues->round;
    pw_queues_flush(queues);
    pw_unlock(&manager->lock);
    return pw_run_actions(manager, stream, 0);
}

pageweave_status pw_advance(pageweave_manager *manager, CUstream stream) {
    pw_queues *queues = &manager->queues;
    pw_lock(&manager->lock);
    /* Rounds that follow a flush with no save between need not be skipped by the next one. */
    manager->saves.last_flush += manager->saves.last_flush == queues->round;
    begin_round(queues, PW_ADVANCING, queues->clock.now);
    pw_unlock(&manager->lock);
    return pw_run_actions(manager, stream, 0);
}
