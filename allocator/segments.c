#include "allocator/segments.h"

#include "allocator/pages.h"

pageweave_status pw_segments_grow(pw_device *device, const pw_block *block, size_t keep_free) {
    size_t size = pw_max(pw_round_up(block->size, 2 * PW_MIB), device->page_size);
    PW_TRY(pw_room_for(device, size, keep_free));

    pw_segment *segment = malloc(sizeof *segment);
    CUdeviceptr address = 0;
    pageweave_status status = segment && pw_ranges_reserve(&device->ranges, 3)
                                  ? PW_CALL(alloc, &address, size)
                                  : PW_NO_METADATA();
    if (status != PAGEWEAVE_OK) {
        free(segment);
        return status;
    }
    segment->first = pw_span_open(&device->ranges, &block->stream->holes, address, size, NULL);
    segment->size = size;
    segment->next = device->segments;
    device->segments = segment;
    pw_count_up(&device->stats.handles, 1);
    pw_class_up(device->stats.held_bytes, PAGEWEAVE_LARGE, size);
    return PAGEWEAVE_OK;
}

pageweave_status pw_segment_drop(pw_device *device, pw_segment **link) {
    pw_segment *segment = *link;
    PW_TRY(PW_CALL(free, segment->first->start));
    pw_span_close(&device->ranges, segment->first);
    pw_count_down(&device->stats.handles, 1);
    pw_class_down(device->stats.held_bytes, PAGEWEAVE_LARGE, segment->size);
    *link = segment->next;
    free(segment);
    return PAGEWEAVE_OK;
}
