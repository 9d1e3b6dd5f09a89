#include "allocator/lasting.h"

#include "allocator/gaps.h"
#include "allocator/heap.h"
#include "allocator/slack.h"

/* Each is a step of the search, and holes too short for the block can be many. */
enum { MOST_HOLES_TO_TRY = 16 };

static bool take_low_hole(pw_device *device, pw_block *block) {
    pw_free_bytes bytes = {.end = device->heap->start};
    for (int tried = 0; tried < MOST_HOLES_TO_TRY; tried++) {
        bytes = pw_heap_free_bytes(device, block->stream, bytes.end,
                                   device->zone_starts[PW_LASTING_ZONE + 1]);
        if (!bytes.from)
            break;
        if (bytes.end - bytes.start >= block->size && pw_ranges_reserve(&device->ranges, 2)) {
            block->address = bytes.start;
            pw_heap_claim(device, block, bytes.from, bytes.start, block->size);
            return true;
        }
    }
    return false;
}

/* Other blocks may fill its holes, and must not make it grow without end. */
static bool grow(pw_device *device, pw_block *block) {
    pw_window window = pw_gaps_cheapest_window(device, block, PW_LASTING_ZONE);
    size_t most = (size_t)device->stats.held_bytes[PAGEWEAVE_SMALL].peak + PW_LASTING_LIMIT;
    if (!window.first || window.first->start - device->heap->start > most ||
        window.missing_pages > pw_slack_for_lasting(device) ||
        pw_context_enter(device->context) != PAGEWEAVE_OK)
        return false;
    pageweave_status status = pw_gaps_fill_window(device, block, window, device->headroom);
    pw_context_leave();
    return status == PAGEWEAVE_OK;
}

PW_OFF_PATH bool pw_lasting_place(pw_device *device, pw_block *block) {
    return pw_relies_on_stitching(device) && (take_low_hole(device, block) || grow(device, block));
}
