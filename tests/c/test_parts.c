/* Paging parts of buffers. Every use checks the words that it is given. */
#include "tests/c/paged.h"
#include "tests/c/storage.h"

#define ROW (256 * KIB)

enum {
    ROWS = 32,
    VIEW = 0,
    WRITES = PAGEWEAVE_WRITES,
    LOOKUP = PAGEWEAVE_SIDE_BY_SIDE | BY_INDICES,
    TOKEN_OPERATORS = 40
};

static const char *const pinning[] = {"", "pinned_limit:5M", "pinned_limit:0"};

static void use_row(paged *stack, size_t row, unsigned flags) {
    OK(use_rows(stack, (pageweave_rows){&(size_t){row * ROW}, 1, ROW}, NULL, flags));
}

/* Each gives the traffic since it was last called. */
static size_t fetched(void) {
    static int64_t before;
    int64_t since = counter("bytes_to_device") - before;
    before += since;
    return (size_t)since;
}

static size_t written(void) {
    static int64_t before;
    int64_t since = counter("bytes_to_host") - before;
    before += since;
    return (size_t)since;
}

static void make_stacks(size_t count) {
    for (size_t i = 0; i < count; i++)
        OK(make_paged(&pageds[i], ROWS * ROW, NULL));
    squeeze();
    fetched();
}

static size_t allocated(void) {
    return (size_t)device_stats().allocated_bytes[PAGEWEAVE_LARGE].current +
           (size_t)device_stats().allocated_bytes[PAGEWEAVE_SMALL].current - 512;
}

static const unsigned ways_to_read[] = {LOOKUP, VIEW, BY_INDICES};

TEST_LOOP(only_the_rows_are_fetched_and_only_once, COUNT(pinning) * COUNT(ways_to_read)) {
    start_paging("memory:32M", pinning[_i % 3]);
    make_stacks(1);
    size_t offsets[] = {31 * ROW, 0, 11 * ROW, 0};
    for (int again = 0; again < 2; again++) {
        OK(use_rows(pageds, (pageweave_rows){offsets, 4, ROW}, NULL, ways_to_read[_i / 3]));
        ck_assert_uint_eq(fetched(), again ? 0 : 3 * ROW);
    }
    ck_assert_ptr_null(pageds->words);
    ck_assert_uint_eq(allocated(), 3 * ROW);
    ck_assert_int_eq(offload_stats().bytes_to_device, 3 * ROW);
    discard_paged(pageds);
    ck_assert_uint_eq(allocated(), 0);
}
END_TEST

TEST_LOOP(small_rows_come_from_every_kind_of_host_copy_and_are_not_kept, 2 * COUNT(pinning)) {
    start_paging("memory:32M", pinning[_i % 3]);
    make_stacks(1);
    size_t offsets[] = {0, 8 * MIB - KIB, 4 * MIB - 512, MIB - 512, 2 * MIB - 512};
    OK(use_rows(pageds, (pageweave_rows){offsets, 5, KIB}, NULL, _i < 3 ? LOOKUP : VIEW));
    ck_assert_uint_eq(fetched(), 5 * KIB);
    ck_assert_uint_eq(allocated(), 0);
}
END_TEST

TEST_LOOP(the_whole_is_put_together_from_its_parts_and_the_host, COUNT(pinning)) {
    start_paging(_i == 2 ? "memory:32M" : "memory:32M,schedule:random",
                 _i == 2 ? "pinned_limit:2M" : pinning[_i]);
    make_stacks(1);
    for (size_t row = 0; row < ROWS; row++)
        if (row % 16 < 12)
            use_row(pageds, row, LOOKUP);
    fetched();
    OK(use_paged(pageds, 1, NULL, 0));
    size_t bytes = fetched();
    /* Staged copies come in chunks, which may reach into a part. */
    ck_assert(bytes >= 8 * ROW && bytes <= (_i ? 12 : 8) * ROW);
    ck_assert_int_eq(offload_stats().bytes_to_device, 24 * ROW + bytes);
}
END_TEST

TEST(a_view_that_grows_fetches_only_its_new_bytes) {
    start_paging("memory:32M", "");
    make_stacks(1);
    for (size_t size = ROW; size <= 4 * ROW; size += ROW) {
        OK(use_rows(pageds, (pageweave_rows){&(size_t){512}, 1, size}, NULL, PAGEWEAVE_IN_PASSING));
        ck_assert_uint_eq(fetched(), ROW);
        ck_assert_uint_eq(allocated(), size);
    }
    use_row(pageds, 1, VIEW);
    ck_assert_uint_eq(fetched(), 0);
}
END_TEST

TEST(a_part_keeps_the_alignment_of_its_bytes) {
    start_paging("memory:32M", "");
    make_stacks(1);
    pageweave_window *window = NULL;
    void *origin = NULL;
    OK(pageweave_window_open(&window, &origin, pageds->buffer, ROW - 24, ROW,
                             (pageweave_rows){&(size_t){ROW - 24}, 1, ROW}, NULL, 0));
    ck_assert_uint_eq((uintptr_t)origin % 512, 0);
    uint64_t *word = (uint64_t *)((uintptr_t)origin + ROW);
    launch(word, 8, false, NULL);
    ck_assert_uint_eq(*word, pageds->mark + ROW / 8);
    pageweave_window_close(window);
}
END_TEST

TEST_LOOP(a_write_to_rows_moves_only_those, 2 * COUNT(pinning)) {
    size_t size = _i < 3 ? KIB : ROW, offsets[] = {ROW, 7 * MIB};
    start_paging("memory:32M", pinning[_i % 3]);
    make_stacks(1);
    use_row(pageds, 1, VIEW);
    DRIVER(cuCtxSynchronize());
    fetched(), written();
    OK(use_rows(pageds, (pageweave_rows){offsets, 2, size}, NULL, WRITES | BY_INDICES));
    ck_assert_uint_le(fetched(), 2 * size);
    ck_assert_uint_eq(written(), 2 * size);
    use_row(pageds, 1, VIEW);
    OK(use_rows(pageds, (pageweave_rows){offsets, 1, size}, NULL, WRITES));
    fetched();
    use_row(pageds, 1, LOOKUP);
    ck_assert_uint_eq(fetched(), 0);
    OK(use_paged(pageds, 1, NULL, 0));
}
END_TEST

TEST(a_write_to_the_whole_drops_its_parts) {
    start_paging("memory:32M", "");
    make_stacks(1);
    use_row(pageds, 3, VIEW);
    OK(use_paged(pageds, 1, NULL, WRITES));
    ck_assert_uint_eq(allocated(), ROWS * ROW);
    use_row(pageds, 3, VIEW);
    ck_assert_int_eq(last_extent, PAGEWEAVE_IN_PLACE);
}
END_TEST

TEST(a_clean_buffer_is_written_through_until_that_has_cost_a_write_back) {
    start_paging("memory:32M", "");
    make_stacks(1);
    size_t offsets[] = {0, 4 * MIB}, through = 0;
    for (int token = 0; token < 40; token++, offsets[0] += 512, offsets[1] += 512) {
        OK(use_paged(pageds, 1, NULL, 0));
        written();
        OK(use_rows(pageds, (pageweave_rows){offsets, 2, 512}, NULL, WRITES | BY_INDICES));
        through += written() == KIB;
        if (token == 3) {
            squeeze();
            ck_assert_uint_eq(written(), 0);
        }
    }
    ck_assert(through > 10 && through < 25);
    ck_assert_int_eq(last_extent, PAGEWEAVE_IN_PLACE);
    squeeze();
    OK(use_paged(pageds, 1, NULL, 0));
}
END_TEST

TEST(rows_are_chosen_only_where_they_cost_less) {
    start_paging("memory:32M", "");
    make_stacks(1);
    static const struct {
        size_t count, size;
        unsigned flags;
        pageweave_extent_of_use extent;
    } asked[] = {{8, ROW, LOOKUP, PAGEWEAVE_BY_ROWS},  {ROWS, ROW, LOOKUP, PAGEWEAVE_WHOLE},
                 {4096, ROW, LOOKUP, PAGEWEAVE_WHOLE}, {128, KIB, LOOKUP, PAGEWEAVE_BY_ROWS},
                 {1024, KIB, LOOKUP, PAGEWEAVE_WHOLE}, {128, KIB, WRITES, PAGEWEAVE_WHOLE},
                 {0, ROW, LOOKUP, PAGEWEAVE_WHOLE},    {1, 0, LOOKUP, PAGEWEAVE_WHOLE}};
    for (int i = 0; i < COUNT(asked); i++)
        ck_assert_int_eq(
            pageweave_buffer_choose(pageds->buffer, 1,
                                    (pageweave_rows){NULL, asked[i].count, asked[i].size},
                                    asked[i].flags & ~(unsigned)BY_INDICES),
            asked[i].extent);
    OK(escape_paged(pageds, PAGEWEAVE_ESCAPES));
    use_row(pageds, 1, VIEW);
    ck_assert_int_eq(last_extent, PAGEWEAVE_WHOLE);
}
END_TEST

TEST(a_loop_over_small_rows_soon_fetches_the_whole) {
    start_paging("memory:32M", "");
    make_stacks(1);
    for (size_t offset = 0; offset < 32 * KIB; offset += KIB)
        OK(use_rows(pageds, (pageweave_rows){&offset, 1, KIB}, NULL, VIEW));
    ck_assert_ptr_nonnull(pageds->words);
}
END_TEST

TEST_LOOP(a_table_comes_back_once_lookups_have_cost_as_much_if_there_is_room, 2) {
    start_paging("memory:32M", "");
    make_stacks(1);
    allocate(_i ? 22 * MIB : MIB, NULL);
    for (size_t token = 0; token < 20; token++)
        OK(use_rows(pageds, (pageweave_rows){&(size_t){token * KIB}, 1, KIB}, NULL, LOOKUP));
    ck_assert_int_eq(!pageds->words, _i);
}
END_TEST

TEST(rows_that_make_no_sense_are_refused) {
    start_paging("memory:32M", "");
    make_stacks(1);
    size_t size = ROWS * ROW, first = 0, last = size - 8, far = SIZE_MAX;
    const pageweave_rows wrong[] = {{NULL, 1, 8},  {&first, 0, 8}, {&first, 1, 0},
                                    {&last, 1, 9}, {&far, 1, 8},   {&first, 1, size + 1}};
    pageweave_window *window = NULL;
    void *result = allocate(ROW, NULL), *origin = NULL;
    for (int i = 0; i < COUNT(wrong); i++)
        ck_assert_int_eq(pageweave_buffer_read_rows(pageds->buffer, wrong[i], result, NULL),
                         PAGEWEAVE_INVALID_ARGUMENT);
    pageweave_rows row = {&first, 1, ROW};
    ck_assert(pageweave_window_open(&window, &origin, pageds->buffer, 8, ROW, row, NULL, 0));
    ck_assert(pageweave_window_open(&window, &origin, pageds->buffer, 0, size + 1, row, NULL, 0));
    ck_assert_ptr_null(window);

    CUstream captured = new_stream();
    DRIVER(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
    ck_assert(pageweave_buffer_read_rows(pageds->buffer, row, result, captured));
    CONTAINS(pageweave_last_error(), "graph");
    DRIVER(cuStreamEndCapture(captured, &(CUgraph){NULL}));

    OK(use_paged(pageds, 1, NULL, WRITES));
    ck_assert(pageweave_buffer_read_rows(pageds->buffer, row, result, NULL));
    CONTAINS(pageweave_last_error(), "not paged out");
    OK(pageweave_window_open(&window, &origin, pageds->buffer, 0, ROW, row, NULL, WRITES));
    ck_assert_ptr_eq(origin, pageds->words);
    pageweave_window_close(window);
    ck_assert_uint_eq(allocated(), size + ROW);
}
END_TEST

TEST(with_no_room_a_lookup_reads_past_the_cache_and_a_window_fails) {
    start_paging("memory:16M", "");
    make_stacks(1);
    void *result = allocate(2 * MIB, NULL);
    while (pageweave_malloc(ROW, 0, NULL))
        continue;
    size_t offsets[] = {0, 6 * MIB};
    OK(pageweave_buffer_read_rows(pageds->buffer, (pageweave_rows){offsets, 2, MIB}, result, NULL));
    ck_assert_uint_eq(fetched(), 2 * MIB);
    for (size_t count = 1; count <= 2; count++)
        ck_assert_int_eq(pageweave_window_open(&(pageweave_window *){NULL}, &(void *){NULL},
                                               pageds->buffer, 0, offsets[count - 1] + MIB,
                                               (pageweave_rows){offsets, count, MIB}, NULL, 0),
                         PAGEWEAVE_OUT_OF_DEVICE_MEMORY);
}
END_TEST

TEST(a_part_that_is_in_use_outlasts_shortages_and_writes) {
    start_paging("memory:32M", "");
    make_stacks(1);
    use_row(pageds, 0, VIEW);
    pageweave_window *window = NULL;
    void *origin = NULL;
    OK(pageweave_window_open(&window, &origin, pageds->buffer, ROW, ROW,
                             (pageweave_rows){&(size_t){ROW}, 1, ROW}, NULL, 0));
    squeeze();
    ck_assert_uint_eq(allocated(), ROW);
    OK(use_paged(pageds, 1, NULL, WRITES));
    ck_assert_uint_eq(allocated(), (ROWS + 1) * ROW);
    pageweave_window_close(window);
    ck_assert_uint_eq(allocated(), ROWS * ROW);
}
END_TEST

TEST(another_stream_waits_for_a_part_and_keeps_it_from_reuse) {
    start_paging("memory:32M", "");
    make_stacks(1);
    pageweave_rows row = {&(size_t){0}, 1, 4 * ROW};
    OK(use_rows(pageds, row, new_stream(), VIEW));
    CUstream first = new_stream();
    row.offsets = &(size_t){4 * MIB};
    OK(use_rows(pageds, row, first, VIEW));
    OK(use_rows(pageds, row, new_stream(), VIEW));
    squeeze();
    for (int i = 0; i < 8; i++)
        stamp(allocate(MIB, first), MIB, 1, first);
}
END_TEST

TEST(a_stream_that_has_put_the_whole_together_may_be_destroyed) {
    start_paging("memory:32M", "");
    make_stacks(1);
    use_row(pageds, 3, VIEW);
    CUstream transient = new_stream();
    OK(pageweave_buffer_access(pageds->buffer, 1, transient, 0));
    pageweave_buffer_leave(pageds->buffer);
    DRIVER(cuStreamSynchronize(transient));
    DRIVER(cuStreamDestroy(transient));
    squeeze();
    use_row(pageds, 3, VIEW);
}
END_TEST

TEST(parts_that_are_used_in_a_cycle_are_not_all_fetched_each_time) {
    enum { BUFFERS = 10, SIZE = 3 };
    start_paging("memory:24M", "");
    make_stacks(BUFFERS);
    for (size_t i = 0; i < 8 * BUFFERS; i++) {
        if (i == 7 * BUFFERS)
            fetched();
        OK(use_rows(&pageds[i % BUFFERS], (pageweave_rows){&(size_t){0}, 1, SIZE * MIB}, NULL,
                    VIEW));
    }
    ck_assert_uint_le(fetched(), 5 * SIZE * MIB);
}
END_TEST

TEST(a_few_lookups_between_whole_uses_cancel_no_prefetch) {
    start_paging("memory:32M", "");
    make_stacks(6);
    int64_t late = 0;
    for (size_t i = 0; i < 36; i++) {
        late = i == 30 ? offload_stats().late_fetches : late;
        for (size_t row = 0; row < 3; row++)
            use_row(&pageds[i % 6], row, LOOKUP);
        OK(use_paged(&pageds[i % 6], 8, NULL, 0));
        idle(TOKEN_OPERATORS);
    }
    ck_assert_int_eq(offload_stats().late_fetches, late);
}
END_TEST

/* Decoding */

enum { STACKS = 6, DENSE = STACKS, HOT_ROWS = 4, PICKED = 3 };

/* Each layer reads a dense weight, one of a few popular rows, and two of any. */
static void decode(size_t tokens, unsigned flags, uint64_t *seed) {
    for (size_t layer = 0; layer < tokens * STACKS; layer++) {
        OK(use_paged(&pageds[DENSE + layer % STACKS], 7, NULL, 0));
        size_t offsets[PICKED] = {draw(seed, HOT_ROWS) * ROW, (4 + draw(seed, 14)) * ROW,
                                  (18 + draw(seed, 14)) * ROW};
        for (size_t i = 0; i < (flags ? 1 : PICKED); i++)
            OK(use_rows(&pageds[layer % STACKS],
                        (pageweave_rows){offsets + i, flags ? PICKED : 1, ROW}, NULL, flags));
        idle(TOKEN_OPERATORS);
    }
}

static void start_decoding(unsigned flags, uint64_t *seed) {
    start_paging("memory:32M", "");
    for (size_t i = 0; i < 2 * STACKS; i++)
        OK(make_paged(&pageds[i], i < STACKS ? ROWS * ROW : MIB, NULL));
    decode(30, flags, seed);
    fetched();
}

static void prompt(void) {
    for (size_t layer = 0; layer < STACKS; layer++) {
        OK(use_paged(&pageds[DENSE + layer], 7, NULL, 0));
        OK(use_paged(&pageds[layer], 8, NULL, 0));
        idle(TOKEN_OPERATORS);
    }
}

TEST_LOOP(parts_that_are_used_often_stay_and_so_do_dense_weights, 2) {
    uint64_t seed = 1;
    start_decoding(_i ? LOOKUP : VIEW, &seed);
    int64_t late = offload_stats().late_fetches, maps = counter("cuMemMap");
    decode(20, _i ? LOOKUP : VIEW, &seed);
    /* The popular rows fit, and over a third of the others. */
    ck_assert_uint_lt(fetched(), 20 * STACKS * 2 * ROW * 7 / 10);
    ck_assert_int_eq(offload_stats().late_fetches, late);
    ck_assert_int_eq(counter("cuMemMap"), maps);
    OK(pageweave_validate());
}
END_TEST

TEST(prompts_between_tokens_are_read_ahead) {
    uint64_t seed = 2;
    start_decoding(LOOKUP, &seed);
    for (int prompts = 0; prompts < 5; prompts++) {
        int64_t late = offload_stats().late_fetches;
        prompt();
        ck_assert_int_le(offload_stats().late_fetches - late, 2);
        ck_assert_uint_lt(fetched(), STACKS * ROWS * ROW);
    }
    decode(10, LOOKUP, &seed);
    for (size_t i = 0; i < STACKS; i++)
        ck_assert_ptr_null(pageds[i].words);
}
END_TEST

TEST(a_stack_that_is_only_looked_up_in_is_written_back_before_its_room_is_wanted) {
    start_paging("memory:32M,schedule:eager", "");
    make_stacks(1);
    OK(make_paged(&pageds[1], ROWS * ROW, NULL));
    written();
    for (size_t token = 0; token < 4; token++)
        use_row(&pageds[1], token, LOOKUP);
    ck_assert_ptr_nonnull(pageds[1].words);
    ck_assert_uint_eq(written(), ROWS * ROW);
}
END_TEST

TEST(a_large_block_evicts_neighbours_and_not_scattered_parts) {
    uint64_t seed = 3;
    start_decoding(LOOKUP, &seed);
    size_t before = allocated();
    OK(pageweave_release(allocate(4 * MIB, NULL)));
    ck_assert_uint_ge(allocated(), before - 8 * MIB);
}
END_TEST

TEST_LOOP(views_that_cover_a_buffer_are_prefetched_whole, 2) {
    start_paging("memory:32M", "");
    make_stacks(STACKS);
    for (int step = 0; step < 6; step++) {
        size_t by_rows = 0;
        for (size_t i = 0; i < STACKS * ROWS; i++) {
            use_row(&pageds[i / ROWS], _i ? ROWS - 1 - i % ROWS : i % ROWS, VIEW);
            by_rows += last_extent == PAGEWEAVE_BY_ROWS;
            idle(i % ROWS == ROWS - 1 ? TOKEN_OPERATORS : 1);
        }
        ck_assert(step ? step < 4 || !by_rows : by_rows >= STACKS * ROWS / 2);
    }
}
END_TEST

TEST(buffers_that_are_picked_at_random_are_not_prefetched) {
    enum { EXPERTS = 48, TOKENS = 60 };
    start_paging("memory:24M", "");
    for (size_t i = 0; i <= EXPERTS; i++)
        OK(make_paged(&pageds[i], MIB, NULL));
    uint64_t seed = 4;
    int64_t late = 0;
    for (size_t token = 0; token < 2 * TOKENS; token++) {
        if (token == TOKENS) {
            fetched();
            late = offload_stats().late_fetches;
        }
        OK(use_paged(&pageds[EXPERTS], 7, NULL, 0));
        ck_assert_ptr_nonnull(pageds[EXPERTS].words);
        for (size_t layer = 0; layer < 4; layer++) {
            OK(use_paged(&pageds[12 * layer + draw(&seed, 12)], 8, NULL, 0));
            idle(TOKEN_OPERATORS);
        }
    }
    size_t bytes = fetched();
    ck_assert_uint_le(bytes, (size_t)(offload_stats().late_fetches - late + 2) * MIB);
    ck_assert_uint_lt(bytes, 4 * TOKENS * MIB * 65 / 100);

    /* Once they come in one order, they are again. */
    for (size_t i = 0; i < 6 * EXPERTS; i++) {
        late = i == 5 * EXPERTS ? offload_stats().late_fetches : late;
        OK(use_paged(&pageds[i % EXPERTS], 8, NULL, 0));
        idle(12);
    }
    ck_assert_int_le(offload_stats().late_fetches - late, 1);
}
END_TEST

/* The program orders its own uses of a buffer and no more: readers run at once. */
TEST_LOOP(random_uses_of_rows_keep_their_data, 12) {
    enum { BUFFERS = 6, STREAMS = 3 };
    static const size_t sizes[] = {512, 4 * KIB, 64 * KIB, 96 * KIB, ROW};
    static const unsigned ways[] = {
        LOOKUP, LOOKUP, VIEW, VIEW, BY_INDICES, WRITES, WRITES | BY_INDICES};
    start_paging(_i % 2 ? "memory:20M,schedule:random" : "memory:20M", pinning[_i % 3]);
    CUstream streams[STREAMS] = {NULL, new_stream(), new_stream()}, writers[BUFFERS] = {0};
    uint64_t seed = (uint64_t)_i;
    size_t by_rows = 0;
    for (int step = 0; step < 400; step++) {
        size_t index = draw(&seed, BUFFERS), action = draw(&seed, 60);
        CUstream stream = streams[_i < 4 ? 0 : draw(&seed, STREAMS)];
        paged *each = &pageds[index];
        if (!each->size) {
            OK(make_paged(each, 4 * MIB, writers[index] = stream));
            squeeze();
            continue;
        }
        unsigned flags = action < 6 ? action % 2 * WRITES : ways[action % COUNT(ways)];
        for (size_t i = 0; i < STREAMS; i++)
            if (streams[i] != stream && (flags & WRITES || streams[i] == writers[index]))
                order(streams[i], stream);
        size_t offsets[] = {draw(&seed, 7) * ROW + draw(&seed, 2) * 512,
                            (8 + draw(&seed, 8)) * ROW};
        pageweave_rows rows = {offsets, 1 + draw(&seed, 2), sizes[draw(&seed, COUNT(sizes))]};
        OK(action < 6 ? use_paged(each, 1, stream, flags) : use_rows(each, rows, stream, flags));
        by_rows += action >= 6 && last_extent == PAGEWEAVE_BY_ROWS;
        OK(pageweave_record_stream(each->words, 0, stream));
        writers[index] = flags & WRITES ? stream : writers[index];
        if (action == 59)
            discard_paged(each);
    }
    OK(pageweave_validate());
    ck_assert_uint_gt(by_rows, 100);
}
END_TEST
