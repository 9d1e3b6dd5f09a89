/* The public functions for paging. */
#include "allocator/backing.h"
#include "allocator/device.h"
#include "bindings/c/shortage.h"
#include "offload/residency/access.h"
#include "offload/residency/actions.h"
#include "offload/residency/escape.h"
#include "offload/residency/host_pages.h"
#include "offload/residency/reclaim.h"
#include "offload/residency/rows.h"
#include "offload/residency/tuning.h"
#include "offload/residency/usage.h"

pageweave_status pageweave_working_room(int device, size_t *room) {
    pw_device *target = NULL;
    size_t budget = 0;
    PW_TRY(pw_device_get(device, &target));
    PW_TRY(pw_device_budget(device, &budget));
    bool pages = pw_options_if_fixed()->offload == PAGEWEAVE_OFFLOAD_ALL;
    *room = pw_max(pw_saturating_sub(budget, pw_device_allocated(device)), pages ? budget / 2 : 0);
    return PAGEWEAVE_OK;
}

void pageweave_manager_begin_operator(pageweave_manager *manager, uint64_t site) {
    if (!pw_forked && manager->owner.answers_shortages)
        pw_begin_operator(manager, site);
}

pageweave_status pageweave_buffer_access(pageweave_buffer *buffer, uint64_t site,
                                         pageweave_stream stream, unsigned flags) {
    if (!buffer->manager->owner.answers_shortages)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "only an owner that answers shortages can page");
    PW_RETURN_IN_SCOPE(buffer->manager->channels, pw_access(buffer, site, stream, flags));
}

void pageweave_buffer_leave(pageweave_buffer *buffer) { pw_buffer_end_use(buffer); }

pageweave_status pageweave_address_reserve(void **address, size_t size, int device, int *is_fresh) {
    pw_device *target = NULL;
    uintptr_t reserved = 0;
    bool fresh = false;
    *address = NULL;
    if (!size)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "a reservation cannot be empty");
    PW_TRY(pw_device_get(device, &target));
    PW_TRY(pw_address_reserve(target, size, PW_FOR_LATER, &reserved, &fresh));
    *is_fresh = fresh;
    *address = (void *)reserved;
    return PAGEWEAVE_OK;
}

void pageweave_address_release(void *address, int device) {
    pw_device *target = pw_device_peek(device);
    if (address && target)
        pw_address_release(target, (uintptr_t)address);
}

static pageweave_status place(pageweave_buffer *buffer, void *address, CUstream stream,
                              unsigned flags) {
    int ordinal = buffer->manager->context->ordinal;
    pageweave_status status = pw_buffer_place(buffer, (uintptr_t)address, stream, flags);
    if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        return status;
    return pw_out_of_memory((pw_failed_request){.ordinal = ordinal,
                                                .size = buffer->entry.size,
                                                .is_capturing = flags & PAGEWEAVE_CAPTURING});
}

pageweave_status pageweave_buffer_place(pageweave_buffer *buffer, void *address,
                                        pageweave_stream stream, unsigned flags) {
    if (!buffer->manager->owner.answers_shortages || !buffer->manager->owner.adopt)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "this buffer's owner cannot adopt a block");
    PW_RETURN_IN_SCOPE(buffer->manager->channels, place(buffer, address, stream, flags));
}

void pageweave_buffer_name_taker(pageweave_buffer *buffer, const char *taker) {
    buffer->taker = taker;
}

pageweave_status pageweave_buffer_end_escape(pageweave_buffer *buffer) {
    PW_RETURN_IN_SCOPE(buffer->manager->channels, pw_end_escape(buffer));
}

pageweave_extent_of_use pageweave_buffer_choose(pageweave_buffer *buffer, uint64_t site,
                                                pageweave_rows rows, unsigned flags) {
    return pw_forked ? PAGEWEAVE_WHOLE : pw_choose_extent(buffer, site, rows, flags);
}

pageweave_status pageweave_buffer_read_rows(pageweave_buffer *buffer, pageweave_rows rows,
                                            void *target, pageweave_stream stream) {
    PW_RETURN_IN_SCOPE(buffer->manager->channels, pw_read_rows(buffer, rows, target, stream));
}

pageweave_status pageweave_window_open(pageweave_window **window, void **origin,
                                       pageweave_buffer *buffer, size_t start, size_t size,
                                       pageweave_rows rows, pageweave_stream stream,
                                       unsigned flags) {
    *window = NULL;
    PW_RETURN_IN_SCOPE(
        buffer->manager->channels,
        pw_window_open(window, origin, buffer, (pw_stretch){start, size}, rows, stream, flags));
}

void pageweave_window_close(pageweave_window *window) {
    if (window && !pw_forked)
        pw_window_close(window);
}

static pageweave_status plan(pageweave_manager *manager, CUstream stream, unsigned flags) {
    PW_TRY(pw_run_actions(manager, stream, flags));
    if (manager->review.is_due && !pw_stream_is_capturing(stream))
        PW_TRY(pw_review_copies(manager));
    return pw_host_page_bytes() && !pw_stream_is_capturing(stream) ? pw_promote_if_due(manager)
                                                                   : PAGEWEAVE_OK;
}

pageweave_status pageweave_manager_plan(pageweave_manager *manager, pageweave_stream stream,
                                        unsigned flags) {
    PW_RETURN_IN_SCOPE(manager->channels, plan(manager, stream, flags));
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
    while (4 * portion <= pw_window(capacity))
        portion *= 2;
    return capacity ? portion : SIZE_MAX;
}

/* Escaped data is slow to move, so it goes only as far as is needed to leave the GPU uncrowded. */
static pageweave_status yield(pageweave_manager *manager, size_t capacity) {
    int ordinal = manager->context->ordinal;
    PW_TRY(pw_relieve_shortage(ordinal, SIZE_MAX, &(size_t){0}));
    pw_lock(&manager->lock);
    manager->queues.clock.quiet_until = manager->queues.clock.now + PW_QUIET_OPERATORS;
    pw_unlock(&manager->lock);
    size_t allowed = pw_less_a_part(capacity, PW_UNCROWDED_PART);
    return pw_demote(manager, pw_saturating_sub(pw_device_allocated(ordinal), allowed), false);
}

static pageweave_status yield_in_scope(pageweave_manager *manager, size_t capacity) {
    PW_RETURN_IN_SCOPE(manager->channels, yield(manager, capacity));
}

pageweave_status pageweave_manager_yield(pageweave_manager *manager) {
    size_t capacity = capacity_of(manager);
    if (!capacity)
        return PAGEWEAVE_OK;
    PW_TRY(yield_in_scope(manager, capacity));
    return pageweave_empty_cache();
}
