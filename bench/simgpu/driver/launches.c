/* The check of one launch. Each pointer must be within the GPU's reach, in a live block if the
 * memory is pageweave's, and in stream order.
 *
 * How far a kernel goes from a pointer is unknown, and so is whether it writes. So it counts as
 * reading one byte there, and as using the block around it. */
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "bench/simgpu/driver/launches.h"
#include "pageweave.h"

/* A smaller parameter is a size or an offset. Linux puts mappings far above. */
#define LOWEST_ADDRESS ((uintptr_t)1 << 40)

char sim_symbol[4096];

typedef struct {
    __typeof__(pageweave_find_block) *find_block;
    __typeof__(pageweave_describe) *describe;
} library;

/* What pageweave says of a pointer. */
typedef struct {
    uintptr_t address;
    bool is_freed;
    uintptr_t block;
    pageweave_block_info info;
} finding;

void sim_start_pointers(sim_launch_pointers *launch, const char *name) {
    launch->name = name;
    launch->is_unread = false;
    launch->count = 0;
}

void sim_add_pointer(sim_launch_pointers *launch, uintptr_t address, sim_role role) {
    if (address < (role < SIM_READ ? LOWEST_ADDRESS : 1))
        return;
    if (launch->count == SIM_MAX_POINTERS)
        launch->is_unread = true;
    else
        launch->pointers[launch->count++] = (sim_pointer){address, role};
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads) {
    (void)size;
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

/* NULL unless the process has loaded pageweave. dlopen is slow, so it is only asked again after
 * something has been loaded. */
static const library *find_library(void) {
    static _Thread_local library found;
    static _Thread_local unsigned long long loads_seen;
    unsigned long long loads = loads_seen;
    if (!found.find_block)
        dl_iterate_phdr(count_loads, &loads);
    void *opened = loads != loads_seen ? dlopen("libpageweave.so", RTLD_LAZY | RTLD_NOLOAD) : NULL;
    loads_seen = loads;
    if (opened) {
        *(void **)&found.find_block = dlsym(opened, "pageweave_find_block");
        *(void **)&found.describe = dlsym(opened, "pageweave_describe");
    }
    return found.find_block ? &found : NULL;
}

static finding look_up(const library *pageweave, uintptr_t address) {
    finding found = {.address = address};
    void *block = NULL;
    found.is_freed = pageweave->find_block((void *)address, &block) && !block;
    if (block && pageweave->describe(block, &found.info, sizeof found.info) == PAGEWEAVE_OK)
        found.block = (uintptr_t)block;
    return found;
}

/* A kernel may be given the end of an array, which is also the start of whatever follows. */
static finding find(const library *pageweave, sim_pointer pointer) {
    if (!pageweave)
        return (finding){.address = pointer.address};
    finding found = look_up(pageweave, pointer.address);
    if (pointer.role >= SIM_READ || (found.block && pointer.role != SIM_MAY_BE_END))
        return found;
    finding before = look_up(pageweave, pointer.address - 1);
    return before.block && before.block + before.info.requested == pointer.address ? before : found;
}

static bool is_reachable(uintptr_t address, int device) {
    return sim_kernel_reaches(address, device) || sim_pinning_of(address, 1) == SIM_PINNED ||
           address - (uintptr_t)sim_symbol < sizeof sim_symbol;
}

/* The span of the addresses that launches have used. Memory that has been given back to the driver
 * leaves no other trace. */
static uintptr_t lowest_used = UINTPTR_MAX, highest_used;

/* Tells a stray pointer from a number such as a seed. */
static bool is_address(uintptr_t word) {
    unsigned char resident = 0;
    uintptr_t page = word - word % (uintptr_t)getpagesize();
    return (lowest_used <= word && word <= highest_used) || !mincore((void *)page, 1, &resident);
}

/* Where the system call is forbidden, everything counts as readable. */
static bool host_can_read(uintptr_t address) {
    char byte = 0;
    struct iovec to = {&byte, 1}, from = {(void *)address, 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1 || errno != EFAULT;
}

/* Whether a correct program may give a kernel this word, although the GPU cannot reach it. */
static bool is_harmless(finding found, sim_role role, int device) {
    uintptr_t word = found.address;
    if (role >= SIM_READ || found.block || found.is_freed)
        return false;
    /* Outside pageweave's memory, all that is known of an end is that the byte before is mapped. */
    return is_reachable(word - 1, device) || !is_address(word) ||
           (role == SIM_MAY_BE_ON_HOST && !sim_is_device_address(word) && host_can_read(word));
}

static CUresult check_pointer(const char *name, sim_lane *lane, sim_role role, finding found) {
    int device = sim_lane_device(lane);
    if (!is_reachable(found.address, device))
        return is_harmless(found, role, device)
                   ? CUDA_SUCCESS
                   : sim_hazard("0x%zx, which GPU %d cannot reach, was given to %s", found.address,
                                device, name);
    if (found.is_freed)
        return sim_hazard("0x%zx, which is in no live block, was given to %s", found.address, name);
    lowest_used = pw_min(lowest_used, found.address);
    highest_used = pw_max(highest_used, found.address);
    if (role != SIM_MAY_BE_END || found.block)
        SIM_TRY(sim_use(lane, name, (simgpu_access){found.address, 1, role == SIM_WRITTEN}, 0));
    if (!found.block)
        return CUDA_SUCCESS;
    return sim_use(lane, name, (simgpu_access){found.block, found.info.requested, false},
                   found.info.serial);
}

static bool is_captured(const sim_launch_pointers *launch, CUstream stream) {
    SIM_LOCK();
    sim_graph *graph = *sim_capture_of(stream);
    if (sim_is_capturing(graph))
        sim_capture_launch(graph, launch);
    return sim_is_capturing(graph);
}

static CUresult check_findings(const sim_launch_pointers *launch, const finding *findings,
                               int device, CUstream stream) {
    SIM_LOCK();
    if (simgpu_hazard()[0])
        return CUDA_ERROR_ILLEGAL_ADDRESS;
    sim_lane *lane = NULL;
    SIM_TRY(sim_lane_of(stream, device, &lane));
    sim_lane_advance(lane);
    ++*(launch->is_unread ? &sim_count.launches_unread : &sim_count.launches_checked);
    for (size_t i = 0; i < launch->count; i++)
        SIM_TRY(check_pointer(launch->name, lane, launch->pointers[i].role, findings[i]));
    return CUDA_SUCCESS;
}

CUresult sim_check_launch(const sim_launch_pointers *launch, int device, CUstream stream) {
    if (is_captured(launch, stream))
        return CUDA_SUCCESS;
    const library *pageweave = find_library();
    finding *findings = sim_resize(NULL, (launch->count + 1) * sizeof *findings);
    for (size_t i = 0; i < launch->count; i++)
        findings[i] = find(pageweave, launch->pointers[i]);
    CUresult result = check_findings(launch, findings, device, stream);
    free(findings);
    return result;
}
