/* While pages are chosen, the marked ones are free and not yet part of the stretch. */
#include "allocator/plan.h"

#include "allocator/heap.h"
#include "allocator/mappings.h"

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

/* In handles mapped and unmapped. */
static size_t cost_at(const pw_device *device, const pw_mapping *mapping, size_t position) {
    uint32_t page = mapping->pages[position];
    return page == PW_NO_PAGE ? 1 : pw_is_marked(device, page) ? 0 : 2;
}

static size_t cheapest_stretch(const pw_device *device, const pw_mapping *mapping, size_t pages,
                               size_t *first) {
    size_t cost = 0, least = SIZE_MAX;
    for (size_t position = 0; position < mapping->address_pages; position++) {
        cost += cost_at(device, mapping, position);
        cost -= position < pages ? 0 : cost_at(device, mapping, position - pages);
        if (position + 1 >= pages && cost < least) {
            least = cost;
            *first = position + 1 - pages;
        }
    }
    return least;
}

void pw_plan_refit(pw_device *device, pw_plan *work) {
    size_t least = work->pages * REFIT_PERCENT / 100, tried = 0, first = 0;
    if (work->pages < FEWEST_PAGES_TO_REFIT)
        return;
    mark_free_pages(device, true);
    for (pw_mapping *mapping = device->newest_mapping; mapping && tried < MOST_CANDIDATES;
         mapping = mapping->older) {
        if (mapping->busy || mapping->frozen || mapping->broken ||
            mapping->mapped_pages + least <= work->pages)
            continue;
        tried++;
        size_t cost = cheapest_stretch(device, mapping, work->pages, &first);
        if (cost < least && pw_mapping_is_quiet(device, mapping)) {
            work->mapping = mapping;
            work->first = first;
            least = cost;
        }
    }
    mark_free_pages(device, false);
}

static int longest_first(const void *a, const void *b) {
    const pw_run *left = a, *right = b;
    if (left->count != right->count)
        return left->count > right->count ? -1 : 1;
    return (left->first > right->first) - (left->first < right->first);
}

static int highest_first(const void *a, const void *b) {
    const pw_run *left = a, *right = b;
    return (left->first < right->first) - (left->first > right->first);
}

static size_t list_marked_runs(const pw_device *device, pw_run *runs) {
    size_t count = 0;
    for (size_t i = 0; i < device->free_run_count; i++) {
        pw_run run = device->free_runs[i].pages;
        for (size_t page = run.first; page < run.first + run.count; page++) {
            if (!device->pages[page].marked)
                continue;
            if (!count || page != runs[count - 1].first + runs[count - 1].count)
                runs[count++] = (pw_run){page, 0};
            runs[count - 1].count++;
        }
    }
    return count;
}

static void want(pw_device *device, const pw_plan *work, size_t position, uint32_t page) {
    work->wanted[position] = page;
    device->pages[page].marked = false;
}

/* Takes as few runs as will do, and of each the top: other blocks take the low end of a hole. The
 * highest run comes first, because the top of the heap is the joint least likely to move. */
static void take_longest_runs(pw_device *device, pw_plan *work, size_t missing) {
    pw_run *runs = work->runs;
    size_t chosen = 0, offered = 0, position = 0;
    qsort(runs, list_marked_runs(device, runs), sizeof *runs, longest_first);
    while (offered < missing)
        offered += runs[chosen++].count;
    work->spare = offered - missing;
    qsort(runs, chosen, sizeof *runs, highest_first);
    for (const pw_run *run = runs; missing; run++) {
        size_t share = work->with_margins && run == runs
                           ? pw_min(run->count, missing)
                           : run->count - (offered - missing) * run->count / offered;
        for (size_t page = run->first + run->count - share; page < run->first + run->count;
             page++) {
            while (work->wanted[position] != PW_NO_PAGE)
                position++;
            want(device, work, position, (uint32_t)page);
        }
        offered -= run->count;
        missing -= share;
    }
}

static void choose_pages(pw_device *device, pw_plan *work) {
    size_t missing = 0;
    for (size_t i = 0; i < work->pages; i++) {
        uint32_t page = work->mapping->pages[work->first + i];
        work->wanted[i] = PW_NO_PAGE;
        if (pw_is_marked(device, page))
            want(device, work, i, page);
        missing += work->wanted[i] == PW_NO_PAGE;
    }
    take_longest_runs(device, work, missing);
}

void pw_plan_mark_wanted(pw_device *device, const pw_plan *work, bool marked) {
    for (size_t i = 0; i < work->pages; i++)
        device->pages[work->wanted[i]].marked = marked;
}

/* Whether the stretch can be extended to this position, with this page. Its pages are marked. */
static bool can_extend(const pw_device *device, const pw_plan *work, size_t position, size_t page) {
    /* A stranded page is mapped, but will be released with no thought for mappings. */
    return !device->stranded_pages && position < work->mapping->address_pages &&
           page < device->page_count && work->mapping->pages[position] == PW_NO_PAGE &&
           device->pages[page].mapped && !device->pages[page].marked;
}

/* Carries the stretch's ends on through the heap, over pages that need not be free. */
static void extend(pw_device *device, pw_plan *work, size_t before, size_t after) {
    pw_plan_mark_wanted(device, work, true);
    for (; before && can_extend(device, work, work->first - 1, (size_t)work->wanted[0] - 1);
         before--) {
        work->wanted--;
        work->first--;
        work->pages++;
        work->wanted[0] = work->wanted[1] - 1;
        device->pages[work->wanted[0]].marked = true;
    }
    for (; after &&
           can_extend(device, work, work->first + work->pages, work->wanted[work->pages - 1] + 1);
         after--) {
        work->wanted[work->pages] = work->wanted[work->pages - 1] + 1;
        work->pages++;
    }
    pw_plan_mark_wanted(device, work, false);
}

/* The free end of the page before the stretch, which would otherwise be wasted. */
static size_t part_page_before(pw_device *device, const pw_plan *work) {
    uintptr_t start = pw_page_address(device, work->wanted[0]);
    if (!work->wanted[0])
        return 0;
    pw_free_bytes bytes =
        pw_heap_free_bytes(device, work->block->stream, start - device->page_size, start + 1);
    return bytes.end > start ? (start - bytes.start) % device->page_size : 0;
}

static size_t extend_ends(pw_device *device, pw_plan *work) {
    size_t first = work->first, offset = first * device->page_size;
    if (work->with_margins) {
        extend(device, work, work->spare, work->spare);
        return offset;
    }
    size_t part = part_page_before(device, work);
    extend(device, work, part > 0, 0);
    return work->first < first ? offset - part : offset;
}

size_t pw_plan_pages(pw_device *device, pw_plan *work) {
    mark_free_pages(device, true);
    choose_pages(device, work);
    mark_free_pages(device, false);
    return extend_ends(device, work);
}
