#include "offload/residency/buffer.h"

#include "allocator/base/profiler.h"
#include "allocator/blocks.h"
#include "offload/residency/parts.h"

static atomic_int_fast64_t late_fetches, dropped_bytes;

pageweave_status pw_buffer_open(pageweave_buffer **opened, pageweave_manager *manager, size_t size,
                                void *storage) {
    *opened = NULL;
    PW_REFUSE_IN_CHILD();
    if (!size)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "a buffer cannot be empty");
    pageweave_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return PW_NO_METADATA();
    *buffer =
        (pageweave_buffer){.manager = manager, .storage = storage, .use = PAGEWEAVE_TEMPORARIES};
    pw_lock(&manager->lock);
    pw_queues_add(&manager->queues, &buffer->entry, size);
    pw_unlock(&manager->lock);
    *opened = buffer;
    return PAGEWEAVE_OK;
}

static bool has_transfer(const pageweave_buffer *buffer) {
    return buffer->copy && pw_host_copy_is_pending(buffer->copy);
}

/* The memory may belong to another stream than one that uses it or waits for its transfer. */
static pageweave_status record_stream(const pageweave_buffer *buffer, CUstream stream,
                                      unsigned flags) {
    const pageweave_owner *owner = &buffer->manager->owner;
    PW_ASSERT_UNLOCKED();
    if (pw_stream_is_capturing(stream) ||
        owner->record_stream(buffer->storage, stream, flags & PAGEWEAVE_PERMANENT_STREAM))
        return PAGEWEAVE_OK;
    return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "a stream could not be recorded on a buffer's memory");
}

/* Where the memory cannot be made to wait for the stream, the host waits in its place. */
static void protect(const pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    if (record_stream(buffer, stream, flags) != PAGEWEAVE_OK)
        pw_channels_lose_order(buffer->manager->channels);
}

static void stop_transfer(pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    if (!has_transfer(buffer))
        return;
    pw_host_copy_stop(buffer->copy, stream);
    protect(buffer, stream, flags);
}

static void free_copy(pageweave_buffer *buffer) {
    pw_parts_drop_all(buffer);
    pw_host_copy_free(buffer->copy);
    buffer->copy = NULL;
    pw_move(buffer, PW_DIRTY);
}

static void make_dirty(pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    buffer->entry.copy.was_useless = false;
    if (!buffer->copy)
        return;
    stop_transfer(buffer, stream, flags);
    free_copy(buffer);
}

bool pw_buffer_drop_copy(pageweave_buffer *buffer) {
    if (has_transfer(buffer)) {
        if (!pw_host_copy_has_ended(buffer->copy))
            return false;
        pw_host_copy_stop(buffer->copy, buffer->manager->channels[PW_TO_HOST].direct);
    }
    free_copy(buffer);
    dropped_bytes += (int64_t)buffer->entry.size;
    return true;
}

pageweave_status pw_buffer_demote(pageweave_buffer *buffer) {
    PW_TRY(pw_host_copy_demote(buffer->copy));
    pw_note_copy_place(buffer);
    return PAGEWEAVE_OK;
}

/* Leaves the buffer clean. If the transfer failed, the data is where it was before that. */
static pageweave_status join_transfer(pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    pw_state state = buffer->entry.state;
    pageweave_status status = PAGEWEAVE_OK;
    if (has_transfer(buffer)) {
        status = pw_host_copy_join(buffer->copy, stream);
        protect(buffer, stream, flags);
    }
    if (status != PAGEWEAVE_OK && state == PW_FETCHING)
        pw_move(buffer, PW_EVICTED);
    else if (status != PAGEWEAVE_OK)
        make_dirty(buffer, stream, flags);
    else if (state != PW_CLEAN)
        pw_move(buffer, PW_CLEAN);
    return status;
}

pageweave_status pw_buffer_close(pageweave_buffer *buffer) {
    if (!buffer || pw_forked)
        return PAGEWEAVE_OK;
    pageweave_manager *manager = buffer->manager;
    /* The storage is about to go, so this goes on even without the context: a stream that is not
     * the default one needs none. */
    pw_scope scope;
    pw_scope_open(manager->channels, &scope);
    pw_lease(buffer);
    stop_transfer(buffer, buffer->users.anchor, PAGEWEAVE_PERMANENT_STREAM);
    /* A stream that was recorded on its first memory may be using this one, and cannot be asked. */
    if (buffer->restored && pw_streams_may_await_unknown(manager->context))
        pw_channels_lose_order(manager->channels);
    pw_parts_drop_all(buffer);
    if (buffer->copy)
        pw_host_copy_free(buffer->copy);
    pw_users_clear(&buffer->users, manager->context);
    pw_event_drop(manager->context, &buffer->settled);
    pw_scope_close(scope);

    pw_lock(&manager->lock);
    if (buffer->entry.state == PW_EVICTED)
        pw_forecast_observe(&manager->forecast, pw_lazily_evicted(&manager->queues));
    pw_queues_remove(&manager->queues, &buffer->entry);
    pw_history_death(&manager->history, buffer->last_use);
    pw_wake_all(&manager->returned, &manager->lock);
    pw_unlock(&manager->lock);
    manager->stuck -= buffer->stuck;
    free(buffer);
    return pw_channels_settle(manager->channels);
}

/* `stream` uses the data from now on. If it is being captured, the buffer is wired. */
static pageweave_status add_user(pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    if (pw_stream_is_capturing(stream)) {
        pw_wire(buffer);
        return PAGEWEAVE_OK;
    }
    bool transient = !(flags & PAGEWEAVE_PERMANENT_STREAM);
    PW_TRY(pw_users_add(&buffer->users, buffer->manager->context, stream, transient));
    /* Its event does not cover the work that follows, and it cannot be asked later. */
    return transient && stream ? record_stream(buffer, stream, flags) : PAGEWEAVE_OK;
}

/* What is saved is an activation, whoever's memory it lies in. */
void pw_buffer_keep_kind(pageweave_buffer *buffer, const void *block) {
    pageweave_block_info info;
    if (buffer->entry.announced && pw_block_describe(block, &info) == PAGEWEAVE_OK)
        buffer->use = info.kind;
}

pageweave_status pw_buffer_write_back(pageweave_buffer *buffer, const void *source) {
    size_t size = buffer->entry.size;
    pageweave_status status =
        pw_host_copy_make(&buffer->copy, buffer->manager->channels, source, size,
                          buffer->users.anchor, pw_prefers_disk(buffer));
    if (status == PAGEWEAVE_OUT_OF_HOST_MEMORY)
        pw_note_full_host(buffer->manager);
    PW_TRY(status);
    buffer->copied = size;
    pw_move(buffer, PW_WRITING);
    return PAGEWEAVE_OK;
}

pageweave_status pw_buffer_quiesce(pageweave_buffer *buffer) {
    CUstream anchor = buffer->users.anchor;
    if (buffer->entry.state == PW_FETCHING) {
        stop_transfer(buffer, anchor, PAGEWEAVE_PERMANENT_STREAM);
        pw_move(buffer, PW_EVICTED);
    } else {
        PW_TRY(join_transfer(buffer, anchor, PAGEWEAVE_PERMANENT_STREAM));
    }
    protect(buffer, anchor, PAGEWEAVE_PERMANENT_STREAM);
    return pw_channels_settle(buffer->manager->channels);
}

pageweave_status pw_buffer_prefetch(pageweave_buffer *buffer, void *target, CUstream stream,
                                    unsigned flags) {
    PW_TRY(add_user(buffer, stream, flags));
    if (buffer->manager->owner.answers_shortages)
        pw_block_label(target, buffer->use);
    PW_TRY(pw_write_unwritten(buffer));
    PW_TRY(pw_parts_restore(buffer, (pw_stretch){0, buffer->entry.size}, (uintptr_t)target, stream,
                            flags));
    buffer->restored |= !buffer->entry.announced;
    pw_move(buffer, PW_FETCHING);
    return PAGEWEAVE_OK;
}

/* Only one stream joins a transfer. Each later user waits for that one. */
static pageweave_status settle(pageweave_buffer *buffer, bool joined, CUstream stream,
                               unsigned flags) {
    if (joined && !pw_stream_is_capturing(stream)) {
        if (pw_event_need(buffer->manager->context, &buffer->settled) != PAGEWEAVE_OK ||
            PW_CALL(event_record, buffer->settled->handle, stream) != PAGEWEAVE_OK)
            pw_channels_lose_order(buffer->manager->channels);
        return pw_channels_settle(buffer->manager->channels);
    }
    if (!buffer->settled)
        return PAGEWEAVE_OK;
    PW_TRY(pw_stream_follow(stream, buffer->settled->handle));
    return record_stream(buffer, stream, flags);
}

static pageweave_status fetch_now(pageweave_buffer *buffer, void *target, CUstream stream,
                                  unsigned flags) {
    PW_TRY(pw_buffer_prefetch(buffer, target, stream, flags));
    return join_transfer(buffer, stream, flags);
}

pageweave_status pw_buffer_acquire(pageweave_buffer *buffer, void *target, CUstream stream,
                                   unsigned flags) {
    bool joins = has_transfer(buffer);
    bool joins_fetch = buffer->entry.state == PW_FETCHING || buffer->entry.state == PW_EVICTED;
    bool was_last_user = buffer->anchor_used_last && buffer->users.anchor == stream;
    /* A prefetch that failed is simply made again. */
    if (buffer->entry.state == PW_FETCHING)
        join_transfer(buffer, stream, flags);
    bool missed = buffer->entry.state == PW_EVICTED;
    if (missed) {
        late_fetches++;
        void *span = pw_profile_begin("pageweave::late_fetch");
        pageweave_status status = fetch_now(buffer, target, stream, flags);
        pw_profile_end(span);
        PW_TRY(status);
    }
    /* A copy is promoted by dropping it. Its next write-back then finds room in RAM. */
    bool is_promoted = joins_fetch && buffer->entry.copy.place == PW_ON_DISK &&
                       pw_claim_promotion(buffer->manager, buffer->entry.size);
    buffer->entry.copy.is_promoted |= is_promoted;
    if (flags & PAGEWEAVE_WRITES || is_promoted)
        make_dirty(buffer, stream, flags);
    else if (buffer->copy)
        join_transfer(buffer, stream, flags);
    buffer->anchor_used_last = false;
    if (joins || missed || !was_last_user)
        PW_TRY(settle(buffer, joins || missed, stream, flags));
    PW_TRY(add_user(buffer, stream, flags));
    buffer->anchor_used_last = buffer->users.anchor == stream;
    return PAGEWEAVE_OK;
}

int64_t pw_late_fetches(void) { return late_fetches; }

int64_t pw_dropped_bytes(void) { return dropped_bytes; }
