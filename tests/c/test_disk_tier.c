/* Paging and offload beyond host_limit. test_disk_file.c tests the file itself. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "tests/c/disk_faults.h"
#include "tests/c/fake_machine.h"
#include "tests/c/paged.h"
#include "tests/c/storage.h"

/* It is no multiple of a block. */
#define SIZE (MIB - 8 * KIB + 8)

static void start_with_disk(const char *card, const char *options) {
    char all[256];
    enter_scratch_folder();
    snprintf(all, sizeof all, "disk:.,%s", options);
    start_paging(card, all);
}

static int64_t on_disk(void) { return offload_stats().disk_bytes.current; }

static const char *const hosts[] = {"host_limit:8M", "host_limit:8M,pinned_limit:0", "host_limit:0",
                                    "host_limit:2M"};

TEST_LOOP(data_that_does_not_change_is_written_once, COUNT(hosts)) {
    start_with_disk("memory:12M", hosts[_i]);
    make_many(40, SIZE);
    for (int step = 0; step < 5; step++)
        cycle(40, READS);
    pageweave_offload_stats stats = offload_stats();
    ck_assert_int_ge(on_disk(), 20 * SIZE);
    ck_assert_int_le(stats.bytes_to_disk, on_disk() + on_disk() / 64);
    ck_assert_int_gt(stats.bytes_from_disk, 4 * on_disk() / 2);
    ck_assert_int_le(stats.pinned_bytes.peak + stats.pageable_bytes.peak, stats.host_limit);
    OK(pageweave_validate());
    for (size_t i = 0; i < 40; i++)
        discard_paged(&pageds[i]);
    OK(pageweave_offload_empty_cache());
    ck_assert_int_eq(on_disk() + counter("disk_reserved"), 0);
}
END_TEST

TEST_LOOP(data_that_changes_may_lie_there_too, COUNT(hosts)) {
    start_with_disk("memory:12M,schedule:random", hosts[_i]);
    make_many(24, SIZE);
    for (int step = 0; step < 3; step++)
        cycle(24, PAGEWEAVE_WRITES);
    ck_assert_int_gt(offload_stats().bytes_to_disk, 2 * on_disk());
    OK(pageweave_validate());
}
END_TEST

TEST(nothing_goes_there_while_ram_has_room) {
    start_with_disk("memory:12M", "");
    make_many(24, SIZE);
    for (int step = 0; step < 3; step++)
        cycle(24, step ? READS : PAGEWEAVE_WRITES);
    ck_assert_int_eq(offload_stats().bytes_to_disk, 0);
}
END_TEST

/* The first eight stand for an optimizer's state. */
TEST(data_that_changes_gets_the_ram) {
    start_with_disk("memory:12M", "host_limit:16M");
    for (size_t i = 48; i-- > 0;)
        OK(make_paged(&pageds[i], SIZE, NULL));
    for (int step = 0; step < 8; step++) {
        int64_t before = offload_stats().bytes_to_disk;
        for (size_t i = 0; i < 48; i++) {
            OK(use_paged(&pageds[i], 7, NULL, i % 6 ? READS : PAGEWEAVE_WRITES));
            idle(SPACING);
        }
        ck_assert(step < 4 || offload_stats().bytes_to_disk == before);
    }
    ck_assert_int_gt(offload_stats().bytes_to_host, 80 * SIZE);
}
END_TEST

TEST(ram_keeps_an_even_sample_of_what_is_loaded) {
    start_with_disk("memory:4M,pinned:0", "host_limit:16M");
    make_many(MOST_PAGED, SIZE);
    size_t in_ram[2] = {0};
    for (size_t i = 0; i < 60; i++) {
        int64_t before = offload_stats().bytes_from_disk;
        OK(pageweave_buffer_access(pageds[i].buffer, 1, NULL, PAGEWEAVE_PERMANENT_STREAM));
        touch_paged(&pageds[i], false, NULL);
        in_ram[i / 30] += offload_stats().bytes_from_disk == before;
        discard_paged(&pageds[i]);
    }
    ck_assert_uint_ge(pw_min(in_ram[0], in_ram[1]), 4);
}
END_TEST

TEST(a_model_that_is_not_used_gives_its_ram_to_one_that_is) {
    start_with_disk("memory:8M", "host_limit:32M");
    for (size_t i = MOST_PAGED; i-- > 0;)
        OK(make_paged(&pageds[i], SIZE, NULL));
    for (int step = 0; step < 6; step++) {
        int64_t before = offload_stats().bytes_from_disk;
        cycle(16, PAGEWEAVE_WRITES);
        ck_assert(step < 5 || offload_stats().bytes_from_disk == before);
    }
}
END_TEST

TEST(a_frozen_model_gets_the_ram_of_one_that_was_used_before_it) {
    start_with_disk("memory:8M", "host_limit:32M");
    make_many(MOST_PAGED, SIZE);
    cycle(MOST_PAGED, READS);
    for (int step = 0; step < 40; step++)
        cycle(16, READS);
    int64_t read = offload_stats().bytes_from_disk;
    cycle(16, READS);
    ck_assert_int_eq(offload_stats().bytes_from_disk, read);
}
END_TEST

TEST(a_job_whose_excess_fits_in_ram_never_touches_the_disk) {
    start_with_disk("memory:20M", "host_limit:32M");
    make_many(36, SIZE);
    for (int step = 0; step < 6; step++)
        cycle(36, READS);
    ck_assert_int_eq(offload_stats().bytes_to_disk, 0);
}
END_TEST

TEST(copies_return_to_ram_once_it_has_room) {
    start_with_disk("memory:8M", "host_limit:32M");
    make_many(MOST_PAGED, SIZE);
    squeeze();
    for (size_t i = 20; i < MOST_PAGED; i++)
        discard_paged(&pageds[i]);
    int64_t written = offload_stats().bytes_to_disk;
    ck_assert_int_gt(on_disk(), 0);
    for (int step = 0; step < 12; step++)
        cycle(20, READS);
    int64_t read = offload_stats().bytes_from_disk;
    cycle(20, READS);
    ck_assert_int_eq(offload_stats().bytes_from_disk, read);
    ck_assert_int_eq(offload_stats().bytes_to_disk, written);
}
END_TEST

static bool has_left_ram(void) {
    pageweave_offload_stats stats = offload_stats();
    return !stats.pinned_bytes.current && !stats.pageable_bytes.current;
}

TEST(a_machine_that_runs_short_gets_all_of_the_ram_back) {
    start_with_disk("memory:8M", "");
    make_many(20, SIZE);
    squeeze();
    set_machine_ram(32 * GIB, GIB);
    ck_assert(eventually(has_left_ram));
    cycle(20, PAGEWEAVE_WRITES);
    ck_assert(has_left_ram());
}
END_TEST

TEST(overflow_takes_the_ram_of_copies_that_can_be_demoted) {
    start_with_disk("memory:8M", "host_limit:32M,overflow:auto");
    make_many(30, SIZE);
    OK(pageweave_release(allocate(20 * MIB, NULL)));
    cycle(30, READS);
}
END_TEST

TEST_LOOP(rows_are_read_from_the_disk_and_written_whole, 2) {
    const size_t offsets[] = {5 * MIB + 512, 63 * KIB, 3 * MIB};
    pageweave_rows rows = {offsets, COUNT(offsets), _i ? 2 * KIB : 128 * KIB};
    start_with_disk("memory:16M", "host_limit:2M");
    OK(make_paged(pageds, 8 * MIB, NULL));
    squeeze();
    for (int side_by_side = 0; side_by_side < 2; side_by_side++) {
        OK(use_rows(pageds, rows, NULL, side_by_side ? PAGEWEAVE_SIDE_BY_SIDE : 0));
        ck_assert_ptr_null(pageds->words);
    }
    ck_assert_int_le(offload_stats().bytes_from_disk, 2 * MIB);

    pageweave_window *window = NULL;
    ck_assert_int_eq(pageweave_window_open(&window, &(void *){NULL}, pageds->buffer, 0, 8 * MIB,
                                           rows, NULL, PAGEWEAVE_WRITES),
                     PAGEWEAVE_INVALID_ARGUMENT);
    OK(use_rows(pageds, rows, NULL, PAGEWEAVE_WRITES));
    ck_assert_int_eq(last_extent, PAGEWEAVE_WHOLE);
    squeeze();
    OK(use_paged(pageds, 1, NULL, READS));
}
END_TEST

/* As a static KV cache is, which is never fetched whole. */
TEST(a_copy_whose_rows_are_written_is_not_demoted) {
    start_with_disk("memory:24M", "host_limit:32M");
    paged *cache = &pageds[MOST_PAGED - 1];
    OK(make_paged(cache, 16 * MIB, NULL));
    squeeze();
    make_many(30, SIZE);
    for (size_t step = 0; step < 12; step++) {
        OK(use_rows(cache, (pageweave_rows){&(size_t){step * KIB}, 1, KIB}, NULL,
                    PAGEWEAVE_WRITES));
        ck_assert_int_eq(last_extent, PAGEWEAVE_BY_ROWS);
        cycle(30, READS);
        for (size_t i = 30; step == 8 && i < 50; i++)
            OK(make_paged(&pageds[i], SIZE, NULL));
    }
    ck_assert_int_gt(on_disk(), 0);
}
END_TEST

TEST(saved_tensors_and_plain_copies_go_there_too) {
    enter_scratch_folder();
    start("memory:16M", "disk:.,host_limit:0");
    pageweave_manager *manager = new_manager();
    tensor saved = {0};
    OK(make(&saved, manager, SIZE, NULL));
    OK(save_again(&saved, (pageweave_save){.urgency = PAGEWEAVE_MOVE_WHEN_IDLE}, NULL));
    drop(&saved);
    OK(pageweave_manager_flush(manager, NULL));
    void *block = allocate(2 * MIB, NULL);
    pageweave_host_copy *copy = NULL;
    stamp(block, 2 * MIB, 1, NULL);
    OK(pageweave_write_back(&copy, block, 2 * MIB, 0, NULL));
    ck_assert_int_eq(on_disk(), SIZE + 2 * MIB);
    stamp(block, 2 * MIB, 2, NULL);
    OK(pageweave_restore(copy, block, NULL));
    check_stamp(block, 2 * MIB, 1, NULL);
    OK(acquire(&saved, NULL));
    discard(&saved);
    pageweave_discard(copy);
}
END_TEST

TEST_LOOP(a_disk_with_no_room_ends_in_an_error_and_loses_nothing, 2) {
    start_with_disk("memory:8M", _i ? "host_limit:8M,disk_limit:8M" : "host_limit:8M");
    fail_disk(DISK_FULL_AT_RESERVATION, !_i, true);
    size_t made = 0;
    while (make_paged(&pageds[made], SIZE, NULL) == PAGEWEAVE_OK)
        made++;
    ck_assert(shortage().host_was_full);
    CONTAINS(said(), _i ? "disk_limit" : disk_fault_words(DISK_FULL_AT_RESERVATION));
    ck_assert_uint_ge(made, _i ? 19 : 11);
    while (made--) {
        OK(use_paged(&pageds[made], 1, NULL, READS));
        discard_paged(&pageds[made]);
    }
}
END_TEST

static atomic_bool is_over;

static void *keep_reclaiming(void *unused) {
    for (unsigned i = 0; !is_over; i++) {
        set_machine_ram(32 * GIB, i / 64 % 2 ? GIB : 16 * GIB);
        OK(pageweave_host_empty_cache());
    }
    return unused;
}

TEST_LOOP(another_thread_may_take_the_ram_back_at_any_time, 4) {
    const size_t offsets[] = {0, 256 * KIB};
    uint64_t seed = (uint64_t)_i;
    pthread_t thread;
    if (_i % 2)
        start_with_disk("memory:12M,schedule:random", "host_limit:12M,pinned_limit:8M");
    else
        start_paging("memory:12M,schedule:random", "host_limit:24M,pinned_limit:8M");
    for (size_t i = 0; i < 24; i++)
        OK(make_paged(&pageds[i], (i % 3 ? 700 : 1500) * KIB, NULL));
    ck_assert_int_eq(pthread_create(&thread, NULL, keep_reclaiming, NULL), 0);
    for (int i = 0; i < 400; i++) {
        size_t index = draw(&seed, 24);
        unsigned flags = draw(&seed, 4) ? READS : PAGEWEAVE_WRITES;
        OK(index % 3
               ? use_paged(&pageds[index], 1, NULL, flags)
               : use_rows(&pageds[index], (pageweave_rows){offsets, 2, 64 * KIB}, NULL, flags));
    }
    is_over = true;
    pthread_join(thread, NULL);
    ck_assert_int_gt(offload_stats().dropped_bytes, 0);
    OK(pageweave_validate());
}
END_TEST
