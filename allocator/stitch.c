/* Choosing a mapping's pages, and mapping them. To refit a mapping is to remap just those of its
 * pages that are taken. While a mapping is planned, the marked pages are free and not yet part of
 * it. */
#include "allocator/stitch.h"

#include "allocator/mappings.h"
#include "allocator/pages.h"

enum {
    /* A refit spoils a mapping that might be wanted again, so it has to save most of the work. */
    REFIT_PERCENT = 40,
    FEWEST_PAGES_TO_REFIT = 16,
    /* Each older mapping is less likely to be nearly right, and costs a walk over its pages. */
    MOST_CANDIDATES = 64,
};

static void mark_free_pages(pw_device *device, bool marked) {
    for (size_t i = 0; i < device->free_run_count; i++) {
        pw_run run = device->free_runs[i].pages;
        for (size_t page = run.first; page < run.first + run.count; page++)
            device->pages[page].marked = marked;
    }
}

static bool can_stay(const pw_device *device, const pw_mapping *mapping, size_t position) {
    return position < mapping->usable_pages && device->pages[mapping->pages[position]].marked;
}

/* In handles mapped and unmapped. */
static size_t cost_of_refit(const pw_device *device, const pw_mapping *mapping, size_t pages) {
    size_t cost = 0;
    for (size_t position = 0; position < pages; position++)
        if (!can_stay(device, mapping, position))
            cost += mapping->pages[position] == PW_NO_PAGE ? 1 : 2;
    return cost;
}

static pw_mapping *cheapest_to_refit(pw_device *device, size_t pages) {
    pw_mapping *best = NULL;
    size_t least = pages * REFIT_PERCENT / 100, tried = 0;
    if (pages < FEWEST_PAGES_TO_REFIT)
        return NULL;
    for (pw_mapping *mapping = device->newest_mapping; mapping && tried < MOST_CANDIDATES;
         mapping = mapping->older) {
        if (mapping->busy || mapping->address_pages < pages || mapping->frozen)
            continue;
        tried++;
        size_t cost = cost_of_refit(device, mapping, pages);
        if (cost < least && pw_mapping_is_quiet(device, mapping)) {
            best = mapping;
            least = cost;
        }
    }
    return best;
}

static int longest_first(const void *a, const void *b) {
    const pw_run *left = a, *right = b;
    if (left->count != right->count)
        return left->count > right->count ? -1 : 1;
    return (left->first > right->first) - (left->first < right->first);
}

/* Writes the runs of consecutive pages in a list, and returns how many there are. */
static size_t runs_in(const uint32_t *pages, size_t count, pw_run *runs) {
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        if (!i || pages[i] != pages[i - 1] + 1)
            runs[found++] = (pw_run){pages[i], 0};
        runs[found - 1].count++;
    }
    return found;
}

typedef struct {
    uint32_t *wanted, *spare; /* a page for each position; scratch for all free pages */
    pw_run *runs;
    size_t pages;
} plan;

/* Takes the longest runs, from the top. Other blocks take the low end of the smallest hole that
 * fits, so these are the pages most likely to be free next time too. */
static void choose_pages(pw_device *device, const plan *work, size_t missing) {
    size_t spare = 0, position = 0;
    for (size_t i = 0; i < device->free_run_count; i++) {
        pw_run run = device->free_runs[i].pages;
        for (size_t page = run.first; page < run.first + run.count; page++)
            if (device->pages[page].marked)
                work->spare[spare++] = (uint32_t)page;
    }
    size_t available = runs_in(work->spare, spare, work->runs);
    qsort(work->runs, available, sizeof *work->runs, longest_first);
    for (size_t next = 0; missing; next++) {
        size_t end = work->runs[next].first + work->runs[next].count;
        for (size_t page = end - pw_min(work->runs[next].count, missing); page < end;
             page++, missing--) {
            while (work->wanted[position] != PW_NO_PAGE)
                position++;
            work->wanted[position] = (uint32_t)page;
        }
    }
}

static void plan_pages(pw_device *device, const pw_mapping *mapping, const plan *work) {
    size_t missing = 0;
    for (size_t position = 0; position < work->pages; position++) {
        bool stays = can_stay(device, mapping, position);
        work->wanted[position] = stays ? mapping->pages[position] : PW_NO_PAGE;
        missing += !stays;
        if (stays)
            device->pages[mapping->pages[position]].marked = false;
    }
    choose_pages(device, work, missing);
}

static pageweave_status map_stretch(pw_device *device, pw_mapping *mapping, const uint32_t *wanted,
                                    size_t first, size_t end) {
    size_t size = device->page_size;
    for (size_t position = first; position < end; position++)
        PW_TRY(pw_mapping_map(device, mapping, position, wanted[position]));
    return pw_grant_access(device, mapping->address + first * size, (end - first) * size);
}

/* What the mapping has beyond the block stays usable, up to the first page that it now has twice.
 */
static size_t without_repeats(pw_device *device, const pw_mapping *mapping, size_t count) {
    size_t usable = 0;
    while (usable < count && !device->pages[mapping->pages[usable]].marked)
        device->pages[mapping->pages[usable++]].marked = true;
    for (size_t position = 0; position < usable; position++)
        device->pages[mapping->pages[position]].marked = false;
    return usable;
}

/* A failure leaves the mapping unusable, and the next trim or eviction drops it. */
static pageweave_status remap(pw_device *device, pw_mapping *mapping, const plan *work) {
    size_t was_usable = mapping->usable_pages;
    mapping->usable_pages = 0;
    for (size_t first = 0, end = 0; first < work->pages; first = end + 1) {
        for (end = first; end < work->pages; end++)
            if (end < was_usable && mapping->pages[end] == work->wanted[end])
                break;
        if (end > first)
            PW_TRY(map_stretch(device, mapping, work->wanted, first, end));
    }
    size_t usable = without_repeats(device, mapping, pw_max(was_usable, work->pages));
    size_t run_count = runs_in(mapping->pages, usable, work->runs);
    pw_run *runs = realloc(mapping->runs, pw_max(run_count, 1) * sizeof *runs);
    if (!runs)
        return PW_NO_METADATA();
    mapping->runs = memcpy(runs, work->runs, run_count * sizeof *runs);
    mapping->run_count = run_count;
    mapping->usable_pages = usable;
    return pw_ranges_reserve(&device->ranges, 2 * run_count) ? PAGEWEAVE_OK : PW_NO_METADATA();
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

static pageweave_status find_mapping(pw_device *device, const pw_block *block, const plan *work,
                                     pw_mapping **mapping) {
    mark_free_pages(device, true);
    bool recurs = has_missed_before(device, work->pages);
    *mapping = recurs ? NULL : cheapest_to_refit(device, work->pages);
    /* Spare addresses let a longer block refit the mapping later, but Maxwell may have none. */
    pageweave_status status =
        *mapping ? PAGEWEAVE_OK
                 : pw_mapping_create(device, block->stream, 2 * work->pages, mapping);
    if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        status = pw_mapping_create(device, block->stream, work->pages, mapping);
    if (status == PAGEWEAVE_OK) {
        (*mapping)->frozen = recurs;
        plan_pages(device, *mapping, work);
    }
    mark_free_pages(device, false);
    return status;
}

pageweave_status pw_stitch(pw_device *device, pw_block *block) {
    /* Neither a mapping nor the free pages can number more than the pages there are. */
    size_t reserved = (size_t)device->stats.handles.current;
    plan work = {.runs = malloc(reserved * (sizeof(pw_run) + 2 * sizeof(uint32_t))),
                 .pages = pw_pages_for(device, block->size)};
    if (!work.runs)
        return PW_NO_METADATA();
    work.wanted = (uint32_t *)(work.runs + reserved);
    work.spare = work.wanted + reserved;

    pw_mapping *mapping = NULL;
    int64_t mapped = device->stats.map_calls;
    pageweave_status status = find_mapping(device, block, &work, &mapping);
    if (status == PAGEWEAVE_OK)
        status = remap(device, mapping, &work);
    if (status == PAGEWEAVE_OK)
        pw_mapping_occupy(device, mapping, block);
    /* A frozen mapping is a sign of settling, not of churn. */
    if (mapping && !mapping->frozen)
        device->churn.stitched_pages += (size_t)(device->stats.map_calls - mapped);
    free(work.runs);
    return status;
}
