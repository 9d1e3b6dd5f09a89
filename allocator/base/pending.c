#include "allocator/base/pending.h"

#include <stdlib.h>

static bool is_same_stream(const pw_use *a, const pw_use *b) {
    return a->context == b->context && a->stream == b->stream && a->transient == b->transient &&
           a->identity == b->identity;
}

static pageweave_status add(pw_uses *uses, pw_use wanted) {
    if (wanted.stream == CU_STREAM_PER_THREAD)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                       "the per-thread stream cannot be recorded, since another thread may "
                       "free the block; create a stream instead");
    for (const pw_use *use = uses->first; use; use = use->next)
        if (is_same_stream(use, &wanted))
            return PAGEWEAVE_OK;

    PW_TRY(pw_context_enter(wanted.context));
    pageweave_status status = pw_event_take(wanted.context, &wanted.event);
    pw_context_leave();
    PW_TRY(status);

    pw_use *use = malloc(sizeof *use);
    if (!use) {
        pw_event_put(wanted.context, wanted.event);
        return PW_NO_METADATA();
    }
    *use = wanted;
    use->next = uses->first;
    uses->first = use;
    return PAGEWEAVE_OK;
}

/* A record that failed is tried again later, when it covers more work, never less. */
static pageweave_status record(pw_use *use) {
    if (use->recorded)
        return PAGEWEAVE_OK;
    PW_TRY(pw_context_enter(use->context));
    pageweave_status status = PW_CALL(event_record, use->event->handle, use->stream);
    pw_context_leave();
    use->recorded = status == PAGEWEAVE_OK;
    return status;
}

static bool is_unwatched(const pw_use *use) { return use->transient && !use->recorded; }

size_t pw_pending_unwatched(const pw_pending *pending, size_t (*size_of)(const pw_uses *)) {
    size_t bytes = 0;
    for (const pw_use *first = pending->lines; first; first = first->line.next_line)
        for (const pw_use *use = first->line.owed; use && use->transient; use = use->behind)
            bytes += size_of(use->block);
    return bytes;
}

static void record_owed(struct pw_line *line) {
    while (line->owed && record(line->owed) == PAGEWEAVE_OK)
        line->owed = line->owed->behind;
}

pageweave_status pw_uses_add(pw_uses *uses, pw_context *context, CUstream stream, bool transient,
                             pw_pending *queues, size_t queue_count) {
    if (!transient || !stream || stream == CU_STREAM_PER_THREAD)
        return add(uses, (pw_use){.context = context, .stream = stream});
    PW_TRY(pw_context_enter(context));
    uint64_t identity = pw_stream_identity(stream);
    pw_context_leave();
    for (size_t i = 0; identity && i < queue_count; i++)
        for (pw_use *first = queues[i].lines; first; first = first->line.next_line)
            if (first->identity == identity && first->stream == stream)
                record_owed(&first->line);
    return add(
        uses,
        (pw_use){.context = context, .stream = stream, .transient = true, .identity = identity});
}

static bool has_passed(pw_use *use) {
    if (is_unwatched(use))
        return use->context->last_finished > use->synchronization;
    if (!use->recorded || pw_context_enter(use->context) != PAGEWEAVE_OK)
        return false;
    CUresult result = pw_driver.event_query(use->event->handle);
    pw_context_leave();
    return result == CUDA_SUCCESS;
}

static void join_line(pw_pending *pending, pw_use *use) {
    pw_use **link = &pending->lines;
    while (*link && !is_same_stream(*link, use))
        link = &(*link)->line.next_line;
    if (*link)
        (*link)->line.last->behind = use;
    else
        *link = use;
    struct pw_line *line = &(*link)->line;
    line->last = use;
    if (!use->recorded && !line->owed)
        line->owed = use;
    pending->waits++;
}

PW_OFF_PATH void pw_pending_add(pw_pending *pending, pw_uses *uses) {
    for (pw_use *use = uses->first; use; use = use->next) {
        use->block = uses;
        use->synchronization = use->context->last_begun;
        if (!use->transient)
            record(use);
        join_line(pending, use);
    }
    uses->next_pending = NULL;
    uses->previous_pending = pending->last;
    *(pending->last ? &pending->last->next_pending : &pending->first) = uses;
    pending->last = uses;
}

/* Ends the first use of a line, and returns its block. */
static pw_uses *leave_line(pw_pending *pending, pw_use **line) {
    pw_use *use = *line;
    if (use->line.owed == use)
        use->line.owed = use->behind;
    if (use->behind)
        use->behind->line = use->line;
    *line = use->behind ? use->behind : use->line.next_line;
    pending->waits--;

    pw_uses *uses = use->block;
    pw_use **link = &uses->first;
    while (*link != use)
        link = &(*link)->next;
    *link = use->next;
    pw_event_put(use->context, use->event);
    free(use);
    return uses;
}

static void leave_queue(pw_pending *pending, const pw_uses *uses) {
    pw_uses *before = uses->previous_pending, *after = uses->next_pending;
    *(before ? &before->next_pending : &pending->first) = after;
    *(after ? &after->previous_pending : &pending->last) = before;
}

PW_OFF_PATH void pw_pending_reap(pw_pending *pending, size_t patience,
                                 void (*retire)(void *pool, pw_uses *), void *pool) {
    for (pw_use **line = &pending->lines; *line;) {
        if (!(*line)->transient)
            record_owed(&(*line)->line);
        if (!has_passed(*line)) {
            if (!patience--)
                return;
            line = &(*line)->line.next_line;
            continue;
        }
        pw_uses *uses = leave_line(pending, line);
        if (!uses->first) {
            leave_queue(pending, uses);
            retire(pool, uses);
        }
    }
}

pageweave_status pw_uses_wait(pw_uses *uses, pw_mutex *lock) {
    if (is_unwatched(uses->first)) {
        pw_context *context = uses->first->context;
        pw_unlock(lock);
        pageweave_status status = pw_context_synchronize(context);
        pw_lock(lock);
        return status;
    }
    PW_TRY(record(uses->first));
    /* Another thread may recycle the event once the lock is gone. Events are never destroyed,
     * so the worst that can follow is a longer wait. */
    CUevent event = uses->first->event->handle;
    PW_TRY(pw_context_enter(uses->first->context));
    pw_unlock(lock);
    pageweave_status status = PW_WAIT(event_synchronize, event);
    pw_lock(lock);
    pw_context_leave();
    return status;
}
