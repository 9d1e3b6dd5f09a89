#include "offload/residency/access.h"

#include "offload/residency/actions.h"
#include "offload/residency/escape.h"

/* When nothing more can go, asking the owner for as much gives the usual error. */
static pageweave_status make_room(const pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    const pageweave_owner *owner = &buffer->manager->owner;
    int ordinal = buffer->manager->context->ordinal;
    size_t size = buffer->entry.size, freed = 0;
    PW_TRY(pw_relieve_for_block(ordinal, size, &freed));
    if (freed)
        return PAGEWEAVE_OK;
    void *memory = owner->allocate(size, ordinal, stream, flags & PAGEWEAVE_PERMANENT_STREAM);
    if (memory)
        owner->free(memory);
    return PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY,
                   "CUDA out of memory. There is no room to bring %s back to its address",
                   PW_SIZE(size));
}

static pageweave_status restore_if_vacant(pageweave_buffer *buffer, CUstream stream,
                                          unsigned flags) {
    for (;;) {
        pw_lease(buffer);
        bool vacant = buffer->entry.kind == PW_ESCAPED && buffer->entry.state == PW_EVICTED;
        pageweave_status status = vacant ? pw_escaped_restore(buffer) : PAGEWEAVE_OK;
        pw_return(buffer);
        if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
            return status;
        PW_TRY(make_room(buffer, stream, flags));
    }
}

/* Until its address is handed out, a buffer can still go elsewhere: by way of the host. */
static pageweave_status leave_shared_pages(pageweave_buffer *buffer) {
    for (pw_action_kind kind = PW_WRITE_BACK_IF_IDLE; kind <= PW_EVICT; kind++) {
        pw_lease(buffer);
        const pw_entry *entry = &buffer->entry;
        bool applies = entry->kind == PW_PAGED && entry->state != PW_EVICTED && !entry->wired &&
                       (entry->state == PW_DIRTY) == (kind != PW_EVICT);
        if (applies && pw_escape_wants_own_pages(buffer))
            PW_TRY(pw_carry_out((pw_action){kind, &buffer->entry}));
        else
            pw_return(buffer);
    }
    return PAGEWEAVE_OK;
}

/* Whoever gets the address may use it on any stream, so the host waits for the last transfer. */
static pageweave_status expose(pageweave_buffer *buffer, unsigned flags) {
    pageweave_manager *manager = buffer->manager;
    if (buffer->settled)
        PW_TRY(PW_WAIT(event_synchronize, buffer->settled->handle));
    if (buffer->entry.kind == PW_PAGED)
        pw_escape(buffer);
    if (flags & PAGEWEAVE_WIRES) {
        manager->stuck += buffer->entry.size - buffer->stuck;
        buffer->stuck = buffer->entry.size;
        pw_wire(buffer);
    }
    pw_lock(&manager->lock);
    pw_queues_spare(&manager->queues, &buffer->entry);
    pw_unlock(&manager->lock);
    return PAGEWEAVE_OK;
}

static pageweave_status make_ready(pageweave_buffer *buffer, bool keeps_address, CUstream stream,
                                   unsigned flags) {
    if (keeps_address)
        PW_TRY(restore_if_vacant(buffer, stream, flags));
    if (!(flags & (PAGEWEAVE_ESCAPES | PAGEWEAVE_WIRES)))
        return pw_acquire(buffer, stream, flags);
    if (!keeps_address && !(flags & PAGEWEAVE_WIRES)) {
        PW_TRY(leave_shared_pages(buffer));
        flags |= PAGEWEAVE_OWN_PAGES;
    }
    PW_TRY(pw_acquire(buffer, stream, flags | PAGEWEAVE_WRITES));
    pw_lease(buffer);
    pageweave_status status = expose(buffer, flags);
    pw_return(buffer);
    return status;
}

pageweave_status pw_access(pageweave_buffer *buffer, uint64_t site, CUstream stream,
                           unsigned flags) {
    pageweave_manager *manager = buffer->manager;
    /* A fetch must not become part of the graph. */
    if (pw_stream_is_capturing(stream)) {
        stream = NULL;
        flags |= PAGEWEAVE_WIRES | PAGEWEAVE_PERMANENT_STREAM;
    }
    /* From the first lease on, no eviction is under way and none begins. */
    pw_lease(buffer);
    bool is_new = !buffer->entry.last_use, has_escaped = buffer->entry.kind == PW_ESCAPED;
    pw_lock(&manager->lock);
    pw_queues_access(&manager->queues, &buffer->entry, site);
    pw_unlock(&manager->lock);
    pw_return(buffer);

    /* The owner may have handed out a new buffer's address already. */
    pageweave_status status = make_ready(buffer, has_escaped || is_new, stream, flags);
    if (status != PAGEWEAVE_OK && is_new)
        pw_wire(buffer);
    if (status != PAGEWEAVE_OK)
        pw_buffer_count(buffer, -1, 0);
    return status;
}
