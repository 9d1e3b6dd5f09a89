#include "offload/residency/parts.h"

#include "allocator/blocks.h"
#include "allocator/device.h"
#include "offload/residency/tuning.h"

static pw_part *part_at(pw_node *node) {
    return node ? PW_RECORD_OF(node, pw_part, by_offset) : NULL;
}

/* NULL if none overlaps these bytes. */
static pw_part *first_in(const pageweave_buffer *buffer, pw_stretch bytes) {
    pw_part *part = part_at(pw_tree_up_to(buffer->parts, bytes.start, UINT64_MAX));
    if (!part || pw_end_of(part->bytes) <= bytes.start)
        part = part_at(pw_tree_from(buffer->parts, bytes.start, 0));
    return part && bytes.size && part->bytes.start < pw_end_of(bytes) ? part : NULL;
}

static pw_stretch from(pw_stretch bytes, size_t start) {
    return (pw_stretch){start, pw_saturating_sub(pw_end_of(bytes), start)};
}

/* A leased part is about to be evicted. */
static bool is_on_gpu(const pw_part *part) { return part->block && !part->queued.entry.leased; }

static bool is_idle(const pw_part *part) { return is_on_gpu(part) && !part->queued.entry.users; }

/* Evicting */

/* Ends the lease, and the record too if the part has been dropped. Needs the lock. */
static void *take_block(pw_part *part) {
    pageweave_manager *manager = part->queued.manager;
    void *block = part->block;
    pw_queues_move(&manager->queues, &part->queued.entry, PW_EVICTED);
    pw_queues_remove(&manager->queues, &part->queued.entry);
    pw_tree_remove(&manager->parts.by_address, &part->by_address);
    pw_event_drop(manager->context, &part->queued.settled);
    pw_wake_all(&manager->returned, &manager->lock);
    part->block = NULL;
    if (!part->whole)
        free(part);
    return block;
}

static void *take_idle_block(pw_part *part) {
    pw_queues_lease(&part->queued.manager->queues, &part->queued.entry);
    return take_block(part);
}

static void release(void *block) {
    if (block)
        pw_block_release(block);
}

void *pw_part_evict(pw_part *part) {
    pageweave_manager *manager = part->queued.manager;
    pw_lock(&manager->lock);
    void *block = take_block(part);
    pw_unlock(&manager->lock);
    return block;
}

void pw_part_evict_with_neighbours(pw_part *part) {
    pageweave_manager *manager = part->queued.manager;
    size_t page = pw_device_peek(manager->context->ordinal)->page_size;
    uintptr_t start = pw_round_down((uintptr_t)part->block, page);
    size_t wanted = pw_shortage_left(manager);
    uintptr_t end =
        start + pw_min(wanted ? pw_round_up(wanted, page) : SIZE_MAX, PW_SWEPT_PAGES * page);
    for (void *block = pw_part_evict(part); block;) {
        pw_block_release(block);
        block = NULL;
        pw_lock(&manager->lock);
        /* The key is a block's last byte. */
        for (pw_node *node = NULL;
             !block && (node = pw_tree_from(manager->parts.by_address, start, 0));) {
            pw_part *next = PW_RECORD_OF(node, pw_part, by_address);
            if ((uintptr_t)next->block >= end)
                break;
            start = node->key + 1;
            block = is_idle(next) ? take_idle_block(next) : NULL;
        }
        pw_unlock(&manager->lock);
    }
}

/* Returns its block, if that can be freed now. Needs the lock. */
static void *drop(pw_part *part) {
    pw_tree_remove(&part->whole->parts, &part->by_offset);
    part->whole = NULL;
    if (!part->block) {
        free(part);
        return NULL;
    }
    return is_idle(part) ? take_idle_block(part) : NULL;
}

void pw_parts_drop(pageweave_buffer *buffer, pw_stretch bytes, const pw_part *kept) {
    for (bool more = true; more;) {
        pw_lock(&buffer->manager->lock);
        pw_part *part = first_in(buffer, bytes);
        if ((more = part))
            bytes = from(bytes, pw_end_of(part->bytes));
        void *block = part && part != kept ? drop(part) : NULL;
        pw_unlock(&buffer->manager->lock);
        release(block);
    }
}

void pw_release_abandoned(pageweave_buffer *buffer) {
    if ((!buffer->abandoned_part && !buffer->abandoned_window) ||
        pw_channels_settle(buffer->manager->channels) != PAGEWEAVE_OK)
        return;
    release(atomic_exchange(&buffer->abandoned_part, NULL));
    release(atomic_exchange(&buffer->abandoned_window, NULL));
}

void pw_parts_drop_all(pageweave_buffer *buffer) {
    pw_release_abandoned(buffer);
    if (buffer->unwritten)
        pw_window_discard(buffer->unwritten);
    buffer->unwritten = NULL;
    /* Only the leaseholder adds and drops records. */
    if (buffer->parts)
        pw_parts_drop(buffer, (pw_stretch){0, buffer->entry.size}, NULL);
}

/* Using */

/* Needs the lock. */
static void begin_use(pw_part *part, CUstream stream) {
    part->queued.entry.users++;
    part->is_shared |= stream != part->stream;
    pw_queues_update(&part->queued.manager->queues, &part->queued.entry);
}

static void rank(pw_part *part) {
    pw_recurrence *uses = &part->queued.usage.recurrence;
    pw_entry *entry = &part->queued.entry;
    uint64_t by_age = pw_recur(uses, &part->queued.manager->history);
    entry->awaited = uses->equal_gaps >= PW_EQUAL_GAPS;
    entry->next_use = entry->awaited ? uses->last + uses->last_gap : by_age;
}

static pageweave_status ready_for(const pw_part *part, CUstream stream, unsigned flags) {
    if (stream == part->stream)
        return PAGEWEAVE_OK;
    PW_TRY(pw_stream_follow(stream, part->queued.settled->handle));
    return pw_block_record_stream(part->block, part->queued.manager->context, stream,
                                  !(flags & PAGEWEAVE_PERMANENT_STREAM));
}

pageweave_status pw_part_use(pageweave_buffer *buffer, pw_stretch bytes, CUstream stream,
                             pw_part **found) {
    pw_lock(&buffer->manager->lock);
    pw_part *part = first_in(buffer, bytes);
    bool has_bytes = part && is_on_gpu(part) && part->bytes.start <= bytes.start &&
                     pw_end_of(part->bytes) >= pw_end_of(bytes);
    if (has_bytes) {
        begin_use(part, stream);
        rank(part);
    }
    pw_unlock(&buffer->manager->lock);
    *found = has_bytes ? part : NULL;
    return has_bytes ? ready_for(part, stream, PAGEWEAVE_PERMANENT_STREAM) : PAGEWEAVE_OK;
}

void pw_part_leave(pw_part *part) {
    pageweave_manager *manager = part->queued.manager;
    pw_lock(&manager->lock);
    part->queued.entry.users--;
    pw_queues_update(&manager->queues, &part->queued.entry);
    void *block = !part->whole && is_idle(part) ? take_idle_block(part) : NULL;
    pw_unlock(&manager->lock);
    release(block);
}

/* Filling */

void pw_window_discard(pageweave_window *window) {
    if (window->part)
        pw_part_leave(window->part);
    release(window->block);
    pw_buffer_end_use(window->buffer);
    free(window);
}

pageweave_status pw_write_unwritten(pageweave_buffer *buffer) {
    pageweave_window *window = buffer->unwritten;
    if (!window)
        return PAGEWEAVE_OK;
    PW_TRY(pw_host_copy_move_rows(buffer->copy, PW_TO_HOST, window->written, window->origin,
                                  window->stream));
    buffer->unwritten = NULL;
    pw_window_discard(window);
    return PAGEWEAVE_OK;
}

/* The first part on the GPU that overlaps these bytes, in use; or NULL. */
static pw_part *use_first_in(pageweave_buffer *buffer, pw_stretch bytes, CUstream stream) {
    pw_lock(&buffer->manager->lock);
    pw_part *part = NULL;
    while ((part = first_in(buffer, bytes)) && !is_on_gpu(part))
        bytes = from(bytes, pw_end_of(part->bytes));
    if (part)
        begin_use(part, stream);
    pw_unlock(&buffer->manager->lock);
    return part;
}

static pageweave_status copy_from(const pw_part *part, pw_stretch bytes, uintptr_t origin,
                                  CUstream stream, unsigned flags) {
    PW_TRY(ready_for(part, stream, flags));
    return PW_CALL(copy_on_device, origin + bytes.start,
                   pw_origin_of(part->block, part->bytes) + bytes.start, bytes.size, stream);
}

typedef struct {
    pw_stretch *stretches;
    size_t count, capacity;
} gap_list;

static pageweave_status reserve_gap(gap_list *gaps) {
    if (gaps->count < gaps->capacity)
        return PAGEWEAVE_OK;
    gaps->capacity = 2 * gaps->capacity + 2;
    pw_stretch *grown = realloc(gaps->stretches, gaps->capacity * sizeof *grown);
    if (!grown)
        return PW_NO_METADATA();
    gaps->stretches = grown;
    return PAGEWEAVE_OK;
}

static pageweave_status copy_from_parts(pageweave_buffer *buffer, pw_stretch bytes,
                                        uintptr_t origin, CUstream stream, unsigned flags,
                                        gap_list *gaps) {
    while (bytes.size) {
        PW_TRY(reserve_gap(gaps));
        pw_part *part = use_first_in(buffer, bytes, stream);
        size_t start = part ? pw_max(bytes.start, part->bytes.start) : pw_end_of(bytes);
        size_t end = part ? pw_min(pw_end_of(bytes), pw_end_of(part->bytes)) : start;
        if (start > bytes.start)
            gaps->stretches[gaps->count++] =
                (pw_stretch){origin + bytes.start, start - bytes.start};
        if (!part)
            break;
        pageweave_status status =
            copy_from(part, (pw_stretch){start, end - start}, origin, stream, flags);
        pw_part_leave(part);
        PW_TRY(status);
        bytes = from(bytes, end);
    }
    return PAGEWEAVE_OK;
}

pageweave_status pw_parts_restore(pageweave_buffer *buffer, pw_stretch bytes, uintptr_t origin,
                                  CUstream stream, unsigned flags) {
    PW_ASSERT(!buffer->unwritten);
    if (!buffer->parts && bytes.size == buffer->entry.size)
        return pw_host_copy_restore(buffer->copy, (void *)origin, stream);
    gap_list gaps = {0};
    pageweave_status status = copy_from_parts(buffer, bytes, origin, stream, flags, &gaps);
    if (status == PAGEWEAVE_OK)
        return pw_host_copy_restore_some(buffer->copy, origin, gaps.stretches, gaps.count, stream);
    free(gaps.stretches);
    return status;
}

pageweave_status pw_parts_fetch(pageweave_buffer *buffer, pw_stretch bytes, uintptr_t origin,
                                CUstream stream) {
    PW_TRY(pw_parts_restore(buffer, bytes, origin, stream, PAGEWEAVE_PERMANENT_STREAM));
    return pw_host_copy_join(buffer->copy, stream);
}

/* A stretch that has never been used counts as unused since the buffer was last used whole. */
static pw_recurrence past_of(pageweave_buffer *buffer, pw_stretch bytes) {
    pw_lock(&buffer->manager->lock);
    const pw_part *earlier = first_in(buffer, bytes);
    pw_recurrence past = earlier ? earlier->queued.usage.recurrence
                                 : (pw_recurrence){.last = buffer->usage.recurrence.last};
    pw_unlock(&buffer->manager->lock);
    return past;
}

static void enlist(pw_part *part) {
    pageweave_manager *manager = part->queued.manager;
    pw_entry *entry = &part->queued.entry;
    pw_lock(&manager->lock);
    pw_queues_add(&manager->queues, entry, pw_block_size_for(part->bytes));
    pw_queues_lease(&manager->queues, entry);
    pw_queues_move(&manager->queues, entry, PW_WRITING);
    pw_queues_move(&manager->queues, entry, PW_CLEAN);
    entry->announced = true;
    entry->users = 1;
    rank(part);
    pw_queues_return(&manager->queues, entry);
    part->by_offset = (pw_node){.key = part->bytes.start, .tie = entry->known.key};
    part->by_address =
        (pw_node){.key = (uintptr_t)part->block + entry->size - 1, .tie = entry->known.key};
    pw_tree_insert(&part->whole->parts, &part->by_offset);
    pw_tree_insert(&manager->parts.by_address, &part->by_address);
    pw_unlock(&manager->lock);
}

static pageweave_status fill(pw_part *part) {
    pageweave_buffer *buffer = part->whole;
    PW_TRY(pw_event_need(buffer->manager->context, &part->queued.settled));
    PW_TRY(
        pw_parts_fetch(buffer, part->bytes, pw_origin_of(part->block, part->bytes), part->stream));
    return PW_CALL(event_record, part->queued.settled->handle, part->stream);
}

pageweave_status pw_part_add(pageweave_buffer *buffer, pw_stretch bytes, void *block,
                             CUstream stream, pw_part **added) {
    pw_part *part = malloc(sizeof *part);
    if (!part)
        return PW_NO_METADATA();
    *part = (pw_part){.queued = {.manager = buffer->manager,
                                 .is_part = true,
                                 .usage = {.recurrence = past_of(buffer, bytes)}},
                      .whole = buffer,
                      .bytes = bytes,
                      .block = block,
                      .stream = stream};
    pageweave_status status = fill(part);
    if (status != PAGEWEAVE_OK) {
        pw_event_drop(buffer->manager->context, &part->queued.settled);
        free(part);
        return status;
    }
    pw_block_label(block, buffer->use);
    pw_parts_drop(buffer, bytes, NULL);
    enlist(part);
    *added = part;
    return PAGEWEAVE_OK;
}
