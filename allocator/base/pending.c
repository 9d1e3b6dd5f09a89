#include "allocator/base/pending.h"

#include <stdlib.h>

static pageweave_status add(pw_uses *uses, pw_use wanted) {
    if (wanted.stream == CU_STREAM_PER_THREAD)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                       "the per-thread stream cannot be recorded, since another thread may "
                       "free the block; create a stream instead");
    for (const pw_use *use = uses->first; use; use = use->next)
        if (use->context == wanted.context && use->stream == wanted.stream &&
            use->transient == wanted.transient && use->identity == wanted.identity)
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

bool pw_uses_are_unwatched(const pw_uses *uses) {
    const pw_use *use = uses->first;
    while (use && !is_unwatched(use))
        use = use->next;
    return use;
}

static void record_owed(const pw_pending *pending, CUstream stream, uint64_t identity) {
    for (pw_uses *queued = pending->first; queued; queued = queued->next_pending)
        for (pw_use *use = queued->first; use; use = use->next)
            if (use->identity == identity && use->stream == stream)
                record(use);
}

pageweave_status pw_uses_add(pw_uses *uses, pw_context *context, CUstream stream, bool transient,
                             pw_pending *queues, size_t queue_count) {
    if (!transient || !stream || stream == CU_STREAM_PER_THREAD)
        return add(uses, (pw_use){.context = context, .stream = stream});
    PW_TRY(pw_context_enter(context));
    uint64_t identity = pw_stream_identity(stream);
    pw_context_leave();
    for (size_t i = 0; identity && i < queue_count; i++)
        record_owed(&queues[i], stream, identity);
    return add(
        uses,
        (pw_use){.context = context, .stream = stream, .transient = true, .identity = identity});
}

static bool has_passed(pw_use *use) {
    if (is_unwatched(use))
        return use->context->last_finished > use->synchronization;
    if (record(use) != PAGEWEAVE_OK || pw_context_enter(use->context) != PAGEWEAVE_OK)
        return false;
    CUresult result = pw_driver.event_query(use->event->handle);
    pw_context_leave();
    return result == CUDA_SUCCESS;
}

static bool drop_passed(pw_uses *uses) {
    while (uses->first && has_passed(uses->first)) {
        pw_use *use = uses->first;
        uses->first = use->next;
        pw_event_put(use->context, use->event);
        free(use);
    }
    return !uses->first;
}

void pw_pending_add(pw_pending *pending, pw_uses *uses) {
    for (pw_use *use = uses->first; use; use = use->next) {
        use->synchronization = use->context->last_begun;
        if (!use->transient)
            record(use);
    }
    uses->next_pending = NULL;
    if (pending->last)
        pending->last->next_pending = uses;
    else
        pending->first = uses;
    pending->last = uses;
}

void pw_pending_reap(pw_pending *pending, size_t patience, void (*retire)(void *pool, pw_uses *),
                     void *pool) {
    pw_uses *kept = NULL;
    for (pw_uses **link = &pending->first; *link;) {
        pw_uses *uses = *link;
        if (drop_passed(uses)) {
            *link = uses->next_pending;
            if (pending->last == uses)
                pending->last = kept;
            retire(pool, uses);
        } else if (patience--) {
            kept = uses;
            link = &uses->next_pending;
        } else {
            return;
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
