#include "offload/residency/reclaim.h"

#include <malloc.h>

#include "offload/copy/compaction.h"
#include "offload/residency/buffer.h"
#include "offload/residency/host_policy.h"
#include "offload/residency/tuning.h"

/* One compaction runs at a time. This is no ranked lock, because it is held across waits. Nobody
 * waits for it with a lease or a lock. */
static pthread_mutex_t compacting = PTHREAD_MUTEX_INITIALIZER;

static size_t reserved(void) { return pw_reserved_in(pw_store_stats()); }

static size_t stored(void) { return (size_t)pw_store_stats().stored_bytes.current; }

/* Leases the buffer that has a copy and the lowest serial number above this one. */
static pageweave_buffer *lease_next(pageweave_manager *manager, uint64_t *serial) {
    pageweave_buffer *buffer = NULL;
    for (bool more = true; more && !buffer;) {
        pw_lock(&manager->lock);
        const pw_node *node = pw_tree_from(manager->queues.known, *serial + 1, 0);
        bool has_copy = node && PW_RECORD_OF(node, pw_entry, known)->copy.place == PW_IN_RAM;
        if ((more = node))
            *serial = node->key;
        pw_unlock(&manager->lock);
        buffer = has_copy ? pw_lease_by_serial(manager, *serial) : NULL;
    }
    return buffer;
}

/* A copy that cannot move only keeps its slab. Its next user meets whatever went wrong. */
static void move_copies(pageweave_manager *manager) {
    uint64_t serial = 0;
    for (pageweave_buffer *buffer = NULL; (buffer = lease_next(manager, &serial));) {
        if (buffer->copy)
            pw_host_copy_compact(buffer->copy);
        pw_return(buffer);
    }
}

static pageweave_status shrink(size_t bytes) {
    PW_ASSERT_UNLOCKED();
    pthread_mutex_lock(&compacting);
    if (pw_compaction_begin(bytes))
        for (pageweave_manager *each = NULL; (each = pw_manager_after(each));)
            move_copies(each);
    pageweave_status status = pw_compaction_end(bytes);
    pthread_mutex_unlock(&compacting);
    pw_store_survey_ram();
    return status;
}

static pageweave_buffer *lease_and_unlock(pageweave_manager *manager, pw_entry *entry) {
    if (entry)
        pw_queues_lease(&manager->queues, entry);
    pw_unlock(&manager->lock);
    return (pageweave_buffer *)entry;
}

static pageweave_buffer *lease_spare(pageweave_manager *manager, pw_node *place,
                                     bool only_useless) {
    pw_lock(&manager->lock);
    return lease_and_unlock(manager, pw_next_spare(&manager->queues, place, only_useless));
}

/* Clears `*goes_on` if there is none, or the disk has no room for it. */
static pageweave_status demote_next(pageweave_manager *manager, bool only_unused, bool *goes_on) {
    pw_lock(&manager->lock);
    pageweave_buffer *buffer =
        lease_and_unlock(manager, only_unused ? pw_next_unused(&manager->queues)
                                              : pw_next_to_demote(&manager->queues, false));
    *goes_on = false;
    if (!buffer)
        return PAGEWEAVE_OK;
    pageweave_status status = pw_buffer_demote(buffer);
    pw_return(buffer);
    *goes_on = status == PAGEWEAVE_OK;
    return status == PAGEWEAVE_OUT_OF_HOST_MEMORY ? PAGEWEAVE_OK : status;
}

/* Each of these goes on until the store has no more than `target` in RAM. */
typedef pageweave_status releaser(pageweave_manager *manager, size_t target);

static pageweave_status drop_spare_copies(pageweave_manager *manager, size_t target) {
    pw_node place = {0};
    for (pageweave_buffer *buffer = NULL;
         stored() > target && (buffer = lease_spare(manager, &place, false));) {
        pw_buffer_drop_copy(buffer);
        pw_return(buffer);
    }
    return PAGEWEAVE_OK;
}

static pageweave_status demote_copies(pageweave_manager *manager, size_t target) {
    for (bool goes_on = pw_disk_is_on(); goes_on && stored() > target;)
        PW_TRY(demote_next(manager, false, &goes_on));
    return PAGEWEAVE_OK;
}

static pageweave_status in_scope(releaser *release, pageweave_manager *manager, size_t target) {
    PW_RETURN_IN_SCOPE(manager->channels, release(manager, target));
}

static pageweave_status on_each_gpu(releaser *release, size_t target) {
    for (pageweave_manager *each = NULL; (each = pw_manager_after(each));)
        PW_TRY(in_scope(release, each, target));
    return PAGEWEAVE_OK;
}

/* Only whole slabs go, so releasing as much as is wanted may not be enough. */
pageweave_status pw_reclaim(size_t bytes) {
    size_t goal = pw_saturating_sub(reserved(), bytes);
    for (size_t before = SIZE_MAX;;) {
        PW_TRY(shrink(pw_saturating_sub(reserved(), goal)));
        size_t now = stored();
        if (reserved() <= goal || now >= before)
            return PAGEWEAVE_OK;
        before = now;
        size_t target = pw_min(goal, pw_less_a_part(now, PW_RECLAIM_STEP_PART));
        PW_TRY(on_each_gpu(drop_spare_copies, target));
        PW_TRY(on_each_gpu(demote_copies, target));
    }
}

pageweave_status pw_reclaim_idle(void) { return shrink(SIZE_MAX); }

pageweave_status pw_reclaim_spare(void) {
    /* A model that is loaded passes through malloc's heap, which glibc keeps once it is free. */
    if (reserved())
        malloc_trim(0);
    PW_TRY(on_each_gpu(drop_spare_copies, 0));
    pw_disk_trim();
    return pw_reclaim_idle();
}

/* Reviews */

/* Half of the RAM that a whole period has left unused, since a promoted buffer takes its place only
 * at its next write-back. Returns how much room the copies that were read from the disk would
 * need. Needs the lock. */
static size_t plan_promotions(pageweave_manager *manager) {
    pw_review *review = &manager->review;
    const pw_clock *clock = &manager->queues.clock;
    if (!clock->has_settled || clock->now < review->watched_since + clock->longest_period)
        return 0;
    pw_ram_room ram = pw_store_ram_room(manager->channels);
    size_t room = ram.to_spare, margin = ram.limit / PW_CHANGING_PART;
    review->promotable = pw_saturating_sub(pw_min(room, review->least_room), margin) / 2;
    review->least_room = room;
    review->watched_since = clock->now;
    size_t refused = review->refused;
    review->refused = 0;
    return refused ? margin + 2 * refused : 0;
}

pageweave_status pw_review_copies(pageweave_manager *manager) {
    pw_review *review = &manager->review;
    pw_lock(&manager->lock);
    const pw_clock *clock = &manager->queues.clock;
    review->is_due = false;
    review->next = clock->now + pw_max(PW_SHORTEST_REVIEW, clock->longest_period / PW_REVIEW_PART);
    size_t room_wanted = plan_promotions(manager);
    pw_unlock(&manager->lock);
    for (bool goes_on = true;
         goes_on && pw_store_ram_room(manager->channels).to_spare < room_wanted;)
        PW_TRY(demote_next(manager, true, &goes_on));

    pw_node place = {0};
    for (pageweave_buffer *buffer = NULL; (buffer = lease_spare(manager, &place, true));) {
        buffer->entry.copy.was_useless = pw_buffer_drop_copy(buffer);
        review->dropped += buffer->entry.copy.was_useless ? buffer->entry.size : 0;
        pw_return(buffer);
    }
    /* Memory that is free for another reason stays, since the next step will use it again. */
    if (review->dropped <= reserved() / PW_RECLAIM_STEP_PART)
        return PAGEWEAVE_OK;
    return shrink(atomic_exchange(&review->dropped, 0));
}
