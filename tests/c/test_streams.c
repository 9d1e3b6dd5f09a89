/* Stream order and several devices. The simulator fails a test on any race. */
#include <pthread.h>

#include "allocator/base/driver.h"
#include "tests/c/support.h"

TEST(a_stream_reuses_its_own_block_at_once) {
    start("", "");
    CUstream stream = new_stream();
    void *block = allocate(4 * MIB, stream);
    stamp(block, 4 * MIB, 1, stream);
    OK(pageweave_release(block));
    ck_assert_ptr_eq(allocate(4 * MIB, stream), block);
}
END_TEST

TEST_LOOP(a_recorded_block_waits_for_the_other_stream, 2) {
    size_t size = _i ? 4 * MIB : 4 * KIB;
    start("", "");
    CUstream other = new_stream();
    void *block = allocate(size, NULL);
    stamp(block, size, 1, other);
    OK(pageweave_record_stream(block, 0, other));
    OK(pageweave_release(block));
    void *next = allocate(size, NULL);
    ck_assert_ptr_ne(next, block);
    ck_assert_int_eq(device_stats().active_blocks[PAGEWEAVE_ALL].current, 2);
    DRIVER(cuStreamSynchronize(other));
    ck_assert_ptr_eq(allocate(size, NULL), block);
}
END_TEST

TEST(a_request_waits_for_recorded_blocks_before_it_fails) {
    start("memory:64M", "");
    CUstream other = new_stream();
    void *block = allocate(64 * MIB, NULL);
    stamp(block, 64 * MIB, 1, other);
    OK(pageweave_record_stream(block, 0, other));
    OK(pageweave_release(block));
    stamp(allocate(64 * MIB, NULL), 64 * MIB, 2, NULL);
    ck_assert_int_eq(device_stats().failures, 0);
}
END_TEST

/* Each of the last requests needs new pages, and so looks at all that waits. */
static int64_t calls_while_frees_wait(size_t frees, bool transient) {
    enum { REQUESTS = 8 };
    CUstream stalled = new_stream();
    int64_t calls = 0;
    for (size_t i = 0; i < frees + REQUESTS; i++) {
        calls = i == frees ? counter("cuEventQuery") : calls;
        size_t size = i < frees ? 512 : 8 * MIB;
        void *block = allocate(size, NULL);
        launch(block, size, false, stalled);
        if (i >= frees)
            continue;
        OK((transient ? pageweave_record_transient_stream : pageweave_record_stream)(block, 0,
                                                                                     stalled));
        OK(pageweave_release(block));
    }
    calls = counter("cuEventQuery") - calls;
    DRIVER(cuStreamSynchronize(stalled));
    OK(pageweave_empty_cache());
    return calls;
}

TEST_LOOP(a_request_asks_a_stalled_stream_once_however_many_frees_wait_for_it, 2) {
    start("data:sparse", "");
    int64_t among_few = calls_while_frees_wait(20, _i);
    ck_assert_int_gt(among_few, 0);
    ck_assert_int_eq(calls_while_frees_wait(200, _i), among_few);
    ck_assert_int_eq(device_stats().active_blocks[PAGEWEAVE_ALL].current, 16);
}
END_TEST

TEST(a_stalled_stream_holds_up_no_other_streams_blocks) {
    start("", "");
    CUstream stalled = new_stream(), quick = new_stream();
    void *blocks[] = {allocate(8 * MIB, NULL), allocate(8 * MIB, NULL), allocate(8 * MIB, NULL)};
    for (int i = 0; i < COUNT(blocks); i++) {
        for (int user = 0; user < 2; user++) {
            if (i != 1 - user) {
                launch(blocks[i], 8 * MIB, false, user ? quick : stalled);
                OK(pageweave_record_stream(blocks[i], 0, user ? quick : stalled));
            }
        }
        OK(pageweave_release(blocks[i]));
    }
    DRIVER(cuStreamSynchronize(quick));
    ck_assert_ptr_eq(allocate(8 * MIB, NULL), blocks[1]);
    ck_assert_ptr_ne(allocate(8 * MIB, NULL), blocks[2]);
}
END_TEST

TEST(a_stream_of_small_blocks_leaves_most_common_memory_to_the_others) {
    start("data:sparse", "");
    CUstream side = new_stream();
    OK(pageweave_release(allocate(GIB, NULL)));
    void *batch = allocate(8 * MIB, side);
    stamp(batch, 8 * MIB, 1, side);
    OK(pageweave_release(batch));
    allocate(900 * MIB, NULL);
    ck_assert_int_eq(counter("held"), GIB);
}
END_TEST

TEST(a_full_card_lends_one_stream_the_memory_of_another_without_a_host_wait) {
    start("memory:64M", "headroom:0");
    CUstream first = new_stream(), second = new_stream();
    void *block = allocate(64 * MIB, first);
    stamp(block, 64 * MIB, 1, first);
    OK(pageweave_release(block));
    int64_t waits = counter("host_waits");
    stamp(allocate(64 * MIB, second), 64 * MIB, 2, second);
    ck_assert_int_eq(counter("host_waits"), waits);
}
END_TEST

TEST(a_stream_may_be_destroyed_once_its_blocks_are_freed) {
    start("memory:64M", "");
    for (uint64_t i = 0; i < 20; i++) {
        CUstream stream = new_stream();
        void *block = pageweave_malloc(48 * MIB, 0, stream);
        stamp(block, 48 * MIB, i, stream);
        pageweave_free(block, 48 * MIB, 0, stream);
        DRIVER(cuStreamDestroy(stream));
    }
    OK(pageweave_empty_cache());
    ck_assert_int_eq(counter("held"), 0);
}
END_TEST

TEST(devices_are_separate_until_peer_access_is_enabled) {
    start("devices:2", "");
    void *early = pageweave_malloc(4 * MIB, 1, NULL);
    ck_assert_int_eq(simgpu_counter("held", 0), 0);
    ck_assert_int_eq(simgpu_counter("held", 1), 8 * MIB);
    OK(pageweave_enable_peer(1, 0));
    void *late = pageweave_malloc(64 * MIB, 1, NULL);
    stamp(early, 4 * MIB, 1, NULL);
    stamp(late, 64 * MIB, 2, NULL);
    OK(pageweave_record_stream(late, 0, NULL));
    OK(pageweave_release(late));
    ck_assert_ptr_ne(pageweave_malloc(64 * MIB, 1, NULL), late);
}
END_TEST

/* The older cannot tell a stream from an earlier one with its handle. */
static const char *const drivers[] = {"driver:13000", "driver:11040"};

static CUstream replace(CUstream stream) {
    DRIVER(cuStreamDestroy(stream));
    CUstream successor = new_stream();
    ck_assert_ptr_eq(successor, stream);
    return successor;
}

TEST_LOOP(a_block_may_outlive_its_stream_also_in_overflow, 2 * COUNT(drivers)) {
    start("memory:16M", "overflow:64M");
    simgpu_configure(drivers[_i / 2]);
    said();
    size_t size = _i % 2 ? 32 * MIB : 12 * MIB;
    CUstream stream = new_stream();
    void *block = pageweave_malloc(size, 0, stream);
    stamp(block, size, 1, stream);
    DRIVER(cuStreamDestroy(stream));
    pageweave_free(block, size, 0, stream);
    stamp(allocate(size, NULL), size, 2, NULL);
}
END_TEST

TEST_LOOP(a_new_stream_with_a_dead_ones_handle_inherits_no_memory, 4 * COUNT(drivers)) {
    start(drivers[_i / 4], "");
    size_t size = _i % 2 ? 4 * MIB : 4 * KIB;
    CUstream stream = new_stream();
    void *kept = pageweave_malloc(size, 0, stream), *block = pageweave_malloc(size, 0, stream);
    stamp(kept, size, 1, stream);
    stamp(block, size, 2, stream);
    pageweave_free(block, size, 0, stream);
    stream = replace(stream);
    OK(pageweave_allocate(&block, size, 0, stream, _i & 2 ? PAGEWEAVE_PERMANENT_STREAM : 0));
    stamp(block, size, 3, stream);
}
END_TEST

TEST_LOOP(a_new_stream_with_a_dead_ones_handle_inherits_no_wait, COUNT(drivers)) {
    start("memory:64M", "headroom:0");
    simgpu_configure(drivers[_i]);
    void *block = allocate(64 * MIB, NULL);
    stamp(block, 64 * MIB, 1, NULL);
    OK(pageweave_release(block));
    CUstream stream = new_stream();
    ck_assert_ptr_nonnull(pageweave_malloc(8 * MIB, 0, stream));
    stream = replace(stream);
    stamp(pageweave_malloc(8 * MIB, 0, stream), 8 * MIB, 2, stream);
}
END_TEST

TEST_LOOP(a_stream_for_each_task_does_not_fill_the_card, COUNT(drivers)) {
    start(drivers[_i], "");
    for (uint64_t i = 0; i < 50; i++) {
        CUstream stream = new_stream();
        void *block = pageweave_malloc(48 * MIB, 0, stream);
        stamp(block, 48 * MIB, i, stream);
        DRIVER(cuStreamDestroy(stream));
        pageweave_free(block, 48 * MIB, 0, stream);
    }
    ck_assert_int_le(counter("held_peak"), 96 * MIB);
}
END_TEST

TEST_LOOP(a_recorded_stream_may_be_destroyed_first, 2 * COUNT(drivers)) {
    start("memory:32M", "headroom:0,pinned_limit:40M,offload:off");
    simgpu_configure(drivers[_i / 2]);
    bool host = _i % 2;
    for (uint64_t i = 0; i < 4; i++) {
        CUstream stream = new_stream();
        void *block = host ? allocate_host(24 * MIB) : allocate(24 * MIB, NULL);
        stamp(block, 24 * MIB, i, stream);
        OK((host ? pageweave_host_record_transient_stream
                 : pageweave_record_transient_stream)(block, 0, stream));
        DRIVER(cuStreamDestroy(stream));
        OK((host ? pageweave_host_release : pageweave_release)(block));
    }
    OK(pageweave_host_empty_cache());
    ck_assert_int_eq(counter("pinned") + host_stats().pageable_blocks, 0);
}
END_TEST

TEST(transient_streams_that_live_on_cost_no_synchronization) {
    start("schedule:eager", "");
    CUstream own = new_stream(), other = new_stream();
    for (int i = 0; i < 50; i++) {
        void *weights = pageweave_malloc(256 * MIB, 0, own);
        void *block = pageweave_malloc(32 * MIB, 0, own);
        OK(pageweave_record_transient_stream(block, 0, other));
        OK(pageweave_release(block));
        OK(pageweave_release(weights));
    }
    ck_assert_int_eq(device_stats().synchronizations, 0);
    ck_assert_int_le(counter("held_peak"), 330 * MIB);
}
END_TEST

TEST(each_use_of_a_block_is_recorded_once) {
    start("devices:2", "");
    CUstream first = new_stream(), second = new_stream();
    void *block = allocate(MIB, second);
    OK(pageweave_release(pageweave_malloc(1, 1, NULL)));
    int64_t events = counter("cuEventCreate");
    for (int round = 0; round < 2; round++) {
        OK(pageweave_record_stream(block, 0, second));
        OK(pageweave_record_stream(block, 0, NULL));
        OK(pageweave_record_stream(block, 1, NULL));
        OK(pageweave_record_stream(block, 0, first));
        OK(pageweave_record_transient_stream(block, 0, first));
        ck_assert_int_eq(counter("cuEventCreate") - events, 4);
    }
    OK(pageweave_record_transient_stream(block, 0, replace(first)));
    ck_assert_int_eq(counter("cuEventCreate") - events, 5);
    ck_assert_int_eq(pageweave_record_transient_stream(block, 0, CU_STREAM_PER_THREAD),
                     PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST

TEST(an_owed_event_is_not_recorded_on_a_dead_streams_successor) {
    start("", "");
    CUstream stream = new_stream();
    void *block = allocate(4 * MIB, NULL), *other = allocate(4 * MIB, NULL);
    stamp(block, 4 * MIB, 1, stream);
    OK(pageweave_record_transient_stream(block, 0, stream));
    OK(pageweave_release(block));
    stream = replace(stream);
    OK(pageweave_record_transient_stream(other, 0, stream));
    DRIVER(cuStreamSynchronize(stream));
    ck_assert_ptr_ne(allocate(4 * MIB, NULL), block);
}
END_TEST

static void *release_block(void *block) {
    OK(pageweave_release(block));
    return NULL;
}

TEST(another_threads_free_does_not_fence_the_per_thread_stream) {
    pthread_t thread;
    start("", "");
    void *block = pageweave_malloc(4 * MIB, 0, CU_STREAM_PER_THREAD);
    stamp(block, 4 * MIB, 1, CU_STREAM_PER_THREAD);
    ck_assert_int_eq(pthread_create(&thread, NULL, release_block, block), 0);
    pthread_join(thread, NULL);
    ck_assert_int_eq(counter("cuEventRecord"), 0);
    ck_assert_ptr_ne(allocate(4 * MIB, NULL), block);
}
END_TEST

static void *freed_meanwhile;

static CUresult synchronize_while_a_block_is_freed(void) {
    CUresult result = cuCtxSynchronize();
    pw_driver.context_synchronize = cuCtxSynchronize;
    stamp(freed_meanwhile, 16 * MIB, 1, NULL);
    OK(pageweave_release(freed_meanwhile));
    return result;
}

TEST(a_trim_keeps_what_was_freed_during_its_wait) {
    start("", "");
    freed_meanwhile = allocate(16 * MIB, NULL);
    pw_driver.context_synchronize = synchronize_while_a_block_is_freed;
    OK(pageweave_empty_cache());
    ck_assert_int_eq(counter("held"), 16 * MIB);
    OK(pageweave_empty_cache());
    ck_assert_int_eq(counter("held"), 0);
}
END_TEST

TEST_LOOP(a_peer_is_let_in_once_whatever_the_heap_is_like, 2) {
    start("devices:2,memory:64M", _i ? "vmm:off" : "");
    allocate(4 * MIB, NULL);
    int64_t grants = counter("cuMemSetAccess");
    OK(pageweave_enable_peer(0, 1));
    OK(pageweave_enable_peer(0, 1));
    ck_assert_int_eq(counter("cuMemSetAccess") - grants, !_i);
}
END_TEST

TEST(one_failed_wait_for_a_dead_streams_memory_is_not_exhaustion) {
    start("memory:32M", "");
    CUstream stream = new_stream();
    void *block = pageweave_malloc(20 * MIB, 0, stream);
    stamp(block, 20 * MIB, 1, stream);
    DRIVER(cuStreamDestroy(stream));
    OK(pageweave_release(block));
    simgpu_fail("cuCtxSynchronize", 1, false, CUDA_ERROR_UNKNOWN);
    stamp(allocate(20 * MIB, NULL), 20 * MIB, 2, NULL);
    ck_assert_int_eq(counter("faults"), 1);
}
END_TEST
