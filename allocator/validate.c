#include "allocator/validate.h"

typedef struct {
    size_t blocks, bytes;     /* live and waiting */
    size_t heap_bytes;        /* that blocks and slabs claim */
    size_t slab_bytes, small; /* slabs, and the blocks in them */
    size_t busy_mappings;
} tally;

static bool has_piece_at(const pw_block *block, uintptr_t address) {
    for (const pw_range *piece = block->pieces; piece; piece = piece->next_piece)
        if (address >= piece->start && address < pw_range_end(piece))
            return true;
    return false;
}

static pageweave_status count_heap_block(const pw_device *device, const pw_block *block,
                                         tally *sum) {
    size_t bytes = 0;
    for (const pw_range *piece = block->pieces; piece; piece = piece->next_piece) {
        PW_VERIFY(!piece->holes && !piece->span);
        bytes += piece->size;
    }
    sum->heap_bytes += bytes;
    const pw_mapping *mapping = block->mapping;
    if (!mapping) {
        PW_VERIFY(bytes == block->size && has_piece_at(block, block->address) &&
                  has_piece_at(block, block->address + block->size - 1));
        return PAGEWEAVE_OK;
    }
    size_t pages = pw_pages_for(device, block->size);
    PW_VERIFY(mapping->busy && mapping->address == block->address);
    PW_VERIFY(bytes == pages * device->page_size);
    PW_VERIFY(block->vacated_pages || pages <= mapping->usable_pages);
    const uint32_t *own = block->vacated_pages ? block->vacated_pages : mapping->pages;
    for (size_t position = 0; position < pages; position++)
        PW_VERIFY(has_piece_at(block, pw_page_address(device, own[position])));
    sum->busy_mappings++;
    return PAGEWEAVE_OK;
}

static pageweave_status count_block(const pw_device *device, const pw_block *block, tally *sum) {
    sum->blocks++;
    sum->bytes += pw_backed_size(block);
    const pw_range *piece = block->pieces;
    const pw_block *slab = piece->span;
    if (!slab)
        return count_heap_block(device, block, sum);

    PW_VERIFY(!piece->holes && piece->start == block->address && piece->size == block->size);
    PW_VERIFY(slab->stream == block->stream);
    sum->small += block->size;
    /* Each slab is counted by its lowest block, before which there is at most one hole. */
    const pw_range *first = piece->before && piece->before->holes ? piece->before : piece;
    if (first->before)
        return PAGEWEAVE_OK;
    size_t taken = 0;
    PW_VERIFY(first->start == slab->address);
    PW_TRY(pw_span_validate(first, slab->size, &taken));
    sum->slab_bytes += slab->size;
    return count_heap_block(device, slab, sum);
}

static pageweave_status count_blocks(const pw_device *device, tally *sum) {
    const pageweave_device_stats *stats = &device->stats;
    for (size_t at = 0; at < device->live.capacity; at++) {
        const pw_block *block = device->live.slots[at].record;
        if (block) {
            PW_VERIFY(pw_table_find(&device->live, block->address) == block);
            PW_TRY(count_block(device, block, sum));
        }
    }
    PW_VERIFY(sum->blocks == (size_t)stats->blocks[PAGEWEAVE_ALL].current);
    PW_VERIFY(sum->bytes == (size_t)stats->allocated_bytes[PAGEWEAVE_ALL].current);
    for (const pw_uses *uses = device->pending.first; uses; uses = uses->next_pending)
        PW_TRY(count_block(device, (const pw_block *)uses, sum));
    PW_VERIFY(sum->blocks == (size_t)stats->active_blocks[PAGEWEAVE_ALL].current);
    PW_VERIFY(sum->bytes == pw_active(device));
    PW_VERIFY(sum->slab_bytes == (size_t)stats->held_bytes[PAGEWEAVE_SMALL].current);
    return PAGEWEAVE_OK;
}

static pageweave_status count_pages(const pw_device *device, size_t *created) {
    for (const pw_range *range = device->heap; range; range = range->after) {
        bool gap = range->holes == &device->gaps;
        size_t offset = range->start - device->heap->start;
        PW_VERIFY(!gap ||
                  (offset % device->page_size == 0 && range->size % device->page_size == 0));
        for (size_t index = pw_pages_for(device, offset);
             index < pw_pages_for(device, offset + range->size); index++) {
            const pw_page *page = &device->pages[index];
            PW_VERIFY(gap ? !page->created || device->stranded_pages
                          : page->mapped || range->vacant);
            PW_VERIFY(!page->marked && (page->created || !page->mapped));
            *created += page->created;
        }
    }
    return PAGEWEAVE_OK;
}

static pageweave_status count_mappings(const pw_device *device, size_t busy) {
    size_t count = 0, pages = 0;
    for (const pw_mapping *mapping = device->newest_mapping; mapping; mapping = mapping->older) {
        PW_VERIFY((mapping->older ? mapping->older->newer : device->oldest_mapping) == mapping);
        for (size_t position = 0; position < mapping->address_pages; position++) {
            bool mapped = mapping->pages[position] != PW_NO_PAGE;
            PW_VERIFY(mapped ? device->pages[mapping->pages[position]].mapped
                             : position >= mapping->usable_pages);
            pages += mapped;
        }
        count++;
        busy -= mapping->busy;
    }
    PW_VERIFY(busy == 0 && pages == device->mapping_pages);
    PW_VERIFY(count == (size_t)device->stats.views.current);
    return PAGEWEAVE_OK;
}

pageweave_status pw_device_validate(const pw_device *device) {
    tally sum = {0};
    PW_TRY(count_blocks(device, &sum));
    PW_TRY(count_mappings(device, sum.busy_mappings));

    size_t taken = 0, handles = 0;
    if (device->heap) {
        PW_TRY(pw_span_validate(device->heap, device->page_count * device->page_size, &taken));
        PW_TRY(count_pages(device, &handles));
    }
    size_t reserved = handles * device->page_size;
    size_t backed = device->page_count * device->page_size - device->gaps.bytes;
    PW_VERIFY(!device->segments || device->ability == PW_SEGMENTS);
    for (const pw_segment *segment = device->segments; segment; segment = segment->next) {
        PW_TRY(pw_span_validate(segment->first, segment->size, &taken));
        backed += segment->size;
        reserved += segment->size;
        handles++;
    }
    PW_VERIFY(reserved == pw_reserved(device) && handles == (size_t)device->stats.handles.current);
    PW_VERIFY(taken == sum.heap_bytes);

    size_t in_holes = device->common.bytes, in_slab_holes = 0;
    PW_TRY(pw_holes_validate(&device->common));
    PW_TRY(pw_holes_validate(&device->gaps));
    for (const pw_stream *stream = device->streams; stream; stream = stream->next) {
        PW_TRY(pw_holes_validate(&stream->holes));
        PW_TRY(pw_holes_validate(&stream->slab_holes));
        in_holes += stream->holes.bytes;
        in_slab_holes += stream->slab_holes.bytes;
    }
    PW_VERIFY(taken + in_holes == backed);
    PW_VERIFY(sum.small + in_slab_holes == sum.slab_bytes);
    return PAGEWEAVE_OK;
}
