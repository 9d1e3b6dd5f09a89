#include "offload/residency/host_pages.h"

#include "allocator/backing.h"
#include "allocator/device.h"
#include "offload/residency/actions.h"
#include "offload/residency/reclaim.h"
#include "offload/residency/threads.h"
#include "offload/residency/tuning.h"

/* In milliseconds: how long other threads get to fall asleep. */
enum { PATIENCE = 50, LAST_PATIENCE = 10000 };

static pw_device *device_of(const pageweave_manager *manager) {
    return pw_device_peek(manager->context->ordinal);
}

size_t pw_capacity(pageweave_manager *manager) {
    pw_lock(&manager->lock);
    size_t capacity = manager->forecast.capacity;
    pw_unlock(&manager->lock);
    return capacity ? capacity
                    : pw_min(device_of(manager)->total, device_of(manager)->options->device_limit);
}

bool pw_can_map_host_pages(pageweave_manager *manager) {
    return pw_has_host_pages(device_of(manager), manager->channels[PW_TO_HOST].direct);
}

static bool is_within_share(pageweave_manager *manager, size_t size) {
    size_t escaped = pw_survey_homes(device_of(manager)).movable_bytes + manager->stuck;
    return escaped + size <= pw_capacity(manager) / PW_ESCAPED_PART;
}

static bool has_room_to_spare(pageweave_manager *manager, size_t size) {
    return pw_device_allocated(manager->context->ordinal) + size <=
           pw_less_a_part(pw_capacity(manager), PW_UNCROWDED_PART);
}

bool pw_belongs_on_gpu(pageweave_manager *manager, size_t size) {
    return is_within_share(manager, size) || has_room_to_spare(manager, size);
}

static pageweave_status shed_idle_host_memory(void) {
    PW_TRY(pw_reclaim_idle());
    return pw_host_empty();
}

pageweave_status pw_make_host_room(size_t size, bool may_wait) {
    pageweave_offload_stats store = pw_store_stats();
    /* Host copies turn into host pages, which cannot use the slabs that those leave behind. */
    if (may_wait && pw_idle_in(store) > size + (size_t)store.stored_bytes.current)
        PW_TRY(shed_idle_host_memory());
    /* This waits only for transfers, which a capture allows. */
    if (pw_store_room() < size)
        PW_TRY(pw_reclaim(size - pw_store_room()));
    if (pw_store_room() >= size)
        return PAGEWEAVE_OK;
    return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "host_limit (%s) has been reached",
                   PW_SIZE(store.host_limit));
}

static void resume_threads(const pageweave_manager *manager) {
    if (manager->owner.resume_threads)
        manager->owner.resume_threads();
}

/* Unless `*paused` is false, the caller resumes them. */
static pageweave_status pause_threads(pageweave_manager *manager, unsigned patience, bool *paused) {
    PW_ASSERT_UNLOCKED();
    pw_lock(&manager->lock);
    const pw_queues *queues = &manager->queues;
    manager->lull_until = queues->round + pw_max(PW_SHORTEST_LULL, 2 * manager->history.period);
    pw_unlock(&manager->lock);
    *paused = false;
    if (manager->owner.pause_threads && !manager->owner.pause_threads())
        return PAGEWEAVE_OK;
    pageweave_status status = pw_await_stillness(device_of(manager), patience, paused);
    manager->threads_were_busy = !*paused;
    if (!*paused)
        resume_threads(manager);
    return status;
}

static pageweave_status migrate(pageweave_manager *manager, pw_stretch home, pw_direction way) {
    PW_TRY(pw_home_migrate(device_of(manager), home.start, way == PW_TO_HOST,
                           manager->channels[way].direct));
    pw_count_traffic(way, home.size);
    return PAGEWEAVE_OK;
}

static pageweave_status demote_one(pageweave_manager *manager, pw_stretch home) {
    pageweave_status status = pw_make_host_room(home.size, true);
    if (status == PAGEWEAVE_OUT_OF_HOST_MEMORY)
        pw_note_full_host(manager);
    PW_TRY(status);
    status = migrate(manager, home, PW_TO_HOST);
    /* Under the driver's cap on pinning, idle memory may be in the way. */
    if (status == PAGEWEAVE_OUT_OF_HOST_MEMORY && shed_idle_host_memory() == PAGEWEAVE_OK)
        status = migrate(manager, home, PW_TO_HOST);
    manager->pinning_was_refused = status == PAGEWEAVE_OUT_OF_HOST_MEMORY;
    PW_TRY(status);
    pw_lock(&manager->lock);
    manager->queues.freed_bytes += home.size;
    pw_unlock(&manager->lock);
    pw_announce_host_pages(manager);
    return PAGEWEAVE_OK;
}

void pw_announce_host_pages(const pageweave_manager *manager) {
    PW_SAY_ONCE("GPU %d is full, so some tensors whose addresses have been taken lie in host "
                "memory; kernels reach them over the link, which is many times slower",
                manager->context->ordinal);
}

pageweave_status pw_demote(pageweave_manager *manager, size_t bytes, bool insist) {
    pw_stretch home = pw_survey_homes(device_of(manager)).coldest;
    bool paused = false;
    if (!bytes || !home.size || !pw_can_map_host_pages(manager))
        return PAGEWEAVE_OK;
    pageweave_status status = pause_threads(manager, insist ? LAST_PATIENCE : PATIENCE, &paused);
    while (paused && status == PAGEWEAVE_OK && bytes &&
           (home = pw_survey_homes(device_of(manager)).coldest).size) {
        status = demote_one(manager, home);
        bytes = pw_saturating_sub(bytes, home.size);
    }
    if (paused)
        resume_threads(manager);
    return status == PAGEWEAVE_OUT_OF_HOST_MEMORY ? PAGEWEAVE_OK : status;
}

pageweave_status pw_promote(pageweave_manager *manager, pw_stretch home) {
    int ordinal = manager->context->ordinal;
    for (size_t largest = 0, freed = 1; freed;) {
        PW_TRY(pageweave_largest_block(ordinal, &largest));
        if (largest >= home.size + device_of(manager)->page_size)
            break;
        PW_TRY(pw_relieve_for_block(ordinal, home.size, &freed));
    }
    bool paused = false;
    PW_TRY(pause_threads(manager, PATIENCE, &paused));
    if (!paused)
        return PAGEWEAVE_OK;
    pageweave_status status = migrate(manager, home, PW_TO_DEVICE);
    resume_threads(manager);
    if (status == PAGEWEAVE_OK)
        manager->lull_until = 0;
    return status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY ? PAGEWEAVE_OK : status;
}

static bool is_in_lull(pageweave_manager *manager) {
    pw_lock(&manager->lock);
    bool in_lull = manager->queues.round < manager->lull_until;
    pw_unlock(&manager->lock);
    return in_lull;
}

pageweave_status pw_promote_if_due(pageweave_manager *manager) {
    if (!pw_host_page_bytes() || is_in_lull(manager))
        return PAGEWEAVE_OK;
    pw_homes_survey homes = pw_survey_homes(device_of(manager));
    size_t size = homes.hottest.size;
    bool is_due = size && (has_room_to_spare(manager, size) ||
                           (homes.hottest_was_used && is_within_share(manager, size)));
    return is_due ? pw_promote(manager, homes.hottest) : PAGEWEAVE_OK;
}

static bool escaped_data_crowds(pageweave_manager *manager) {
    size_t movable = pw_survey_homes(device_of(manager)).movable_bytes;
    return movable &&
           movable + manager->stuck > pw_less_a_part(pw_capacity(manager), PW_UNCROWDED_PART);
}

static pageweave_status relieve(pageweave_manager *manager) {
    size_t wanted = pw_shortage_left(manager);
    if (wanted != SIZE_MAX && escaped_data_crowds(manager) &&
        !(manager->threads_were_busy && is_in_lull(manager)))
        PW_TRY(pw_demote(manager, wanted, false));
    PW_TRY(pw_run_actions(manager, NULL, 0));
    bool freed_nothing = pw_shortage_left(manager) == wanted;
    return freed_nothing && wanted != SIZE_MAX ? pw_demote(manager, wanted, true) : PAGEWEAVE_OK;
}

pageweave_status pw_relieve(pageweave_manager *manager) {
    PW_RETURN_IN_SCOPE(manager->channels, relieve(manager));
}
