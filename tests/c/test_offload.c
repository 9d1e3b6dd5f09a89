#include "tests/c/keeper.h"

enum { LAYERS = 8 };

static const char *const caps[] = {"", "pinned:16M", "pinned:3M", "pinned:0"};

static void forward(tensor *saved, pageweave_ledger *ledger, size_t size, CUstream stream) {
    for (size_t i = 0; i < LAYERS; i++) {
        OK(save(&saved[i], ledger, size, PAGEWEAVE_MOVE_NOW, stream));
        pageweave_ledger_flush(ledger);
        OK(run_errands(ledger, stream));
    }
}

static void backward(tensor *saved, pageweave_ledger *ledger, CUstream stream) {
    for (size_t i = LAYERS; i--;) {
        OK(claim(&saved[i], ledger, stream));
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
    pageweave_ledger *ledger = new_ledger();
    int64_t moved = 0;
    for (int step = 0; step < 5; step++) {
        size_t size = step == 2 ? 10 * MIB : 8 * (1 + draw(&seed, MIB));
        forward(saved, ledger, size, stream);
        ck_assert_int_eq(device_stats().blocks[PAGEWEAVE_ALL].current, 0);
        backward(saved, ledger, stream);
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
    pageweave_ledger *ledger = new_ledger();
    OK(pageweave_release(allocate(100, NULL)));
    int64_t waits = counter("host_waits"), pageable = counter("pageable_copies");
    forward(saved, ledger, 4 * MIB, NULL);
    backward(saved, ledger, NULL);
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
    new_ledger();
    ck_assert_int_eq(offload_stats().ring_bytes, 8 * MIB);
}
END_TEST

TEST(past_host_limit_data_stays_on_the_card) {
    tensor saved[LAYERS] = {0};
    start("", "host_limit:23M,pinned_limit:8M");
    said();
    pageweave_ledger *ledger = new_ledger();
    forward(saved, ledger, 4 * MIB, NULL);
    ck_assert_int_eq(device_stats().blocks[PAGEWEAVE_ALL].current, LAYERS - 5);
    backward(saved, ledger, NULL);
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
    pageweave_ledger *ledger = new_ledger();
    for (int round = 0; round < 2; round++) {
        forward(saved, ledger, 4 * MIB, NULL);
        OK(pageweave_host_empty_cache());
        backward(saved, ledger, NULL);
        OK(pageweave_host_empty_cache());
        ck_assert_int_le(counter("pinned"), offload_stats().ring_bytes + 64 * KIB);
        ck_assert_int_eq(host_stats().pageable_bytes.current, 0);
    }
}
END_TEST

TEST(only_idle_data_leaves_and_little_is_in_flight) {
    tensor saved[40] = {[3].busy = true};
    start("pinned:16M", "");
    pageweave_ledger *ledger = new_ledger();
    for (int i = 0; i < COUNT(saved); i++)
        OK(save(&saved[i], ledger, MIB, PAGEWEAVE_MOVE_WHEN_IDLE, NULL));
    ck_assert_ptr_nonnull(saved[3].block);
    for (int i = COUNT(saved); i--;) {
        OK(claim(&saved[i], ledger, NULL));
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
    pageweave_ledger *ledger = new_ledger();
    forward(saved[0], ledger, MIB, NULL);
    forward(saved[1], ledger, MIB, NULL);
    backward(saved[1], ledger, NULL);
    forward(saved[2], ledger, MIB, NULL);
    backward(saved[2], ledger, NULL);
    backward(saved[0], ledger, NULL);
    ck_assert_int_le(offload_stats().late_fetches, 3);
}
END_TEST

TEST_LOOP(data_can_be_discarded_in_flight, COUNT(caps)) {
    tensor saved[2] = {0};
    start(caps[_i], "");
    said();
    pageweave_ledger *ledger = new_ledger();
    for (int round = 0; round < 10; round++) {
        OK(save(&saved[0], ledger, 6 * MIB, PAGEWEAVE_MOVE_NOW, NULL));
        pageweave_ledger_flush(ledger);
        OK(run_errands(ledger, NULL));
        OK(save(&saved[1], ledger, 6 * MIB, PAGEWEAVE_MOVE_NOW, NULL));
        if (round % 2)
            OK(claim(&saved[1], ledger, NULL));
        discard(&saved[1]);
        discard(&saved[0]);
    }
    ck_assert_int_eq(offload_stats().stored_bytes.current, 0);
    ck_assert_int_eq(offload_stats().stored_bytes.peak, 12 * MIB);
}
END_TEST

/* As when another thread sends or claims the parcel between an errand and its keeper's answer. */
TEST_LOOP(a_send_that_was_overtaken_does_nothing, 4) {
    static const struct {
        bool sent, released, claimed;
    } meanwhile[] = {{.sent = true},
                     {.sent = true, .released = true},
                     {.sent = true, .claimed = true},
                     {.claimed = true}};
    tensor saved = {.busy = true};
    start("", "");
    pageweave_ledger *ledger = new_ledger();
    OK(save(&saved, ledger, MIB, PAGEWEAVE_MOVE_WHEN_IDLE, NULL));
    if (meanwhile[_i].sent)
        OK(pageweave_parcel_send(saved.parcel, saved.block, NULL));
    if (meanwhile[_i].released)
        OK(pageweave_parcel_release(saved.parcel));
    if (meanwhile[_i].claimed)
        OK(claim(&saved, ledger, NULL));
    int64_t moved = offload_stats().bytes_to_host;
    OK(pageweave_parcel_send(saved.parcel, saved.block, NULL));
    ck_assert_int_eq(offload_stats().bytes_to_host, moved);
    OK(claim(&saved, ledger, NULL));
    discard(&saved);
}
END_TEST

TEST(calls_out_of_turn_are_refused) {
    pageweave_parcel *parcel = NULL;
    start("", "");
    pageweave_ledger *ledger = new_ledger();
    void *block = allocate(MIB, NULL);
    ck_assert_int_eq(pageweave_parcel_open(&parcel, ledger, 0, 0), PAGEWEAVE_INVALID_ARGUMENT);
    OK(pageweave_parcel_open(&parcel, ledger, MIB, 0));
    ck_assert_int_eq(pageweave_parcel_send(parcel, block, NULL), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_parcel_fetch(parcel, block, NULL), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_parcel_release(parcel), PAGEWEAVE_OUT_OF_HOST_MEMORY);
    OK(pageweave_parcel_close(parcel));
    ck_assert_int_eq(pageweave_ledger_open(&ledger, 7), PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST
