/* GPU memory. A GPU address is a host address, and a physical handle is a range of one
 * sparse file: aliases share data, a stale address faults, and untouched pages cost no RAM.
 * Where NVIDIA's documents are silent, this takes the strict side. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "allocator/base/table.h"
#include "bench/simgpu/driver/state.h"

#define FILE_SIZE ((off_t)1 << 56)

/* CU_MEM_LOCATION_TYPE_HOST_NUMA, and the first driver that knows it. */
enum { HOST_NUMA = 3, FIRST_WITH_HOST_PAGES = 12020 };

typedef struct {
    uint64_t offset;
    size_t size;
    int device;
    size_t mappings;
    bool released, exportable, on_host;
    bool adopted;
    sim_backing backing; /* an adopted one's file is closed once nothing can map it again */
} handle;

typedef struct {
    handle *handle;
    uintptr_t address;
    uint32_t access;
    bool read_only;
} mapping;

typedef struct {
    uintptr_t address;
    size_t size;
    bool plain;
    mapping **granules;
} reservation;

static int file = -1;
static uint64_t file_used = SIM_GRANULE; /* offsets are never reused, and name their handle */
static pw_table handles;
static reservation *reservations; /* by address */
static size_t reservation_count;

static size_t first_ending_after(uintptr_t address) {
    size_t low = 0, high = reservation_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (reservations[middle].address + reservations[middle].size <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The reservation that holds all of the range, or NULL. */
static reservation *reservation_of(uintptr_t address, size_t size) {
    size_t index = first_ending_after(address);
    reservation *found = index < reservation_count ? &reservations[index] : NULL;
    return found && found->address <= address && size <= found->address + found->size - address
               ? found
               : NULL;
}

static mapping **granule_at(const reservation *space, uintptr_t address) {
    return &space->granules[(address - space->address) / SIM_GRANULE];
}

bool sim_is_device_address(uintptr_t address) { return reservation_of(address, 1); }

bool sim_resolve(uintptr_t address, sim_extent *extent) {
    const reservation *space = reservation_of(address, 1);
    const mapping *found = space ? *granule_at(space, address) : NULL;
    if (!found)
        return false;
    size_t offset = address - found->address;
    *extent = (sim_extent){.physical = found->handle->offset + offset,
                           .size = found->handle->size - offset,
                           .device = found->handle->device,
                           .access = found->access,
                           .plain = space->plain,
                           .on_host = found->handle->on_host,
                           .read_only = found->read_only};
    return true;
}

static void *map_or_die(uintptr_t address, size_t size, int protection, int flags, int descriptor,
                        uint64_t offset) {
    void *memory =
        mmap((void *)address, size, protection, flags | MAP_NORESERVE, descriptor, (off_t)offset);
    if (memory == MAP_FAILED) {
        perror("simgpu: mmap (is vm.max_map_count too low?)");
        abort();
    }
    return memory;
}

static CUresult reserve(size_t size, size_t alignment, bool plain, CUdeviceptr *address) {
    if (size > pw_saturating_sub(sim.card.addresses, (size_t)sim_count.addresses.now))
        return CUDA_ERROR_OUT_OF_MEMORY;
    uintptr_t raw =
        (uintptr_t)map_or_die(0, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uintptr_t start = pw_round_up(raw, alignment);
    if (start > raw)
        munmap((void *)raw, start - raw);
    munmap((void *)(start + size), raw + alignment - start);

    size_t index = first_ending_after(start);
    reservations = sim_resize(reservations, (reservation_count + 1) * sizeof *reservations);
    memmove(reservations + index + 1, reservations + index,
            (reservation_count++ - index) * sizeof *reservations);
    reservations[index] =
        (reservation){start, size, plain, sim_zeroed(size / SIM_GRANULE * sizeof(mapping *))};
    sim_level_add(&sim_count.addresses, (int64_t)size);
    *address = start;
    return CUDA_SUCCESS;
}

static void unreserve(reservation *space) {
    munmap((void *)space->address, space->size);
    sim_level_add(&sim_count.addresses, -(int64_t)space->size);
    free(space->granules);
    memmove(space, space + 1, (size_t)(reservations + --reservation_count - space) * sizeof *space);
}

static sim_level *level_of(const handle *physical) {
    return physical->on_host ? &sim_count.pinned : &sim_count.held[physical->device];
}

static handle *create(size_t size, int device, bool on_host) {
    if (on_host ? !sim_can_pin(size) : size > sim_free_memory(device))
        return NULL;
    if (file < 0 &&
        ((file = memfd_create("simgpu", MFD_CLOEXEC)) < 0 || ftruncate(file, FILE_SIZE) != 0)) {
        perror("simgpu: memfd");
        abort();
    }
    handle *created = sim_zeroed(sizeof *created);
    *created = (handle){.offset = file_used,
                        .size = size,
                        .device = device,
                        .on_host = on_host,
                        .backing = {file, device, file_used, size}};
    file_used += size;
    if (sim.real_data) {
        /* All ones is a NaN in every floating-point format. */
        static unsigned char ones[256 * 1024];
        if (!ones[0])
            memset(ones, 0xFF, sizeof ones);
        /* Through the file, since a fault for each page of a mapping costs several times more. */
        for (size_t done = 0; done < size;) {
            size_t part = size - done < sizeof ones ? size - done : sizeof ones;
            ssize_t written = pwrite(file, ones, part, (off_t)(created->offset + done));
            if (written <= 0) {
                perror("simgpu: memfd");
                abort();
            }
            done += (size_t)written;
        }
    }
    if (on_host)
        sim_spend(sim_cost_of("a MiB of host pages") * (double)size / PW_MIB);
    sim_level_add(level_of(created), (int64_t)size);
    sim_level_add(&sim_count.handles, 1);
    return created;
}

static void discard_contents(const handle *physical) {
    fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)physical->offset,
              (off_t)physical->size);
}

static void destroy_if_unused(handle *physical) {
    if (!physical->released || physical->mappings)
        return;
    if (!physical->adopted) {
        discard_contents(physical);
        sim_level_add(level_of(physical), -(int64_t)physical->size);
        sim_level_add(&sim_count.handles, -1);
    }
    free(physical);
}

static void release(handle *physical) {
    if (physical->adopted)
        close(physical->backing.file);
    physical->released = true;
    destroy_if_unused(physical);
}

static mapping *map(const reservation *space, uintptr_t address, handle *physical) {
    bool shared = sim.aliasing != SIM_ALIAS_INCOHERENT || !physical->mappings;
    map_or_die(address, physical->size, PROT_NONE, MAP_FIXED | (shared ? MAP_SHARED : MAP_PRIVATE),
               physical->backing.file, physical->backing.offset);
    mapping *made = sim_zeroed(sizeof *made);
    *made = (mapping){.handle = physical, .address = address};
    for (size_t offset = 0; offset < physical->size; offset += SIM_GRANULE)
        *granule_at(space, address + offset) = made;
    physical->mappings++;
    sim_level_add(&sim_count.mappings, 1);
    return made;
}

static void set_access(mapping *mapped, uint32_t access) {
    mapped->access = access;
    sim_spend(sim_cost_of("access"));
    mprotect((void *)mapped->address, mapped->handle->size,
             access ? PROT_READ | PROT_WRITE : PROT_NONE);
}

/* Returns the address after the mapping. */
static uintptr_t unmap(const reservation *space, mapping *mapped) {
    handle *physical = mapped->handle;
    uintptr_t end = mapped->address + physical->size;
    map_or_die(mapped->address, physical->size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS,
               -1, 0);
    for (uintptr_t at = mapped->address; at < end; at += SIM_GRANULE)
        *granule_at(space, at) = NULL;
    free(mapped);
    sim_spend(sim_cost_of("unmapping"));
    sim_count.unmappings++;
    physical->mappings--;
    sim_level_add(&sim_count.mappings, -1);
    if (sim_defect.remap_forgets)
        discard_contents(physical);
    destroy_if_unused(physical);
    return end;
}

static bool is_granular(size_t value) { return value && value % SIM_GRANULE == 0; }

/* The reservation, if the range consists of whole mappings and nothing else. */
static const reservation *whole_mappings(uintptr_t address, size_t size) {
    const reservation *space = size ? reservation_of(address, size) : NULL;
    if (!space || space->plain)
        return NULL;
    uintptr_t at = address;
    while (at < address + size) {
        const mapping *mapped = *granule_at(space, at);
        if (!mapped || mapped->address != at)
            return NULL;
        at += mapped->handle->size;
    }
    return at == address + size ? space : NULL;
}

static CUresult check_location(CUmemLocation location) {
    if (!sim.vmm || location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_NOT_SUPPORTED;
    return location.id >= 0 && (size_t)location.id < sim_visible_count()
               ? CUDA_SUCCESS
               : CUDA_ERROR_INVALID_DEVICE;
}

static CUresult check_backing(CUmemLocation location) {
    if ((int)location.type != HOST_NUMA || !sim.vmm)
        return check_location(location);
    if (location.id || sim.driver_version < FIRST_WITH_HOST_PAGES)
        return CUDA_ERROR_INVALID_VALUE;
    return sim.host_pages ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option) {
    SIM_CALL(SIM_NEEDS_INIT);
    (void)option;
    *granularity = SIM_GRANULE;
    return check_backing(prop->location);
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags) {
    SIM_CALL(SIM_NEEDS_HEALTH);
    (void)addr; /* a hint, which a driver may ignore */
    if (!sim.vmm)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (!is_granular(size) || (alignment & (alignment - 1)) || flags)
        return CUDA_ERROR_INVALID_VALUE;
    return reserve(size, pw_max(alignment, SIM_GRANULE), false, ptr);
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    SIM_CALL(SIM_NEEDS_HEALTH);
    reservation *space = reservation_of(ptr, size);
    if (!space || space->plain || space->size != size)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < size / SIM_GRANULE; i++)
        if (space->granules[i])
            return CUDA_ERROR_INVALID_VALUE;
    unreserve(space);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle_out, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags) {
    SIM_CALL(SIM_NEEDS_HEALTH);
    SIM_TRY(check_backing(prop->location));
    if (!is_granular(size) || flags || prop->type != CU_MEM_ALLOCATION_TYPE_PINNED)
        return CUDA_ERROR_INVALID_VALUE;
    bool on_host = (int)prop->location.type == HOST_NUMA, exports = sim.exports && !on_host;
    if (prop->requestedHandleTypes & ~(exports ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0U))
        return CUDA_ERROR_NOT_SUPPORTED;
    handle *created = pw_table_reserve(&handles) ? create(size, prop->location.id, on_host) : NULL;
    if (!created)
        return CUDA_ERROR_OUT_OF_MEMORY;
    created->exportable = prop->requestedHandleTypes;
    pw_table_add(&handles, created->offset, created);
    *handle_out = created->offset;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle_in) {
    SIM_CALL(SIM_NEEDS_HEALTH);
    handle *physical = pw_table_remove(&handles, handle_in);
    if (!physical)
        return sim_hazard("cuMemRelease was given a stale handle");
    release(physical);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle_in, unsigned long long flags) {
    SIM_CALL(SIM_NEEDS_HEALTH);
    handle *physical = pw_table_find(&handles, handle_in);
    if (!physical)
        return sim_hazard("cuMemMap was given a stale handle");
    if (offset || size != physical->size ||
        (physical->mappings && sim.aliasing == SIM_ALIAS_REFUSED))
        return CUDA_ERROR_NOT_SUPPORTED;
    const reservation *space = reservation_of(ptr, size);
    if (!space || space->plain || !is_granular(ptr) || flags)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t at = 0; at < size; at += SIM_GRANULE)
        if (*granule_at(space, ptr + at))
            return CUDA_ERROR_INVALID_VALUE;
    map(space, ptr, physical);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count) {
    SIM_CALL(SIM_NEEDS_HEALTH);
    const reservation *space = whole_mappings(ptr, size);
    if (!space || !count)
        return CUDA_ERROR_INVALID_VALUE;
    uint32_t granted = 0, revoked = 0;
    for (size_t i = 0; i < count; i++) {
        SIM_TRY(check_location(desc[i].location));
        const handle *first = (*granule_at(space, ptr))->handle;
        if (!sim.peers && !first->on_host && desc[i].location.id != first->device)
            return CUDA_ERROR_INVALID_DEVICE;
        *(desc[i].flags == CU_MEM_ACCESS_FLAGS_PROT_NONE ? &revoked : &granted) |=
            1U << desc[i].location.id;
    }
    bool read_only = desc->flags == CU_MEM_ACCESS_FLAGS_PROT_READ;
    if (read_only)
        SIM_TRY(sim_require_idle("made read-only", ptr, size));
    for (uintptr_t at = ptr; at < ptr + size; at += (*granule_at(space, at))->handle->size) {
        mapping *mapped = *granule_at(space, at);
        set_access(mapped, (mapped->access & ~revoked) | granted);
        mapped->read_only = read_only;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
    SIM_CALL(SIM_NEEDS_HEALTH);
    const reservation *space = whole_mappings(ptr, size);
    if (!space)
        return CUDA_ERROR_INVALID_VALUE;
    SIM_TRY(sim_require_idle("unmapped", ptr, size));
    for (uintptr_t at = ptr; at < ptr + size;)
        at = unmap(space, *granule_at(space, at));
    return CUDA_SUCCESS;
}

static void map_as_plain(uintptr_t address, handle *physical) {
    set_access(map(reservation_of(address, physical->size), address, physical),
               1U << physical->device);
    release(physical);
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_UNSAFE_IN_CAPTURE();
    if (!bytesize)
        return CUDA_ERROR_INVALID_VALUE;
    int device = sim_current_device();
    size_t size = pw_round_up(pw_min(bytesize, PW_LARGEST_REQUEST), SIM_GRANULE);
    if (size > sim_free_memory(device))
        return CUDA_ERROR_OUT_OF_MEMORY;
    SIM_TRY(reserve(size, SIM_GRANULE, true, dptr));
    map_as_plain(*dptr, create(size, device, false));
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_UNSAFE_IN_CAPTURE();
    reservation *space = reservation_of(dptr, 1);
    if (!space || !space->plain || space->address != dptr)
        return CUDA_ERROR_INVALID_VALUE;
    /* PyTorch's own allocator relies on this wait. */
    sim_finish_device(space->granules[0]->handle->device);
    SIM_TRY(sim_require_idle("freed", dptr, space->size));
    unmap(space, space->granules[0]);
    unreserve(space);
    return CUDA_SUCCESS;
}

CUresult sim_backing_of_handle(CUmemGenericAllocationHandle name, sim_backing *backing) {
    const handle *physical = pw_table_find(&handles, name);
    if (!physical)
        return sim_hazard("a stale handle was exported");
    *backing = physical->backing;
    return physical->exportable ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult sim_backing_of_plain(uintptr_t address, sim_backing *backing) {
    const reservation *space = reservation_of(address, 1);
    if (!space || !space->plain || space->granules[0]->handle->adopted)
        return CUDA_ERROR_INVALID_VALUE;
    *backing = space->granules[0]->handle->backing;
    return CUDA_SUCCESS;
}

static handle *adopt(sim_backing backing) {
    handle *adopted = sim_zeroed(sizeof *adopted);
    *adopted = (handle){.offset = file_used,
                        .size = backing.size,
                        .device = backing.device,
                        .adopted = true,
                        .backing = backing};
    file_used += backing.size;
    return adopted;
}

CUresult sim_adopt_as_handle(sim_backing backing, CUmemGenericAllocationHandle *name) {
    if (!pw_table_reserve(&handles))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *name = file_used;
    pw_table_add(&handles, *name, adopt(backing));
    return CUDA_SUCCESS;
}

CUresult sim_adopt_as_plain(sim_backing backing, CUdeviceptr *address) {
    SIM_TRY(reserve(backing.size, SIM_GRANULE, true, address));
    map_as_plain(*address, adopt(backing));
    return CUDA_SUCCESS;
}
