#include "offload/residency/manager.h"

#include "allocator/base/profiler.h"
#include "allocator/device.h"
#include "allocator/migration.h"
#include "offload/residency/host_policy.h"
#include "offload/residency/tuning.h"

static pageweave_manager *_Atomic newest[PW_MAX_DEVICES];

/* The shortage that this thread is trying to relieve. */
static _Thread_local struct {
    const pageweave_manager *manager;
    size_t freed_before, goal;
    uint64_t reach; /* how many rounds early deferred buffers are offered again; 0 at the end */
} shortage;

pageweave_status pw_manager_open(pageweave_manager **opened, int device,
                                 const pageweave_owner *owner) {
    pw_channel *channels = NULL;
    *opened = NULL;
    PW_TRY(pw_channels_open(device, &channels));
    PW_TRY(pw_store_ring(&(pw_ring){0}));
    PW_TRY(pw_disk_open());
    pageweave_manager *manager = malloc(sizeof *manager);
    if (!manager)
        return PW_NO_METADATA();
    *manager = (pageweave_manager){.lock = PW_POLLED_MUTEX(PW_RANK_RESIDENCY),
                                   .returned = PTHREAD_COND_INITIALIZER,
                                   .saves = {.pass = 1},
                                   .forecast = pw_forecast_for(device),
                                   .channels = channels,
                                   .context = channels->context,
                                   .owner = *owner,
                                   .opened_before = newest[device]};
    if (owner->answers_shortages && pw_history_open(&manager->history) != PAGEWEAVE_OK) {
        free(manager);
        return PAGEWEAVE_OUT_OF_HOST_MEMORY;
    }
    while (!atomic_compare_exchange_weak(&newest[device], &manager->opened_before, manager))
        continue;
    *opened = manager;
    return PAGEWEAVE_OK;
}

pageweave_manager *pw_manager_after(const pageweave_manager *manager) {
    pageweave_manager *next = manager ? manager->opened_before : NULL;
    for (int device = manager ? manager->context->ordinal + 1 : 0; !next && device < PW_MAX_DEVICES;
         device++)
        next = newest[device];
    return next;
}

static pageweave_status validate(const pageweave_manager *manager) {
    const pw_queues *queues = &manager->queues;
    PW_TRY(pw_queues_validate(queues));
    for (pw_node *node = pw_tree_first(queues->known); node;
         node = pw_tree_next(queues->known, node)) {
        const pageweave_buffer *buffer = PW_RECORD_OF(node, pageweave_buffer, entry.known);
        if (buffer->entry.leased || buffer->is_part)
            continue;
        pw_state state = buffer->entry.state;
        PW_VERIFY(!buffer->copy == (state == PW_DIRTY));
        if (state == PW_WRITING || state == PW_EVICTED)
            PW_VERIFY(pw_host_copy_is_pending(buffer->copy) == (state == PW_WRITING));
    }
    return PAGEWEAVE_OK;
}

void pw_lock_unleased(pageweave_buffer *buffer) {
    pageweave_manager *manager = buffer->manager;
    pw_lock(&manager->lock);
    while (buffer->entry.leased)
        pw_await(&manager->returned, &manager->lock);
}

void pw_lease(pageweave_buffer *buffer) {
    pw_lock_unleased(buffer);
    pw_queues_lease(&buffer->manager->queues, &buffer->entry);
    pw_unlock(&buffer->manager->lock);
}

pageweave_buffer *pw_lease_by_serial(pageweave_manager *manager, uint64_t serial) {
    pw_entry *entry = NULL;
    pw_lock(&manager->lock);
    while ((entry = pw_queues_find(&manager->queues, serial)) && entry->leased)
        pw_await(&manager->returned, &manager->lock);
    if (entry)
        pw_queues_lease(&manager->queues, entry);
    pw_unlock(&manager->lock);
    return (pageweave_buffer *)entry;
}

void pw_return(pageweave_buffer *buffer) {
    pageweave_manager *manager = buffer->manager;
    pw_lock(&manager->lock);
    pw_queues_return(&manager->queues, &buffer->entry);
    PW_AUDIT(validate(manager));
    pw_wake_all(&manager->returned, &manager->lock);
    pw_unlock(&manager->lock);
}

void pw_buffer_end_use(pageweave_buffer *buffer) {
    if (pw_forked)
        return;
    pw_lock(&buffer->manager->lock);
    PW_CHECK(buffer->entry.users > 0);
    buffer->entry.users--;
    pw_queues_update(&buffer->manager->queues, &buffer->entry);
    pw_unlock(&buffer->manager->lock);
}

static void place_copy(pageweave_buffer *buffer) {
    pw_copy_place place = !buffer->copy                           ? PW_NO_COPY
                          : pw_host_copy_is_on_disk(buffer->copy) ? PW_ON_DISK
                                                                  : PW_IN_RAM;
    pw_queues_place_copy(&buffer->manager->queues, &buffer->entry, place);
}

void pw_note_copy_place(pageweave_buffer *buffer) {
    pw_lock(&buffer->manager->lock);
    place_copy(buffer);
    pw_unlock(&buffer->manager->lock);
}

void pw_move(pageweave_buffer *buffer, pw_state state) {
    pageweave_manager *manager = buffer->manager;
    pw_lock(&manager->lock);
    if (state == PW_EVICTED || buffer->entry.state == PW_EVICTED)
        pw_forecast_observe(&manager->forecast, pw_lazily_evicted(&manager->queues));
    pw_queues_move(&manager->queues, &buffer->entry, state);
    place_copy(buffer);
    buffer->usage.overhead = 0;
    pw_unlock(&manager->lock);
}

void pw_wire(pageweave_buffer *buffer) {
    pw_lock(&buffer->manager->lock);
    buffer->entry.wired = true;
    pw_unlock(&buffer->manager->lock);
}

void pw_note_full_device(pageweave_manager *manager) {
    pw_lock(&manager->lock);
    pw_forecast_shortage(&manager->forecast, manager->queues.round);
    pw_unlock(&manager->lock);
}

void pw_note_full_host(pageweave_manager *manager) {
    pw_lock(&manager->lock);
    manager->queues.host_refusal = manager->queues.round;
    pw_unlock(&manager->lock);
}

void pw_note_no_way_made(pageweave_manager *manager) {
    pw_lock(&manager->lock);
    manager->queues.making_way_failed = manager->queues.round;
    pw_unlock(&manager->lock);
}

bool pw_prefers_disk(pageweave_buffer *buffer) {
    if (!pw_disk_is_on())
        return false;
    pw_lock(&buffer->manager->lock);
    bool prefers = pw_belongs_on_disk(&buffer->manager->queues, &buffer->entry);
    pw_unlock(&buffer->manager->lock);
    return prefers;
}

bool pw_claim_promotion(pageweave_manager *manager, size_t size) {
    pw_lock(&manager->lock);
    bool fits = size <= manager->review.promotable;
    manager->review.promotable -= fits ? size : 0;
    manager->review.refused += fits ? 0 : size;
    pw_unlock(&manager->lock);
    return fits;
}

/* Write-backs end in the order in which they began, nearly always, so only the oldest is asked.
 * Once one has been found running, the driver is not asked again in that round. */
static void notice_ended_write_backs(pageweave_manager *manager) {
    pw_queues *queues = &manager->queues;
    for (pw_kind kind = 0; kind < PW_KINDS; kind++) {
        pageweave_buffer *oldest = (pageweave_buffer *)queues->first[kind][PW_WRITING];
        if (!oldest || manager->found_writing[kind] == queues->round)
            continue;
        if (!pw_host_copy_has_ended(oldest->copy)) {
            manager->found_writing[kind] = queues->round;
            continue;
        }
        pw_queues_lease(queues, &oldest->entry);
        pw_queues_move(queues, &oldest->entry, PW_CLEAN);
        pw_queues_return(queues, &oldest->entry);
    }
}

/* Buffers that have long been in use are asked about again only if nothing else would go. */
static pw_action next_in_shortage(pw_queues *queues, size_t capacity) {
    size_t freed = queues->freed_bytes - shortage.freed_before;
    if (freed >= shortage.goal)
        return (pw_action){0};
    pw_room room = {.capacity = capacity, .shortage = shortage.goal - freed};
    pw_action action = pw_policy(queues, room);
    while (!action.kind && !freed && shortage.reach) {
        const pw_node *last = pw_tree_up_to(queues->deferred, UINT64_MAX, UINT64_MAX);
        uint64_t round = queues->round + shortage.reach;
        shortage.reach = last && last->key > round ? 4 * shortage.reach : 0;
        pw_queues_wake(queues, round);
        action = pw_policy(queues, room);
    }
    return action;
}

/* What other threads are working on may be about to go, or to become free to. */
static bool is_hopeless_for_now(const pageweave_manager *manager) {
    return shortage.manager == manager && manager->queues.leases &&
           manager->queues.freed_bytes == shortage.freed_before;
}

/* The write-back is offered again once another copy has made way for it. */
static pw_action with_room_on_host(pageweave_manager *manager, pw_action write_back) {
    pw_ram_room ram = pw_store_ram_room(manager->channels);
    size_t size = write_back.entry->size;
    pw_host_room room = {.within_limit = ram.within_limit,
                         .to_spare = ram.to_spare,
                         .to_clear = manager->is_demoting ? ram.limit / PW_CHANGING_PART : 0,
                         .has_disk = pw_disk_refusal() == PAGEWEAVE_NOT_REFUSED,
                         .is_short = shortage.manager == manager};
    manager->review.least_room =
        pw_min(manager->review.least_room, pw_saturating_sub(ram.to_spare, size));
    pw_action first = pw_make_way(&manager->queues, room, write_back.entry);
    manager->is_demoting = first.kind == PW_DEMOTE;
    return first.kind ? first : write_back;
}

pw_action pw_manager_next_action(pageweave_manager *manager) {
    pw_queues *queues = &manager->queues;
    pw_lock(&manager->lock);
    pw_queues_wake(queues, queues->round);
    if (queues->phase != PW_FLUSHING && queues->phase != PW_ACQUIRING)
        notice_ended_write_backs(manager);
    pw_action action = shortage.manager == manager
                           ? next_in_shortage(queues, manager->forecast.capacity)
                           : pw_policy(queues, pw_forecast_room(&manager->forecast, queues->round));
    while (!action.kind && is_hopeless_for_now(manager)) {
        pw_await(&manager->returned, &manager->lock);
        action = next_in_shortage(queues, manager->forecast.capacity);
    }
    if (action.kind == PW_WRITE_BACK)
        action = with_room_on_host(manager, action);
    if (action.kind) {
        pw_queues_lease(queues, action.entry);
        if (action.kind == PW_PREFETCH)
            queues->prefetch_paused = queues->round;
        else if (action.kind == PW_WRITE_BACK || action.kind == PW_EVICT)
            pw_queues_defer(queues, action.entry);
    }
    pw_unlock(&manager->lock);
    return action;
}

bool pw_answers_shortages(int device) {
    const pageweave_manager *manager = newest[device];
    while (manager && !manager->relieve)
        manager = manager->opened_before;
    return manager;
}

size_t pw_shortage_left(pageweave_manager *manager) {
    pw_lock(&manager->lock);
    size_t freed = manager->queues.freed_bytes - shortage.freed_before;
    pw_unlock(&manager->lock);
    return shortage.manager == manager ? pw_saturating_sub(shortage.goal, freed) : 0;
}

static pageweave_status relieve(pageweave_manager *manager, size_t bytes, size_t *freed) {
    if (manager->owner.wake && !manager->awake) {
        manager->owner.wake(manager->context->ordinal);
        PW_TRY(pw_context_synchronize(manager->context));
        manager->awake = true;
    }
    pw_lock(&manager->lock);
    pw_forecast_shortage(&manager->forecast, ++manager->queues.round);
    shortage.manager = manager;
    shortage.freed_before = manager->queues.freed_bytes;
    shortage.goal = bytes;
    shortage.reach = 4;
    pw_unlock(&manager->lock);

    PW_ASSERT_UNLOCKED();
    void *span = pw_profile_begin("pageweave::make_room");
    pageweave_status status = manager->relieve(manager);
    pw_profile_end(span);
    shortage.manager = NULL;

    pw_lock(&manager->lock);
    *freed += manager->queues.freed_bytes - shortage.freed_before;
    pw_unlock(&manager->lock);
    return status;
}

pageweave_status pw_relieve_shortage(int device, size_t bytes, size_t *freed) {
    *freed = 0;
    for (pageweave_manager *manager = newest[device];
         manager && *freed < bytes && !shortage.manager; manager = manager->opened_before)
        if (manager->relieve)
            PW_TRY(relieve(manager, bytes - *freed, freed));
    return PAGEWEAVE_OK;
}

pageweave_status pw_relieve_for_block(int device, size_t size, size_t *freed) {
    size_t largest = 0;
    PW_TRY(pageweave_largest_block(device, &largest));
    /* Only whole pages count, so freeing the exact shortfall would often fall short. */
    return pw_relieve_shortage(
        device, pw_saturating_sub(size, largest) + pw_device_peek(device)->page_size, freed);
}

/* Takers beyond the room for them share the last place. */
static void tally_escaped(const pageweave_buffer *buffer, pw_whereabouts *found) {
    size_t bytes = pw_min(buffer->entry.size, pw_block_state_of(buffer->escaped_address).on_gpu);
    const char *name = buffer->taker;
    pw_taker *taker = found->takers, *last = taker + PW_MOST_TAKERS - 1;
    while (taker < last && taker->bytes && taker->name != name)
        taker++;
    *taker = (pw_taker){taker < last ? name : NULL, taker->bytes + bytes};
    found->escaped += bytes;
}

void pw_tally_buffers(int device, pw_whereabouts *found) {
    for (pageweave_manager *manager = newest[device]; manager; manager = manager->opened_before) {
        const pw_queues *queues = &manager->queues;
        pw_lock(&manager->lock);
        for (pw_node *node = pw_tree_first(queues->known); node;
             node = pw_tree_next(queues->known, node)) {
            const pageweave_buffer *buffer = PW_RECORD_OF(node, pageweave_buffer, entry.known);
            bool is_on_disk = buffer->entry.copy.place == PW_ON_DISK;
            if (buffer->escaped_address)
                tally_escaped(buffer, found);
            else if (buffer->entry.state == PW_EVICTED)
                (is_on_disk ? found->on_disk : found->evicted)[buffer->use] += buffer->copied;
            else if (buffer->entry.state != PW_DIRTY)
                *(is_on_disk ? &found->spare_on_disk : &found->spare) += buffer->copied;
        }
        found->pinning_was_refused |= manager->pinning_was_refused;
        found->threads_were_busy |= manager->threads_were_busy;
        found->host_was_full |= manager->awake && queues->host_refusal >= manager->forecast.checked;
        pw_unlock(&manager->lock);
    }
}

pageweave_status pw_managers_validate(void) {
    for (pageweave_manager *manager = NULL; (manager = pw_manager_after(manager));) {
        pw_lock(&manager->lock);
        pageweave_status status = validate(manager);
        pw_unlock(&manager->lock);
        PW_TRY(status);
    }
    return PAGEWEAVE_OK;
}
