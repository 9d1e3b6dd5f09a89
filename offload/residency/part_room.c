#include "offload/residency/part_room.h"

#include "allocator/blocks.h"
#include "allocator/device.h"
#include "offload/residency/parts.h"
#include "offload/residency/tuning.h"

void pw_note_temporary(pageweave_manager *manager, size_t size) {
    pw_parts *parts = &manager->parts;
    pw_lock(&manager->lock);
    uint64_t now = manager->history.now;
    if (size >= parts->temporary || now - parts->temporary_time > PW_TEMPORARY_MEMORY) {
        parts->temporary = size;
        parts->temporary_time = now;
    }
    pw_unlock(&manager->lock);
}

static void *allocate(pageweave_manager *manager, size_t size, CUstream stream) {
    void *block = NULL;
    pw_block_allocate(pw_device_peek(manager->context->ordinal), size, stream,
                      PAGEWEAVE_PERMANENT_STREAM | PAGEWEAVE_OPTIONAL, &block);
    return block;
}

/* Were parts to fill the GPU, each result would have to evict some, and stitch their pages. */
static size_t lacking(const pageweave_manager *manager, size_t size, size_t temporary) {
    size_t capacity = manager->forecast.capacity;
    size_t margin =
        capacity / PW_PARTS_MARGIN_PART + pw_saturating_sub(manager->parts.temporary, temporary);
    return pw_saturating_sub(pw_device_allocated(manager->context->ordinal) + size + margin,
                             capacity);
}

static bool can_pass_on_its_block(const pw_entry *entry, size_t size, CUstream stream) {
    const pw_part *part = (const pw_part *)entry;
    return part->queued.is_part && entry->size == size && part->stream == stream &&
           !part->is_shared;
}

/* Taking over the block of a part that is nearly as cold leaves the heap as it is. */
static pw_entry *alike(pw_entry *victim, size_t size, CUstream stream) {
    pw_entry *other = victim;
    for (int i = 0; i < PW_LONGEST_WALK && other && ((pageweave_buffer *)other)->is_part; i++) {
        if (can_pass_on_its_block(other, size, stream))
            return other;
        other = (pw_entry *)pw_tree_next(*victim->queue, &other->queued);
    }
    return victim;
}

typedef struct {
    bool is_needless;
    pw_part *part; /* leased, to be evicted */
    bool passes_on_its_block;
    size_t from_buffers; /* or so many bytes are to be freed by the usual means */
} displacement;

static displacement plan_displacement(pageweave_manager *manager, size_t size, size_t temporary,
                                      CUstream stream) {
    size_t wanted = lacking(manager, size, temporary);
    if (!wanted)
        return (displacement){.is_needless = true};
    pw_room room = {.capacity = manager->forecast.capacity, .shortage = wanted};
    pw_entry *victim = pw_policy(&manager->queues, room).entry;
    if (!victim || (victim->awaited && victim->next_use >= manager->history.now))
        return (displacement){0};
    if (!((pageweave_buffer *)victim)->is_part)
        return (displacement){.from_buffers = pw_min(wanted, victim->size)};
    /* Unless the parts have to shrink. */
    bool may_swap = wanted <= size + manager->forecast.capacity / PW_PARTS_MARGIN_PART;
    victim = may_swap ? alike(victim, size, stream) : victim;
    pw_queues_lease(&manager->queues, victim);
    return (displacement){.part = (pw_part *)victim,
                          .passes_on_its_block =
                              may_swap && can_pass_on_its_block(victim, size, stream)};
}

void *pw_room_for_part(pageweave_manager *manager, size_t size, size_t temporary, CUstream stream) {
    for (size_t freed = 1; freed;) {
        pw_lock(&manager->lock);
        displacement plan = plan_displacement(manager, size, temporary, stream);
        pw_unlock(&manager->lock);
        if (plan.is_needless) {
            void *block = allocate(manager, size, stream);
            if (!block)
                pw_note_full_device(manager);
            return block;
        }
        if (plan.passes_on_its_block)
            return pw_part_evict(plan.part);
        if (plan.part)
            pw_block_release(pw_part_evict(plan.part));
        else if (pw_relieve_shortage(manager->context->ordinal, plan.from_buffers, &freed))
            break;
    }
    return NULL;
}

void *pw_room_at_any_cost(pageweave_manager *manager, size_t size, CUstream stream) {
    void *block = NULL;
    for (size_t freed = 1; freed && !(block = allocate(manager, size, stream));)
        if (pw_relieve_for_block(manager->context->ordinal, size, &freed) != PAGEWEAVE_OK)
            break;
    return block;
}
