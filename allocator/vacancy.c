#include "allocator/vacancy.h"

#include "allocator/mappings.h"
#include "allocator/pages.h"

static pw_run pages_in(const pw_device *device, const pw_range *piece) {
    return pw_whole_pages(device, piece->start, pw_range_end(piece));
}

pw_stretch pw_whole_pages_of(const pw_device *device, const pw_block *block) {
    if (block->exported || pw_slab_of(block) || device->ability == PW_SEGMENTS)
        return (pw_stretch){0};
    uintptr_t base = block->mapping ? block->mapping->address : device->heap->start;
    uintptr_t start = base + pw_round_up(block->address - base, device->page_size);
    size_t size = pw_saturating_sub(block->address + block->size, start);
    return (pw_stretch){start, pw_round_down(size, device->page_size)};
}

/* Cuts the pieces so that each is whole pages, or has none. */
pageweave_status pw_prepare_to_vacate(pw_device *device, pw_block *block) {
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

pageweave_status pw_vacate(pw_device *device, pw_block *block) {
    mark_pages(device, block, true);
    pageweave_status status = pw_mappings_drop_marked(device);
    mark_pages(device, block, false);
    PW_TRY(status);
    for (pw_range *piece = block->pieces; piece; piece = piece->next_piece) {
        pw_run pages = pages_in(device, piece);
        pw_pages_drop(device, pages);
        piece->vacant = pages.count;
    }
    return PAGEWEAVE_OK;
}
