/* The public functions for offload. */
#include "allocator/device.h"
#include "offload/residency/actions.h"
#include "offload/residency/host_pages.h"
#include "offload/residency/saves.h"

size_t pageweave_smallest_moved(void) { return PAGEWEAVE_SMALLEST_MOVED; }

pageweave_status pageweave_manager_open(pageweave_manager **manager, int device,
                                        const pageweave_owner *owner, size_t size) {
    *manager = NULL;
    if (size != sizeof *owner)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                       "this owner was built against another pageweave.h; see CHANGELOG.md");
    int functions = !!owner->locate + !!owner->attach + !!owner->detach + !!owner->record_stream +
                    !!owner->allocate + !!owner->free;
    if (functions != 6)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "an owner needs all of its functions");
    PW_TRY(owner->answers_shortages ? pw_device_get(device, &(pw_device *){NULL}) : PAGEWEAVE_OK);
    PW_TRY(pw_manager_open(manager, device, owner));
    (*manager)->relieve = owner->answers_shortages ? pw_relieve : NULL;
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_manager_flush(pageweave_manager *manager, pageweave_stream stream) {
    PW_RETURN_IN_SCOPE(manager->channels, pw_flush(manager, stream));
}

pageweave_status pageweave_manager_advance(pageweave_manager *manager, pageweave_stream stream) {
    PW_RETURN_IN_SCOPE(manager->channels, pw_advance(manager, stream));
}

pageweave_status pageweave_switch_stream(int device, pageweave_stream from, pageweave_stream to) {
    return pw_streams_switch(device, from, to);
}

pageweave_status pageweave_buffer_open(pageweave_buffer **buffer, pageweave_manager *manager,
                                       size_t size, void *storage) {
    return pw_buffer_open(buffer, manager, size, storage);
}

pageweave_status pageweave_buffer_close(pageweave_buffer *buffer) {
    return pw_buffer_close(buffer);
}

pageweave_status pageweave_buffer_save(pageweave_buffer *buffer, pageweave_save save,
                                       pageweave_stream stream, unsigned flags) {
    pw_count_saves(buffer, 1);
    PW_RETURN_IN_SCOPE(buffer->manager->channels, pw_save(buffer, save, stream, flags));
}

void pageweave_buffer_forget(pageweave_buffer *buffer) { pw_count_saves(buffer, -1); }

pageweave_status pageweave_buffer_acquire(pageweave_buffer *buffer, pageweave_stream stream,
                                          unsigned flags) {
    PW_RETURN_IN_SCOPE(buffer->manager->channels, pw_acquire_saved(buffer, stream, flags));
}

pageweave_status pageweave_buffer_release(pageweave_buffer *buffer, pageweave_stream stream,
                                          unsigned flags) {
    pw_buffer_end_use(buffer);
    PW_RETURN_IN_SCOPE(buffer->manager->channels, pw_run_actions(buffer->manager, stream, flags));
}

static pageweave_status write_back(pw_host_copy **made, pw_channel *channels, const void *source,
                                   size_t size, CUstream stream) {
    pw_host_copy *copy = NULL;
    PW_TRY(pw_host_copy_make(&copy, channels, source, size, stream, false));
    pageweave_status status = pw_host_copy_join(copy, stream);
    if (status == PAGEWEAVE_OK)
        *made = copy;
    else
        pw_host_copy_free(copy);
    return status;
}

pageweave_status pageweave_write_back(pageweave_host_copy **copy, const void *source, size_t size,
                                      int device, pageweave_stream stream) {
    pw_channel *channels = NULL;
    *copy = NULL;
    if (!size)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "a host copy cannot be empty");
    PW_TRY(pw_channels_open(device, &channels));
    PW_TRY(pw_store_ring(&(pw_ring){0}));
    PW_TRY(pw_disk_open());
    PW_RETURN_IN_SCOPE(channels, write_back(copy, channels, source, size, stream));
}

static pageweave_status restore(pw_host_copy *copy, void *target, CUstream stream) {
    PW_TRY(pw_host_copy_restore(copy, target, stream));
    return pw_host_copy_join(copy, stream);
}

pageweave_status pageweave_restore(pageweave_host_copy *copy, void *target,
                                   pageweave_stream stream) {
    PW_RETURN_IN_SCOPE(pw_host_copy_channels(copy), restore(copy, target, stream));
}

void pageweave_discard(pageweave_host_copy *copy) {
    if (copy && !pw_forked)
        pw_host_copy_free(copy);
}
