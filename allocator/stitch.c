#include "allocator/stitch.h"

#include "allocator/mappings.h"
#include "allocator/pages.h"
#include "allocator/plan.h"
#include "allocator/reuse.h"

static pageweave_status unmap_repeats(pw_device *device, const pw_plan *work) {
    pageweave_status status = PAGEWEAVE_OK;
    pw_mapping *mapping = work->mapping;
    pw_plan_mark_wanted(device, work, true);
    for (size_t position = 0; position < mapping->address_pages && status == PAGEWEAVE_OK;
         position++)
        if (position - work->first >= work->pages && pw_is_marked(device, mapping->pages[position]))
            status = pw_mapping_unmap(device, mapping, position);
    pw_plan_mark_wanted(device, work, false);
    return status;
}

static pageweave_status remap(pw_device *device, const pw_plan *work) {
    pw_mapping *mapping = work->mapping;
    const uint32_t *present = mapping->pages + work->first;
    PW_TRY(unmap_repeats(device, work));
    for (size_t first = 0, end = 0; first < work->pages; first = end + 1) {
        for (end = first; end < work->pages && present[end] != work->wanted[end]; end++)
            PW_TRY(pw_mapping_map(device, mapping, work->first + end, work->wanted[end]));
        if (end > first)
            PW_TRY(pw_grant_access(device,
                                   mapping->address + (work->first + first) * device->page_size,
                                   (end - first) * device->page_size));
    }
    return PAGEWEAVE_OK;
}

/* In a job that repeats itself, refits would undo each other at every step. A request that meets
 * the very same free pages again gets a mapping that is never refitted, so the job settles. */
static bool has_missed_before(pw_device *device, size_t pages) {
    const uint64_t mixer = 0x9E3779B97F4A7C15ULL;
    uint64_t hash = pages * mixer;
    for (size_t i = 0; i < device->free_run_count; i++) {
        pw_run run = device->free_runs[i].pages;
        hash = (hash ^ hash >> 32 ^ run.first << 24 ^ run.count) * mixer;
    }
    for (size_t i = 0; i < PW_REMEMBERED_MISSES; i++)
        if (device->misses[i] == hash)
            return true;
    device->misses[device->miss_count++ % PW_REMEMBERED_MISSES] = hash;
    return false;
}

static pageweave_status find_mapping(pw_device *device, pw_plan *work) {
    bool recurs = has_missed_before(device, work->pages);
    if (!recurs && !work->with_margins)
        pw_plan_refit(device, work);
    if (work->mapping)
        return PAGEWEAVE_OK;
    /* Spare addresses on both sides let later blocks extend it, but Maxwell may have none. */
    pw_stream *stream = work->block->stream;
    work->first = work->pages;
    pageweave_status status = pw_mapping_create(device, stream, 3 * work->pages, &work->mapping);
    if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY) {
        work->first = 0;
        status = pw_mapping_create(device, stream, work->pages, &work->mapping);
    }
    PW_TRY(status);
    work->mapping->frozen = recurs;
    return PAGEWEAVE_OK;
}

static pageweave_status stitch(pw_device *device, pw_block *block, pw_plan *work) {
    PW_TRY(find_mapping(device, work));
    size_t offset = pw_plan_pages(device, work);
    int64_t mapped = device->stats.map_calls;
    pageweave_status status = remap(device, work);
    pw_mapping_list_runs(work->mapping, status == PAGEWEAVE_OK);
    PW_TRY(status);
    /* A frozen mapping is a sign of settling, not of churn. */
    if (!work->mapping->frozen)
        device->slack.stitched += (size_t)(device->stats.map_calls - mapped);
    return pw_occupy_mapping(device, work->mapping, offset, block) ? PAGEWEAVE_OK
                                                                   : PW_NO_METADATA();
}

pageweave_status pw_stitch(pw_device *device, pw_block *block, bool with_margins) {
    /* Neither a stretch nor the free pages can outnumber the pages there are. The stretch may be
     * extended either way. */
    size_t reserved = pw_reserved_pages(device);
    pw_plan work = {.block = block,
                    .runs = malloc(reserved * (sizeof(pw_run) + 2 * sizeof(uint32_t))),
                    .pages = pw_pages_for(device, block->size),
                    .with_margins = with_margins};
    if (!work.runs)
        return PW_NO_METADATA();
    work.wanted = (uint32_t *)(work.runs + reserved) + reserved;
    pageweave_status status = stitch(device, block, &work);
    free(work.runs);
    return status;
}
