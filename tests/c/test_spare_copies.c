/* How much RAM paging takes, and when it gives that back. */
#include <sys/wait.h>
#include <unistd.h>

#include "tests/c/fake_machine.h"
#include "tests/c/paged.h"
#include "tests/c/storage.h"

enum { BUFFERS = 40 };
#define SIZE (2 * MIB)

static size_t reserved(void) {
    pageweave_offload_stats stats = offload_stats();
    return (size_t)(stats.pinned_bytes.current + stats.pageable_bytes.current);
}

static size_t evicted(void) {
    size_t bytes = 0;
    for (const paged *each = pageds; each < pageds + MOST_PAGED; each++)
        bytes += each->words ? 0 : each->size;
    return bytes;
}

static bool has_no_spare_copies(void) { return reserved() <= evicted() + SIZE; }

/* 31 of the buffers fit. */
static void start_with_a_copy_of_each(const char *options) {
    start_paging("memory:64M", options);
    make_many(BUFFERS, SIZE);
    squeeze();
    cycle(BUFFERS, READS);
    ck_assert_uint_ge(reserved(), BUFFERS * SIZE);
}

static traffic there_and_back(void) {
    pageweave_offload_stats before = offload_stats();
    for (size_t i = 0; i < 2 * (size_t)BUFFERS; i++) {
        OK(use_paged(&pageds[i < BUFFERS ? i : 2 * BUFFERS - 1 - i], 7 + i / BUFFERS, NULL, READS));
        idle(SPACING);
    }
    return traffic_since(before);
}

static const char *const memories[] = {"", "pinned_limit:0", "pinned_limit:40M"};

TEST_LOOP(a_job_keeps_copies_of_little_more_than_it_fetches, COUNT(memories)) {
    start_with_a_copy_of_each(memories[_i]);
    for (int step = 0; step < 8; step++) {
        traffic moved = there_and_back();
        if (step < 4)
            continue;
        ck_assert_int_le(reserved(), moved.in + moved.in / 7);
        ck_assert_int_eq(moved.out, 0);
    }
    OK(pageweave_validate());
}
END_TEST

TEST(a_cycle_settles_on_one_set_of_victims) {
    start_with_a_copy_of_each("");
    for (int step = 0; step < 30; step++)
        ck_assert_int_eq(cycle(BUFFERS, READS).out, 0);
    ck_assert_uint_le(reserved(), BUFFERS * SIZE * 3 / 5);
}
END_TEST

TEST(a_job_that_comes_to_fit_keeps_no_copies) {
    start_with_a_copy_of_each("");
    for (size_t i = 20; i < BUFFERS; i++)
        discard_paged(&pageds[i]);
    for (int step = 0; step < 16; step++)
        cycle(20, READS);
    ck_assert_int_eq(offload_stats().stored_bytes.current, 0);
}
END_TEST

/* As when a job evaluates now and then, and needs the whole GPU for that. */
TEST(a_copy_that_was_missed_is_kept_for_longer) {
    start_with_a_copy_of_each("");
    int64_t written[3];
    for (int round = 0; round < 3; round++) {
        pageweave_offload_stats before = offload_stats();
        for (int step = 0; step < 6; step++)
            there_and_back();
        squeeze();
        written[round] = traffic_since(before).out;
    }
    ck_assert_int_ge(written[0], 16 * SIZE);
    ck_assert_int_le(written[1] + written[2], written[0] / 4);
}
END_TEST

TEST_LOOP(emptying_the_cache_leaves_only_what_is_evicted, 2 * COUNT(memories)) {
    start_with_a_copy_of_each(memories[_i / 2]);
    OK(_i % 2 ? pageweave_host_empty_cache() : pageweave_offload_empty_cache());
    ck_assert(has_no_spare_copies());
    ck_assert_int_le(counter("pinned"), reserved() + offload_stats().ring_bytes + 64 * KIB);
    ck_assert_int_gt(offload_stats().dropped_bytes, 0);
    cycle(BUFFERS, READS);
}
END_TEST

TEST_LOOP(survivors_in_every_slab_are_moved_together, COUNT(memories)) {
    start_paging("memory:8M,schedule:late", memories[_i]);
    make_many(MOST_PAGED, 300 * KIB + 8);
    squeeze();
    for (size_t i = 0; i < MOST_PAGED; i++)
        if (i % 4)
            discard_paged(&pageds[i]);
    OK(pageweave_offload_empty_cache());
    ck_assert_uint_le(reserved(), evicted() + MIB);
    OK(pageweave_validate());
    for (size_t i = 0; i < MOST_PAGED; i += 4)
        OK(use_paged(&pageds[i], 1, NULL, READS));
}
END_TEST

TEST(a_copy_is_moved_only_once_its_write_back_has_ended) {
    start_paging("memory:4M,schedule:late", "");
    make_many(MOST_PAGED, 300 * KIB);
    for (size_t i = 0; i < MOST_PAGED; i++)
        if (i % 4)
            discard_paged(&pageds[i]);
    size_t before = reserved();
    OK(pageweave_offload_empty_cache());
    ck_assert_uint_lt(reserved(), before / 2);
    for (size_t i = 0; i < MOST_PAGED; i += 4)
        OK(use_paged(&pageds[i], 1, NULL, READS));
}
END_TEST

static void empty_the_cache_at_each_step(void) {
    start_with_a_copy_of_each("");
    for (int step = 0; step < 8; step++) {
        int64_t pins = counter("cuMemHostAlloc");
        cycle(BUFFERS, PAGEWEAVE_WRITES);
        OK(pageweave_offload_empty_cache());
        ck_assert(step < 5 || counter("cuMemHostAlloc") == pins);
    }
    squeeze();
    cycle(BUFFERS, READS);
    OK(pageweave_offload_empty_cache());
    ck_assert(!has_no_spare_copies());
}

TEST(a_loop_that_empties_the_cache_keeps_its_memory_until_it_pauses) {
    empty_the_cache_at_each_step();
    ck_assert(eventually(has_no_spare_copies));
}
END_TEST

TEST(calls_that_are_far_apart_are_no_loop) {
    start_paging("memory:4M", "");
    make_many(6, MIB);
    for (int call = 0; call < 4; call++) {
        for (int step = 0; step < 200; step++)
            cycle(6, READS);
        squeeze();
        cycle(6, READS);
        int64_t dropped = offload_stats().dropped_bytes;
        OK(pageweave_offload_empty_cache());
        ck_assert_int_gt(offload_stats().dropped_bytes, dropped);
    }
}
END_TEST

TEST(a_model_that_is_dropped_after_such_a_loop_is_given_back_at_once) {
    empty_the_cache_at_each_step();
    for (size_t i = 0; i < BUFFERS; i++)
        discard_paged(&pageds[i]);
    OK(pageweave_offload_empty_cache());
    ck_assert_uint_eq(reserved(), 0);
}
END_TEST

TEST_LOOP(an_idle_job_gives_back_when_the_machine_or_its_cgroup_runs_short, 2) {
    start_with_a_copy_of_each("");
    if (_i) {
        set_machine_file("/sys/fs/cgroup/job/memory.max", "8000000000\n");
        set_machine_file("/sys/fs/cgroup/job/memory.current", "7900000000\n");
        set_machine_file("/proc/self/cgroup", "0::/job\n");
    } else {
        set_machine_ram(32 * GIB, GIB);
    }
    ck_assert(eventually(has_no_spare_copies));
    /* It goes on without taking them again. */
    for (int step = 0; step < 3; step++) {
        there_and_back();
        ck_assert_uint_le(reserved(), BUFFERS * SIZE / 2);
    }
    OK(pageweave_validate());
}
END_TEST

static bool has_shrunk(void) { return reserved() < BUFFERS * SIZE; }

TEST(a_small_shortage_costs_only_some_copies) {
    start_with_a_copy_of_each("");
    set_machine_ram(32 * GIB, 4 * GIB - 8 * MIB);
    ck_assert(eventually(has_shrunk));
    ck_assert_uint_ge(reserved(), BUFFERS * SIZE - 16 * MIB);
}
END_TEST

/* The host has room for two. An operator needs two at once, and one of those is on the GPU. */
TEST(a_spare_copy_gives_way_before_a_request_fails) {
    start_paging("memory:10M,pinned:0", "host_limit:8M");
    make_many(3, 4 * MIB);
    for (size_t i = 0; i < 12; i++) {
        paged *held = &pageds[i % 3];
        OK(pageweave_buffer_access(held->buffer, 1, NULL, PAGEWEAVE_PERMANENT_STREAM));
        OK(use_paged(&pageds[(i + 1 + i / 6) % 3], 2, NULL, READS));
        pageweave_buffer_leave(held->buffer);
    }
}
END_TEST
