#include "allocator/views.h"

#include "allocator/heap.h"
#include "allocator/pages.h"
#include "allocator/streams.h"

/* Training steps cycle through views spanning up to about three times the memory held.
 * The cap on mappings keeps the driver's tables, and Maxwell's address space, in bounds. */
enum { MAX_VIEWS = 1024, MAX_SPAN_OVER_HELD = 7, MAX_MAPPINGS = 28000 };

static void unlink_view(pw_device *device, const pw_view *view) {
    *(view->newer ? &view->newer->older : &device->newest_view) = view->older;
    *(view->older ? &view->older->newer : &device->oldest_view) = view->newer;
}

static void link_as_newest(pw_device *device, pw_view *view) {
    view->newer = NULL;
    view->older = device->newest_view;
    *(view->older ? &view->older->newer : &device->oldest_view) = view;
    device->newest_view = view;
}

size_t pw_view_page(const pw_view *view, size_t position) {
    const pw_run *run = view->runs;
    for (; position >= run->count; run++)
        position -= run->count;
    return run->first + position;
}

/* Unmaps all but `keep` pages. A view with none left is destroyed. */
static pageweave_status shorten(pw_device *device, pw_view *view, size_t keep) {
    size_t size = device->page_size;
    for (; view->mapped_pages > keep; view->mapped_pages--) {
        PW_TRY(PW_CALL(unmap, view->address + (view->mapped_pages - 1) * size, size));
        device->stats.unmap_calls++;
    }
    if (keep)
        return PAGEWEAVE_OK;
    PW_TRY(PW_CALL(unreserve, view->address, view->reserved_pages * size));
    unlink_view(device, view);
    device->view_pages -= view->reserved_pages;
    pw_count_down(&device->stats.views, 1);
    view->stream->references--;
    free(view);
    return PAGEWEAVE_OK;
}

static bool is_over_budget(const pw_device *device, size_t percent) {
    size_t held = (size_t)device->stats.handles.current;
    size_t pages = pw_max(pw_min(MAX_SPAN_OVER_HELD * held, MAX_MAPPINGS), 2 * held);
    return 100 * device->view_pages > percent * pages ||
           100 * (size_t)device->stats.views.current > percent * MAX_VIEWS;
}

/* Returns whether the oldest idle view may still have work in flight. */
static bool evict_settled(pw_device *device) {
    for (pw_view *view = device->oldest_view, *next = NULL; view && is_over_budget(device, 100);
         view = next) {
        next = view->newer;
        if (view->busy)
            continue;
        if (!pw_stream_has_settled(device, view->stream, view->tick))
            pw_stream_poll(device, view->stream);
        if (!pw_stream_has_settled(device, view->stream, view->tick))
            return true;
        shorten(device, view, 0);
    }
    return false;
}

void pw_views_enforce_budget(pw_device *device) {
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

/* The part of a view's next run that a block with `left` pages to go needs. */
static pw_run leading(pw_run run, size_t *left) {
    run.count = pw_min(run.count, *left);
    *left -= run.count;
    return run;
}

static bool can_hold(const pw_device *device, const pw_view *view, size_t pages) {
    if (view->busy || !view->usable || view->mapped_pages < pages)
        return false;
    for (const pw_run *run = view->runs; pages; run++)
        if (!free_run_holding(device, leading(*run, &pages)))
            return false;
    return true;
}

static void occupy(pw_device *device, pw_view *view, pw_block *block) {
    size_t left = pw_pages_for(device, block->size);
    for (const pw_run *next = view->runs; left; next++) {
        pw_run run = leading(*next, &left);
        pw_heap_claim(device, block, free_run_holding(device, run)->from,
                      pw_page_address(device, run.first), run.count * device->page_size);
    }
    view->busy = true;
    block->view = view;
    block->address = view->address;
    device->stats.stitched_blocks++;
}

bool pw_views_reuse(pw_device *device, pw_block *block) {
    size_t pages = pw_pages_for(device, block->size);
    for (pw_view *view = device->newest_view; view; view = view->older) {
        if (can_hold(device, view, pages)) {
            if (!pw_ranges_reserve(&device->ranges, 2 * view->run_count))
                return false;
            occupy(device, view, block);
            return true;
        }
    }
    return false;
}

static int longest_first(const void *a, const void *b) {
    const pw_run *left = a, *right = b;
    if (left->count != right->count)
        return left->count > right->count ? -1 : 1;
    return (left->first > right->first) - (left->first < right->first);
}

/* Takes the longest runs until one can supply the rest, then the best fit for that. */
static size_t choose_runs(pw_run *runs, size_t available, size_t pages) {
    qsort(runs, available, sizeof *runs, longest_first);
    size_t chosen = 0;
    for (; chosen + 1 < available && runs[chosen].count < pages; chosen++)
        pages -= runs[chosen].count;
    size_t fit = chosen;
    for (size_t i = chosen; i < available && runs[i].count >= pages; i++)
        if (runs[i].count < runs[fit].count)
            fit = i;
    runs[chosen] = (pw_run){runs[fit].first, pages};
    return chosen + 1;
}

static pw_view *plan_view(const pw_device *device, size_t pages) {
    size_t available = device->free_run_count;
    pw_view *view = calloc(1, sizeof *view + available * sizeof(pw_run));
    if (!view)
        return NULL;
    for (size_t i = 0; i < available; i++)
        view->runs[i] = device->free_runs[i].pages;
    view->run_count = choose_runs(view->runs, available, pages);
    view->reserved_pages = pages;
    pw_view *smaller = realloc(view, sizeof *view + view->run_count * sizeof(pw_run));
    return smaller ? smaller : view;
}

static pageweave_status map_view(pw_device *device, pw_view *view) {
    size_t size = device->page_size;
    for (const pw_run *run = view->runs; run < view->runs + view->run_count; run++) {
        for (size_t page = run->first; page < run->first + run->count; page++) {
            PW_TRY(PW_CALL(map, view->address + view->mapped_pages * size, size, 0,
                           device->pages[page].handle, 0));
            view->mapped_pages++;
            device->stats.map_calls++;
        }
    }
    return pw_grant_access(device, view->address, view->mapped_pages * size);
}

pageweave_status pw_views_build(pw_device *device, pw_block *block) {
    size_t pages = pw_pages_for(device, block->size);
    pw_view *view = plan_view(device, pages);
    CUdeviceptr address = 0;
    pageweave_status status = view && pw_ranges_reserve(&device->ranges, 2 * view->run_count)
                                  ? PW_CALL(reserve, &address, pages * device->page_size, 0, 0, 0)
                                  : PW_NO_METADATA();
    if (status != PAGEWEAVE_OK) {
        free(view);
        return status;
    }
    view->address = address;
    view->stream = block->stream;
    view->stream->references++;
    link_as_newest(device, view);
    device->view_pages += pages;
    pw_count_up(&device->stats.views, 1);

    status = map_view(device, view);
    if (status != PAGEWEAVE_OK) {
        shorten(device, view, 0);
        return status;
    }
    view->usable = true;
    occupy(device, view, block);
    return PAGEWEAVE_OK;
}

void pw_view_vacate(pw_device *device, const pw_block *block) {
    /* An earlier tenant on another stream is covered too: this block got the first page only
     * after that stream had settled, or behind a wait for it. */
    pw_view *view = block->view;
    view->busy = false;
    view->stream->references--;
    view->stream = block->stream;
    view->stream->references++;
    view->tick = block->tick;
    unlink_view(device, view);
    link_as_newest(device, view);
}

static size_t pages_before_leaving(const pw_device *device, const pw_view *view) {
    size_t position = 0;
    for (const pw_run *run = view->runs; position < view->mapped_pages; run++)
        for (size_t i = 0; i < run->count && position < view->mapped_pages; i++, position++)
            if (device->pages[run->first + i].leaving)
                return position;
    return position;
}

pageweave_status pw_views_drop_leaving(pw_device *device) {
    /* Tenants take leading pages, so whoever used a later page also used the leaving one, and
     * has finished. That makes the cut safe even in a busy view. */
    for (pw_view *view = device->oldest_view, *next = NULL; view; view = next) {
        next = view->newer;
        PW_TRY(shorten(device, view, view->usable ? pages_before_leaving(device, view) : 0));
    }
    return PAGEWEAVE_OK;
}
