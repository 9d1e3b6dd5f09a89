#include "offload/residency/escape.h"

#include "allocator/device.h"
#include "allocator/vacancy.h"

static void *address_of(const pageweave_buffer *buffer, bool only_if_idle) {
    return buffer->manager->owner.locate(buffer->storage, only_if_idle);
}

/* The ends stay mapped, and are left out of the host copy, since someone may write to them. */
static pw_stretch movable_part(const pageweave_buffer *buffer, const void *address) {
    pw_stretch part = pw_block_vacancy(address);
    part.size = pw_min(part.size, pw_excess((uintptr_t)address + buffer->entry.size, part.start));
    return part;
}

void pw_escape(pageweave_buffer *buffer) {
    pageweave_manager *manager = buffer->manager;
    size_t movable = movable_part(buffer, address_of(buffer, false)).size;
    size_t page_size = pw_device_peek(manager->context->ordinal)->page_size;
    buffer->stuck = pw_round_up(buffer->entry.size - movable, page_size);
    manager->stuck += buffer->stuck;
    pw_lock(&manager->lock);
    pw_queues_escape(&manager->queues, &buffer->entry);
    buffer->entry.wired |= !movable;
    pw_unlock(&manager->lock);
}

/* Most escapes are of short-lived tensors, which would only be slowed. */
bool pw_escape_wants_own_pages(pageweave_buffer *buffer) {
    pageweave_manager *manager = buffer->manager;
    pw_lock(&manager->lock);
    size_t tolerated = manager->forecast.capacity / 8;
    pw_unlock(&manager->lock);
    return tolerated && manager->stuck > tolerated &&
           movable_part(buffer, address_of(buffer, false)).size < buffer->entry.size;
}

pageweave_status pw_escaped_evict(pageweave_buffer *buffer) {
    pw_context *context = buffer->manager->context;
    const void *address = address_of(buffer, true);
    pw_stretch part = address ? movable_part(buffer, address) : (pw_stretch){0};
    if (!part.size)
        return PAGEWEAVE_OK;
    PW_TRY(pw_context_synchronize(context));
    pw_buffer_keep_kind(buffer, address);
    pageweave_status status = pw_buffer_write_back(buffer, (void *)part.start, part.size);
    if (status != PAGEWEAVE_OK)
        return status == PAGEWEAVE_OUT_OF_HOST_MEMORY ? PAGEWEAVE_OK : status;
    if ((status = pw_buffer_quiesce(buffer)) == PAGEWEAVE_OK)
        status = pw_context_synchronize(context);
    if (status != PAGEWEAVE_OK) {
        pw_buffer_make_dirty(buffer);
        return status;
    }
    pw_move(buffer, PW_EVICTED);
    return pw_block_vacate(address);
}

pageweave_status pw_escaped_restore(pageweave_buffer *buffer) {
    const void *address = address_of(buffer, false);
    void *start = (void *)movable_part(buffer, address).start;
    CUstream anchor = buffer->users.anchor;
    /* A kernel that was given the stale address has to fault before there are pages again. */
    PW_TRY(pw_context_synchronize(buffer->manager->context));
    PW_TRY(pw_block_refill(address));
    pageweave_status status = pw_host_copy_restore(buffer->copy, start, anchor);
    if (status == PAGEWEAVE_OK)
        status = pw_host_copy_join(buffer->copy, anchor);
    if (status == PAGEWEAVE_OK)
        status = PW_WAIT(stream_synchronize, anchor);
    if (status != PAGEWEAVE_OK) {
        if (pw_context_synchronize(buffer->manager->context) == PAGEWEAVE_OK)
            pw_block_vacate(address);
        return status;
    }
    pw_move(buffer, PW_FETCHING);
    pw_move(buffer, PW_CLEAN);
    pw_buffer_make_dirty(buffer);
    return PAGEWEAVE_OK;
}
