/* GPUs, their primary contexts, and the driver's answers about itself. */
#include <dlfcn.h>
#include <stdio.h>

#include "bench/simgpu/driver/state.h"

struct CUctx_st {
    bool active;
    uint32_t peers;
};

enum { STACK_DEPTH = 16 };

static struct CUctx_st contexts[SIM_MAX_DEVICES];
static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local size_t depth;

int sim_current_device(void) { return depth ? (int)(stack[depth - 1] - contexts) : -1; }

bool sim_peer_enabled(int device, int owner) { return contexts[device].peers >> owner & 1; }

size_t sim_free_memory(int device) {
    return pw_saturating_sub(sim.card.memory, (size_t)sim_count.held[device].now +
                                                  sim_count.overhead[device] +
                                                  sim.others[sim_card_at(device)]);
}

CUresult sim_charge_overhead(int device, size_t bytes) {
    if (bytes > sim_free_memory(device))
        return CUDA_ERROR_OUT_OF_MEMORY;
    sim_count.overhead[device] += bytes;
    return CUDA_SUCCESS;
}

static CUresult check_device(CUdevice device) {
    return device >= 0 && (size_t)device < sim_visible_count() ? CUDA_SUCCESS
                                                               : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuInit(unsigned Flags) {
    SIM_CALL(SIM_FALLIBLE);
    if (sim.stub)
        return CUDA_ERROR_STUB_LIBRARY;
    if (!sim_visible_count())
        return CUDA_ERROR_NO_DEVICE;
    sim_initialized = true;
    return Flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *driverVersion) {
    SIM_CALL(SIM_ALWAYS);
    *driverVersion = (int)sim.driver_version;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    SIM_CALL(SIM_NEEDS_INIT);
    *count = (int)sim_visible_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    SIM_CALL(SIM_NEEDS_INIT);
    *device = ordinal;
    return check_device(ordinal);
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev) {
    SIM_CALL(SIM_NEEDS_INIT);
    snprintf(name, (size_t)len, "%s", sim.card.name);
    return check_device(dev);
}

CUresult cuDeviceGetPCIBusId(char *pciBusId, int len, CUdevice dev) {
    SIM_CALL(SIM_NEEDS_INIT);
    snprintf(pciBusId, (size_t)len, "0000:%02zX:00.0", sim_card_at(dev) + 1);
    return check_device(dev);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev) {
    SIM_CALL(SIM_NEEDS_INIT);
    *bytes = sim.card.memory;
    return check_device(dev);
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    SIM_CALL(SIM_NEEDS_INIT);
#define IS(name) CU_DEVICE_ATTRIBUTE_##name
    const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
        [IS(MAX_THREADS_PER_BLOCK)] = 1024,
        [IS(MAX_BLOCK_DIM_X)] = 1024,
        [IS(MAX_BLOCK_DIM_Y)] = 1024,
        [IS(MAX_BLOCK_DIM_Z)] = 64,
        [IS(MAX_GRID_DIM_X)] = INT32_MAX,
        [IS(MAX_GRID_DIM_Y)] = 65535,
        [IS(MAX_GRID_DIM_Z)] = 65535,
        [IS(MAX_SHARED_MEMORY_PER_BLOCK)] = 48 << 10,
        [IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)] = 96 << 10,
        [IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)] = 96 << 10,
        [IS(WARP_SIZE)] = 32,
        [IS(MAX_REGISTERS_PER_BLOCK)] = 65536,
        [IS(MAX_REGISTERS_PER_MULTIPROCESSOR)] = 65536,
        [IS(MULTIPROCESSOR_COUNT)] = sim.card.multiprocessors,
        [IS(MAX_THREADS_PER_MULTIPROCESSOR)] = 2048,
        [IS(MAX_BLOCKS_PER_MULTIPROCESSOR)] = 32,
        [IS(L2_CACHE_SIZE)] = 3 << 20,
        [IS(CLOCK_RATE)] = 1000000,
        [IS(CAN_MAP_HOST_MEMORY)] = 1,
        [IS(HOST_REGISTER_SUPPORTED)] = 1,
        [IS(UNIFIED_ADDRESSING)] = 1,
        [IS(ASYNC_ENGINE_COUNT)] = 2,
        [IS(PCI_BUS_ID)] = (int)sim_card_at(dev) + 1,
        [IS(COMPUTE_CAPABILITY_MAJOR)] = sim.card.major,
        [IS(COMPUTE_CAPABILITY_MINOR)] = sim.card.minor,
        [IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)] = sim.vmm,
        [IS(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)] = sim.vmm,
    };
    if ((unsigned)attrib >= CU_DEVICE_ATTRIBUTE_MAX)
        return CUDA_ERROR_INVALID_VALUE;
    *pi = values[attrib];
    return check_device(dev);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    SIM_CALL(SIM_NEEDS_INIT);
    SIM_TRY(check_device(dev));
    if (!contexts[dev].active)
        SIM_TRY(sim_charge_overhead(dev, sim.card.context));
    contexts[dev].active = true;
    *pctx = &contexts[dev];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active) {
    SIM_CALL(SIM_NEEDS_INIT);
    SIM_TRY(check_device(dev));
    *flags = 0;
    *active = contexts[dev].active;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx) {
    SIM_CALL(SIM_ALWAYS);
    *pctx = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
    SIM_CALL(SIM_NEEDS_INIT);
    depth -= depth > 0;
    if (ctx)
        stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
    SIM_CALL(SIM_NEEDS_INIT);
    if (!ctx)
        return CUDA_ERROR_INVALID_VALUE;
    if (depth == STACK_DEPTH)
        return sim_hazard("contexts are pushed and never popped");
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx) {
    SIM_CALL(SIM_ALWAYS);
    if (!depth)
        return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (pctx)
        *pctx = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    *device = sim_current_device();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_TRY(sim_refuse_if(sim_any_capture(), __func__));
    sim_count.host_waits++;
    sim_finish_device(sim_current_device());
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *canAccessPeer, CUdevice dev, CUdevice peerDev) {
    SIM_CALL(SIM_NEEDS_INIT);
    *canAccessPeer = sim.peers && dev != peerDev;
    SIM_TRY(check_device(dev));
    return check_device(peerDev);
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned Flags) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    int device = sim_current_device(), owner = (int)(peerContext - contexts);
    if (Flags || !sim.peers || owner == device)
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (sim_peer_enabled(device, owner))
        return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    contexts[device].peers |= 1U << owner;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    *free = sim_free_memory(sim_current_device());
    *total = sim.card.memory;
    return CUDA_SUCCESS;
}

static CUresult describe(CUresult error, bool in_words, const char **text) {
#define ERROR(name, words)                                                                         \
    { CUDA_##name, "CUDA_" #name, words }
    static const struct {
        CUresult error;
        const char *name, *words;
    } known[] = {
        ERROR(SUCCESS, "no error"),
        ERROR(ERROR_INVALID_VALUE, "invalid argument"),
        ERROR(ERROR_OUT_OF_MEMORY, "out of memory"),
        ERROR(ERROR_NOT_INITIALIZED, "initialization error"),
        ERROR(ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
        ERROR(ERROR_INVALID_DEVICE, "invalid device ordinal"),
        ERROR(ERROR_INVALID_CONTEXT, "invalid device context"),
        ERROR(ERROR_INVALID_HANDLE, "invalid resource handle"),
        ERROR(ERROR_NOT_READY, "device not ready"),
        ERROR(ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
        ERROR(ERROR_NOT_SUPPORTED, "operation not supported"),
        ERROR(ERROR_UNKNOWN, "unknown error"),
    };
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        if (known[i].error == error) {
            *text = in_words ? known[i].words : known[i].name;
            return CUDA_SUCCESS;
        }
    }
    *text = NULL;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult error, const char **pStr) { return describe(error, false, pStr); }

CUresult cuGetErrorString(CUresult error, const char **pStr) { return describe(error, true, pStr); }

static CUresult not_simulated(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* PyTorch insists on finding functions that it may never call, so every name resolves. */
CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *symbolStatus) {
    (void)cudaVersion, (void)flags;
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char versioned[128];
    snprintf(versioned, sizeof versioned, "%s_v2", symbol);
    *pfn = dlsym(self, versioned);
    if (!*pfn)
        *pfn = dlsym(self, symbol);
    if (!*pfn)
        memcpy(pfn, &(CUresult(*)(void)){not_simulated}, sizeof *pfn);
    dlclose(self);
    if (symbolStatus)
        *symbolStatus = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}
