#include "allocator/vacancy.h"

#include "allocator/device.h"
#include "allocator/gaps.h"
#include "allocator/heap.h"
#include "allocator/mappings.h"
#include "allocator/pages.h"
#include "allocator/trim.h"

static pw_run pages_in(const pw_device *device, const pw_range *piece) {
    return pw_whole_pages(device, piece->start, pw_range_end(piece));
}

static pw_stretch whole_pages_of(const pw_device *device, const pw_block *block) {
    uintptr_t base = block->mapping ? block->mapping->address : device->heap->start;
    uintptr_t start = base + pw_round_up(block->address - base, device->page_size);
    size_t size = pw_excess(block->address + block->size, start);
    return (pw_stretch){start, pw_round_down(size, device->page_size)};
}

static pw_stretch vacancy_of(const pw_device *device, const pw_block *block) {
    bool can_map = device->ability != PW_SEGMENTS || block->vacant || block->vacated_pages;
    if (block->exported || block->pieces->span || !can_map)
        return (pw_stretch){0};
    return whole_pages_of(device, block);
}

pw_stretch pw_block_vacancy(const void *pointer) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    if (pw_block_lock(pointer, &device, &block) != PAGEWEAVE_OK)
        return (pw_stretch){0};
    pw_stretch stretch = vacancy_of(device, block);
    pw_unlock(&device->lock);
    return stretch;
}

/* Cuts the pieces so that each is whole pages, or has none. */
static pageweave_status cut_at_pages(pw_device *device, pw_block *block) {
    for (pw_range *piece = block->pieces; piece; piece = piece->next_piece) {
        pw_run pages = pages_in(device, piece);
        size_t before = pw_page_address(device, pages.first) - piece->start;
        size_t cut = before ? before : pages.count * device->page_size;
        if (!pages.count || cut == piece->size)
            continue;
        if (!pw_ranges_reserve(&device->ranges, 1))
            return PW_NO_METADATA();
        pw_range *rest = pw_range_split(&device->ranges, piece, cut);
        rest->next_piece = piece->next_piece;
        piece->next_piece = rest;
    }
    return PAGEWEAVE_OK;
}

static void mark_pages(pw_device *device, const pw_block *block, bool marked) {
    for (const pw_range *piece = block->pieces; piece; piece = piece->next_piece) {
        pw_run pages = pages_in(device, piece);
        for (size_t page = pages.first; page < pages.first + pages.count; page++)
            device->pages[page].marked = marked;
    }
}

static pageweave_status drop_pages(pw_device *device, pw_block *block) {
    if (block->mapping)
        pw_mapping_list_runs(block->mapping, false);
    mark_pages(device, block, true);
    pageweave_status status = pw_mappings_drop_marked(device);
    mark_pages(device, block, false);
    PW_TRY(status);
    size_t bytes = 0;
    for (pw_range *piece = block->pieces; piece; piece = piece->next_piece) {
        pw_run pages = pages_in(device, piece);
        pw_pages_drop(device, pages);
        piece->vacant = pages.count;
        bytes += pages.count * device->page_size;
    }
    bytes = pw_min(bytes, block->size) - block->vacant;
    block->vacant += bytes;
    pw_class_down(device->stats.allocated_bytes, PAGEWEAVE_LARGE, bytes);
    pw_class_down(device->stats.active_bytes, PAGEWEAVE_LARGE, bytes);
    return PAGEWEAVE_OK;
}

static pageweave_status vacate(pw_device *device, pw_block *block) {
    PW_TRY(cut_at_pages(device, block));
    if (block->mapping) {
        size_t listed = block->mapping->address_pages * sizeof *block->vacated_pages;
        if (!(block->vacated_pages = malloc(listed)))
            return PW_NO_METADATA();
        memcpy(block->vacated_pages, block->mapping->pages, listed);
    }
    return drop_pages(device, block);
}

/* Free pages lie at other addresses, so they are traded for new ones. May release the lock. */
static pageweave_status make_room(pw_device *device, size_t bytes, size_t keep_free) {
    pageweave_status status = pw_room_for(device, bytes, keep_free);
    if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        return status;
    size_t most = pw_min(device->ceiling, pw_excess(device->limit, device->reserved_elsewhere));
    PW_TRY(pw_trim(device, pw_excess(pw_min(most, pw_reserved(device)), bytes)));
    return pw_room_for(device, bytes, keep_free);
}

static pageweave_status populate(pw_device *device, const pw_block *block) {
    for (const pw_range *piece = block->pieces; piece; piece = piece->next_piece)
        if (piece->vacant)
            PW_TRY(pw_pages_populate(device, pages_in(device, piece)));
    if (!block->vacated_pages)
        return PAGEWEAVE_OK;
    pw_stretch stretch = whole_pages_of(device, block);
    size_t first = (stretch.start - block->mapping->address) / device->page_size;
    for (size_t position = first; position < first + stretch.size / device->page_size; position++)
        PW_TRY(pw_mapping_map(device, block->mapping, position, block->vacated_pages[position]));
    pw_mapping_list_runs(block->mapping, true);
    return pw_mapping_grant_access(device, block->mapping);
}

static pageweave_status refill(pw_device *device, pw_block *block) {
    if (block->vacant)
        PW_TRY(make_room(device, pw_round_up(block->vacant, device->page_size), device->headroom));
    pageweave_status status = populate(device, block);
    if (status != PAGEWEAVE_OK) {
        drop_pages(device, block);
        return status;
    }
    for (pw_range *piece = block->pieces; piece; piece = piece->next_piece)
        piece->vacant = false;
    pw_class_up(device->stats.allocated_bytes, PAGEWEAVE_LARGE, block->vacant);
    pw_class_up(device->stats.active_bytes, PAGEWEAVE_LARGE, block->vacant);
    free(block->vacated_pages);
    block->vacated_pages = NULL;
    block->vacant = 0;
    return PAGEWEAVE_OK;
}

static pageweave_status with_block(const void *pointer,
                                   pageweave_status (*act)(pw_device *, pw_block *)) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    PW_TRY(pw_block_lock(pointer, &device, &block));
    pageweave_status status = act(device, block);
    pw_unlock(&device->lock);
    return status;
}

pageweave_status pw_block_vacate(const void *pointer) { return with_block(pointer, vacate); }

pageweave_status pw_block_refill(const void *pointer) { return with_block(pointer, refill); }

static pageweave_status place_in_gap(pw_device *device, pw_block *block, size_t keep_free) {
    PW_TRY(make_room(device, block->size, keep_free));
    pw_range *gap = pw_holes_fit(&device->gaps, block->size);
    if (!gap)
        return PW_HEAP_IS_FULL();
    if (!pw_ranges_reserve(&device->ranges, 2))
        return PW_NO_METADATA();
    /* From the top, out of the way of the heap's growth. */
    block->address = pw_range_end(gap) - block->size;
    pw_run pages = pw_whole_pages(device, block->address, pw_range_end(gap));
    pageweave_status status = pw_pages_populate(device, pages);
    if (status == PAGEWEAVE_OK)
        pw_heap_claim(device, block, gap, block->address, block->size);
    else
        pw_pages_drop(device, pages);
    return status;
}

PW_OFF_PATH pageweave_status pw_place_on_own_pages(pw_device *device, pw_block *block,
                                                   bool optional) {
    block->size = pw_round_up(block->size, device->page_size);
    PW_TRY(pw_context_enter(device->context));
    pageweave_status status = place_in_gap(device, block, optional ? device->headroom : 0);
    pw_context_leave();
    return status;
}
