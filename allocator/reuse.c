#include "allocator/reuse.h"

#include "allocator/heap.h"
#include "allocator/streams.h"

/* Free bytes, as offsets into a mapping. */
typedef struct {
    size_t start, end;
} stretch;

/* Carries the stretch on through one run, and stops once it is long enough for the block. */
static void follow(pw_device *device, const pw_block *block, pw_mapped_run run, stretch *found) {
    uintptr_t first = pw_page_address(device, run.first);
    uintptr_t end = first + run.count * device->page_size;
    size_t offset = run.position * device->page_size;
    for (uintptr_t at = first; at < end && found->end - found->start < block->size;) {
        pw_free_bytes bytes = pw_heap_free_bytes(device, block->stream, at, end);
        if (!bytes.from)
            return;
        if (offset + bytes.start - first != found->end)
            found->start = offset + bytes.start - first;
        found->end = offset + bytes.end - first;
        at = bytes.end;
    }
}

bool pw_occupy_mapping(pw_device *device, pw_mapping *mapping, size_t offset, pw_block *block) {
    if (!pw_ranges_reserve(&device->ranges, 2 * mapping->run_count))
        return false;
    size_t end = offset + block->size;
    for (const pw_mapped_run *run = mapping->runs; run < mapping->runs + mapping->run_count;
         run++) {
        size_t begins = run->position * device->page_size, from = pw_max(begins, offset);
        size_t size = pw_saturating_sub(pw_min(end, begins + run->count * device->page_size), from);
        uintptr_t start = pw_page_address(device, run->first) + from - begins;
        if (!size)
            continue;
        /* An earlier run may have left too little of a hole for the directory. */
        pw_range *hole = pw_directory_find(&device->directory, start, start + 1);
        pw_heap_claim(device, block, hole ? hole : device->heap, start, size);
    }
    mapping->busy = true;
    mapping->tenant_size = block->size;
    block->mapping = mapping;
    block->address = mapping->address + offset;
    device->stats.stitched_blocks++;
    return true;
}

bool pw_reuse_mapping(pw_device *device, pw_block *block) {
    if (device->ability != PW_STITCHING || pw_usable_bytes(device, block->stream) < block->size)
        return false;
    for (pw_mapping *mapping = device->newest_mapping; mapping; mapping = mapping->older) {
        /* A mapping remembers one free, which must cover the work of all its tenants. */
        if (mapping->busy || mapping->mapped_pages * device->page_size < block->size ||
            (mapping->stream != block->stream &&
             !pw_stream_has_settled(device, mapping->stream, mapping->epoch)))
            continue;
        stretch found = {0};
        for (size_t i = 0; i < mapping->run_count; i++)
            follow(device, block, mapping->runs[i], &found);
        if (found.end - found.start >= block->size)
            return pw_occupy_mapping(device, mapping, found.start, block);
    }
    return false;
}
