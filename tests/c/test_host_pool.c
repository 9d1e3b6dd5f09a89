#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "offload/host/machine.h"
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

static void put_file(const char *name, const char *text) {
    FILE *file = fopen(name, "w");
    fputs(text, file);
    fclose(file);
}

TEST(the_lowest_cgroup_limit_above_the_process_counts) {
    enter_scratch_folder();
    mkdir("jobs", 0700);
    mkdir("jobs/mine", 0700);
    mkdir("memory", 0700);
    put_file("jobs/memory.max", "1000\n");
    put_file("jobs/mine/memory.max", "max\n");
    put_file("memory/memory.limit_in_bytes", "500\n");
    put_file("v2", "0::/jobs/mine\n");
    put_file("v1", "5:cpu:/\n4:memory:/docker/abc\n");
    ck_assert_uint_eq(pw_cgroup_limit("v2", "."), 1000);
    put_file("jobs/mine/memory.high", "700\n");
    ck_assert_uint_eq(pw_cgroup_limit("v2", "."), 700);
    ck_assert_uint_eq(pw_cgroup_limit("v1", "."), 500);
    ck_assert_uint_eq(pw_cgroup_limit("missing", "."), SIZE_MAX);
}
END_TEST

static const struct {
    size_t ranks;
    char *variables[3];
} launchers[] = {
    {4, {"LOCAL_WORLD_SIZE=4", "SLURM_STEP_TASKS_PER_NODE=1"}},
    {4, {"LOCAL_SIZE=4"}},
    {8, {"SLURM_NTASKS_PER_NODE=8"}},
    {8, {"SLURM_TASKS_PER_NODE=8(x2)", "SLURM_NODEID=1"}},
    {4, {"SLURM_STEP_TASKS_PER_NODE=4(x2),3", "SLURM_NODEID=1", "ENVIRONMENT=BATCH"}},
    {3, {"SLURM_STEP_TASKS_PER_NODE=4(x2),3,2", "SLURM_NODEID=2", "SLURM_NTASKS_PER_NODE=8"}},
    {1, {"SLURM_TASKS_PER_NODE=32", "ENVIRONMENT=BATCH"}},
    {1, {"SLURM_TASKS_PER_NODE=,(x", "LOCAL_SIZE=-2"}},
};

TEST_LOOP(ranks_share_the_machines_budgets, COUNT(launchers)) {
    const pw_options automatic = {.pinned_limit = PW_AUTO, .host_limit = PW_AUTO, .ram = PW_AUTO};
    clearenv();
    size_t pinned = pw_pinned_limit(&automatic), host = pw_host_limit(&automatic);
    ck_assert_uint_eq(pinned, pw_usable_ram() / 2);
    ck_assert_uint_eq(host, pw_usable_ram() / 3 * 2);
    for (size_t i = 0; i < 3 && launchers[_i].variables[i]; i++)
        putenv(launchers[_i].variables[i]);
    ck_assert_uint_eq(pw_pinned_limit(&automatic), pinned / launchers[_i].ranks);
    ck_assert_uint_eq(pw_host_limit(&automatic), host / launchers[_i].ranks);
}
END_TEST
