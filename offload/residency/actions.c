#include "offload/residency/actions.h"

#include "allocator/base/options.h"
#include "allocator/blocks.h"
#include "allocator/device.h"

/* Memory from the owner. Getting and freeing it may run any code, so no lease is held meanwhile. */
typedef struct {
    void *handle;
    bool reclaimed; /* it is the storage's own, and has the data */
} memory;

static void give_up(pageweave_buffer *buffer, void *handle) {
    const pageweave_owner *owner = &buffer->manager->owner;
    pw_return(buffer);
    PW_ASSERT_UNLOCKED();
    if (handle)
        owner->free(handle);
}

/* Code may count on a saved tensor to stay, and use it on any stream without saying so. */
static pageweave_status gather(pageweave_buffer *buffer, bool unannounced, pw_company *company) {
    pw_context *context = buffer->manager->context;
    PW_TRY(pw_users_gather(&buffer->users, context, company));
    return unannounced && !pw_is_paged(&buffer->entry)
               ? pw_streams_gather(buffer->users.anchor, context, company)
               : PAGEWEAVE_OK;
}

/* Data for which the host has no room stays where it is. */
static pageweave_status write_back(pageweave_buffer *buffer, bool only_if_idle) {
    const void *source = buffer->manager->owner.locate(buffer->storage, only_if_idle);
    pw_company company = {0};
    if (!source)
        return PAGEWEAVE_OK;
    pw_buffer_keep_kind(buffer, source);
    /* Data that moves now is being read, so its writers have been waited for. */
    PW_TRY(gather(buffer, only_if_idle, &company));
    pageweave_status status =
        company.capturing ? PAGEWEAVE_OK : pw_buffer_write_back(buffer, source, buffer->entry.size);
    return status == PAGEWEAVE_OUT_OF_HOST_MEMORY ? PAGEWEAVE_OK : status;
}

static pageweave_status poison(const pageweave_buffer *buffer, const void *address) {
    if (!address || !pw_options_if_fixed()->poison)
        return PAGEWEAVE_OK;
    return PW_CALL(fill, (CUdeviceptr)address, 0xFF, buffer->entry.size, buffer->users.anchor);
}

/* An eager buffer that is still in use is let go of, so that its memory is freed the moment that
 * its last user is done. That is safe only while a single stream is at work. */
static pageweave_status evict(pageweave_buffer *buffer, void **detached) {
    const pageweave_owner *owner = &buffer->manager->owner;
    const void *idle = owner->locate(buffer->storage, true);
    bool may_let_go = owner->reclaim && buffer->entry.kind == PW_EAGER && !pw_in_shortage();
    pw_company company = {0};
    if (!idle && !may_let_go)
        return PAGEWEAVE_OK;
    PW_TRY(gather(buffer, true, &company));
    if (company.capturing || (!idle && company.shared))
        return PAGEWEAVE_OK;
    PW_TRY(pw_buffer_quiesce(buffer));
    if (buffer->entry.state == PW_EVICTED) {
        *detached = owner->detach(buffer->storage, true);
        return PAGEWEAVE_OK;
    }
    *detached = owner->detach(buffer->storage, !idle);
    buffer->let_go = !idle;
    if (!*detached) {
        pw_postpone(buffer);
        return PAGEWEAVE_OK;
    }
    pw_move(buffer, PW_EVICTED);
    return poison(buffer, idle);
}

/* Returns the buffer's address, unless the memory has the data. `*spare` is what is left over. */
static void *attach(pageweave_buffer *buffer, memory given, void **spare) {
    const pageweave_owner *owner = &buffer->manager->owner;
    *spare = owner->attach(buffer->storage, given.handle);
    buffer->let_go = given.reclaimed;
    return given.reclaimed ? NULL : owner->locate(buffer->storage, false);
}

/* Ends the lease. A buffer that could not be filled gives its new memory back. */
static pageweave_status finish(pageweave_buffer *buffer, void *spare, pageweave_status status) {
    const pageweave_owner *owner = &buffer->manager->owner;
    void *unfilled = NULL;
    if (status != PAGEWEAVE_OK && buffer->entry.state == PW_EVICTED &&
        pw_channels_settle(buffer->manager->channels) == PAGEWEAVE_OK)
        unfilled = owner->detach(buffer->storage, true);
    give_up(buffer, spare);
    if (unfilled)
        owner->free(unfilled);
    return status;
}

/* Ends the lease. */
static pageweave_status prefetch(pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    pageweave_manager *manager = buffer->manager;
    const pageweave_owner *owner = &manager->owner;
    uint64_t serial = buffer->entry.known.key;
    size_t size = buffer->entry.size;
    bool still_there = buffer->let_go && owner->locate(buffer->storage, false);
    if (still_there)
        pw_postpone(buffer);
    pw_return(buffer);
    if (still_there)
        return PAGEWEAVE_OK;

    void *spare = owner->allocate(size, manager->context->ordinal, stream,
                                  (flags & PAGEWEAVE_PERMANENT_STREAM) | PAGEWEAVE_OPTIONAL);
    if (!spare && owner->wake)
        pw_note_full_device(manager);
    if (!spare)
        return PAGEWEAVE_OK;
    if (!(buffer = pw_lease_by_serial(manager, serial))) {
        owner->free(spare);
        return PAGEWEAVE_OK;
    }
    pageweave_status status = PAGEWEAVE_OK;
    if (buffer->entry.state == PW_EVICTED && !owner->locate(buffer->storage, false))
        status = pw_buffer_prefetch(buffer, attach(buffer, (memory){spare, false}, &spare), stream,
                                    flags);
    return finish(buffer, spare, status);
}

/* A write-back or an eviction. Ends the buffer's lease. */
static pageweave_status carry_out(pw_action action) {
    pageweave_buffer *buffer = (pageweave_buffer *)action.entry;
    void *detached = NULL;
    pageweave_status status = action.kind == PW_EVICT
                                  ? evict(buffer, &detached)
                                  : write_back(buffer, action.kind == PW_WRITE_BACK_IF_IDLE);
    give_up(buffer, detached);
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

pageweave_status pw_run_actions_in_shortage(pageweave_manager *manager) {
    PW_RETURN_IN_SCOPE(manager->channels, pw_run_actions(manager, NULL, 0));
}

static pageweave_status allocate(const pageweave_buffer *buffer, CUstream stream, unsigned flags,
                                 void **handle) {
    const pageweave_manager *manager = buffer->manager;
    *handle = manager->owner.allocate(buffer->entry.size, manager->context->ordinal, stream,
                                      flags & PAGEWEAVE_PERMANENT_STREAM);
    return *handle ? PAGEWEAVE_OK
                   : PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "no room to bring %s back to the card",
                             PW_SIZE(buffer->entry.size));
}

/* Leases the buffer, with memory in hand if it is evicted. A failure leaves no lease. */
static pageweave_status lease_with_memory(pageweave_buffer *buffer, bool may_allocate,
                                          CUstream stream, unsigned flags, memory *found) {
    *found = (memory){0};
    pw_lease(buffer);
    if (buffer->entry.state != PW_EVICTED)
        return PAGEWEAVE_OK;
    bool let_go = buffer->let_go;
    pw_return(buffer);
    PW_ASSERT_UNLOCKED();
    found->handle = let_go ? buffer->manager->owner.reclaim(buffer->storage) : NULL;
    found->reclaimed = found->handle;
    if (!found->handle && !may_allocate)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "a buffer cannot be saved while it is evicted");
    if (!found->handle)
        PW_TRY(allocate(buffer, stream, flags, &found->handle));
    pw_lease(buffer);
    return PAGEWEAVE_OK;
}

pageweave_status pw_save(pageweave_buffer *buffer, pageweave_save save, CUstream stream,
                         unsigned flags) {
    memory found;
    PW_TRY(lease_with_memory(buffer, false, stream, flags, &found));
    void *spare = found.handle;
    if (buffer->entry.state == PW_EVICTED)
        attach(buffer, found, &spare);
    pageweave_status status = pw_buffer_save(buffer, save);
    if (status == PAGEWEAVE_OK)
        status = pw_buffer_use(buffer, stream, flags);
    /* It could not be ordered after a stream that is not on record. */
    if (status != PAGEWEAVE_OK)
        pw_wire(buffer);
    PW_TRY(finish(buffer, spare, status));
    return pw_run_actions(buffer->manager, stream, flags);
}

pageweave_status pw_acquire(pageweave_buffer *buffer, CUstream stream, unsigned flags) {
    memory found;
    PW_TRY(lease_with_memory(buffer, true, stream, flags, &found));
    void *spare = found.handle;
    void *target = buffer->entry.state == PW_EVICTED
                       ? attach(buffer, found, &spare)
                       : buffer->manager->owner.locate(buffer->storage, false);
    pageweave_status status = pw_buffer_acquire(buffer, target, stream, flags);
    if (status == PAGEWEAVE_OK && !pw_is_paged(&buffer->entry))
        pw_buffer_count(buffer, 1, 0);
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
    void *place = was_evicted ? attach(buffer, (memory){spare, false}, &spare)
                              : owner->locate(buffer->storage, false);
    pageweave_status status =
        pw_buffer_acquire(buffer, place, stream, PAGEWEAVE_PERMANENT_STREAM | PAGEWEAVE_WRITES);
    if (status == PAGEWEAVE_OK && !was_evicted)
        status = copy_from_device(buffer, place, block, stream);
    if (status == PAGEWEAVE_OK)
        status = PW_WAIT(stream_synchronize, stream);
    if (status == PAGEWEAVE_OK && !was_evicted)
        attach(buffer, (memory){spare, false}, &spare);
    return finish(buffer, spare, status);
}
