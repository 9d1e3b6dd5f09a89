/* Pinned host memory, under a cap such as WSL's. */
#include <sys/mman.h>

#include "allocator/base/tree.h"
#include "bench/simgpu/driver/state.h"

#define PINNING_RATE 1.5e9

enum { HOST_PAGE = 4096 };

typedef struct {
    pw_node by_address;
    uintptr_t address;
    size_t size;
    bool allocated; /* by the driver, rather than registered */
    bool mapped;    /* asked for with DEVICEMAP */
} pin;

static pw_node *pins;

/* The last pin that overlaps these bytes. */
static pin *pin_in(uintptr_t address, size_t size) {
    pin *found = (pin *)pw_tree_up_to(pins, address + size - 1, UINT64_MAX);
    return found && address < found->address + found->size ? found : NULL;
}

sim_pinning sim_pinning_of(uintptr_t address, size_t size) {
    const pin *found = pin_in(address, size);
    if (!found)
        return SIM_PAGEABLE;
    return found->address <= address && address + size <= found->address + found->size
               ? SIM_PINNED
               : SIM_STRADDLING;
}

bool sim_can_pin(size_t size) {
    return size <= pw_min(sim.largest_pin, PW_LARGEST_REQUEST) &&
           pw_round_up(size, HOST_PAGE) <=
               pw_saturating_sub(sim.pinned, (size_t)sim_count.pinned.now);
}

static void add(const void *memory, size_t size, bool allocated, bool mapped) {
    pin *added = sim_zeroed(sizeof *added);
    uintptr_t address = (uintptr_t)memory;
    *added = (pin){{.key = address, .tie = address}, address, size, allocated, mapped};
    pw_tree_insert(&pins, &added->by_address);
    sim_spend((double)size / PINNING_RATE);
    sim_level_add(&sim_count.pinned, (int64_t)pw_round_up(size, HOST_PAGE));
}

static CUresult unpin(void *memory, bool allocated) {
    pin *found = pin_in((uintptr_t)memory, 1);
    if (!found || found->address != (uintptr_t)memory)
        return allocated ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    if (found->allocated != allocated)
        return CUDA_ERROR_INVALID_VALUE;
    SIM_TRY(sim_require_idle("unpinned", found->address, found->size));
    if (allocated)
        munmap(memory, found->size);
    sim_level_add(&sim_count.pinned, -(int64_t)pw_round_up(found->size, HOST_PAGE));
    pw_tree_remove(&pins, &found->by_address);
    free(found);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    *pp = NULL;
    SIM_UNSAFE_IN_CAPTURE();
    if (!bytesize)
        return CUDA_SUCCESS;
    void *memory = sim_can_pin(bytesize) ? mmap(NULL, bytesize, PROT_READ | PROT_WRITE,
                                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                                         : MAP_FAILED;
    if (memory == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (sim.real_data) {
        /* Only a hint, which saves a fault for each small page. */
        madvise(memory, bytesize, MADV_HUGEPAGE);
        memset(memory, 0xFF, bytesize);
    }
    add(memory, bytesize, true, Flags & CU_MEMHOSTALLOC_DEVICEMAP);
    *pp = memory;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_UNSAFE_IN_CAPTURE();
    return p ? unpin(p, true) : CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    if (!p || !bytesize)
        return CUDA_ERROR_INVALID_VALUE;
    if (sim_pinning_of((uintptr_t)p, bytesize) != SIM_PAGEABLE)
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    if (!sim_can_pin(bytesize))
        return CUDA_ERROR_OUT_OF_MEMORY;
    add(p, bytesize, false, Flags & CU_MEMHOSTREGISTER_DEVICEMAP);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *p) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    return unpin(p, false);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned Flags) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    *pdptr = (uintptr_t)p;
    const pin *holder = pin_in((uintptr_t)p, 1);
    return !Flags && holder && holder->mapped ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
