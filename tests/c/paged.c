#include "tests/c/paged.h"

#include <stdio.h>

#include "allocator/base/report.h"
#include "tests/c/storage.h"

paged pageds[MOST_PAGED];
pageweave_manager *pager;
bool refuses_to_pause;
int open_pauses;
pageweave_extent_of_use last_extent;
static bool awake;
static pageweave_status allocation_failure;
static char allocation_error[256];

static void *locate(void *storage, int only_if_idle) {
    (void)only_if_idle;
    return ((paged *)storage)->words;
}

static void *attach(void *storage, void *memory) {
    void *before = ((paged *)storage)->words;
    ((paged *)storage)->words = memory;
    return before;
}

static void *detach(void *storage, int even_if_in_use) {
    (void)even_if_in_use;
    return attach(storage, NULL);
}

static int record_stream(void *storage, pageweave_stream stream, unsigned flags) {
    (void)flags;
    return pageweave_record_stream(((paged *)storage)->words, 0, stream) == PAGEWEAVE_OK;
}

static void *allocate_memory(size_t size, int device, pageweave_stream stream, unsigned flags) {
    void *block = NULL;
    pageweave_status status = pageweave_allocate(&block, size, device, stream, flags);
    if (status != PAGEWEAVE_OK) {
        allocation_failure = status;
        snprintf(allocation_error, sizeof allocation_error, "%s", pageweave_last_error());
    }
    return block;
}

pageweave_status recall_allocation_failure(void) {
    return PW_FAIL(allocation_failure, "%s", allocation_error);
}

static void free_memory(void *memory) { OK(pageweave_release(memory)); }

static pageweave_status open_buffer(paged *each, uint64_t site, CUstream stream) {
    pageweave_status status = pageweave_buffer_open(&each->buffer, pager, each->size, each);
    if (status == PAGEWEAVE_OK)
        status = pageweave_buffer_access(each->buffer, site, stream,
                                         PAGEWEAVE_PERMANENT_STREAM | each->exposure);
    if (status == PAGEWEAVE_OK)
        pageweave_buffer_leave(each->buffer);
    return status;
}

static void wake(int device) {
    (void)device;
    awake = true;
    for (paged *each = pageds; each < pageds + MOST_PAGED; each++)
        if (each->words && !each->buffer)
            open_buffer(each, 0, NULL);
}

static void *adopt(void *block) { return block; }

static int pause_threads(void) {
    open_pauses += !refuses_to_pause;
    return !refuses_to_pause;
}

static void resume_threads(void) { REQUIRE(open_pauses--, "threads were resumed, but not paused"); }

pageweave_owner pager_owner = {locate, attach, detach, record_stream, allocate_memory, free_memory,
                               true,   wake,   adopt,  pause_threads, resume_threads};

pageweave_status open_pager(void) {
    return pageweave_manager_open(&pager, 0, &pager_owner, sizeof pager_owner);
}

/* Only a buffer of up to 32 MiB can be written by rows. */
enum { GRANULE = 64, GRANULES = 1 << 16 };
static uint8_t edits[MOST_PAGED][GRANULES];

static uint64_t word_of(const paged *used, size_t index) {
    uint64_t edit = used->edits ? used->edits[index / GRANULE] : 0;
    return used->mark + index + (edit << 24);
}

static void check_word(const paged *used, size_t index, uint64_t found) {
    REQUIRE(found == word_of(used, index), "word %zu of buffer %td is wrong", index, used - pageds);
}

static void run_kernel(paged *used, bool checks, bool writes, CUstream stream) {
    static uint64_t last_mark;
    size_t count = used->size / sizeof *used->words;
    launch(used->words, used->size, writes, stream);
    for (size_t i = 0; checks && i < count; i += GRANULE)
        check_word(used, i, used->words[i]);
    if (!writes)
        return;
    used->mark = ++last_mark << 32;
    for (size_t i = 0; i < count; i += GRANULE)
        used->words[i] = word_of(used, i);
}

static void run_kernel_on_row(paged *used, uint64_t *row, size_t offset, size_t size, bool writes,
                              CUstream stream) {
    launch(row, size, writes, stream);
    for (size_t i = 0, first = offset / sizeof *row; i < size / sizeof *row; i += GRANULE) {
        check_word(used, first + i, row[i]);
        if (writes) {
            if (!used->edits)
                used->edits = memset(edits[used - pageds], 0, GRANULES);
            used->edits[(first + i) / GRANULE]++;
            row[i] = word_of(used, first + i);
        }
    }
}

static void run_kernel_on_rows(paged *used, uintptr_t origin, pageweave_rows rows, bool writes,
                               CUstream stream) {
    for (size_t i = 0; i < rows.count; i++)
        run_kernel_on_row(used, (uint64_t *)(origin + rows.offsets[i]), rows.offsets[i], rows.size,
                          writes, stream);
}

static pageweave_status look_up(paged *used, pageweave_rows rows, CUstream stream) {
    void *result = NULL;
    pageweave_status status =
        pageweave_allocate(&result, rows.count * rows.size, 0, stream, PAGEWEAVE_PERMANENT_STREAM);
    if (status == PAGEWEAVE_OK)
        status = pageweave_buffer_read_rows(used->buffer, rows, result, stream);
    for (size_t i = 0; status == PAGEWEAVE_OK && i < rows.count; i++)
        run_kernel_on_row(used, (uint64_t *)((char *)result + i * rows.size), rows.offsets[i],
                          rows.size, false, stream);
    OK(pageweave_release(result));
    return status;
}

static pageweave_status through_window(paged *used, pageweave_rows rows, CUstream stream,
                                       unsigned flags) {
    size_t start = SIZE_MAX, end = 0;
    for (size_t i = 0; i < rows.count; i++) {
        start = pw_min(start, rows.offsets[i]);
        end = pw_max(end, rows.offsets[i] + rows.size);
    }
    pageweave_window *window = NULL;
    void *origin = NULL;
    pageweave_status status = pageweave_window_open(&window, &origin, used->buffer, start,
                                                    end - start, rows, stream, flags);
    if (status == PAGEWEAVE_OK)
        run_kernel_on_rows(used, (uintptr_t)origin, rows, flags & PAGEWEAVE_WRITES, stream);
    pageweave_window_close(window);
    return status;
}

pageweave_status use_rows(paged *used, pageweave_rows rows, CUstream stream, unsigned flags) {
    enum { SITE = 5 };
    pageweave_rows asked = {flags & BY_INDICES ? NULL : rows.offsets, rows.count, rows.size};
    unsigned writes = flags & PAGEWEAVE_WRITES;
    pageweave_manager_begin_operator(pager, SITE);
    last_extent = pageweave_buffer_choose(used->buffer, SITE, asked, flags & ~BY_INDICES);
    if (last_extent != PAGEWEAVE_BY_ROWS ||
        (flags & PAGEWEAVE_SIDE_BY_SIDE ? look_up(used, rows, stream)
                                        : through_window(used, rows, stream, writes))) {
        unsigned noted = last_extent == PAGEWEAVE_WHOLE ? 0 : PAGEWEAVE_IN_PASSING;
        pageweave_status status = pageweave_buffer_access(
            used->buffer, SITE, stream, writes | noted | PAGEWEAVE_PERMANENT_STREAM);
        if (status != PAGEWEAVE_OK)
            return status;
        run_kernel_on_rows(used, (uintptr_t)used->words, rows, writes, stream);
        pageweave_buffer_leave(used->buffer);
    }
    return pageweave_manager_plan(pager, stream, PAGEWEAVE_PERMANENT_STREAM);
}

void touch_paged(paged *used, bool writes, CUstream stream) {
    run_kernel(used, true, writes, stream);
}

pageweave_status make_paged(paged *made, size_t size, CUstream stream) {
    void *block = NULL;
    pageweave_status status =
        pageweave_allocate(&block, size, 0, stream, PAGEWEAVE_PERMANENT_STREAM);
    if (status != PAGEWEAVE_OK)
        return status;
    *made = (paged){.words = block, .size = size};
    run_kernel(made, false, true, stream);
    pageweave_manager_begin_operator(pager, 1);
    return awake ? open_buffer(made, 1, stream) : PAGEWEAVE_OK;
}

pageweave_status use_paged(paged *used, uint64_t site, CUstream stream, unsigned flags) {
    bool writes = flags;
    if (!used->buffer) {
        used->exposure |= flags & ~PAGEWEAVE_WRITES;
        touch_paged(used, writes, stream);
        return PAGEWEAVE_OK;
    }
    pageweave_manager_begin_operator(pager, site);
    pageweave_status status =
        pageweave_buffer_access(used->buffer, site, stream, flags | PAGEWEAVE_PERMANENT_STREAM);
    if (status != PAGEWEAVE_OK)
        return status;
    status = pageweave_manager_plan(pager, stream, PAGEWEAVE_PERMANENT_STREAM);
    touch_paged(used, writes, stream);
    pageweave_buffer_leave(used->buffer);
    return status;
}

pageweave_status escape_paged(paged *used, unsigned flags) {
    pageweave_status status = used->buffer ? PAGEWEAVE_OK : open_buffer(used, 0, NULL);
    if (status == PAGEWEAVE_OK)
        status = pageweave_buffer_place(used->buffer, used->promised, NULL,
                                        flags | PAGEWEAVE_PERMANENT_STREAM);
    return status == PAGEWEAVE_OK ? use_paged(used, 1, NULL, flags) : status;
}

void discard_paged(paged *used) {
    OK(pageweave_buffer_close(used->buffer));
    OK(pageweave_release(used->words));
    pageweave_address_release(used->promised, 0);
    *used = (paged){0};
}

void squeeze(void) {
    size_t available = 0, total = 0;
    if (cuMemGetInfo(&available, &total) == CUDA_SUCCESS)
        ck_assert_ptr_null(pageweave_malloc(total, 0, NULL));
}

void start_paging(const char *card, const char *options) {
    OK(pageweave_configure("offload:all,headroom:0,poison:on", NULL, 0));
    start(card, options);
    said();
    OK(open_pager());
    allocate(100, NULL);
}

void idle(size_t operators) {
    for (size_t i = 0; i < operators; i++) {
        pageweave_manager_begin_operator(pager, 99);
        OK(pageweave_manager_plan(pager, NULL, PAGEWEAVE_PERMANENT_STREAM));
    }
}

void make_many(size_t count, size_t size) {
    for (size_t i = 0; i < count; i++)
        OK(make_paged(&pageds[i], size, NULL));
}

traffic traffic_since(pageweave_offload_stats before) {
    pageweave_offload_stats after = offload_stats();
    return (traffic){after.bytes_to_device - before.bytes_to_device,
                     after.bytes_to_host - before.bytes_to_host,
                     after.late_fetches - before.late_fetches};
}

traffic cycle(size_t count, unsigned flags) {
    pageweave_offload_stats before = offload_stats();
    for (size_t i = 0; i < count; i++) {
        OK(use_paged(&pageds[i], 7, NULL, flags));
        idle(SPACING);
    }
    return traffic_since(before);
}
