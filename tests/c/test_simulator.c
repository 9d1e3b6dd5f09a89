/* The simulator must catch the mistakes that the other tests count on it to catch. Each case
 * runs twice: without the needed wait (_i is 0), and with it. */
#include "tests/c/support.h"

typedef struct {
    CUdeviceptr device;
    void *host;
    CUstream compute, copier;
} scene;

static scene set_scene(void) {
    start("", "");
    scene made = {.compute = new_stream(), .copier = new_stream()};
    DRIVER(cuMemAlloc(&made.device, MIB));
    DRIVER(cuMemHostAlloc(&made.host, MIB, 0));
    return made;
}

static void wait_if(bool wanted, CUstream waiter, CUstream other) {
    CUevent event = NULL;
    DRIVER(cuEventCreate(&event, 0));
    DRIVER(cuEventRecord(event, other));
    if (wanted)
        DRIVER(cuStreamWaitEvent(waiter, event, 0));
    DRIVER(cuEventDestroy(event));
}

static int kernel(CUdeviceptr address, bool writes, CUstream stream) {
    return simgpu_kernel("a kernel", 0, stream, &(simgpu_access){address, MIB, writes}, 1);
}

static void expect(bool safe, int result, const char *hazard) {
    ck_assert_int_eq(result, safe ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS);
    if (!safe)
        expect_hazard(hazard);
}

TEST_LOOP(a_copy_to_the_host_must_wait_for_its_producer, 2) {
    scene at = set_scene();
    DRIVER(kernel(at.device, true, at.compute));
    wait_if(_i, at.copier, at.compute);
    expect(_i, cuMemcpyDtoHAsync(at.host, at.device, MIB, at.copier), "a copy to the host reads");
}
END_TEST

TEST_LOOP(a_kernel_must_wait_for_the_copy_to_the_device, 2) {
    scene at = set_scene();
    DRIVER(cuMemcpyHtoDAsync(at.device, at.host, MIB, at.copier));
    wait_if(_i, at.compute, at.copier);
    expect(_i, kernel(at.device, false, at.compute), "without waiting for a copy to the device");
}
END_TEST

TEST_LOOP(a_source_must_outlive_its_copy, 2) {
    scene at = set_scene();
    DRIVER(cuMemcpyDtoHAsync(at.host, at.device, MIB, at.copier));
    wait_if(_i, at.compute, at.copier);
    expect(_i, kernel(at.device, true, at.compute), "without waiting for a copy to the host");
}
END_TEST

TEST_LOOP(the_host_must_wait_before_it_reads, 2) {
    scene at = set_scene();
    DRIVER(cuMemcpyDtoHAsync(at.host, at.device, MIB, at.copier));
    if (_i)
        DRIVER(cuStreamSynchronize(at.copier));
    simgpu_access access = {(uintptr_t)at.host, MIB, false};
    expect(_i, simgpu_host_access("the script", &access, 1), "on the host");
}
END_TEST

TEST(a_pinned_copy_happens_as_late_as_it_may) {
    scene at = set_scene();
    memset(at.host, 1, MIB);
    DRIVER(cuMemcpyHtoDAsync(at.device, at.host, MIB, at.copier));
    memset(at.host, 2, MIB);
    DRIVER(cuStreamSynchronize(at.copier));
    ck_assert_int_eq(*(char *)at.device, 2);
}
END_TEST

/* One page at two adjacent addresses. */
static CUdeviceptr map_twice(void) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle page = 0;
    CUdeviceptr address = 0;
    DRIVER(cuMemAddressReserve(&address, 4 * MIB, 0, 0, 0));
    DRIVER(cuMemCreate(&page, 2 * MIB, &properties, 0));
    DRIVER(cuMemMap(address, 2 * MIB, 0, page, 0));
    DRIVER(cuMemMap(address + 2 * MIB, 2 * MIB, 0, page, 0));
    DRIVER(cuMemSetAccess(address, 4 * MIB, &access, 1));
    return address;
}

TEST_LOOP(an_unmap_must_wait_for_kernels, 2) {
    scene at = set_scene();
    CUdeviceptr address = map_twice();
    DRIVER(kernel(address, false, at.compute));
    if (_i)
        DRIVER(cuStreamSynchronize(at.compute));
    expect(_i, cuMemUnmap(address, 2 * MIB), "was unmapped while a kernel may still use it");
}
END_TEST

TEST_LOOP(aliases_race_on_their_physical_bytes, 2) {
    scene at = set_scene();
    CUdeviceptr address = map_twice();
    DRIVER(kernel(address, true, at.compute));
    wait_if(_i, at.copier, at.compute);
    expect(_i, kernel(address + 2 * MIB, false, at.copier), "race");
}
END_TEST

TEST(a_kernel_on_pageable_memory_faults_for_good) {
    scene at = set_scene();
    static char pageable[MIB];
    expect(false, kernel((uintptr_t)pageable, false, at.compute), "cannot reach");
    ck_assert_int_eq(cuStreamSynchronize(at.compute), CUDA_ERROR_ILLEGAL_ADDRESS);
}
END_TEST

static void read_on_the_host(void *memory) {
    simgpu_access access = {(uintptr_t)memory, MIB, false};
    leave_child((int)simgpu_host_access("a worker", &access, 1));
}

TEST(a_forked_child_does_not_race_with_its_parents_copies) {
    start("memory:16M", "");
    void *host = allocate_host(MIB);
    DRIVER(cuMemcpyDtoHAsync(host, (CUdeviceptr)allocate(MIB, NULL), MIB, NULL));
    ck_assert_int_eq(in_child(read_on_the_host, host), 0);
}
END_TEST
