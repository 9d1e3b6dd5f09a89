/* Which block an address lies in, for tools that check pointers. */
#include "allocator/device.h"
#include "allocator/homes.h"
#include "allocator/live.h"

static bool holds(uintptr_t start, size_t size, uintptr_t address) {
    return address - start < size;
}

static const pw_block *block_around(const pw_device *device, uintptr_t address) {
    const pw_block *block = pw_live_find(&device->live, address - address % PW_ALIGNMENT);
    if (!block)
        while ((block = pw_live_next(&device->live, block)) &&
               !holds(block->address, block->size, address)) {
        }
    return block;
}

static bool is_for_blocks(const pw_device *device, uintptr_t address) {
    if (device->heap && holds(device->heap->start, device->page_count * device->page_size, address))
        return true;
    for (const pw_mapping *mapping = device->newest_mapping; mapping; mapping = mapping->older)
        if (holds(mapping->address, mapping->address_pages * device->page_size, address))
            return true;
    for (const pw_segment *segment = device->segments; segment; segment = segment->next)
        if (holds(segment->first->start, segment->size, address))
            return true;
    return pw_home_at(device, address);
}

int pageweave_find_block(const void *address, void **block) {
    bool found = false;
    *block = NULL;
    pw_device *device = NULL;
    for (int ordinal = 0; !found && !pw_forked && (device = pw_device_next(&ordinal));) {
        pw_lock(&device->lock);
        found = is_for_blocks(device, (uintptr_t)address);
        const pw_block *live = found ? block_around(device, (uintptr_t)address) : NULL;
        if (live)
            *block = (void *)live->address;
        pw_unlock(&device->lock);
    }
    return found;
}
