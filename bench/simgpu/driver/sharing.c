/* GPU memory between processes. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "bench/simgpu/driver/state.h"

typedef struct {
    int pid;
    sim_backing backing;
} plain_handle;

/* With a position of its own, unlike a duplicate. */
static int reopen(int pid, int file) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, file);
    return open(path, O_RDWR | O_CLOEXEC);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    plain_handle shared;
    memset(&shared, 0, sizeof shared);
    shared.pid = getpid();
    SIM_TRY(sim_backing_of_plain(dptr, &shared.backing));
    memset(pHandle, 0, sizeof *pHandle);
    memcpy(pHandle, &shared, sizeof shared);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned Flags) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    (void)Flags;
    plain_handle shared;
    memcpy(&shared, &handle, sizeof shared);
    shared.backing.file = shared.pid == getpid() ? -1 : reopen(shared.pid, shared.backing.file);
    shared.backing.device = sim_current_device();
    return shared.backing.file < 0 ? CUDA_ERROR_INVALID_HANDLE
                                   : sim_adopt_as_plain(shared.backing, pdptr);
}

/* The descriptor's position says all: the offset, and in the bits that it leaves zero, the number
 * of granules and the GPU. */
CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags) {
    SIM_CALL(SIM_NEEDS_HEALTH);
    sim_backing backing;
    SIM_TRY(sim_backing_of_handle(handle, &backing));
    if (handleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || flags)
        return CUDA_ERROR_INVALID_VALUE;
    int descriptor = reopen(getpid(), backing.file);
    if (descriptor < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    lseek(descriptor,
          (off_t)(backing.offset + backing.size / SIM_GRANULE * SIM_MAX_DEVICES) + backing.device,
          SEEK_SET);
    memcpy(shareableHandle, &descriptor, sizeof descriptor);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType) {
    SIM_CALL(SIM_NEEDS_HEALTH);
    int descriptor = (int)(uintptr_t)osHandle;
    off_t position = lseek(descriptor, 0, SEEK_CUR);
    if (shHandleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || position < (off_t)SIM_GRANULE)
        return CUDA_ERROR_INVALID_VALUE;
    size_t low_bits = (size_t)position % SIM_GRANULE;
    sim_backing backing = {.file = fcntl(descriptor, F_DUPFD_CLOEXEC, 0),
                           .device = (int)(low_bits % SIM_MAX_DEVICES),
                           .offset = (uint64_t)position - low_bits,
                           .size = low_bits / SIM_MAX_DEVICES * SIM_GRANULE};
    return backing.file < 0 ? CUDA_ERROR_OPERATING_SYSTEM : sim_adopt_as_handle(backing, handle);
}
