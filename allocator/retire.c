#include "allocator/retire.h"

#include "allocator/heap.h"
#include "allocator/lasting.h"
#include "allocator/slabs.h"

void pw_retire(pw_device *device, pw_block *block) {
    if (block->pieces->span)
        pw_slabs_give(device, block);
    else
        pw_heap_give(device, block);
    pw_note_freed_size(device, block);
    pw_class_down(device->stats.active_blocks, pw_size_class(block), 1);
    pw_class_down(device->stats.active_bytes, pw_size_class(block), pw_backed_size(block));
    block->stream->references--;
    pw_free_list_put(&device->blocks, block);
}

static void retire_queued(void *device, pw_uses *uses) { pw_retire(device, (pw_block *)uses); }

void pw_retire_finished(pw_device *device, bool thorough) {
    pw_pending_reap(&device->pending, thorough ? SIZE_MAX : 0, retire_queued, device);
}
