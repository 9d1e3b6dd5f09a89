#include "offload/residency/actions.h"

#include "allocator/base/options.h"
#include "allocator/blocks.h"
#include "allocator/device.h"
#include "offload/residency/parts.h"
#include "offload/residency/watcher.h"

/* Getting and freeing the owner's memory may run any code, so no lease is held meanwhile. */
static void return_and_free(pageweave_buffer *buffer, void *memory) {
    const pageweave_owner *owner = &buffer->manager->owner;
    pw_return(buffer);
    PW_ASSERT_UNLOCKED();
    if (memory)
        owner->free(memory);
}

/* Code may count on a saved tensor to stay, and use it on any stream without saying so. */
static pageweave_status follow_users(pageweave_buffer *buffer, bool *capturing) {
    pw_context *context = buffer->manager->context;
    PW_TRY(pw_users_follow(&buffer->users, context, capturing));
    return buffer->entry.announced ? PAGEWEAVE_OK
                                   : pw_streams_follow(buffer->users.anchor, context, capturing);
}

/* Data for which the host has no room stays where it is. */
static pageweave_status write_back(pageweave_buffer *buffer) {
    const void *source = buffer->manager->owner.locate(buffer->storage, true);
    bool capturing = false;
    if (!source)
        return PAGEWEAVE_OK;
    pw_watcher_start();
    pw_buffer_keep_kind(buffer, source);
    PW_TRY(follow_users(buffer, &capturing));
    pageweave_status status = capturing ? PAGEWEAVE_OK : pw_buffer_write_back(buffer, source);
    return status == PAGEWEAVE_OUT_OF_HOST_MEMORY ? PAGEWEAVE_OK : status;
}

static pageweave_status poison(const pageweave_buffer *buffer, const void *address) {
    if (!pw_options_if_fixed()->poison)
        return PAGEWEAVE_OK;
    return PW_CALL(fill, (CUdeviceptr)address, 0xFF, buffer->entry.size, buffer->users.anchor);
}

static pageweave_status evict(pageweave_buffer *buffer, void **detached) {
    const pageweave_owner *owner = &buffer->manager->owner;
    const void *address = owner->locate(buffer->storage, true);
    bool capturing = false;
    if (!address)
        return PAGEWEAVE_OK;
    PW_TRY(follow_users(buffer, &capturing));
    if (capturing)
        return PAGEWEAVE_OK;
    PW_TRY(pw_buffer_quiesce(buffer));
    bool was_unfilled = buffer->entry.state == PW_EVICTED;
    *detached = owner->detach(buffer->storage, was_unfilled);
    if (was_unfilled || !*detached)
        return PAGEWEAVE_OK;
    pw_move(buffer, PW_EVICTED);
    return poison(buffer, address);
}

/* Returns the buffer's address. `*memory` becomes what the storage had before. */
static void *attach(pageweave_buffer *buffer, void **memory) {
    const pageweave_owner *owner = &buffer->manager->owner;
    *memory = owner->attach(buffer->storage, *memory);
    return owner->locate(buffer->storage, false);
}

/* Ends the lease. A buffer that could not be filled gives its new memory back. */
static pageweave_status finish(pageweave_buffer *buffer, void *spare, pageweave_status status) {
    const pageweave_owner *owner = &buffer->manager->owner;
    void *unfilled = NULL;
    if (status != PAGEWEAVE_OK && buffer->entry.state == PW_EVICTED &&
        pw_channels_settle(buffer->manager->channels) == PAGEWEAVE_OK)
        unfilled = owner->detach(buffer->storage, true);
    return_and_free(buffer, spare);
    if (unfilled)
        owner->free(unfilled);
    return status;
}

/* A window may have been opened on it meanwhile, whose changes the host does not have yet. */
static bool is_evicted_and_unused(pageweave_buffer *buffer) {
    pw_lock(&buffer->manager->lock);
    bool is_so = buffer->entry.state == PW_EVICTED && !buffer->entry.users;
    pw_unlock(&buffer->manager->lock);
    return is_so;
}

/* Ends the lease. */
static pageweave_status prefetch(pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    pageweave_manager *manager = buffer->manager;
    const pageweave_owner *owner = &manager->owner;
    uint64_t serial = buffer->entry.known.key;
    size_t size = buffer->entry.size;
    pw_return(buffer);

    void *spare = owner->allocate(size, manager->context->ordinal, stream,
                                  (flags & PAGEWEAVE_PERMANENT_STREAM) | PAGEWEAVE_OPTIONAL);
    if (!spare && owner->answers_shortages)
        pw_note_full_device(manager);
    if (!spare)
        return PAGEWEAVE_OK;
    if (!(buffer = pw_lease_by_serial(manager, serial))) {
        owner->free(spare);
        return PAGEWEAVE_OK;
    }
    pageweave_status status = PAGEWEAVE_OK;
    if (is_evicted_and_unused(buffer) && !owner->locate(buffer->storage, false))
        status = pw_buffer_prefetch(buffer, attach(buffer, &spare), stream, flags);
    return finish(buffer, spare, status);
}

/* Without room for the copy on the disk, the write-back that it was to make way for goes ahead. */
static pageweave_status make_way(pageweave_buffer *buffer, pw_action_kind kind) {
    pageweave_status status = kind == PW_DEMOTE             ? pw_buffer_demote(buffer)
                              : pw_buffer_drop_copy(buffer) ? PAGEWEAVE_OK
                                                            : PAGEWEAVE_OUT_OF_HOST_MEMORY;
    if (status != PAGEWEAVE_OK)
        pw_note_no_way_made(buffer->manager);
    return status == PAGEWEAVE_OUT_OF_HOST_MEMORY ? PAGEWEAVE_OK : status;
}

/* Anything but a prefetch. Ends the buffer's lease. */
static pageweave_status carry_out(pw_action action) {
    pageweave_buffer *buffer = (pageweave_buffer *)action.entry;
    if (buffer->is_part) {
        pw_part_evict_with_neighbours((pw_part *)buffer);
        return PAGEWEAVE_OK;
    }
    void *detached = NULL;
    pageweave_status status = action.kind == PW_EVICT        ? evict(buffer, &detached)
                              : action.kind == PW_WRITE_BACK ? write_back(buffer)
                                                             : make_way(buffer, action.kind);
    return_and_free(buffer, detached);
    return status;
}

pageweave_status pw_run_actions(pageweave_manager *manager, CUstream stream, unsigned flags) {
    if (pw_stream_is_capturing(stream))
        return PAGEWEAVE_OK;
    for (pw_action action; (action = pw_manager_next_action(manager)).kind;)
        PW_TRY(action.kind == PW_PREFETCH
                   ? prefetch((pageweave_buffer *)action.entry, stream, flags)
                   : carry_out(action));
    return PAGEWEAVE_OK;
}

pageweave_status pw_acquire(pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    const pageweave_owner *owner = &buffer->manager->owner;
    size_t size = buffer->entry.size;
    void *spare = NULL;
    pw_lease(buffer);
    if (buffer->entry.state == PW_EVICTED) {
        pw_return(buffer);
        PW_ASSERT_UNLOCKED();
        if (!(spare = owner->allocate(size, buffer->manager->context->ordinal, stream,
                                      flags & PAGEWEAVE_PERMANENT_STREAM)))
            return PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "no room to bring %s back to the GPU",
                           PW_SIZE(size));
        pw_lease(buffer);
    }
    void *target = buffer->entry.state == PW_EVICTED ? attach(buffer, &spare)
                                                     : owner->locate(buffer->storage, false);
    pageweave_status status = pw_buffer_acquire(buffer, target, stream, flags);
    return finish(buffer, spare, status);
}

/* Its users' streams may be unknown, from before the first shortage, so all are waited for. */
static pageweave_status copy_from_device(pageweave_buffer *buffer, const void *source, void *target,
                                         CUstream stream) {
    pw_buffer_keep_kind(buffer, source);
    pw_block_label(target, buffer->use);
    PW_TRY(pw_device_await_users(pw_device_peek(buffer->manager->context->ordinal)));
    return PW_CALL(copy_on_device, (CUdeviceptr)target, (CUdeviceptr)source, buffer->entry.size,
                   stream);
}

pageweave_status pw_move_into(pageweave_buffer *buffer, void *block) {
    const pageweave_owner *owner = &buffer->manager->owner;
    CUstream stream = buffer->manager->channels[PW_TO_DEVICE].direct;
    void *spare = owner->adopt(block);
    pw_lease(buffer);
    buffer->may_have_home = true;
    bool was_evicted = buffer->entry.state == PW_EVICTED;
    void *place = was_evicted ? attach(buffer, &spare) : owner->locate(buffer->storage, false);
    pageweave_status status =
        pw_buffer_acquire(buffer, place, stream, PAGEWEAVE_PERMANENT_STREAM | PAGEWEAVE_WRITES);
    if (status == PAGEWEAVE_OK && !was_evicted)
        status = copy_from_device(buffer, place, block, stream);
    if (status == PAGEWEAVE_OK)
        status = PW_WAIT(stream_synchronize, stream);
    if (status == PAGEWEAVE_OK && !was_evicted)
        attach(buffer, &spare);
    return finish(buffer, spare, status);
}
