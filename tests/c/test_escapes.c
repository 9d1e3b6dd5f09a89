/* Addresses that have escaped: they stay valid, with the GPU's pages behind them or the host's. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/c/paged.h"
#include "tests/c/storage.h"

enum { LULL = 1100 };

static size_t in_host_pages(void) { return (size_t)device_stats().host_page_bytes.current; }

static void check_books(void) {
    OK(pageweave_validate());
    ck_assert_int_eq(open_pauses, 0);
    pageweave_extent extents[128];
    int64_t listed = 0;
    for (size_t i = pageweave_list_extents(0, extents, 128); i--;)
        listed += (int64_t)extents[i].size;
    ck_assert_int_eq(listed, counter("held"));
}

static void make_escaped(paged *made, size_t size, unsigned flags) {
    OK(make_paged(made, size, NULL));
    OK(escape_paged(made, flags));
}

static void make_promised(paged *made, size_t size) {
    OK(make_paged(made, size, NULL));
    OK(pageweave_address_reserve(&made->promised, size, 0, &(int){0}));
}

/* In the heap with ends that neighbours share, and in a stitched mapping. */
TEST_LOOP(an_escaped_address_is_valid_on_the_host_and_back_on_the_gpu, 2) {
    start_paging("memory:32M,devices:2", "");
    void *holes[4] = {0};
    for (int i = 0; _i && i < 4; i++) {
        holes[i] = allocate(4 * MIB, NULL);
        allocate(2 * MIB, NULL);
    }
    allocate(_i ? 6 * MIB : 3 * MIB, NULL);
    for (int i = 0; i < 4; i++)
        OK(pageweave_release(holes[i]));
    paged *escaped = pageds;
    make_escaped(escaped, (_i ? 7 : 8) * MIB, PAGEWEAVE_ESCAPES);
    const void *address = escaped->words;
    ck_assert_int_eq(device_stats().stitched_blocks, _i);
    DRIVER(cuCtxSynchronize());
    for (int round = 0; round < 2; round++) {
        touch_paged(escaped, true, new_stream());
        squeeze();
        ck_assert_uint_eq(in_host_pages(), 6 * MIB);
        OK(pageweave_enable_peer(0, 1));
        OK(make_paged(&pageds[1], 12 * MIB, NULL));
        use_device(1);
        touch_paged(escaped, true, NULL);
        use_device(0);
        check_books();
        discard_paged(&pageds[1]);
        idle(round ? 3 * LULL : LULL);
        ck_assert_uint_eq(in_host_pages(), 0);
        OK(use_paged(escaped, 1, NULL, READS));
        ck_assert_ptr_eq(escaped->words, address);
        check_books();
        DRIVER(cuCtxSynchronize());
    }
    CONTAINS(said(), "lie in host memory");
    squeeze();
    discard_paged(escaped);
    ck_assert_uint_eq(in_host_pages(), 0);
    check_books();
    OK(make_paged(escaped, 14 * MIB, NULL));
}
END_TEST

static const size_t sizes[] = {96 * KIB, MIB, 3 * MIB};

/* Addresses are taken as each is made, or once most have been evicted. */
TEST_LOOP(escaped_buffers_of_any_size_leave_room_for_an_operator, 2 * COUNT(sizes)) {
    start_paging("memory:16M", "");
    size_t size = sizes[_i / 2], count = pw_min(MOST_PAGED - 1, 30 * MIB / size);
    for (size_t i = 0; i < count; i++) {
        OK(make_paged(&pageds[i], size, NULL));
        OK(_i % 2 ? escape_paged(&pageds[i], PAGEWEAVE_ESCAPES) : PAGEWEAVE_OK);
    }
    for (size_t i = 0; i < count; i++)
        OK(escape_paged(&pageds[i], PAGEWEAVE_ESCAPES));
    OK(make_paged(&pageds[count], 8 * MIB, NULL));
    ck_assert_uint_le(in_host_pages(), count * size * 4 / 3 + 4 * MIB);
    check_books();
    for (size_t i = 0; i <= count; i++) {
        touch_paged(&pageds[i], true, NULL);
        OK(pageweave_record_stream(pageds[i].words, 0, new_stream()));
        discard_paged(&pageds[i]);
    }
    ck_assert_uint_eq(in_host_pages(), 0);
    check_books();
}
END_TEST

/* Dormant, resident, clean and evicted, large and small. */
TEST_LOOP(a_buffer_goes_to_its_promised_address, 8) {
    start_paging("memory:16M", _i % 2 ? "host_pages:off" : "");
    for (size_t i = 0; i < 2; i++)
        make_promised(&pageds[i], _i % 2 ? 200 * KIB : 3 * MIB);
    if (_i / 2)
        squeeze();
    if (_i / 2 == 1 || _i / 2 == 2)
        OK(use_paged(pageds, 1, NULL, _i / 2 == 1 ? PAGEWEAVE_WRITES : READS));
    for (size_t i = 0; i < 4; i++) {
        OK(escape_paged(&pageds[i % 2], PAGEWEAVE_ESCAPES));
        ck_assert_ptr_eq(pageds[i % 2].words, pageds[i % 2].promised);
    }
    ck_assert(_i / 2 || !offload_stats().bytes_to_host);
    check_books();
    discard_paged(&pageds[0]);
    touch_paged(&pageds[1], false, NULL);
    discard_paged(&pageds[1]);
    OK(pageweave_empty_cache());
    ck_assert_int_eq(counter("held"), 2 * MIB);
}
END_TEST

TEST(a_fresh_address_has_never_had_memory_and_they_are_not_used_up_without_end) {
    start_paging("memory:16M", "");
    void *used[4] = {0};
    for (size_t round = 0; round < 40; round++) {
        int is_fresh = 0;
        OK(make_paged(pageds, 4 * MIB, NULL));
        OK(pageweave_address_reserve(&pageds->promised, 4 * MIB, 0, &is_fresh));
        ck_assert_int_eq(is_fresh, round < 8);
        for (size_t i = 0; is_fresh && i < 4; i++)
            ck_assert_ptr_ne(pageds->promised, used[i]);
        if (round % 2) {
            OK(escape_paged(pageds, PAGEWEAVE_ESCAPES));
            used[round / 2 % 4] = pageds->words;
        }
        discard_paged(pageds);
    }
    ck_assert_int_le(counter("addresses"), (7 * 16 + 8 + 2 * 16) * MIB);
}
END_TEST

/* Two sizes in turn, each of which would waste nearly half of a home of its own. */
TEST(buffers_at_their_promised_addresses_waste_little) {
    start_paging("memory:1G,data:real", "");
    size_t total = 0;
    for (size_t i = 0; i < MOST_PAGED; total += pageds[i++].size)
        make_promised(&pageds[i], (i % 2 ? 2304 : 1152) * KIB);
    for (size_t i = 0; i < MOST_PAGED; i++)
        OK(escape_paged(&pageds[i], PAGEWEAVE_ESCAPES));
    OK(pageweave_empty_cache());
    ck_assert_int_le(counter("held"), total + total / 4);
    check_books();
}
END_TEST

TEST(a_buffer_need_not_fit_twice_to_reach_its_address) {
    start_paging("memory:16M,host_pages:off", "");
    make_promised(pageds, 10 * MIB);
    OK(escape_paged(pageds, PAGEWEAVE_ESCAPES));
    ck_assert_ptr_eq(pageds->words, pageds->promised);
}
END_TEST

TEST(what_the_gpu_cannot_hold_at_its_address_lies_on_the_host) {
    start_paging("memory:16M", "");
    make_promised(pageds, 6 * MIB);
    squeeze();
    allocate(10 * MIB, NULL);
    OK(escape_paged(pageds, PAGEWEAVE_WIRES));
    ck_assert_uint_eq(in_host_pages(), 6 * MIB);
    size_t bytes[PAGEWEAVE_KINDS];
    pageweave_get_account(PAGEWEAVE_HOST, bytes, PAGEWEAVE_KINDS);
    ck_assert_uint_eq(bytes[PAGEWEAVE_TEMPORARIES], 6 * MIB);
    ck_assert(pageweave_export(pageds->words, &(pageweave_export_info){0}, 0));
    CONTAINS(pageweave_last_error(), "host pages");
}
END_TEST

static const struct {
    const char *card, *options;
    pageweave_refusal reason;
    int host_was_full;
} refusals[] = {
    {"memory:16M,host_pages:off", "", PAGEWEAVE_UNSUPPORTED, 0},
    {"memory:16M,driver:11040", "", PAGEWEAVE_UNSUPPORTED, 0},
    {"memory:16M", "host_pages:off", PAGEWEAVE_TURNED_OFF, 0},
    {"memory:16M", "vmm:off", PAGEWEAVE_UNSUPPORTED, 0},
    {"memory:16M,pinned:0", "", PAGEWEAVE_NOT_REFUSED, 0},
    {"memory:16M,largest_pin:2M", "", PAGEWEAVE_PIN_REFUSED, 0},
    {"memory:16M", "host_limit:3M", PAGEWEAVE_NOT_REFUSED, 1},
};

TEST_LOOP(without_host_pages_escaped_buffers_stay_and_their_takers_are_named, COUNT(refusals)) {
    static const char *const takers[] = {"small.py:1", "large.py:2", "large.py:2"};
    start_paging(refusals[_i].card, refusals[_i].options);
    for (size_t i = 0; i < 3; i++) {
        make_escaped(&pageds[i], 4 * MIB, PAGEWEAVE_ESCAPES);
        pageweave_buffer_name_taker(pageds[i].buffer, takers[i]);
    }
    ck_assert_ptr_null(pageweave_malloc(6 * MIB, 0, NULL));
    CONTAINS(pageweave_last_error(), "12.00 MiB cannot move");
    pageweave_shortage facts = shortage();
    ck_assert_str_eq(facts.takers[0], "large.py:2");
    ck_assert_uint_eq(facts.taken[0], 8 * MIB);
    ck_assert_uint_eq(facts.taken[1], 4 * MIB);
    ck_assert_int_eq(facts.host_pages, refusals[_i].reason);
    ck_assert_int_eq(facts.host_was_full, refusals[_i].host_was_full);
    for (size_t i = 0; i < 3; i++)
        touch_paged(&pageds[i], false, NULL);
}
END_TEST

TEST(a_promised_address_for_which_there_is_no_room_is_an_ordinary_error) {
    start_paging("memory:16M,host_pages:off", "");
    make_promised(pageds, 6 * MIB);
    squeeze();
    void *obstacle = allocate(10 * MIB, NULL);
    ck_assert_int_eq(escape_paged(pageds, PAGEWEAVE_ESCAPES), PAGEWEAVE_OUT_OF_DEVICE_MEMORY);
    CONTAINS(pageweave_last_error(), "Tried to allocate 6.00 MiB");
    OK(pageweave_release(obstacle));
    OK(escape_paged(pageds, PAGEWEAVE_ESCAPES));
}
END_TEST

TEST(only_what_has_been_used_comes_back_to_a_gpu_that_is_full) {
    start_paging("memory:32M", "");
    for (size_t i = 0; i < 2; i++)
        make_escaped(&pageds[i], 4 * MIB, PAGEWEAVE_ESCAPES);
    squeeze();
    for (size_t i = 2; i < 20; i++)
        OK(make_paged(&pageds[i], 2 * MIB, NULL));
    idle(LULL);
    ck_assert_uint_eq(in_host_pages(), 8 * MIB);
    OK(use_paged(pageds, 1, NULL, READS));
    idle(LULL);
    ck_assert_uint_eq(in_host_pages(), 4 * MIB);
}
END_TEST

TEST(escaped_buffers_that_crowd_the_gpu_go_before_paged_ones) {
    start_paging("memory:64M", "");
    for (size_t i = 0; i < 7; i++)
        make_escaped(&pageds[i], 8 * MIB, PAGEWEAVE_ESCAPES);
    for (size_t i = 7; i < 12; i++)
        OK(make_paged(&pageds[i], 2 * MIB, NULL));
    ck_assert_uint_eq(in_host_pages(), 8 * MIB);
    ck_assert_int_eq(offload_stats().stored_bytes.current, 0);
    OK(pageweave_manager_yield(pager));
    ck_assert_int_le(counter("held"), 48 * MIB);
}
END_TEST

/* In the heap, at a promised address, and after it has been on the host. */
TEST_LOOP(a_wired_buffer_is_on_the_gpu_and_can_be_exported, 3) {
    start_paging("memory:16M", "");
    _i ? make_promised(pageds, 3 * MIB) : (void)make_paged(pageds, 3 * MIB, NULL);
    OK(escape_paged(pageds, PAGEWEAVE_ESCAPES));
    if (_i == 2)
        squeeze();
    for (int twice = 0; twice < 2; twice++)
        OK(escape_paged(pageds, PAGEWEAVE_WIRES));
    pageweave_export_info info;
    OK(pageweave_export(pageds->words, &info, sizeof info));
    squeeze();
    ck_assert_uint_eq(in_host_pages(), 0);
    paged imported = *pageds;
    OK(pageweave_import((void **)&imported.words, &info.ticket, 0));
    DRIVER(cuCtxSynchronize());
    touch_paged(&imported, false, NULL);
    OK(pageweave_close_import(imported.words));
    discard_paged(pageds);
    check_books();
}
END_TEST

static pageweave_status capture(size_t count) {
    CUstream stream = new_stream();
    CUgraph graph = NULL;
    pageweave_status status = PAGEWEAVE_OK;
    DRIVER(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (paged *each = pageds; each < pageds + count && status == PAGEWEAVE_OK; each++) {
        status = pageweave_buffer_place(each->buffer, NULL, stream,
                                        PAGEWEAVE_CAPTURING | PAGEWEAVE_PERMANENT_STREAM);
        if (status == PAGEWEAVE_OK) {
            OK(pageweave_buffer_access(each->buffer, 1, stream, 0));
            pageweave_buffer_leave(each->buffer);
        }
    }
    DRIVER(cuStreamEndCapture(stream, &graph));
    return status;
}

TEST_LOOP(a_capture_neither_waits_nor_evicts_and_its_buffers_page_again_after_it, 2) {
    start_paging(_i ? "memory:16M,host_pages:off" : "memory:16M", "");
    for (size_t i = 0; i < 5; i++)
        OK(make_paged(&pageds[i], 4 * MIB, NULL));
    OK(pageweave_manager_yield(pager));
    ck_assert_int_eq(counter("held"), 2 * MIB);
    OK(use_paged(pageds, 1, NULL, READS));
    DRIVER(cuCtxSynchronize());
    ck_assert_int_eq(capture(5), _i ? PAGEWEAVE_OUT_OF_DEVICE_MEMORY : PAGEWEAVE_OK);
    if (_i)
        ck_assert(shortage().is_capturing);
    for (size_t i = 0; i < (_i ? 3U : 5U); i++)
        touch_paged(&pageds[i], true, new_stream());
    for (size_t i = 0; i < 5; i++)
        OK(pageweave_buffer_end_escape(pageds[i].buffer));
    squeeze();
    ck_assert_int_le(device_stats().allocated_bytes[PAGEWEAVE_ALL].current, 512);
    ck_assert_uint_eq(in_host_pages(), 0);
    for (size_t i = 0; i < 5; i++)
        OK(use_paged(&pageds[i], 1, NULL, READS));
}
END_TEST

static atomic_bool stops;

static void *spin_then_sleep(void *unused) {
    while (!stops)
        continue;
    pause();
    return unused;
}

TEST(pages_are_not_replaced_while_another_thread_runs_or_the_owner_objects) {
    start_paging("memory:16M", "");
    make_escaped(pageds, 14 * MIB, PAGEWEAVE_ESCAPES);
    refuses_to_pause = true;
    squeeze();
    ck_assert_uint_eq(in_host_pages(), 0);
    refuses_to_pause = false;

    pthread_t thread;
    ck_assert(!pthread_create(&thread, NULL, spin_then_sleep, NULL));
    ck_assert_ptr_null(pageweave_malloc(8 * MIB, 0, NULL));
    ck_assert_int_eq(shortage().host_pages, PAGEWEAVE_THREADS_BUSY);
    ck_assert_uint_eq(in_host_pages(), 0);
    stops = true;
    allocate(8 * MIB, NULL);
    touch_paged(pageds, false, NULL);
}
END_TEST

TEST(pages_stay_on_the_host_while_the_owner_objects) {
    start_paging("memory:16M", "");
    make_escaped(pageds, 8 * MIB, PAGEWEAVE_ESCAPES);
    squeeze();
    size_t on_host = in_host_pages();
    ck_assert_uint_gt(on_host, 0);
    for (int willing = 0; willing < 2; willing++) {
        refuses_to_pause = !willing;
        idle(3 * LULL);
        ck_assert_uint_eq(in_host_pages(), willing ? 0 : on_host);
        touch_paged(pageds, true, NULL);
        check_books();
    }
}
END_TEST

TEST(an_owner_need_not_be_able_to_pause_its_threads) {
    pager_owner.pause_threads = NULL;
    pager_owner.resume_threads = NULL;
    start_paging("memory:16M", "");
    make_escaped(pageds, 14 * MIB, PAGEWEAVE_ESCAPES);
    allocate(8 * MIB, NULL);
    touch_paged(pageds, false, NULL);
}
END_TEST

TEST(pages_are_not_replaced_if_the_other_threads_cannot_be_seen) {
    start_paging("memory:64M", "");
    make_escaped(&pageds[0], 8 * MIB, PAGEWEAVE_ESCAPES);
    squeeze();
    make_escaped(&pageds[1], 52 * MIB, PAGEWEAVE_ESCAPES);
    size_t on_host = in_host_pages();
    struct rlimit files;
    ck_assert(!getrlimit(RLIMIT_NOFILE, &files));
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, files.rlim_max});
    pageweave_status status = pageweave_manager_yield(pager);
    ck_assert(!setrlimit(RLIMIT_NOFILE, &files));
    OK(status);
    ck_assert_uint_eq(in_host_pages(), on_host);
    OK(pageweave_manager_yield(pager));
    ck_assert_uint_gt(in_host_pages(), on_host);
    check_books();
}
END_TEST

TEST(paged_buffers_go_instead_of_crowding_ones_while_another_thread_runs) {
    start_paging("memory:64M", "");
    for (size_t i = 0; i < 7; i++)
        make_escaped(&pageds[i], 8 * MIB, PAGEWEAVE_ESCAPES);
    pthread_t thread;
    ck_assert(!pthread_create(&thread, NULL, spin_then_sleep, NULL));
    for (size_t i = 7; i < 20; i++)
        OK(make_paged(&pageds[i], 2 * MIB, NULL));
    ck_assert_uint_eq(in_host_pages(), 0);
    stops = true;
    idle(LULL);
    for (size_t i = 20; i < 24; i++)
        OK(make_paged(&pageds[i], 2 * MIB, NULL));
    ck_assert_uint_eq(in_host_pages(), 8 * MIB);
    check_books();
}
END_TEST

TEST(an_escaped_buffer_that_never_moved_gives_its_pages_back_to_the_heap) {
    start_paging("memory:32M", "");
    make_escaped(pageds, 8 * MIB, PAGEWEAVE_ESCAPES);
    const void *address = pageds->words;
    int64_t held = counter("held");
    discard_paged(pageds);
    ck_assert_int_eq(counter("held"), held);
    ck_assert_ptr_eq(allocate(8 * MIB, NULL), address);
    check_books();
}
END_TEST

/* A graph that has been deleted gives its buffer back to paging, wherever that then lies. */
TEST(a_buffer_whose_pages_have_been_replaced_is_evicted_once_its_escape_ends) {
    start_paging("memory:32M", "");
    make_escaped(pageds, 8 * MIB, PAGEWEAVE_ESCAPES);
    squeeze();
    idle(3 * LULL);
    OK(pageweave_buffer_end_escape(pageds->buffer));
    OK(use_paged(pageds, 1, NULL, PAGEWEAVE_WRITES));
    squeeze();
    ck_assert_ptr_null(pageds->words);
    ck_assert_uint_eq(in_host_pages(), 0);
    OK(use_paged(pageds, 1, NULL, READS));
    check_books();
}
END_TEST

/* The simulator would report pages that were unmapped under the kernel. */
TEST(host_pages_outlast_their_block_until_its_stream_has_finished) {
    start_paging("memory:32M", "");
    for (size_t i = 0; i < 2; i++)
        make_escaped(&pageds[i], 8 * MIB, PAGEWEAVE_ESCAPES);
    squeeze();
    CUstream side = new_stream();
    DRIVER(cuCtxSynchronize());
    touch_paged(&pageds[0], true, side);
    OK(pageweave_record_stream(pageds[0].words, 0, side));
    for (size_t i = 0; i < 2; i++) {
        discard_paged(&pageds[i]);
        check_books();
    }
    OK(pageweave_empty_cache());
    ck_assert_uint_eq(in_host_pages(), 0);
}
END_TEST

TEST(small_buffers_do_not_join_a_home_that_has_left_the_gpu) {
    enum { SMALL = 96 * KIB };
    start_paging("memory:16M", "");
    for (size_t i = 0; i < 8; i++) {
        OK(make_paged(&pageds[i], SMALL, NULL));
        squeeze();
        size_t on_host = in_host_pages();
        OK(escape_paged(&pageds[i], PAGEWEAVE_ESCAPES));
        ck_assert_uint_eq(in_host_pages(), on_host);
        ck_assert_int_ge(device_stats().allocated_bytes[PAGEWEAVE_ALL].current, SMALL);
    }
    for (size_t i = 0; i < 8; i++)
        touch_paged(&pageds[i], false, NULL);
    check_books();
}
END_TEST

/* The slabs that held their host copies are idle by then, and take most of the limit. */
TEST(idle_host_memory_makes_way_for_host_pages) {
    start_paging("memory:32M", "host_limit:64M");
    for (size_t i = 0; i < 12; i++)
        OK(make_paged(&pageds[i], 4 * MIB, NULL));
    squeeze();
    for (size_t i = 0; i < 12; i++)
        OK(escape_paged(&pageds[i], PAGEWEAVE_ESCAPES));
    squeeze();
    ck_assert_uint_ge(in_host_pages(), 40 * MIB);
    pageweave_offload_stats store = offload_stats();
    ck_assert_uint_le(in_host_pages() + (size_t)store.pinned_bytes.current +
                          (size_t)store.pageable_bytes.current,
                      64 * MIB);
    for (size_t i = 0; i < 12; i++)
        touch_paged(&pageds[i], false, NULL);
}
END_TEST

TEST(an_owner_that_cannot_adopt_a_block_cannot_have_buffers_placed) {
    pager_owner.adopt = NULL;
    start_paging("memory:16M", "");
    OK(make_paged(pageds, MIB, NULL));
    ck_assert_int_eq(escape_paged(pageds, PAGEWEAVE_ESCAPES), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "cannot adopt");
    OK(use_paged(pageds, 1, NULL, PAGEWEAVE_ESCAPES));
}
END_TEST

TEST(a_block_on_its_own_pages_gives_them_back_at_once) {
    start("memory:16M", "headroom:0");
    void *blocks[2] = {0};
    OK(pageweave_release(allocate(14 * MIB, NULL)));
    for (size_t i = 0; i < 2; i++) {
        OK(pageweave_allocate(&blocks[i], 5 * MIB, 0, NULL, PAGEWEAVE_OWN_PAGES));
        stamp(blocks[i], 5 * MIB, i, NULL);
    }
    for (size_t size = 6 * MIB; size < GIB; size *= 100)
        ck_assert(pageweave_allocate(&(void *){NULL}, size, 0, NULL, PAGEWEAVE_OWN_PAGES));
    check_books();
    int64_t held = counter("held");
    OK(pageweave_release(blocks[0]));
    ck_assert_int_eq(counter("held"), held - 6 * MIB);
    check_stamp(blocks[1], 5 * MIB, 1, NULL);
}
END_TEST

TEST(addresses_are_refused_where_they_could_not_be_used) {
    static tensor saved;
    start_paging("memory:16M", "vmm:off");
    void *address = &address;
    ck_assert(pageweave_address_reserve(&address, MIB, 0, &(int){0}));
    ck_assert_ptr_null(address);
    ck_assert(pageweave_address_reserve(&address, 0, 0, &(int){0}));
    ck_assert(pageweave_address_reserve(&address, MIB, 7, &(int){0}));
    OK(make(&saved, new_manager(), MIB, NULL));
    ck_assert_int_eq(pageweave_buffer_place(saved.buffer, NULL, NULL, 0),
                     PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST
