/* The part of the CUDA runtime that PyTorch calls, in terms of the simulated driver. Preloaded,
 * these shadow libcudart 11, 12 and 13, whose error codes equal the driver's. The runtime's own
 * headers are avoided because they describe only one of those versions. */
#include <dlfcn.h>

#include "bench/simgpu/driver/launches.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

typedef struct {
    unsigned x, y, z;
} dim3;

typedef struct {
    dim3 grid, block;
    size_t shared;
    CUstream stream;
} launch_config;

static _Thread_local CUresult last_error;
static _Thread_local launch_config pushed[8];
static _Thread_local size_t pushed_count;

static CUresult note(CUresult result) {
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
        last_error = result;
    return result;
}

static CUresult use_device(int device) {
    CUcontext context = NULL;
    SIM_TRY(cuInit(0));
    SIM_TRY(cuDevicePrimaryCtxRetain(&context, device));
    return cuCtxSetCurrent(context);
}

static bool is_cuda_11(void) {
    static _Thread_local int found = -1;
    if (found < 0)
        found = dlopen("libcudart.so.11.0", RTLD_LAZY | RTLD_NOLOAD) != NULL;
    return found;
}

static CUresult bind_context(void) {
    return sim_current_device() >= 0 ? CUDA_SUCCESS : use_device(0);
}

/* Like the real runtime, start the driver or a context on first need. */
#define AFTER(start, call)                                                                         \
    CUresult started = (start);                                                                    \
    return note(started == CUDA_SUCCESS ? (call) : started)
#define WITH_DRIVER(call) AFTER(cuInit(0), call)
#define WITH_CONTEXT(call) AFTER(bind_context(), call)

CUresult cudaPeekAtLastError(void) {
    return simgpu_hazard()[0] ? CUDA_ERROR_ILLEGAL_ADDRESS : last_error;
}

CUresult cudaGetLastError(void) {
    CUresult error = cudaPeekAtLastError();
    last_error = CUDA_SUCCESS;
    return error;
}

const char *cudaGetErrorString(CUresult error) {
    const char *text = NULL;
    return cuGetErrorString(error, &text) == CUDA_SUCCESS ? text : "unrecognized error code";
}

const char *cudaGetErrorName(CUresult error) {
    const char *text = NULL;
    return cuGetErrorName(error, &text) == CUDA_SUCCESS ? text : "unrecognized error code";
}

CUresult cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }

CUresult cudaGetDriverEntryPointByVersion(const char *symbol, void **function, unsigned version,
                                          cuuint64_t flags, CUdriverProcAddressQueryResult *found) {
    return cuGetProcAddress(symbol, function, (int)version, flags, found);
}

CUresult cudaGetDriverEntryPoint(const char *symbol, void **function, cuuint64_t flags,
                                 CUdriverProcAddressQueryResult *found) {
    return cuGetProcAddress(symbol, function, 0, flags, found);
}

/* GPUs */

CUresult cudaGetDeviceCount(int *count) { WITH_DRIVER(cuDeviceGetCount(count)); }

CUresult cudaSetDevice(int device) { return note(use_device(device)); }

CUresult cudaGetDevice(int *device) {
    *device = sim_current_device() < 0 ? 0 : sim_current_device();
    return CUDA_SUCCESS;
}

CUresult cudaDeviceSynchronize(void) { WITH_CONTEXT(cuCtxSynchronize()); }

CUresult cudaDeviceGetAttribute(int *value, CUdevice_attribute attribute, int device) {
    WITH_DRIVER(cuDeviceGetAttribute(value, attribute, device));
}

CUresult cudaDeviceGetPCIBusId(char *text, int size, int device) {
    WITH_DRIVER(cuDeviceGetPCIBusId(text, size, device));
}

CUresult cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    WITH_DRIVER(cuDeviceCanAccessPeer(can, device, peer));
}

static CUresult enable_peer(int peer, unsigned flags) {
    CUcontext context = NULL;
    SIM_TRY(cuDevicePrimaryCtxRetain(&context, peer));
    return cuCtxEnablePeerAccess(context, flags);
}

CUresult cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    WITH_CONTEXT(enable_peer(peer, flags));
}

/* cudaDeviceProp lost several fields in CUDA 13. Its size_t fields are written as ints, over
 * zeros, which is right on the little-endian machines that CUDA runs on. */
static CUresult describe_device(char *properties, int device, bool cuda_13) {
#define AT(before_13, since_13, name)                                                              \
    { {before_13, since_13}, CU_DEVICE_ATTRIBUTE_##name }
    static const struct {
        size_t offset[2];
        CUdevice_attribute attribute;
    } fields[] = {
        AT(296, 296, MAX_SHARED_MEMORY_PER_BLOCK),
        AT(304, 304, MAX_REGISTERS_PER_BLOCK),
        AT(308, 308, WARP_SIZE),
        AT(320, 320, MAX_THREADS_PER_BLOCK),
        AT(324, 324, MAX_BLOCK_DIM_X),
        AT(328, 328, MAX_BLOCK_DIM_Y),
        AT(332, 332, MAX_BLOCK_DIM_Z),
        AT(336, 336, MAX_GRID_DIM_X),
        AT(340, 340, MAX_GRID_DIM_Y),
        AT(344, 344, MAX_GRID_DIM_Z),
        AT(360, 360, COMPUTE_CAPABILITY_MAJOR),
        AT(364, 364, COMPUTE_CAPABILITY_MINOR),
        AT(388, 384, MULTIPROCESSOR_COUNT),
        AT(400, 392, CAN_MAP_HOST_MEMORY),
        AT(584, 568, PCI_BUS_ID),
        AT(600, 584, ASYNC_ENGINE_COUNT),
        AT(604, 588, UNIFIED_ADDRESSING),
        AT(616, 596, L2_CACHE_SIZE),
        AT(624, 604, MAX_THREADS_PER_MULTIPROCESSOR),
        AT(640, 624, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        AT(648, 632, MAX_REGISTERS_PER_MULTIPROCESSOR),
        AT(696, 672, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        AT(712, 688, MAX_BLOCKS_PER_MULTIPROCESSOR),
    };
    enum { NAME_SIZE = 256, TOTAL_MEMORY_AT = 288, COMMON_SIZE = 728 };
    memset(properties, 0, COMMON_SIZE);
    SIM_TRY(cuDeviceGetName(properties, NAME_SIZE, device));
    memcpy(properties + TOTAL_MEMORY_AT, &sim.card.memory, sizeof(size_t));
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        int value = 0;
        SIM_TRY(cuDeviceGetAttribute(&value, fields[i].attribute, device));
        memcpy(properties + fields[i].offset[cuda_13], &value, sizeof value);
    }
    return CUDA_SUCCESS;
}

CUresult cudaGetDeviceProperties_v2(void *properties, int device) {
    WITH_DRIVER(describe_device(properties, device, false));
}

/* CUDA 11 and 13 both use the plain name. */
CUresult cudaGetDeviceProperties(void *properties, int device) {
    WITH_DRIVER(describe_device(properties, device, !is_cuda_11()));
}

/* Memory */

CUresult cudaMemGetInfo(size_t *free, size_t *total) { WITH_CONTEXT(cuMemGetInfo(free, total)); }

CUresult cudaMalloc(CUdeviceptr *pointer, size_t size) {
    *pointer = 0;
    WITH_CONTEXT(size ? cuMemAlloc(pointer, size) : CUDA_SUCCESS);
}

CUresult cudaFree(CUdeviceptr pointer) {
    WITH_CONTEXT(pointer ? cuMemFree(pointer) : CUDA_SUCCESS);
}

/* With no pool behind them, so they say nothing of the real ones' speed or memory. */
CUresult cudaMallocAsync(CUdeviceptr *pointer, size_t size) { return cudaMalloc(pointer, size); }

CUresult cudaFreeAsync(CUdeviceptr pointer) { return cudaFree(pointer); }

CUresult cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    WITH_CONTEXT(cuMemHostAlloc(pointer, size, flags | CU_MEMHOSTALLOC_DEVICEMAP));
}

CUresult cudaFreeHost(void *pointer) { WITH_CONTEXT(cuMemFreeHost(pointer)); }

CUresult cudaHostRegister(void *pointer, size_t size, unsigned flags) {
    WITH_CONTEXT(cuMemHostRegister(pointer, size, flags | CU_MEMHOSTREGISTER_DEVICEMAP));
}

CUresult cudaHostUnregister(void *pointer) { WITH_CONTEXT(cuMemHostUnregister(pointer)); }

CUresult cudaHostGetDevicePointer(CUdeviceptr *mapped, void *pointer, unsigned flags) {
    WITH_CONTEXT(cuMemHostGetDevicePointer(mapped, pointer, flags));
}

typedef struct {
    int type, device;
    uintptr_t on_device, on_host;
} pointer_attributes;

CUresult cudaPointerGetAttributes(pointer_attributes *attributes, uintptr_t pointer) {
    SIM_LOCK();
    sim_extent extent;
    if (sim_resolve(pointer, &extent))
        *attributes = (pointer_attributes){CU_MEMORYTYPE_DEVICE, extent.device, pointer, 0};
    else if (sim_pinning_of(pointer, 1) == SIM_PINNED)
        *attributes = (pointer_attributes){CU_MEMORYTYPE_HOST, 0, pointer, pointer};
    else
        *attributes = (pointer_attributes){0, -2, 0, pointer};
    return CUDA_SUCCESS;
}

CUresult cudaMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
    WITH_CONTEXT(cuMemcpy(to, from, size));
}

CUresult cudaMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, int kind, CUstream stream) {
    (void)kind;
    WITH_CONTEXT(cuMemcpyAsync(to, from, size, stream));
}

CUresult cudaMemcpyPeerAsync(CUdeviceptr to, int to_device, CUdeviceptr from, int from_device,
                             size_t size, CUstream stream) {
    (void)to_device, (void)from_device;
    WITH_CONTEXT(cuMemcpyPeerAsync(to, NULL, from, NULL, size, stream));
}

CUresult cudaMemsetAsync(CUdeviceptr pointer, int value, size_t size, CUstream stream) {
    WITH_CONTEXT(cuMemsetD8Async(pointer, (unsigned char)value, size, stream));
}

CUresult cudaMemset(CUdeviceptr pointer, int value, size_t size) {
    return cudaMemsetAsync(pointer, value, size, NULL);
}

/* Streams and events */

CUresult cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -1;
    return CUDA_SUCCESS;
}

CUresult cudaStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    WITH_CONTEXT(cuStreamCreateWithPriority(stream, flags, priority));
}

CUresult cudaStreamCreate(CUstream *stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }

CUresult cudaStreamGetPriority(CUstream stream, int *priority) {
    WITH_CONTEXT(cuStreamGetPriority(stream, priority));
}

CUresult cudaStreamDestroy(CUstream stream) { WITH_CONTEXT(cuStreamDestroy(stream)); }

CUresult cudaStreamQuery(CUstream stream) { WITH_CONTEXT(cuStreamQuery(stream)); }

CUresult cudaStreamSynchronize(CUstream stream) { WITH_CONTEXT(cuStreamSynchronize(stream)); }

CUresult cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    WITH_CONTEXT(cuStreamWaitEvent(stream, event, flags));
}

CUresult cudaLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    WITH_CONTEXT(cuLaunchHostFunc(stream, function, argument));
}

CUresult cudaEventCreateWithFlags(CUevent *event, unsigned flags) {
    WITH_CONTEXT(cuEventCreate(event, flags));
}

CUresult cudaEventCreate(CUevent *event) { return cudaEventCreateWithFlags(event, 0); }

CUresult cudaEventDestroy(CUevent event) { return note(cuEventDestroy(event)); }

CUresult cudaEventRecord(CUevent event, CUstream stream) {
    WITH_CONTEXT(cuEventRecord(event, stream));
}

CUresult cudaEventRecordWithFlags(CUevent event, CUstream stream) {
    return cudaEventRecord(event, stream);
}

CUresult cudaEventQuery(CUevent event) { WITH_CONTEXT(cuEventQuery(event)); }

CUresult cudaEventSynchronize(CUevent event) { WITH_CONTEXT(cuEventSynchronize(event)); }

CUresult cudaEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    WITH_CONTEXT(cuEventElapsedTime(milliseconds, start, end));
}

/* Every symbol of every module is the same few bytes. */
CUresult cudaGetSymbolAddress(void **address) {
    *address = sim_symbol;
    return CUDA_SUCCESS;
}

CUresult cudaMemcpyToSymbol(void) { return CUDA_SUCCESS; }

/* Graphs */

CUresult cudaStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return sim_capture_info(stream, status, NULL, NULL);
}

CUresult cudaStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                     CUgraph *graph) {
    return sim_capture_info(stream, status, id, graph);
}

/* In CUDA 11 it has three parameters. */
CUresult cudaStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                  CUgraph *graph) {
    return sim_capture_info(stream, status, id, is_cuda_11() ? NULL : graph);
}

CUresult cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    WITH_CONTEXT(cuStreamBeginCapture(stream, mode));
}

CUresult cudaStreamEndCapture(CUstream stream, CUgraph *graph) {
    WITH_CONTEXT(cuStreamEndCapture(stream, graph));
}

CUresult cudaThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return cuThreadExchangeStreamCaptureMode(mode);
}

CUresult cudaGraphGetNodes(CUgraph graph, void *nodes, size_t *count) {
    *count = 1;
    return graph && !nodes ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cudaGraphInstantiate(CUgraphExec *instance, CUgraph graph) {
    *instance = (CUgraphExec)graph;
    return CUDA_SUCCESS;
}

CUresult cudaGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph) {
    return cudaGraphInstantiate(instance, graph);
}

CUresult cudaGraphLaunch(CUgraphExec graph, CUstream stream) {
    WITH_CONTEXT(cuGraphLaunch(graph, stream));
}

SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
MAKES_HANDLE(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)
SUCCEEDS(cudaGraphRetainUserObject)

/* Between processes. An event is finished before it is shared, so the other side need not wait. */

CUresult cudaIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr pointer) {
    WITH_CONTEXT(cuIpcGetMemHandle(handle, pointer));
}

CUresult cudaIpcOpenMemHandle(CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags) {
    WITH_CONTEXT(cuIpcOpenMemHandle(pointer, handle, flags));
}

CUresult cudaIpcCloseMemHandle(CUdeviceptr pointer) { return cudaFree(pointer); }

CUresult cudaIpcGetEventHandle(CUipcEventHandle *handle, CUevent event) {
    memset(handle, 0, sizeof *handle);
    return cudaEventSynchronize(event);
}

CUresult cudaIpcOpenEventHandle(CUevent *event) { return cudaEventCreate(event); }

/* Kernels, which are registered in kernels.c. */

/* NOLINTBEGIN(bugprone-reserved-identifier): the runtime's own names */
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, CUstream stream) {
    pushed[pushed_count++] = (launch_config){grid, block, shared, stream};
    return 0;
}

CUresult __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, CUstream *stream) {
    launch_config config = pushed[--pushed_count];
    *grid = config.grid;
    *block = config.block;
    *shared = config.shared;
    *stream = config.stream;
    return CUDA_SUCCESS;
}

CUresult cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                          size_t shared, CUstream stream) {
    (void)block, (void)shared;
    sim_arguments given = {.parameters = arguments, .grid = {grid.x, grid.y}};
    WITH_CONTEXT(sim_launch_kernel(sim_function_of_stub(function), stream, given));
}

CUresult __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                            size_t shared, CUstream stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

CUresult __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return CUDA_SUCCESS;
}
/* NOLINTEND(bugprone-reserved-identifier) */

CUresult cudaLaunchCooperativeKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                                     size_t shared, CUstream stream) {
    return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

CUresult cudaLaunchKernelExC(const launch_config *config, const void *function, void **arguments) {
    return cudaLaunchKernel(function, config->grid, config->block, arguments, config->shared,
                            config->stream);
}

typedef struct {
    size_t shared, constant, local;
    int max_threads, registers, ptx_version, binary_version, cache_mode, max_dynamic_shared;
} function_attributes;

/* CUB refuses a PTX version that the build lacks. Builds name few minor versions, and those for
 * CUDA 13 none below 7.5, though the simulator lets them run on any GPU. */
CUresult cudaFuncGetAttributes(function_attributes *attributes) {
    SIM_LOCK();
    static int oldest;
    if (!oldest)
        oldest = dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD) ? 75 : 50;
    int version = sim.card.major == 7 ? 75 : 10 * (sim.card.major < 9 ? sim.card.major : 9);
    version = version < oldest ? oldest : version;
    *attributes = (function_attributes){.max_threads = 1024,
                                        .registers = 32,
                                        .ptx_version = version,
                                        .binary_version = version,
                                        .max_dynamic_shared = 48 << 10};
    return CUDA_SUCCESS;
}

CUresult cudaFuncSetAttribute(void) { return CUDA_SUCCESS; }

CUresult cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    *blocks = 2;
    return CUDA_SUCCESS;
}

#pragma GCC visibility pop
