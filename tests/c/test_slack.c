/* Growing instead of stitching, on jobs of a few GiB that have the shape of real ones. */
#include "tests/c/support.h"

static int64_t handles(void) { return counter("cuMemMap") + counter("unmappings"); }

static double reserved_over_live(void) {
    return (double)counter("held_peak") /
           (double)device_stats().requested_bytes[PAGEWEAVE_ALL].peak;
}

static void release_all(void **blocks, int count) {
    for (int i = 0; i < count; i++)
        OK(pageweave_release(blocks[i]));
}

/* A language model's loss: the hole of the half-precision logits is too small for the rest. Then
 * `meanwhile` runs, as backward does. */
static void step(size_t logits, size_t activations, void (*meanwhile)(void)) {
    void *saved = allocate(activations, NULL), *half = allocate(logits / 2, NULL);
    void *full[3] = {allocate(logits, NULL), allocate(logits, NULL)};
    OK(pageweave_release(half));
    full[2] = allocate(logits, NULL);
    stamp(full[2], 4 * MIB, 1, NULL);
    release_all(full, 2);
    void *temporary = allocate(logits, NULL);
    if (meanwhile)
        meanwhile();
    release_all((void *[]){full[2], temporary, saved}, 3);
    DRIVER(cuCtxSynchronize());
}

static void start_job(const char *card) {
    start("data:sparse,schedule:eager", "");
    simgpu_configure(card);
    allocate(4 * GIB, NULL);
}

TEST(a_stitch_that_would_save_next_to_nothing_is_not_made) {
    start_job("");
    void *hole = allocate(8 * MIB, NULL);
    allocate(8 * MIB, NULL);
    OK(pageweave_release(hole));
    allocate(64 * MIB, NULL);
    ck_assert_int_eq(device_stats().stitched_blocks, 0);
    ck_assert_ptr_eq(allocate(8 * MIB, NULL), hole);
}
END_TEST

TEST(a_repeating_job_whose_holes_drift_settles) {
    start_job("");
    int64_t settled = 0;
    for (size_t i = 0; i < 12; i++) {
        settled = i == 2 ? handles() : settled;
        step(2 * GIB, (200 + (i < 2 ? 24 * i : 40 * (i % 4))) * MIB, NULL);
    }
    ck_assert_int_eq(handles(), settled);
    ck_assert_double_lt(reserved_over_live(), 1.05);
}
END_TEST

TEST(on_a_full_card_there_is_no_slack_and_headroom_stays_free) {
    start_job("memory:10850M");
    for (size_t i = 0; i < 8; i++)
        step(2 * GIB, (200 + 24 * (i % 4)) * MIB, NULL);
    ck_assert_int_le(counter("held_peak"), (10850 - 256) * MIB);
    ck_assert_int_eq(device_stats().synchronizations, 0);
}
END_TEST

static void *gradients[40];

static void make_gradients(void) {
    for (int i = 0; i < COUNT(gradients); i++)
        gradients[i] = allocate(500 * KIB, NULL);
}

static void make_workspace_and_gradients(void) {
    allocate(8 * MIB + 128 * KIB, NULL);
    make_gradients();
}

TEST(small_blocks_made_among_temporaries_do_not_split_the_heap) {
    start_job("");
    step(2 * GIB, 200 * MIB, make_workspace_and_gradients);
    int64_t before = handles();
    OK(pageweave_release(allocate(6 * GIB, NULL)));
    ck_assert_int_eq(handles(), before);
    ck_assert_double_lt(reserved_over_live(), 1.01);
}
END_TEST

TEST(slabs_that_are_kept_empty_cost_no_calls_and_come_back_when_needed) {
    start_job("");
    int64_t calls = 0;
    for (int i = 0; i < 3; i++) {
        calls = counter("cuMemGetInfo_v2") + handles();
        step(2 * GIB, 200 * MIB, make_gradients);
        release_all(gradients, COUNT(gradients));
        OK(pageweave_validate());
    }
    ck_assert_int_eq(counter("cuMemGetInfo_v2") + handles(), calls);
    ck_assert_int_eq(device_stats().held_bytes[PAGEWEAVE_SMALL].current, 24 * MIB);
    OK(pageweave_release(allocate(7 * GIB, NULL)));
    ck_assert_int_eq(device_stats().held_bytes[PAGEWEAVE_SMALL].current, 0);
    step(2 * GIB, 200 * MIB, make_gradients);
    release_all(gradients, COUNT(gradients));
    OK(pageweave_empty_cache());
    ck_assert_int_eq(counter("held"), 4 * GIB);
}
END_TEST

TEST(small_blocks_by_the_gigabyte_use_the_free_heap) {
    start_job("");
    step(2 * GIB, 200 * MIB, NULL);
    for (int i = 0; i < 2048; i++)
        allocate(MIB, NULL);
    ck_assert_double_lt(reserved_over_live(), 1.04);
}
END_TEST

TEST(changing_lengths_extend_one_mapping) {
    uint64_t seed = 1;
    start_job("");
    step(2 * GIB, 256 * MIB, make_workspace_and_gradients);
    int64_t before = handles();
    for (int i = 0; i < 30; i++) {
        size_t length = 1700 + draw(&seed, 348);
        step(length * MIB, length * MIB / 8, NULL);
    }
    ck_assert_int_lt(handles() - before, 10 * 30);
    ck_assert_double_lt(reserved_over_live(), 1.01);
}
END_TEST

TEST_LOOP(a_growing_tensor_maps_only_what_it_gains, 2) {
    enum { STEPS = 24, GAIN = 160 };
    start("data:sparse,schedule:eager", _i ? "device_limit:7900M,page_size:8M" : "");
    void *gathered = NULL;
    int64_t halfway = 0;
    for (size_t i = 1; i <= STEPS; i++) {
        void *part = allocate(GAIN * MIB, NULL), *longer = allocate(i * GAIN * MIB, NULL);
        release_all((void *[]){part, gathered}, 2);
        gathered = longer;
        halfway = i == STEPS / 2 ? handles() : halfway;
    }
    if (!_i)
        ck_assert_int_le(handles() - halfway, STEPS / 2 * 2 * GAIN / 8);
    ck_assert_double_lt(reserved_over_live(), 1.05);
}
END_TEST

TEST(random_large_sizes_earn_pages_until_they_stop_stitching) {
    void *board[80], *slots[4] = {0};
    uint64_t seed = 1;
    int64_t halfway = 0;
    start("data:sparse,schedule:eager", "");
    for (int i = 0; i < COUNT(board); i++)
        board[i] = allocate(48 * MIB, NULL);
    for (int i = 0; i < COUNT(board); i += 2)
        OK(pageweave_release(board[i]));
    for (int i = 0; i < 2000; i++) {
        void **slot = &slots[draw(&seed, COUNT(slots))];
        OK(pageweave_release(*slot));
        *slot = allocate((100 + draw(&seed, 500)) * MIB, NULL);
        halfway = i == 1000 ? handles() : halfway;
    }
    ck_assert_int_lt(handles() - halfway, halfway / 4);
    ck_assert_double_lt(reserved_over_live(), 1.6);
}
END_TEST

TEST(a_request_that_fails_earns_no_slack) {
    start_job("");
    ck_assert_ptr_null(pageweave_malloc(22 * GIB, 0, NULL));
    step(2 * GIB, 200 * MIB, NULL);
    ck_assert_double_lt(reserved_over_live(), 1.01);
}
END_TEST

TEST(blocks_of_whole_pages_leave_holes_of_whole_pages) {
    void *blocks[64];
    start("data:sparse,memory:4400M", "headroom:0");
    allocate(4 * GIB + MIB, NULL);
    for (int i = 0; i < COUNT(blocks); i++)
        blocks[i] = allocate(4 * MIB, NULL);
    for (int i = 0; i < COUNT(blocks); i += 2)
        OK(pageweave_release(blocks[i]));
    allocate(170 * MIB, NULL);
    ck_assert_int_eq(device_stats().stitched_blocks, 1);
}
END_TEST
