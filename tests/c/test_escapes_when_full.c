/* Escaped addresses where the place that a buffer should go to has no room, or does not exist. */
#include <stdio.h>

#include "tests/c/paged.h"
#include "tests/c/storage.h"

TEST(an_evicted_buffer_escapes_on_the_gpu_if_the_host_has_no_room_for_pages) {
    start_paging("memory:32M", "host_limit:14M");
    OK(make_paged(&pageds[0], 10 * MIB, NULL));
    squeeze();
    OK(make_paged(&pageds[1], 16 * MIB, NULL));
    OK(escape_paged(&pageds[1], PAGEWEAVE_WIRES));
    OK(escape_paged(&pageds[0], PAGEWEAVE_ESCAPES));
    ck_assert_int_eq(device_stats().host_page_bytes.current, 0);
    OK(pageweave_validate());
}
END_TEST

TEST(a_promised_address_is_refused_while_the_gpu_and_the_host_are_both_full) {
    start_paging("memory:32M", "host_limit:14M");
    OK(make_paged(pageds, 10 * MIB, NULL));
    OK(pageweave_address_reserve(&pageds->promised, 10 * MIB, 0, &(int){0}));
    squeeze();
    void *obstacle = allocate(24 * MIB, NULL);
    ck_assert_int_eq(escape_paged(pageds, PAGEWEAVE_WIRES), PAGEWEAVE_OUT_OF_DEVICE_MEMORY);
    OK(pageweave_release(obstacle));
    OK(escape_paged(pageds, PAGEWEAVE_WIRES));
    ck_assert_ptr_eq(pageds->words, pageds->promised);
}
END_TEST

static const char *const nowhere_to_go[] = {"host_limit:0", "host_pages:off", "vmm:off"};

/* These buffers are so small that they would be better off in a home of their own. */
TEST_LOOP(a_buffer_that_cannot_leave_the_heap_escapes_where_it_is, COUNT(nowhere_to_go)) {
    start_paging("memory:8M", nowhere_to_go[_i]);
    size_t count = 0;
    while (count < 8 && make_paged(&pageds[count], 900 * KIB, NULL) == PAGEWEAVE_OK)
        count++;
    ck_assert_uint_ge(count, 6);
    for (size_t i = 0; i < count; i++)
        OK(use_paged(&pageds[i], 1, NULL, i < count / 2 ? PAGEWEAVE_ESCAPES : 0));
    for (size_t i = 0; i < count; i++)
        OK(escape_paged(&pageds[i], PAGEWEAVE_ESCAPES));
    ck_assert_int_eq(device_stats().host_page_bytes.current, 0);
    OK(pageweave_validate());
}
END_TEST

TEST(a_buffer_that_has_overflowed_keeps_its_address) {
    start_paging("memory:8M", "overflow:64M");
    OK(make_paged(pageds, 16 * MIB, NULL));
    const void *address = pageds->words;
    for (int twice = 0; twice < 2; twice++)
        OK(escape_paged(pageds, PAGEWEAVE_ESCAPES));
    ck_assert_ptr_eq(pageds->words, address);
    OK(pageweave_buffer_end_escape(pageds->buffer));
    discard_paged(pageds);
    OK(pageweave_validate());
}
END_TEST

TEST(the_error_names_the_largest_of_many_takers) {
    enum { TAKERS = 40 };
    static char names[TAKERS][16];
    start_paging("memory:16M", "host_pages:off");
    for (size_t i = 0; i < TAKERS; i++) {
        snprintf(names[i], sizeof *names, "train.py:%zu", i);
        OK(make_paged(&pageds[i], i == TAKERS / 2 ? 4 * MIB : 128 * KIB, NULL));
        OK(escape_paged(&pageds[i], PAGEWEAVE_ESCAPES));
        pageweave_buffer_name_taker(pageds[i].buffer, names[i]);
    }
    squeeze();
    ck_assert_str_eq(shortage().takers[0], "train.py:20");
    ck_assert_uint_eq(shortage().taken[0], 4 * MIB);
}
END_TEST

TEST(a_block_that_asks_for_its_own_pages_is_an_ordinary_one_where_none_can_be_mapped) {
    start("memory:16M", "vmm:off");
    void *block = NULL;
    OK(pageweave_allocate(&block, MIB, 0, NULL, PAGEWEAVE_OWN_PAGES));
    stamp(block, MIB, 1, NULL);
    OK(pageweave_release(block));
}
END_TEST

TEST(a_pager_is_refused_for_a_gpu_that_does_not_exist) {
    start("memory:16M", "offload:all");
    ck_assert_int_ne(pageweave_manager_open(&pager, 7, &pager_owner, sizeof pager_owner),
                     PAGEWEAVE_OK);
    ck_assert_ptr_null(pager);
}
END_TEST
