#include <sys/mman.h>
#include <unistd.h>

#include "offload/host/pool.h"
#include "tests/c/support.h"

static bool is_pinned(void *block) {
    CUdeviceptr mapped = 0;
    return cuMemHostGetDevicePointer(&mapped, block, 0) == CUDA_SUCCESS;
}

TEST(sizes_are_not_rounded_to_powers_of_two) {
    start("data:sparse", "");
    for (int i = 0; i < 28; i++)
        ck_assert(is_pinned(allocate_host(33 * MIB)));
    ck_assert_int_le(counter("pinned"), 28 * 33 * MIB * 5 / 4);
}
END_TEST

TEST_LOOP(a_block_is_reused_only_after_its_copy, 2) {
    start("", _i ? "pinned_reuse:sync" : "");
    CUstream stream = new_stream();
    void *source = allocate(8 * MIB, stream);
    for (uint64_t round = 0; round < 20; round++) {
        char *block = allocate_host(8 * MIB);
        DRIVER(simgpu_host_access("fill", &(simgpu_access){(uintptr_t)block, 8 * MIB, true}, 1));
        DRIVER(cuMemcpyHtoDAsync((CUdeviceptr)source, block + 512, 4 * MIB, stream));
        if (!_i)
            OK(pageweave_host_record_stream(block + 512, 0, stream));
        OK(pageweave_host_release(block));
    }
    ck_assert_int_le(counter("pinned_peak"), 32 * MIB);
}
END_TEST

TEST(changing_sizes_settle_and_then_pin_nothing) {
    void *blocks[28];
    uint64_t seed = 5;
    int64_t pins = 0;
    start("data:sparse", "");
    for (int step = 0; step < 60; step++) {
        size_t size = step == 20 ? 48 * MIB : 6 * MIB + draw(&seed, 42 * MIB);
        for (int i = 0; i < 28; i++)
            blocks[i] = allocate_host(size);
        for (int i = 28; i--;)
            OK(pageweave_host_release(blocks[i]));
        if (step == 20)
            pins = counter("cuMemHostAlloc");
    }
    ck_assert_int_eq(counter("cuMemHostAlloc"), pins);
    ck_assert_int_le(counter("pinned_peak"), 28 * 48 * MIB * 5 / 4);
}
END_TEST

static const struct {
    const char *card, *options;
    int64_t cap;
} caps[] = {
    {"pinned:100M", "", 100 * MIB},       {"pinned:0", "", 0},
    {"", "pinned_limit:100M", 100 * MIB}, {"", "pinned_limit:0", 0},
    {"largest_pin:4M", "", 100 * MIB},
};

TEST_LOOP(beyond_a_cap_memory_is_pageable, COUNT(caps)) {
    void *blocks[20];
    start(caps[_i].card, caps[_i].options);
    said();
    for (int round = 0; round < 5; round++) {
        for (int i = 0; i < 20; i++)
            memset(blocks[i] = allocate_host(10 * MIB), i, 10 * MIB);
        for (int i = 0; i < 20; i++) {
            ck_assert_int_eq(((char *)blocks[i])[10 * MIB - 1], i);
            OK(pageweave_host_release(blocks[i]));
        }
    }
    ck_assert_int_le(counter("pinned_peak"), caps[_i].cap);
    ck_assert_int_le(host_stats().refused_pins, 8);
    ck_assert_int_le(host_stats().pinned_bytes.peak + host_stats().pageable_bytes.peak, 250 * MIB);
    CONTAINS(said(), "pageable memory");
    ck_assert_ptr_eq(strchr(said(), '\n'), strrchr(said(), '\n'));
}
END_TEST

TEST(empty_cache_gives_back_what_is_idle) {
    start("", "");
    void *small = allocate_host(100), *large = allocate_host(20 * MIB);
    OK(pageweave_host_release(large));
    OK(pageweave_host_empty_cache());
    ck_assert_int_lt(counter("pinned"), 10 * MIB);
    ck_assert(is_pinned(small));
    OK(pageweave_host_release(small));
    OK(pageweave_host_empty_cache());
    ck_assert_int_eq(counter("pinned"), 0);
}
END_TEST

TEST_LOOP(a_refusal_that_passes_is_forgotten, 2) {
    start("data:sparse", "");
    said();
    simgpu_fail("cuMemHostAlloc", 1, _i, CUDA_ERROR_OUT_OF_MEMORY);
    ck_assert_int_eq(is_pinned(allocate_host(KIB)), !_i);
    simgpu_fail(NULL, 0, false, 0);
    for (int i = 0; i < 20 * _i; i++)
        OK(pageweave_host_release(allocate_host(64 * MIB)));
    ck_assert(is_pinned(allocate_host(64 * MIB)));
}
END_TEST

TEST(a_lasting_cap_is_tried_rarely_and_again_on_request) {
    start("pinned:0,data:sparse", "offload:off");
    said();
    for (int i = 0; i < 10000; i++)
        OK(pageweave_host_release(allocate_host(4 * MIB)));
    ck_assert_int_le(counter("cuMemHostAlloc"), 6);
    simgpu_configure("pinned:1G");
    OK(pageweave_host_empty_cache());
    ck_assert(is_pinned(allocate_host(4 * MIB)));
}
END_TEST

TEST(overflow_asks_the_driver_before_it_fails) {
    start("memory:4M,pinned:0,data:sparse", "overflow:1G");
    said();
    for (int i = 0; i < 3; i++)
        ck_assert_ptr_null(pageweave_malloc(8 * MIB, 0, NULL));
    simgpu_configure("pinned:1G");
    ck_assert(is_pinned(allocate(8 * MIB, NULL)));
}
END_TEST

/* The large block is freed before or after the small one is made. */
TEST_LOOP(a_small_block_does_not_keep_a_large_chunk, 6) {
    size_t size = (size_t[]){MIB, 16 * MIB, 300 * MIB}[_i / 2];
    start("data:sparse", "offload:off");
    void *large = allocate_host(GIB);
    if (_i % 2)
        OK(pageweave_host_release(large));
    allocate_host(size);
    if (_i % 2 == 0)
        OK(pageweave_host_release(large));
    OK(pageweave_host_empty_cache());
    ck_assert_int_le(counter("pinned"), 3 * size);
}
END_TEST

TEST(impossible_sizes_and_foreign_pointers_are_refused) {
    void *block = &block;
    start("", "");
    ck_assert_int_eq(pageweave_host_allocate(&block, SIZE_MAX), PAGEWEAVE_OUT_OF_HOST_MEMORY);
    ck_assert_ptr_null(block);
    ck_assert_ptr_null(allocate_host(0));
    block = allocate_host(100);
    ck_assert_int_eq(pageweave_host_release((char *)block + 8), PAGEWEAVE_INVALID_ARGUMENT);
    OK(pageweave_host_release(block));
    ck_assert_int_eq(pageweave_host_release(block), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_host_record_stream(&block, 0, NULL), PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST

static void *request(pw_host_request kind, size_t size) {
    void *block = NULL;
    OK(pw_host_allocate(kind, size, &block));
    return block;
}

/* The sizes leave room for jemalloc's rounding. */
static const struct {
    const char *card, *options;
    size_t large, small;
} refusals[] = {
    {"largest_pin:256M", "", 300 * MIB, 48 * MIB},
    {"largest_pin:81M", "", 100 * MIB, 80 * MIB}, /* which only fits with no room to grow */
    {"largest_pin:2M", "", 3 * MIB, MIB},
    {"largest_pin:64M", "pinned_limit:100G", 4 * GIB, 48 * MIB},
    {"pinned:450M", "", 500 * MIB, 48 * MIB},
    {"pinned:450M,largest_pin:64M", "", 100 * MIB, 48 * MIB},
};

TEST_LOOP(a_large_refusal_does_not_stop_smaller_pins, COUNT(refusals)) {
    simgpu_configure("data:sparse");
    start(refusals[_i].card, refusals[_i].options);
    said();
    ck_assert(!is_pinned(allocate_host(refusals[_i].large)));
    ck_assert_int_lt(host_stats().pinned_limit, refusals[_i].large);
    for (int i = 0; i < 8; i++)
        ck_assert_msg(is_pinned(allocate_host(refusals[_i].small)), "block %d is pageable", i);
    ck_assert_int_ge(host_stats().pinned_limit, counter("pinned"));
    ck_assert_int_le(host_stats().refused_pins, 3);
}
END_TEST

TEST(an_absurd_request_does_not_stop_smaller_pins) {
    start("data:sparse,largest_pin:1G", "pinned_limit:4096G");
    ck_assert_ptr_null(request(PW_MUST_PIN, 2048 * GIB));
    ck_assert_ptr_null(request(PW_MUST_PIN, SIZE_MAX));
    for (int i = 0; i < 8; i++)
        ck_assert(is_pinned(allocate_host(512 * MIB)));
}
END_TEST

TEST(many_large_refusals_do_not_stop_a_size_that_has_been_pinned) {
    start("data:sparse,largest_pin:81M", "");
    said();
    ck_assert(is_pinned(request(PW_PIN_IF_ROOM, 81 * MIB)));
    for (size_t size = 1000 * MIB; size > 100 * MIB; size = size / 5 * 3)
        ck_assert(!is_pinned(allocate_host(size)));
    for (int i = 0; i < 8; i++)
        ck_assert(is_pinned(allocate_host(80 * MIB)));
}
END_TEST

TEST(a_cap_on_one_request_is_not_reported_as_a_cap_on_all) {
    start("data:sparse,largest_pin:64M", "pinned_limit:1G");
    said();
    allocate_host(100 * MIB);
    for (int i = 0; i < 8; i++)
        allocate_host(48 * MIB);
    ck_assert_int_eq(host_stats().pinned_limit, GIB);
}
END_TEST

/* Pins slabs as the store does, halving them after a refusal. Returns how much it got. */
static size_t pin_slabs(size_t wanted) {
    size_t pinned = 0;
    for (size_t size = 256 * MIB; pinned < wanted && size >= MIB;) {
        if (size <= pw_host_pinned_room(MIB) && request(PW_PIN_IF_ROOM, size))
            pinned += size;
        else
            size /= 2;
    }
    return pinned;
}

static const struct {
    const char *card;
    size_t least;
    int64_t most_refusals;
} slab_caps[] = {
    {"largest_pin:128M", 2 * GIB, 3},
    {"largest_pin:4M", 2 * GIB, 8},
    {"pinned:1000M", 896 * MIB, 4},
    {"pinned:1000M,largest_pin:32M", 960 * MIB, 8},
};

TEST_LOOP(smaller_slabs_follow_a_refused_one, COUNT(slab_caps)) {
    simgpu_configure("data:sparse");
    start(slab_caps[_i].card, "pinned_limit:4G,offload:off");
    allocate_host(1);
    size_t pinned = 0;
    for (int i = 0; i < 8; i++)
        pinned += pin_slabs(256 * MIB);
    ck_assert_uint_ge(pinned, slab_caps[_i].least);
    ck_assert_int_le(host_stats().refused_pins, slab_caps[_i].most_refusals);
}
END_TEST

/* Every refusal of a cap on the total is at a new size here. */
TEST(ever_smaller_requests_are_seldom_refused) {
    start("data:sparse,pinned:0", "offload:off");
    said();
    for (size_t size = 256 * MIB; size; size -= 256 * KIB)
        OK(pageweave_host_release(allocate_host(size)));
    ck_assert_int_le(host_stats().refused_pins, 16);
}
END_TEST

TEST_LOOP(steps_of_mixed_sizes_are_seldom_refused, 3) {
    const char *cards[] = {"pinned:200M", "largest_pin:20M", "pinned:200M,largest_pin:20M"};
    void *blocks[30];
    uint64_t seed = 3;
    simgpu_configure("data:sparse");
    start(cards[_i], "");
    said();
    for (int step = 0; step < 200; step++) {
        for (int i = 0; i < COUNT(blocks); i++)
            blocks[i] = allocate_host(1 + draw(&seed, 40 * MIB));
        for (int i = 0; i < COUNT(blocks); i++)
            OK(pageweave_host_release(blocks[i]));
    }
    ck_assert_int_ge(counter("pinned"), 150 * MIB);
    ck_assert_int_le(host_stats().refused_pins, 20);
}
END_TEST

static int64_t reserved(void) { return counter("pinned") + host_stats().pageable_bytes.current; }

static const pw_host_request own_requests[] = {PW_PIN_IF_ROOM, PW_UNPINNED, PW_MUST_PIN};

TEST_LOOP(an_idle_release_gives_back_its_own_chunk_and_waits_for_nothing, 2 * COUNT(own_requests)) {
    start("data:sparse", _i % 2 ? "offload:off,pinned_reuse:sync" : "offload:off");
    void *batch = allocate_host(4 * MIB);
    int64_t for_the_loader = reserved();
    void *block = request(own_requests[_i / 2], 64 * MIB);
    OK(pageweave_host_release(batch));
    OK(pw_host_release_idle(block));
    ck_assert_int_eq(reserved(), for_the_loader);
    ck_assert_int_eq(counter("cuCtxSynchronize"), 0);
    ck_assert_int_eq(pw_host_release_idle(block), PAGEWEAVE_INVALID_ARGUMENT);
    OK(pw_host_release_idle(NULL));
}
END_TEST

TEST(an_idle_release_leaves_a_chunk_that_is_shared) {
    start("", "offload:off");
    void *first = allocate_host(KIB), *second = allocate_host(KIB);
    OK(pw_host_release_idle(first));
    ck_assert(is_pinned(second));
    OK(pw_host_release_idle(second));
    ck_assert_int_eq(reserved(), 0);
}
END_TEST

TEST(a_chunk_that_the_driver_keeps_serves_the_next_slab) {
    start("", "offload:off");
    void *slab = request(PW_PIN_IF_ROOM, 4 * MIB);
    simgpu_fail("cuMemFreeHost", 1, false, CUDA_ERROR_UNKNOWN);
    OK(pw_host_release_idle(slab));
    ck_assert_ptr_eq(request(PW_PIN_IF_ROOM, 4 * MIB), slab);
    ck_assert_int_eq(counter("cuMemHostAlloc"), 1);
}
END_TEST

TEST(a_slab_comes_and_goes_during_a_capture) {
    CUgraph graph = NULL;
    start("", "offload:off");
    CUstream stream = new_stream();
    DRIVER(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(pw_host_release_idle(request(PW_PIN_IF_ROOM, 4 * MIB)));
    DRIVER(cuStreamEndCapture(stream, &graph));
    ck_assert_int_eq(reserved(), 0);
}
END_TEST

TEST(a_slab_shares_no_chunk) {
    start("data:sparse", "offload:off");
    OK(pageweave_host_release(allocate_host(32 * MIB)));
    void *slab = request(PW_PIN_IF_ROOM, 16 * MIB);
    allocate_host(16 * MIB);
    int64_t before = reserved();
    OK(pw_host_release_idle(slab));
    ck_assert_int_eq(before - reserved(), 16 * MIB);
}
END_TEST

TEST(the_pool_does_not_regrow_to_the_size_of_slabs_that_were_given_back) {
    start("data:sparse", "offload:off");
    OK(pw_host_release_idle(request(PW_PIN_IF_ROOM, GIB)));
    for (size_t size = 16 * MIB; size <= 128 * MIB; size *= 2)
        OK(pageweave_host_release(allocate_host(size)));
    ck_assert_int_le(reserved(), 160 * MIB);
}
END_TEST

static void leave_with_whether_mapped(void *address) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    unsigned char resident = 0;
    leave_child(!mincore((void *)pw_round_down((uintptr_t)address, page), page, &resident));
}

static bool is_inherited(char *address) { return in_child(leave_with_whether_mapped, address); }

TEST_LOOP(a_fork_inherits_tensors_but_not_offloaded_state, COUNT(own_requests)) {
    start("", own_requests[_i] == PW_UNPINNED ? "offload:off,pinned_limit:0" : "offload:off");
    said();
    char *block = request(own_requests[_i], 8 * MIB);
    ck_assert(!is_inherited(block + 4 * MIB));
    OK(pw_host_release(block));
    int64_t before = reserved();
    char *tensor = allocate_host(6 * MIB);
    ck_assert_int_eq(reserved(), before);
    ck_assert(is_inherited(tensor + 4 * MIB));
}
END_TEST

TEST(a_fork_inherits_tensors_that_share_a_page_with_overflow) {
    char *tensors[8];
    start("", "offload:off");
    for (int i = 0; i < COUNT(tensors); i++) {
        tensors[i] = allocate_host(512);
        request(PW_MUST_PIN, i % 2 ? 512 : 9 * KIB);
    }
    for (int i = 0; i < COUNT(tensors); i++)
        ck_assert(is_inherited(tensors[i]));
}
END_TEST

TEST(a_fork_does_not_inherit_the_ring) {
    pw_ring ring;
    start("", "");
    OK(pw_host_ring(GIB, &ring));
    ck_assert(!is_inherited(ring.memory + ring.size / 2));
}
END_TEST
