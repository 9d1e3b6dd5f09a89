#include "tests/c/storage.h"

enum { LAYERS = 8 };

static const char *const caps[] = {"", "pinned:16M", "pinned:3M", "pinned:0"};

static void forward(tensor *saved, pageweave_manager *manager, size_t size, CUstream stream) {
    for (size_t i = 0; i < LAYERS; i++) {
        OK(save(&saved[i], manager, size, PAGEWEAVE_MOVE_NOW, stream));
    }
}

static void backward(tensor *saved, CUstream stream) {
    for (size_t i = LAYERS; i--;) {
        OK(acquire(&saved[i], stream));
        discard(&saved[i]);
    }
}

static int64_t held_on_host(void) {
    return host_stats().pinned_bytes.peak + host_stats().pageable_bytes.peak;
}

TEST_LOOP(data_comes_back_whole_under_any_cap, 2 * COUNT(caps)) {
    tensor saved[LAYERS] = {0};
    uint64_t seed = 1;
    start(caps[_i / 2], "");
    simgpu_configure(_i % 2 ? "schedule:random" : "");
    said();
    CUstream stream = new_stream();
    pageweave_manager *manager = new_manager();
    int64_t moved = 0;
    for (int step = 0; step < 5; step++) {
        size_t size = step == 2 ? 10 * MIB : 8 * (1 + draw(&seed, MIB));
        forward(saved, manager, size, stream);
        ck_assert_int_eq(device_stats().blocks[PAGEWEAVE_ALL].current, 0);
        backward(saved, stream);
        moved += LAYERS * (int64_t)size;
    }
    pageweave_offload_stats stats = offload_stats();
    ck_assert_int_eq(stats.bytes_to_host, moved);
    ck_assert_int_eq(stats.bytes_to_device, moved);
    ck_assert_int_eq(stats.late_fetches, 5);
    ck_assert_int_eq(stats.staged_bytes > 0, _i >= 2);
    ck_assert_int_eq(device_stats().blocks[PAGEWEAVE_ALL].peak, 2);
    ck_assert_int_le(held_on_host(), LAYERS * 10 * MIB * 105 / 100 + stats.ring_bytes);
}
END_TEST

TEST_LOOP(with_a_ring_no_copy_touches_pageable_memory, 2) {
    tensor saved[LAYERS] = {0};
    start(caps[_i], "");
    pageweave_manager *manager = new_manager();
    OK(pageweave_release(allocate(100, NULL)));
    int64_t waits = counter("host_waits"), pageable = counter("pageable_copies");
    forward(saved, manager, 4 * MIB, NULL);
    backward(saved, NULL);
    ck_assert_int_eq(counter("pageable_copies"), pageable);
    /* With everything pinned, no thread waits for the card at all. */
    ck_assert_int_eq(counter("host_waits") > waits, _i);
}
END_TEST

TEST(the_ring_is_pinned_before_the_pool_uses_up_the_cap) {
    start("pinned:64M", "");
    said();
    for (int i = 0; i < 100; i++)
        allocate_host(MIB);
    new_manager();
    ck_assert_int_eq(offload_stats().ring_bytes, 8 * MIB);
}
END_TEST

TEST(past_host_limit_data_stays_on_the_card) {
    tensor saved[LAYERS] = {0};
    start("", "host_limit:23M,pinned_limit:8M");
    said();
    pageweave_manager *manager = new_manager();
    forward(saved, manager, 4 * MIB, NULL);
    ck_assert_int_eq(device_stats().blocks[PAGEWEAVE_ALL].current, LAYERS - 5);
    backward(saved, NULL);
    pageweave_offload_stats stats = offload_stats();
    ck_assert_int_le(stats.pinned_bytes.peak + stats.pageable_bytes.peak + stats.ring_bytes,
                     23 * MIB);
    CONTAINS(said(), "host_limit (23.00 MiB)");
    ck_assert_ptr_eq(strchr(said(), '\n'), strrchr(said(), '\n'));
}
END_TEST

TEST_LOOP(host_memory_goes_back_on_request, COUNT(caps)) {
    tensor saved[LAYERS] = {0};
    start(caps[_i], "");
    said();
    pageweave_manager *manager = new_manager();
    for (int round = 0; round < 2; round++) {
        forward(saved, manager, 4 * MIB, NULL);
        OK(pageweave_host_empty_cache());
        backward(saved, NULL);
        OK(pageweave_host_empty_cache());
        ck_assert_int_le(counter("pinned"), offload_stats().ring_bytes + 64 * KIB);
        ck_assert_int_eq(host_stats().pageable_bytes.current, 0);
    }
}
END_TEST

TEST(only_idle_data_leaves_and_little_is_in_flight) {
    tensor saved[40] = {0};
    start("pinned:16M", "");
    pageweave_manager *manager = new_manager();
    for (int i = 0; i < COUNT(saved); i++) {
        OK(make(&saved[i], manager, MIB, NULL));
        OK(save_again(&saved[i], (pageweave_save){.urgency = PAGEWEAVE_MOVE_WHEN_IDLE}, NULL));
        if (i != 3)
            drop(&saved[i]);
    }
    OK(pageweave_manager_flush(manager, NULL));
    ck_assert_ptr_nonnull(saved[3].owners);
    for (int i = COUNT(saved); i--;) {
        OK(acquire(&saved[i], NULL));
        discard(&saved[i]);
    }
    ck_assert_int_eq(offload_stats().bytes_to_host, 39 * MIB);
    ck_assert_int_le(device_stats().blocks[PAGEWEAVE_ALL].peak, 10);
    ck_assert_int_le(offload_stats().late_fetches, 1);
}
END_TEST

TEST(a_wrong_guess_does_not_end_prefetching) {
    tensor saved[3][LAYERS] = {0};
    start("", "");
    pageweave_manager *manager = new_manager();
    forward(saved[0], manager, MIB, NULL);
    forward(saved[1], manager, MIB, NULL);
    backward(saved[1], NULL);
    forward(saved[2], manager, MIB, NULL);
    backward(saved[2], NULL);
    backward(saved[0], NULL);
    ck_assert_int_le(offload_stats().late_fetches, 3);
}
END_TEST

TEST_LOOP(data_can_be_discarded_in_flight, COUNT(caps)) {
    tensor saved[2] = {0};
    start(caps[_i], "");
    said();
    pageweave_manager *manager = new_manager();
    for (int round = 0; round < 10; round++) {
        OK(save(&saved[0], manager, 6 * MIB, PAGEWEAVE_MOVE_NOW, NULL));
        OK(make(&saved[1], manager, 6 * MIB, NULL));
        drop(&saved[1]);
        OK(save_again(&saved[1], (pageweave_save){.urgency = PAGEWEAVE_MOVE_WHEN_IDLE}, NULL));
        if (round % 2)
            OK(acquire(&saved[1], NULL));
        discard(&saved[1]);
        discard(&saved[0]);
    }
    ck_assert_int_eq(offload_stats().stored_bytes.current, 0);
    ck_assert_int_eq(offload_stats().stored_bytes.peak, 12 * MIB);
}
END_TEST

TEST(pinning_that_works_again_replaces_pageable_memory) {
    tensor saved[LAYERS] = {0};
    start("pinned:0", "");
    said();
    pageweave_manager *manager = new_manager();
    int64_t staged = 0;
    for (int step = 0; step < 40; step++) {
        staged = offload_stats().staged_bytes;
        forward(saved, manager, MIB, NULL);
        backward(saved, NULL);
        simgpu_configure("pinned:1G");
    }
    ck_assert_int_eq(offload_stats().staged_bytes, staged);
    ck_assert_int_eq(host_stats().pageable_bytes.current, 0);
}
END_TEST

/* Bytes a second in each direction that is used, by the cost model. */
static double transfer_rate(bool out, bool in) {
    enum { SIZE = 512 << 20 };
    pageweave_manager *manager = new_manager();
    CUstream writer = new_stream(), reader = new_stream();
    pageweave_host_copy *stored = NULL;
    tensor leaving = {.size = SIZE};
    void *arriving = allocate(SIZE, reader);
    leaving.owners = storage_owner.allocate(SIZE, 0, writer, PAGEWEAVE_PERMANENT_STREAM);
    OK(pageweave_buffer_open(&leaving.buffer, manager, SIZE, &leaving));
    /* The host memory is there beforehand. */
    pageweave_host_copy *spare = NULL;
    OK(pageweave_write_back(&spare, arriving, SIZE, 0, reader));
    OK(pageweave_write_back(&stored, arriving, SIZE, 0, reader));
    pageweave_discard(spare);
    DRIVER(cuCtxSynchronize());

    int64_t began = counter("nanoseconds");
    if (out)
        OK(save_again(&leaving, (pageweave_save){.urgency = PAGEWEAVE_MOVE_WHEN_IDLE}, writer));
    if (in)
        OK(pageweave_restore(stored, arriving, reader));
    OK(pageweave_manager_flush(manager, writer));
    DRIVER(cuCtxSynchronize());
    double seconds = (double)(counter("nanoseconds") - began) / 1e9;
    pageweave_discard(stored);
    discard(&leaving);
    return SIZE / seconds;
}

/* The link carries 55 GB/s and one thread's memcpy 10. What the workers reach together depends on
 * how evenly the host runs them. */
TEST_LOOP(each_direction_keeps_its_rate_while_the_other_is_busy, 2) {
    start("card:h100,context:0,data:sparse,schedule:clock", _i ? "pinned_limit:64M" : "");
    for (int ways = 1; ways <= 3; ways++)
        ck_assert_double_gt(transfer_rate(ways & 1, ways & 2), _i ? 30e9 : 54e9);
}
END_TEST

TEST_LOOP(a_host_copy_needs_no_manager, COUNT(caps)) {
    pageweave_host_copy *copy = NULL;
    start(caps[_i], "host_limit:32M");
    said();
    CUstream stream = new_stream();
    void *block = allocate(40 * MIB, stream);
    stamp(block, 20 * MIB, 1, stream);
    ck_assert_int_eq(pageweave_write_back(&copy, block, 0, 0, stream), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_write_back(&copy, block, 1, 7, stream), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_write_back(&copy, block, 40 * MIB, 0, stream),
                     PAGEWEAVE_OUT_OF_HOST_MEMORY);
    pageweave_discard(copy);
    OK(pageweave_write_back(&copy, block, 20 * MIB, 0, stream));
    for (int again = 0; again < 2; again++) {
        stamp(block, 20 * MIB, 2, stream);
        OK(pageweave_restore(copy, block, stream));
        check_stamp(block, 20 * MIB, 1, stream);
    }
    pageweave_discard(copy);
    ck_assert_int_eq(offload_stats().stored_bytes.current, 0);
}
END_TEST
