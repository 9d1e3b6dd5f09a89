/* The public functions for paging. */
#include "allocator/device.h"
#include "offload/residency/access.h"
#include "offload/residency/actions.h"
#include "offload/residency/replacement.h"

pageweave_status pageweave_working_room(int device, size_t *room) {
    pw_device *target = NULL;
    size_t budget = 0;
    PW_TRY(pw_device_get(device, &target));
    PW_TRY(pw_device_budget(device, &budget));
    bool pages = pw_options_if_fixed()->offload == PAGEWEAVE_OFFLOAD_ALL;
    *room = pw_max(pw_excess(budget, pw_device_allocated(device)), pages ? budget / 2 : 0);
    return PAGEWEAVE_OK;
}

void pageweave_manager_begin_operator(pageweave_manager *manager, uint64_t site) {
    if (pw_forked || !manager->owner.wake)
        return;
    pw_lock(&manager->lock);
    pw_queues_begin_operator(&manager->queues, site);
    pw_unlock(&manager->lock);
}

pageweave_status pageweave_buffer_access(pageweave_buffer *buffer, uint64_t site,
                                         pageweave_stream stream, unsigned flags) {
    if (!buffer->manager->owner.wake)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "this buffer's owner does not page");
    PW_RETURN_IN_SCOPE(buffer->manager->channels, pw_access(buffer, site, stream, flags));
}

void pageweave_buffer_leave(pageweave_buffer *buffer) { pw_buffer_count(buffer, -1, 0); }

static bool is_on_host(const pw_entry *entry) {
    return entry->kind == PW_PAGED && entry->state != PW_DIRTY && entry->state != PW_WRITING;
}

/* The caller has to wait for the GPU to learn which rows it wants, so the saving must be large. */
int pageweave_buffer_prefers_gather(pageweave_buffer *buffer, size_t bytes) {
    pageweave_manager *manager = buffer->manager;
    const pw_entry *entry = &buffer->entry;
    if (pw_forked)
        return false;
    pw_lock(&manager->lock);
    bool prefers = is_on_host(entry) && bytes <= entry->size / 16 &&
                   4 * entry->size > pw_paging_window(manager->forecast.capacity);
    pw_unlock(&manager->lock);
    return prefers;
}

static pageweave_status gather(pageweave_buffer *buffer, const size_t *offsets, size_t count,
                               size_t row_size, void *target) {
    pw_lease(buffer);
    pageweave_status status =
        is_on_host(&buffer->entry)
            ? pw_host_copy_gather(buffer->copy, offsets, count, row_size, target)
            : PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "the host has no copy of this buffer");
    pw_return(buffer);
    return status;
}

pageweave_status pageweave_buffer_gather(pageweave_buffer *buffer, const size_t *offsets,
                                         size_t count, size_t row_size, void *target) {
    PW_RETURN_IN_SCOPE(buffer->manager->channels, gather(buffer, offsets, count, row_size, target));
}

pageweave_status pageweave_manager_plan(pageweave_manager *manager, pageweave_stream stream,
                                        unsigned flags) {
    PW_RETURN_IN_SCOPE(manager->channels, pw_run_actions(manager, stream, flags));
}

static size_t capacity_of(pageweave_manager *manager) {
    if (pw_forked)
        return 0;
    pw_lock(&manager->lock);
    size_t capacity = manager->forecast.capacity;
    pw_unlock(&manager->lock);
    return capacity;
}

/* The next portion can then be fetched while this one is worked on. A power of two, because a
 * portion that changed with the capacity would change the order of the operators. */
size_t pageweave_manager_portion(pageweave_manager *manager) {
    size_t capacity = capacity_of(manager), portion = PW_MIB;
    while (4 * portion <= pw_paging_window(capacity))
        portion *= 2;
    return capacity ? portion : SIZE_MAX;
}

pageweave_status pageweave_manager_yield(pageweave_manager *manager) {
    int ordinal = manager->context->ordinal;
    size_t capacity = capacity_of(manager), freed = 0;
    if (!capacity)
        return PAGEWEAVE_OK;
    PW_TRY(pw_relieve_shortage(ordinal, pw_excess(pw_device_allocated(ordinal), capacity / 2),
                               &freed));
    return pageweave_empty_cache();
}
