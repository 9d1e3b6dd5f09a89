#include "allocator/retire.h"

#include "allocator/backing.h"
#include "allocator/heap.h"
#include "allocator/homes.h"
#include "allocator/lasting.h"
#include "allocator/slabs.h"

static void give_back(pw_device *device, pw_block *block) {
    if (pw_slab_of(block))
        pw_slabs_give(device, block);
    else
        pw_heap_give(device, block);
    pw_note_freed_size(device, block);
    pw_class_down(device->stats.active_blocks, pw_size_class(block), 1);
    pw_class_down(device->stats.active_bytes, pw_size_class(block), pw_backed_size(block));
    block->stream->references--;
    pw_free_list_put(&device->blocks, block);
}

PW_OFF_PATH static bool must_wait_to_unmap(pw_device *device, pw_block *block) {
    if (pw_home_forget(device, block))
        return false;
    block->next_live = device->homes.leaving;
    device->homes.leaving = block;
    return true;
}

void pw_retire(pw_device *device, pw_block *block) {
    if (!block->home || !must_wait_to_unmap(device, block))
        give_back(device, block);
}

/* The heap may have its addresses back only when nothing else is mapped there. */
static bool can_leave(pw_device *device, const pw_block *block) {
    pw_home *home = block->home;
    if (block->epoch > device->settled || home->is_migrating)
        return false;
    return home->range || (pw_home_repair(device, home) == PAGEWEAVE_OK &&
                           pw_backing_unmap(device, home) == PAGEWEAVE_OK);
}

void pw_retire_from_homes(pw_device *device) {
    for (pw_block **link = &device->homes.leaving, *block = NULL; (block = *link);) {
        if (!can_leave(device, block)) {
            link = &block->next_live;
            continue;
        }
        *link = block->next_live;
        pw_home_dismiss(device, block);
        give_back(device, block);
    }
    if (device->homes.has_leftovers)
        pw_homes_drop_leftovers(device);
}

static void retire_queued(void *device, pw_uses *uses) { pw_retire(device, (pw_block *)uses); }

void pw_retire_finished(pw_device *device, bool thorough) {
    pw_pending_reap(&device->pending, thorough ? SIZE_MAX : 0, retire_queued, device);
}
