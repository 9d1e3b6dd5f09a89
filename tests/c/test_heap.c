/* Placement on one stream. */
#include "tests/c/support.h"

static const char *const cards[] = {"", "alias:refused", "alias:incoherent", "vmm:off"};

TEST(scattered_pages_serve_one_block) {
    void *kept[8];
    start("memory:256M", "headroom:0");
    make_checkerboard(kept);
    int64_t created = counter("cuMemCreate"), waits = counter("host_waits");
    void *large = allocate(128 * MIB, NULL);
    stamp(large, 128 * MIB, 99, NULL);
    ck_assert_int_eq(counter("cuMemCreate"), created);
    ck_assert_int_eq(counter("host_waits"), waits);
    ck_assert_int_eq(device_stats().stitched_blocks, 1);
    for (size_t i = 0; i < 8; i++)
        check_stamp(kept[i], 16 * MIB, i, NULL);
    check_stamp(large, 128 * MIB, 99, NULL);
}
END_TEST

TEST(a_warm_pattern_calls_no_driver_function) {
    void *kept[8];
    start("memory:256M", "headroom:0");
    make_checkerboard(kept);
    int64_t calls = 0;
    for (int round = 0; round < 5; round++) {
        if (round == 1)
            calls = counter("calls");
        void *large = allocate(100 * MIB, NULL), *small = allocate(100, NULL);
        void *medium = allocate(3 * MIB, NULL);
        OK(pageweave_release(large));
        OK(pageweave_release(small));
        OK(pageweave_release(medium));
    }
    ck_assert_int_eq(counter("calls"), calls);
}
END_TEST

TEST(without_stitching_no_page_is_mapped_twice_and_pages_are_traded) {
    void *kept[8];
    start("memory:256M", "stitch:off");
    said();
    make_checkerboard(kept);
    stamp(allocate(128 * MIB, NULL), 128 * MIB, 99, NULL);
    ck_assert_int_le(counter("mappings_peak"), 128);
    ck_assert_int_eq(device_stats().stitching, 0);
    ck_assert_str_eq(said(), "");
    for (size_t i = 0; i < 8; i++)
        check_stamp(kept[i], 16 * MIB, i, NULL);
}
END_TEST

TEST_LOOP(a_lesser_card_works_and_says_so_once, COUNT(cards) - 1) {
    start(cards[_i + 1], "");
    said();
    for (uint64_t i = 0; i < 4; i++) {
        void *block = allocate(5 * MIB, NULL);
        stamp(block, 5 * MIB, i, NULL);
        check_stamp(block, 5 * MIB, i, NULL);
    }
    CONTAINS(said(), "without stitching");
    ck_assert_ptr_eq(strchr(said(), '\n'), strrchr(said(), '\n'));
    ck_assert_int_eq(device_stats().stitching, 0);
}
END_TEST

TEST_LOOP(everything_comes_back, COUNT(cards)) {
    enum { BLOCKS = 200 };
    void *blocks[BLOCKS];
    uint64_t seed = 1;
    start(cards[_i], "");
    simgpu_configure("memory:1G,data:sparse");
    said();
    for (size_t i = 0; i < BLOCKS; i++) {
        blocks[i] = allocate(1 + draw(&seed, i % 2 ? 6 * MIB : 4 * KIB), NULL);
        ck_assert_uint_eq((uintptr_t)blocks[i] % 512, 0);
    }
    OK(pageweave_validate());
    for (size_t i = 0; i < BLOCKS; i++)
        OK(pageweave_release(blocks[i * 7 % BLOCKS]));
    OK(pageweave_release(allocate(GIB, NULL)));
    OK(pageweave_empty_cache());
    ck_assert_int_eq(counter("held"), 0);
    ck_assert_int_eq(counter("mappings"), 0);
}
END_TEST

TEST(empty_cache_keeps_live_blocks_and_mappings) {
    void *kept[8];
    start("memory:256M", "");
    make_checkerboard(kept);
    OK(pageweave_release(allocate(128 * MIB, NULL)));
    void *mapping = allocate(40 * MIB, NULL);
    stamp(mapping, 40 * MIB, 99, NULL);
    OK(pageweave_empty_cache());
    ck_assert_int_eq(counter("held"), (128 + 40) * MIB);
    check_stamp(mapping, 40 * MIB, 99, NULL);
}
END_TEST

TEST(memory_is_taken_as_needed_and_small_blocks_share_it) {
    start("", "");
    for (int i = 0; i < 1000; i++)
        allocate(4000, NULL);
    ck_assert_int_eq(counter("held"), 8 * MIB);
}
END_TEST

TEST(statistics_match_the_simulator) {
    start("", "");
    void *large = allocate(3 * MIB + 1, NULL);
    allocate(100, NULL);
    OK(pageweave_release(large));
    pageweave_device_stats stats = device_stats();
    ck_assert_int_eq(stats.held_bytes[PAGEWEAVE_ALL].current, counter("held"));
    ck_assert_int_eq(stats.requested_bytes[PAGEWEAVE_ALL].peak, 3 * MIB + 101);
    ck_assert_int_eq(stats.allocated_bytes[PAGEWEAVE_SMALL].current, 512);
    ck_assert_int_eq(stats.allocated_bytes[PAGEWEAVE_LARGE].removed, 3 * MIB + 512);
    pageweave_reset_device_stats(0, PAGEWEAVE_RESET_PEAKS | PAGEWEAVE_RESET_TOTALS);
    ck_assert_int_eq(device_stats().requested_bytes[PAGEWEAVE_ALL].peak, 100);
    ck_assert_int_eq(device_stats().blocks[PAGEWEAVE_ALL].added, 0);
}
END_TEST

TEST(exhaustion_is_explained_and_leaves_the_heap_usable) {
    static const size_t sizes[] = {65 * MIB, 300 * MIB, SIZE_MAX - 1, SIZE_MAX};
    start("memory:256M,data:sparse", "");
    void *kept = allocate(192 * MIB, NULL), *block = kept;
    for (int i = 0; i < 1000; i++) {
        ck_assert_int_eq(pageweave_allocate(&block, sizes[i % COUNT(sizes)], 0, NULL, 0),
                         PAGEWEAVE_OUT_OF_DEVICE_MEMORY);
        ck_assert_ptr_null(block);
    }
    CONTAINS(pageweave_last_error(), "CUDA out of memory. Tried to allocate");
    ck_assert_uint_gt(shortage().size, shortage().capacity);
    ck_assert_ptr_null(pageweave_malloc(GIB, 0, NULL));
    ck_assert_int_eq(counter("held"), 192 * MIB);
    allocate(64 * MIB, NULL);
}
END_TEST

TEST(device_limit_and_the_memory_fraction_cap_what_is_held) {
    void *block = NULL;
    start("memory:256M", "device_limit:128M");
    OK(pageweave_release(allocate(128 * MIB, NULL)));
    ck_assert_ptr_null(pageweave_malloc(130 * MIB, 0, NULL));
    CONTAINS(pageweave_last_error(), "device_limit");
    OK(pageweave_set_memory_fraction(0, 0.25));
    ck_assert_int_eq(pageweave_allocate(&block, 66 * MIB, 0, NULL, 0),
                     PAGEWEAVE_OUT_OF_DEVICE_MEMORY);
    ck_assert_int_eq(pageweave_set_memory_fraction(0, 1.5), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(counter("held_peak"), 128 * MIB);
}
END_TEST

TEST(headroom_is_no_reason_to_fail_and_comes_back) {
    size_t largest = 0;
    start("memory:256M", "headroom:32M");
    OK(pageweave_release(allocate(256 * MIB, NULL)));
    ck_assert_int_eq(counter("held"), 224 * MIB);
    OK(pageweave_largest_block(0, &largest));
    ck_assert_uint_eq(largest, 224 * MIB);
}
END_TEST

TEST(the_working_room_is_what_is_free_or_cached_within_the_limit) {
    size_t room = 0;
    start("memory:256M", "device_limit:128M");
    OK(pageweave_release(allocate(100 * MIB, NULL)));
    allocate(96 * MIB, NULL);
    OK(pageweave_working_room(0, &room));
    ck_assert_uint_eq(room, 32 * MIB);
    ck_assert_int_ne(pageweave_working_room(7, &room), PAGEWEAVE_OK);
}
END_TEST

TEST(under_paging_the_working_room_is_at_least_half) {
    size_t room = 0;
    start("memory:256M", "device_limit:128M,offload:all");
    allocate(96 * MIB, NULL);
    OK(pageweave_working_room(0, &room));
    ck_assert_uint_eq(room, 64 * MIB);
}
END_TEST

TEST(three_quarters_can_be_freed_and_seven_eighths_then_allocated) {
    void *blocks[96];
    start("memory:1G,data:sparse", "");
    for (int i = 0; i < 96; i++)
        blocks[i] = allocate(8 * MIB, NULL);
    for (int i = 0; i < 96; i++)
        OK(pageweave_release(blocks[i]));
    ck_assert_ptr_nonnull(allocate(896 * MIB, NULL));
}
END_TEST

TEST(the_plain_functions_need_no_set_up_and_keep_the_context) {
    CUcontext context = NULL;
    ck_assert_ptr_null(pageweave_malloc(0, 0, NULL));
    void *block = pageweave_malloc(MIB, 0, NULL);
    ck_assert_ptr_nonnull(block);
    pageweave_free(block, MIB, 0, NULL);
    pageweave_free(NULL, 0, 0, NULL);
    DRIVER(cuCtxGetCurrent(&context));
    ck_assert_ptr_null(context);
}
END_TEST

TEST_LOOP(a_free_leaves_the_wait_for_headroom_to_the_next_request, 2) {
    start("memory:256M,data:sparse", _i ? "headroom:32M,vmm:off" : "headroom:32M");
    void *block = allocate(256 * MIB, NULL);
    stamp(block, 256 * MIB, 0, NULL);
    int64_t waits = counter("host_waits");
    OK(pageweave_release(block));
    ck_assert_int_eq(counter("host_waits") + counter("cuMemFree_v2"), waits);
    ck_assert_int_eq(counter("held"), 256 * MIB);
    stamp(allocate(100, NULL), 100, 0, NULL);
    ck_assert(_i || counter("held") == 224 * MIB);
}
END_TEST

TEST(peaks_and_totals_are_reset_apart) {
    start("", "");
    ck_assert_int_eq(device_stats().page_size, 0);
    OK(pageweave_release(allocate(100, NULL)));
    pageweave_reset_device_stats(0, PAGEWEAVE_RESET_PEAKS);
    pageweave_device_stats stats = device_stats();
    ck_assert(!stats.blocks[PAGEWEAVE_ALL].peak && stats.blocks[PAGEWEAVE_ALL].added == 1);
    ck_assert_int_eq(stats.map_calls, 1);
    OK(pageweave_release(allocate(100, NULL)));
    pageweave_reset_device_stats(0, PAGEWEAVE_RESET_TOTALS);
    stats = device_stats();
    ck_assert(stats.blocks[PAGEWEAVE_ALL].peak == 1 && !stats.blocks[PAGEWEAVE_ALL].added);
    ck_assert_int_eq(stats.map_calls, 0);
}
END_TEST

TEST(another_allocator_is_given_what_the_limit_leaves) {
    double fraction = 0;
    start("memory:64M", "");
    allocate(16 * MIB, NULL);
    OK(pageweave_divide_limit(0, 0, &fraction));
    ck_assert_double_eq(fraction, 1);
    OK(pageweave_set_memory_fraction(0, 0.5));
    OK(pageweave_divide_limit(0, 0, &fraction));
    ck_assert_uint_eq((size_t)(fraction * 64 * MIB), 16 * MIB);
    ck_assert_int_eq(pageweave_divide_limit(1, 0, &fraction), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_set_memory_fraction(0, -0.5), PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST

TEST_LOOP(extents_add_up_with_a_stitched_block_of_any_length, 2) {
    void *kept[8];
    pageweave_extent extents[32];
    start("memory:256M", "headroom:0");
    make_checkerboard(kept);
    allocate((127 + _i) * MIB, NULL);
    size_t count = pageweave_list_extents(0, extents, COUNT(extents)), bytes = 0;
    ck_assert_uint_eq(count, 10 - _i);
    while (count--)
        bytes += extents[count].size;
    ck_assert_uint_eq(bytes, 256 * MIB);
}
END_TEST

TEST(a_card_too_full_for_the_probe_is_probed_again_later) {
    start("memory:64M,others:63M", "");
    said();
    ck_assert_ptr_null(pageweave_malloc(100, 0, NULL));
    CONTAINS(pageweave_last_error(), "out of memory");
    simgpu_configure("others:0");
    allocate(100, NULL);
    ck_assert(device_stats().stitching);
    ck_assert_str_eq(said(), "");
}
END_TEST

TEST(a_small_block_takes_a_hole_too_small_for_a_slab) {
    start("memory:4M", "headroom:0");
    char *large = allocate(3 * MIB, NULL);
    ck_assert_ptr_eq(allocate(100, NULL), large + 3 * MIB);
}
END_TEST

TEST(a_driver_that_keeps_its_pages_is_reported_once) {
    start("memory:64M", "");
    said();
    OK(pageweave_release(allocate(4 * MIB, NULL)));
    simgpu_fail("cuMemUnmap", 1, true, CUDA_ERROR_NOT_READY);
    OK(pageweave_empty_cache());
    OK(pageweave_empty_cache());
    CONTAINS(said(), "would not take back");
    ck_assert_ptr_eq(strchr(said(), '\n'), strrchr(said(), '\n'));
}
END_TEST
