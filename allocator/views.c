#include "allocator/views.h"

#include "allocator/heap.h"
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

pageweave_status pw_view_create(pw_device *device, pw_stream *stream, size_t pages,
                                pw_view **made) {
    pw_view *view = calloc(1, sizeof *view + pages * sizeof *view->pages);
    if (!view)
        return PW_NO_METADATA();
    CUdeviceptr address = 0;
    pageweave_status status =
        PW_CALL(reserve, &address, pages * device->page_size, device->granularity, 0, 0);
    if (status != PAGEWEAVE_OK) {
        free(view);
        return status;
    }
    view->address = address;
    view->reserved_pages = pages;
    memset(view->pages, 0xFF, pages * sizeof *view->pages);
    view->stream = stream;
    stream->references++;
    link_as_newest(device, view);
    pw_count_up(&device->stats.views, 1);
    *made = view;
    return PAGEWEAVE_OK;
}

pageweave_status pw_view_unmap(pw_device *device, pw_view *view, size_t position) {
    if (view->pages[position] == PW_NO_PAGE)
        return PAGEWEAVE_OK;
    PW_TRY(PW_CALL(unmap, view->address + position * device->page_size, device->page_size));
    view->pages[position] = PW_NO_PAGE;
    device->view_pages--;
    device->stats.unmap_calls++;
    return PAGEWEAVE_OK;
}

/* Unmaps all but `keep` pages. A view with none left is destroyed. */
static pageweave_status shorten(pw_device *device, pw_view *view, size_t keep) {
    view->usable_pages = pw_min(view->usable_pages, keep);
    for (size_t position = view->reserved_pages; position-- > keep;)
        PW_TRY(pw_view_unmap(device, view, position));
    if (keep)
        return PAGEWEAVE_OK;
    PW_TRY(PW_CALL(unreserve, view->address, view->reserved_pages * device->page_size));
    unlink_view(device, view);
    pw_count_down(&device->stats.views, 1);
    view->stream->references--;
    free(view->runs);
    free(view);
    return PAGEWEAVE_OK;
}

bool pw_view_is_quiet(pw_device *device, const pw_view *view) {
    if (!view->busy && !pw_stream_has_settled(device, view->stream, view->tick))
        pw_stream_poll(device, view->stream);
    return !view->busy && pw_stream_has_settled(device, view->stream, view->tick);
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
        if (!pw_view_is_quiet(device, view))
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
    if (view->busy || view->usable_pages < pages)
        return false;
    for (const pw_run *run = view->runs; pages; run++)
        if (!free_run_holding(device, leading(*run, &pages)))
            return false;
    return true;
}

void pw_view_occupy(pw_device *device, pw_view *view, pw_block *block) {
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
            pw_view_occupy(device, view, block);
            return true;
        }
    }
    return false;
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

pageweave_status pw_views_drop_marked(pw_device *device) {
    /* Tenants take leading pages, so whoever used a later page also used the marked one, and has
     * finished. That makes the cut safe even in a busy view. */
    for (pw_view *view = device->oldest_view, *next = NULL; view; view = next) {
        next = view->newer;
        size_t keep = 0;
        while (keep < view->usable_pages && !device->pages[view->pages[keep]].marked)
            keep++;
        PW_TRY(shorten(device, view, keep));
    }
    return PAGEWEAVE_OK;
}
