#include "allocator/validate.h"

#include "allocator/live.h"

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
    size_t offset = block->address - mapping->address, end = offset + block->size;
    PW_VERIFY(mapping->busy && offset < end && end <= mapping->address_pages * device->page_size);
    PW_VERIFY(bytes == block->size);
    for (; offset < end; offset += device->page_size - offset % device->page_size) {
        uint32_t page = mapping->pages[offset / device->page_size];
        PW_VERIFY(page == PW_NO_PAGE ? block->home != NULL
                                     : has_piece_at(block, pw_page_address(device, page) +
                                                               offset % device->page_size));
    }
    sum->busy_mappings++;
    return PAGEWEAVE_OK;
}

static pageweave_status count_block(const pw_device *device, const pw_block *block, tally *sum) {
    sum->blocks++;
    sum->bytes += pw_backed_size(block);
    const pw_range *piece = block->pieces;
    const pw_block *slab = pw_slab_of(block);
    if (!piece)
        return PAGEWEAVE_OK;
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

static pageweave_status count_empty_slabs(const pw_device *device, const pw_stream *stream,
                                          tally *sum) {
    for (pw_slab_kind kind = 0; kind < PW_SLAB_KINDS; kind++) {
        for (const pw_range *hole = pw_holes_fit(&stream->slab_holes[kind], device->page_size);
             hole; hole = pw_holes_next(hole)) {
            sum->slab_bytes += hole->size;
            PW_TRY(count_heap_block(device, hole->span, sum));
        }
    }
    return PAGEWEAVE_OK;
}

static pageweave_status count_blocks(const pw_device *device, tally *sum) {
    const pageweave_device_stats *stats = &device->stats;
    for (const pw_block *block = NULL; (block = pw_live_next(&device->live, block));) {
        PW_VERIFY(pw_live_find(&device->live, block->address) == block);
        PW_TRY(count_block(device, block, sum));
    }
    PW_VERIFY(sum->blocks == (size_t)stats->blocks[PAGEWEAVE_ALL].current);
    PW_VERIFY(sum->bytes == (size_t)stats->allocated_bytes[PAGEWEAVE_ALL].current);
    for (const pw_uses *uses = device->pending.first; uses; uses = uses->next_pending)
        PW_TRY(count_block(device, (const pw_block *)uses, sum));
    for (const pw_block *block = device->homes.leaving; block; block = block->next_live)
        PW_TRY(count_block(device, block, sum));
    PW_VERIFY(sum->blocks == (size_t)stats->active_blocks[PAGEWEAVE_ALL].current);
    PW_VERIFY(sum->bytes == pw_active(device));
    for (const pw_stream *stream = device->streams; stream; stream = stream->next)
        PW_TRY(count_empty_slabs(device, stream, sum));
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

static pageweave_status check_mapping(const pw_device *device, const pw_mapping *mapping) {
    size_t mapped = 0, in_runs = 0;
    for (size_t position = 0; position < mapping->address_pages; position++) {
        uint32_t page = mapping->pages[position];
        PW_VERIFY(page == PW_NO_PAGE || device->pages[page].mapped);
        mapped += page != PW_NO_PAGE;
    }
    for (const pw_mapped_run *run = mapping->runs; run < mapping->runs + mapping->run_count;
         run++) {
        for (size_t i = 0; i < run->count; i++, in_runs++)
            PW_VERIFY(mapping->pages[run->position + i] == run->first + i);
        for (const pw_mapped_run *other = mapping->runs; other < run; other++)
            PW_VERIFY(pw_max(run->first, other->first) >=
                      pw_min(run->first + run->count, other->first + other->count));
    }
    PW_VERIFY(mapped == mapping->mapped_pages && in_runs == (mapping->broken ? 0 : mapped));
    return PAGEWEAVE_OK;
}

static pageweave_status count_mappings(const pw_device *device, size_t busy) {
    size_t count = 0, pages = 0;
    for (const pw_mapping *mapping = device->newest_mapping; mapping; mapping = mapping->older) {
        PW_VERIFY((mapping->older ? mapping->older->newer : device->oldest_mapping) == mapping);
        PW_TRY(check_mapping(device, mapping));
        pages += mapping->mapped_pages;
        count++;
        busy -= mapping->busy;
    }
    PW_VERIFY(busy == 0 && pages == device->mapping_pages);
    PW_VERIFY(count == (size_t)device->stats.views.current);
    return PAGEWEAVE_OK;
}

/* Adds what homes have on the GPU to `reserved`. */
static pageweave_status count_homes(const pw_device *device, size_t *reserved) {
    pw_node *homes = device->homes.by_address;
    size_t on_host = 0, movable = 0;
    for (pw_node *node = pw_tree_first(homes); node; node = pw_tree_next(homes, node)) {
        const pw_home *home = (const pw_home *)node;
        if (home->backing.page.created)
            *(home->backing.on_host ? &on_host : reserved) += home->size;
        if (home->blocks && !home->is_migrating && !home->backing.on_host && !home->wired)
            movable += home->size;
    }
    PW_VERIFY(on_host == (size_t)device->stats.host_page_bytes.current);
    PW_VERIFY(movable == device->homes.movable_bytes);
    PW_TRY(pw_holes_validate(&device->homes.fresh));
    return pw_holes_validate(&device->homes.spare);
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
    size_t dividers = device->zone_starts[PW_MAIN_ZONE] ? PW_MAIN_ZONE * device->page_size : 0;
    sum.heap_bytes += dividers;
    size_t reserved = handles * device->page_size;
    PW_TRY(count_homes(device, &reserved));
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
        for (pw_slab_kind kind = 0; kind < PW_SLAB_KINDS; kind++)
            PW_TRY(pw_holes_validate(&stream->slab_holes[kind]));
        in_holes += stream->holes.bytes;
        in_slab_holes += pw_free_in_slabs(stream);
    }
    PW_VERIFY(taken + in_holes == backed);
    PW_VERIFY(sum.small + in_slab_holes == sum.slab_bytes);
    return PAGEWEAVE_OK;
}
