#include "allocator/mappings.h"

#include "allocator/heap.h"
#include "allocator/streams.h"

/* Training steps cycle through mappings spanning up to about three times the memory reserved.
 * The cap on mapped pages keeps the driver's tables, and Maxwell's address space, in bounds. */
enum { MAX_MAPPINGS = 1024, MAX_SPAN_OVER_RESERVED = 7, MAX_MAPPED_PAGES = 28000 };

static void unlink_mapping(pw_device *device, const pw_mapping *mapping) {
    *(mapping->newer ? &mapping->newer->older : &device->newest_mapping) = mapping->older;
    *(mapping->older ? &mapping->older->newer : &device->oldest_mapping) = mapping->newer;
}

static void link_as_newest(pw_device *device, pw_mapping *mapping) {
    mapping->newer = NULL;
    mapping->older = device->newest_mapping;
    *(mapping->older ? &mapping->older->newer : &device->oldest_mapping) = mapping;
    device->newest_mapping = mapping;
}

pageweave_status pw_mapping_create(pw_device *device, pw_stream *stream, size_t pages,
                                   pw_mapping **made) {
    pw_mapping *mapping = calloc(1, sizeof *mapping + pages * sizeof *mapping->pages);
    if (!mapping)
        return PW_NO_METADATA();
    CUdeviceptr address = 0;
    pageweave_status status =
        PW_CALL(reserve, &address, pages * device->page_size, device->granularity, 0, 0);
    if (status != PAGEWEAVE_OK) {
        free(mapping);
        return status;
    }
    mapping->address = address;
    mapping->address_pages = pages;
    memset(mapping->pages, 0xFF, pages * sizeof *mapping->pages);
    mapping->stream = stream;
    stream->references++;
    link_as_newest(device, mapping);
    pw_count_up(&device->stats.views, 1);
    *made = mapping;
    return PAGEWEAVE_OK;
}

pageweave_status pw_mapping_unmap(pw_device *device, pw_mapping *mapping, size_t position) {
    if (mapping->pages[position] == PW_NO_PAGE)
        return PAGEWEAVE_OK;
    PW_TRY(PW_CALL(unmap, mapping->address + position * device->page_size, device->page_size));
    mapping->pages[position] = PW_NO_PAGE;
    device->mapping_pages--;
    device->stats.unmap_calls++;
    return PAGEWEAVE_OK;
}

pageweave_status pw_mapping_map(pw_device *device, pw_mapping *mapping, size_t position,
                                uint32_t page) {
    PW_TRY(pw_mapping_unmap(device, mapping, position));
    PW_TRY(PW_CALL(map, mapping->address + position * device->page_size, device->page_size, 0,
                   device->pages[page].handle, 0));
    mapping->pages[position] = page;
    device->mapping_pages++;
    device->stats.map_calls++;
    return PAGEWEAVE_OK;
}

/* Unmaps all but `keep` pages. An idle mapping with none left is destroyed. */
static pageweave_status shorten(pw_device *device, pw_mapping *mapping, size_t keep) {
    mapping->usable_pages = pw_min(mapping->usable_pages, keep);
    for (size_t position = mapping->address_pages; position-- > keep;)
        PW_TRY(pw_mapping_unmap(device, mapping, position));
    if (keep || mapping->busy)
        return PAGEWEAVE_OK;
    PW_TRY(PW_CALL(unreserve, mapping->address, mapping->address_pages * device->page_size));
    unlink_mapping(device, mapping);
    pw_count_down(&device->stats.views, 1);
    mapping->stream->references--;
    free(mapping->runs);
    free(mapping);
    return PAGEWEAVE_OK;
}

bool pw_mapping_is_quiet(pw_device *device, const pw_mapping *mapping) {
    PW_ASSERT(!mapping->busy);
    if (!pw_stream_has_settled(device, mapping->stream, mapping->epoch))
        pw_stream_poll(device, mapping->stream);
    return pw_stream_has_settled(device, mapping->stream, mapping->epoch);
}

static bool is_over_budget(const pw_device *device, size_t percent) {
    size_t reserved = (size_t)device->stats.handles.current;
    size_t pages =
        pw_max(pw_min(MAX_SPAN_OVER_RESERVED * reserved, MAX_MAPPED_PAGES), 2 * reserved);
    return 100 * device->mapping_pages > percent * pages ||
           100 * (size_t)device->stats.views.current > percent * MAX_MAPPINGS;
}

/* Returns whether the oldest idle mapping may still have work in flight. */
static bool evict_settled(pw_device *device) {
    for (pw_mapping *mapping = device->oldest_mapping, *next = NULL;
         mapping && is_over_budget(device, 100); mapping = next) {
        next = mapping->newer;
        if (mapping->busy)
            continue;
        if (!pw_mapping_is_quiet(device, mapping))
            return true;
        shorten(device, mapping, 0);
    }
    return false;
}

void pw_mappings_enforce_budget(pw_device *device) {
    if (evict_settled(device) && is_over_budget(device, 125) &&
        pw_streams_synchronize(device) == PAGEWEAVE_OK)
        evict_settled(device);
}

static int locate_page(const void *page, const void *free_run) {
    const pw_run *pages = &((const pw_free_run *)free_run)->pages;
    size_t wanted = *(const size_t *)page;
    return wanted < pages->first ? -1 : wanted >= pages->first + pages->count;
}

static const pw_free_run *free_run_holding(const pw_device *device, pw_run run) {
    const pw_free_run *found = bsearch(&run.first, device->free_runs, device->free_run_count,
                                       sizeof *device->free_runs, locate_page);
    return found && run.first + run.count <= found->pages.first + found->pages.count ? found : NULL;
}

/* The part of a mapping's next run that a block with `left` pages to go needs. */
static pw_run leading(pw_run run, size_t *left) {
    run.count = pw_min(run.count, *left);
    *left -= run.count;
    return run;
}

static bool can_hold(const pw_device *device, const pw_mapping *mapping, size_t pages) {
    if (mapping->busy || mapping->usable_pages < pages)
        return false;
    for (const pw_run *run = mapping->runs; pages; run++)
        if (!free_run_holding(device, leading(*run, &pages)))
            return false;
    return true;
}

void pw_mapping_occupy(pw_device *device, pw_mapping *mapping, pw_block *block) {
    size_t left = pw_pages_for(device, block->size);
    for (const pw_run *next = mapping->runs; left; next++) {
        pw_run run = leading(*next, &left);
        pw_heap_claim(device, block, free_run_holding(device, run)->from,
                      pw_page_address(device, run.first), run.count * device->page_size);
    }
    mapping->busy = true;
    block->mapping = mapping;
    block->address = mapping->address;
    device->stats.stitched_blocks++;
}

bool pw_mappings_reuse(pw_device *device, pw_block *block) {
    size_t pages = pw_pages_for(device, block->size);
    for (pw_mapping *mapping = device->newest_mapping; mapping; mapping = mapping->older) {
        if (can_hold(device, mapping, pages)) {
            if (!pw_ranges_reserve(&device->ranges, 2 * mapping->run_count))
                return false;
            pw_mapping_occupy(device, mapping, block);
            return true;
        }
    }
    return false;
}

void pw_mapping_leave(pw_device *device, const pw_block *block) {
    /* An earlier tenant on another stream is covered too: this block got the first page only
     * after that stream had settled, or behind a wait for it. */
    pw_mapping *mapping = block->mapping;
    mapping->busy = false;
    mapping->stream->references--;
    mapping->stream = block->stream;
    mapping->stream->references++;
    mapping->epoch = block->epoch;
    unlink_mapping(device, mapping);
    link_as_newest(device, mapping);
}

pageweave_status pw_mappings_drop_marked(pw_device *device) {
    /* Tenants take leading pages, so whoever used a later page also used the marked one, and has
     * finished. That makes the cut safe even in a busy mapping. */
    for (pw_mapping *mapping = device->oldest_mapping, *next = NULL; mapping; mapping = next) {
        next = mapping->newer;
        size_t keep = 0;
        while (keep < mapping->usable_pages && !device->pages[mapping->pages[keep]].marked)
            keep++;
        PW_TRY(shorten(device, mapping, keep));
    }
    return PAGEWEAVE_OK;
}
