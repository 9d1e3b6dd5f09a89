/* A card that is too small, and runs that are long. */
#include <malloc.h>
#include <stdlib.h>

#include "tests/c/storage.h"

TEST(a_thousand_failures_leak_nothing) {
    start("memory:64M,data:sparse", "");
    void *kept = allocate(30 * MIB, NULL);
    stamp(kept, 30 * MIB, 1, NULL);
    int64_t before = 0;
    for (size_t i = 0; i < 1000; i++) {
        OK(pageweave_release(allocate(10 * MIB, NULL)));
        ck_assert_ptr_null(pageweave_malloc(35 * MIB + i * KIB, 0, NULL));
        int64_t now =
            counter("held") + counter("addresses") + counter("events") + counter("mappings");
        before = i ? before : now;
        ck_assert_int_eq(now, before);
    }
    ck_assert_int_eq(device_stats().failures, 1000);
    check_stamp(kept, 30 * MIB, 1, NULL);
    allocate(34 * MIB, NULL);
}
END_TEST

static void train_step(pageweave_manager *manager, int layers, size_t size) {
    static tensor saved[64];
    for (int i = 0; i < layers; i++)
        OK(save(&saved[i], manager, size, PAGEWEAVE_MOVE_WHEN_NEEDED, NULL));
    while (layers--) {
        OK(acquire(&saved[layers], NULL));
        discard(&saved[layers]);
    }
}

TEST_LOOP(only_the_excess_is_spilled_and_comes_back_early, 2) {
    start(_i ? "memory:64M,schedule:eager" : "memory:64M,pinned:4M", "headroom:4M");
    pageweave_manager *manager = new_manager();
    train_step(manager, 28, 2 * MIB);
    ck_assert_int_eq(offload_stats().bytes_to_host, 0);
    for (int step = 0; step < 4; step++) {
        int64_t before = offload_stats().bytes_to_host;
        train_step(manager, 50, 2 * MIB);
        ck_assert_int_le(offload_stats().bytes_to_host - before, 40 * MIB * 5 / 4);
    }
    ck_assert_int_le(counter("held_peak"), 60 * MIB);
    ck_assert_int_eq(offload_stats().late_fetches + device_stats().failures, 0);
}
END_TEST

TEST_LOOP(room_that_comes_back_is_used, 2) {
    static tensor saved[64];
    start("memory:256M,others:192M", "headroom:4M");
    pageweave_manager *manager = new_manager();
    for (int step = 0; step < 2; step++)
        train_step(manager, 50, 2 * MIB);
    simgpu_configure("others:0");
    /* With no backward pass, only the count of saves shows that time has passed. */
    for (int i = 0; _i && i < 300; i++) {
        OK(save(&saved[0], manager, 8, PAGEWEAVE_MOVE_WHEN_NEEDED, NULL));
        discard(&saved[0]);
    }
    int64_t moved = offload_stats().bytes_to_host;
    ck_assert_int_gt(moved, 0);
    train_step(manager, 50, 2 * MIB);
    ck_assert_int_eq(offload_stats().bytes_to_host, moved);
}
END_TEST

TEST(a_prefetch_gives_way_to_a_request) {
    static tensor saved[12];
    start("memory:16M", "headroom:0");
    pageweave_manager *manager = new_manager();
    for (int i = 0; i < COUNT(saved); i++)
        OK(save(&saved[i], manager, 2 * MIB, PAGEWEAVE_MOVE_WHEN_NEEDED, NULL));
    for (int i = COUNT(saved); i--;) {
        OK(acquire(&saved[i], NULL));
        discard(&saved[i]);
        if (i == 6)
            OK(pageweave_release(allocate(16 * MIB, NULL)));
    }
    ck_assert_int_gt(offload_stats().bytes_to_device, offload_stats().bytes_to_host);
}
END_TEST

static int cache_calls, trial;

static int free_cached(int device) { return !device && !cache_calls++; }

static int is_trial(void) { return trial; }

static const char *error_for(size_t size) {
    ck_assert_ptr_null(pageweave_malloc(size, 0, NULL));
    return pageweave_last_error();
}

TEST(overflow_is_the_last_resort_and_never_for_a_trial) {
    pageweave_binding binding = {.free_cached = free_cached, .is_trial = is_trial};
    pageweave_set_binding(&binding, sizeof binding);
    start("memory:16M", "overflow:40M,verbose");
    said();
    trial = 1;
    error_for(20 * MIB);
    ck_assert(pageweave_get_shortage(&(pageweave_shortage){0}, sizeof(pageweave_shortage)));
    ck_assert_int_eq(cache_calls, 1);
    trial = 0;
    CUstream side = new_stream();
    void *beyond = allocate(20 * MIB, side);
    stamp(beyond, 20 * MIB, 1, side);
    OK(pageweave_release(beyond));
    stamp(allocate(20 * MIB, NULL), 20 * MIB, 2, NULL);
    allocate(8 * MIB, NULL);
    ck_assert_int_eq(counter("held"), 8 * MIB);
    CONTAINS(error_for(30 * MIB), "its budget ran out");
    ck_assert_uint_eq(shortage().all_overflowed, 20 * MIB);
    ck_assert_uint_eq(shortage().overflowed, 20 * MIB);
    CONTAINS(said(), "lies in host memory");
}
END_TEST

TEST(random_large_sizes_stop_missing_while_the_card_has_room) {
    void *board[128], *blocks[4] = {0};
    uint64_t seed = 1;
    start("memory:2G,data:sparse", "page_size:2M");
    for (int i = 0; i < COUNT(board); i++)
        board[i] = allocate(6 * MIB, NULL);
    for (int i = 0; i < COUNT(board); i += 2)
        OK(pageweave_release(board[i]));
    int64_t mapped = 0;
    for (int i = 0; i < 3000; i++) {
        void **block = &blocks[draw(&seed, COUNT(blocks))];
        int64_t before = counter("cuMemMap");
        OK(pageweave_release(*block));
        *block = allocate(20 * MIB + draw(&seed, 100 * MIB), NULL);
        mapped += i >= 1000 ? counter("cuMemMap") - before : 0;
    }
    /* A block is 35 pages on average. */
    ck_assert_int_lt(mapped, 2 * 2000);
    ck_assert_int_lt(counter("held_peak"), 3 * device_stats().allocated_bytes[0].peak / 2);
}
END_TEST

TEST(the_extents_add_up_to_what_is_held) {
    pageweave_extent extents[32];
    start("memory:64M", "");
    void *blocks[] = {allocate(10 * MIB, NULL), allocate(100, NULL), allocate(10 * MIB, NULL),
                      allocate(4 * MIB, NULL)};
    OK(pageweave_release(blocks[0]));
    OK(pageweave_release(blocks[2]));
    allocate(15 * MIB, NULL);
    OK(pageweave_record_stream(blocks[3], 0, new_stream()));
    OK(pageweave_release(blocks[3]));
    size_t count = pageweave_list_extents(0, NULL, 0), bytes[3] = {0};
    ck_assert_uint_eq(pageweave_list_extents(0, extents, COUNT(extents)), count);
    while (count--)
        bytes[extents[count].state] += extents[count].size;
    ck_assert_uint_eq(bytes[PAGEWEAVE_LIVE], 15 * MIB + 512);
    ck_assert_uint_eq(bytes[PAGEWEAVE_WAITING], 4 * MIB);
    ck_assert_int_eq(bytes[0] + bytes[1] + bytes[2], counter("held"));

    char text[4096];
    size_t length = pageweave_stats_json(text, 10);
    ck_assert_uint_eq(pageweave_stats_json(text, sizeof text), length);
    CONTAINS(text, "\"stitched_blocks\":1,");
}
END_TEST

static int64_t host_memory_in_use(void) {
    return (int64_t)mallinfo2().uordblks + host_stats().pageable_bytes.peak;
}

enum { STEPS = 10000, LAYERS = 6 };

/* A layer has a few temporaries and offloads its input, and the loss needs three large blocks. */
static void step_of_length(pageweave_manager *manager, size_t tokens, void **loss) {
    tensor inputs[LAYERS] = {0};
    void *staged = allocate_host(8 * tokens);
    OK(pageweave_host_record_stream(staged, 0, NULL));
    OK(pageweave_host_release(staged));
    for (int i = 0; i < 2 * LAYERS; i++) {
        void *first = allocate(tokens * 4 * KIB, NULL), *second = allocate(tokens * 10 * KIB, NULL);
        if (i < LAYERS) {
            OK(save(&inputs[i], manager, 8 * tokens, PAGEWEAVE_MOVE_NOW, NULL));
        } else {
            OK(acquire(&inputs[2 * LAYERS - 1 - i], NULL));
            discard(&inputs[2 * LAYERS - 1 - i]);
        }
        OK(pageweave_release(first));
        if (i == LAYERS - 1) {
            void *half = allocate(tokens * 16 * KIB, NULL),
                 *full = allocate(tokens * 32 * KIB, NULL);
            OK(pageweave_release(*loss));
            *loss = allocate(4, NULL);
            OK(pageweave_release(half));
            OK(pageweave_release(allocate(tokens * 32 * KIB, NULL)));
            OK(pageweave_release(full));
        }
        OK(pageweave_release(second));
    }
    DRIVER(cuCtxSynchronize());
}

TEST(ten_thousand_steps_of_changing_lengths_stay_flat) {
    static const char *const watched[] = {"held_peak", "addresses_peak", "mappings_peak", "events",
                                          "pinned_peak"};
    int64_t early[COUNT(watched)], times[4], host = 0;
    uint64_t seed = 3;
    void *loss = NULL;
    start("memory:1G,data:sparse", "");
    pageweave_manager *manager = new_manager();
    for (int step = 1; step <= STEPS; step++) {
        step_of_length(manager, 256 + draw(&seed, 1793), &loss);
        if (step % (STEPS / 4) == 0)
            times[step / (STEPS / 4) - 1] = counter("nanoseconds");
        for (int i = 0; step == STEPS / 4 && i < COUNT(watched); i++) {
            early[i] = counter(watched[i]);
            host = host_memory_in_use();
        }
    }
    for (int i = 0; i < COUNT(watched); i++)
        ck_assert_msg(counter(watched[i]) <= early[i] * 5 / 4, "%s went from %ld to %ld",
                      watched[i], early[i], counter(watched[i]));
    ck_assert_int_le(host_memory_in_use(), host + 256 * KIB);
    /* The cost model's time, which is the same in every run. */
    ck_assert_int_le(times[3] - times[2], (times[1] - times[0]) * 21 / 20);
}
END_TEST

TEST_LOOP(overflow_is_used_before_headroom_and_headroom_before_failing, 2) {
    size_t size = _i ? 2 * MIB : 256 * KIB, free = 0, total = 0;
    start("memory:32M,data:sparse", "headroom:8M,overflow:8M");
    said();
    for (size_t given = 0; given < 32 * MIB; given += size)
        allocate(size, NULL);
    DRIVER(cuMemGetInfo(&free, &total));
    ck_assert_uint_eq(free, 8 * MIB);
    for (size_t given = 0; given < 8 * MIB; given += size)
        allocate(size, NULL);
    ck_assert_ptr_null(pageweave_malloc(size, 0, NULL));
    CONTAINS(pageweave_last_error(), "its budget ran out");
}
END_TEST

TEST(automatic_overflow_and_offload_share_the_host_limit) {
    start("memory:16M", "headroom:0,overflow:auto,host_limit:64M");
    said();
    pageweave_manager *manager = new_manager();
    train_step(manager, 28, 2 * MIB);
    ck_assert_int_ge(offload_stats().pinned_bytes.current + offload_stats().pageable_bytes.current,
                     40 * MIB);
    allocate(16 * MIB, NULL);
    OK(pageweave_release(allocate(48 * MIB, NULL)));
    ck_assert_ptr_null(pageweave_malloc(60 * MIB, 0, NULL));
    pageweave_host_copy *copy = NULL;
    void *source = allocate(12 * MIB, NULL);
    ck_assert_int_eq(pageweave_write_back(&copy, source, 12 * MIB, 0, NULL),
                     PAGEWEAVE_OUT_OF_HOST_MEMORY);
    ck_assert_int_le(host_stats().pinned_bytes.current + host_stats().pageable_bytes.current,
                     64 * MIB);
}
END_TEST

TEST(another_allocator_may_share_the_limit) {
    start("memory:256M,data:sparse", "device_limit:128M");
    double fraction = 0;
    size_t largest = 0;
    allocate(32 * MIB, NULL);
    OK(pageweave_divide_limit(0, 64 * MIB, &fraction));
    ck_assert_uint_eq((size_t)(fraction * (double)(256 * MIB)), 96 * MIB);
    OK(pageweave_largest_block(0, &largest));
    ck_assert_uint_eq(largest, 32 * MIB);
    ck_assert_ptr_null(pageweave_malloc(34 * MIB, 0, NULL));
    ck_assert_uint_eq(shortage().reserved_elsewhere, 64 * MIB);
    CONTAINS(pageweave_last_error(), "the memory fraction is 128.00 MiB");
    OK(pageweave_divide_limit(0, 0, &fraction));
    allocate(96 * MIB, NULL);
}
END_TEST
