/* The one door to the CUDA driver, filled from libcuda.so.1 at run time. */
#pragma once

#include <cuda.h>
#include <stdbool.h>

#include "allocator/base/lock.h"
#include "allocator/base/report.h"

/* Symbols are spelled with their version, because cuda.h renames the plain names to whatever
 * is newest. All of these exist in driver 470. */
#define PW_DRIVER_BASICS(X)                                                                        \
    X(init, cuInit)                                                                                \
    X(error_name, cuGetErrorName)                                                                  \
    X(device_count, cuDeviceGetCount)                                                              \
    X(device_get, cuDeviceGet)                                                                     \
    X(device_bus_id, cuDeviceGetPCIBusId)                                                          \
    X(device_attribute, cuDeviceGetAttribute)                                                      \
    X(context_retain, cuDevicePrimaryCtxRetain)                                                    \
    X(context_state, cuDevicePrimaryCtxGetState)                                                   \
    X(context_current, cuCtxGetCurrent)                                                            \
    X(context_push, cuCtxPushCurrent_v2)                                                           \
    X(context_pop, cuCtxPopCurrent_v2)                                                             \
    X(context_synchronize, cuCtxSynchronize)                                                       \
    X(memory_info, cuMemGetInfo_v2)                                                                \
    X(alloc, cuMemAlloc_v2)                                                                        \
    X(free, cuMemFree_v2)                                                                          \
    X(host_alloc, cuMemHostAlloc)                                                                  \
    X(host_device_pointer, cuMemHostGetDevicePointer_v2)                                           \
    X(host_free, cuMemFreeHost)                                                                    \
    X(copy_to_device, cuMemcpyHtoDAsync_v2)                                                        \
    X(copy_to_host, cuMemcpyDtoHAsync_v2)                                                          \
    X(copy_on_device, cuMemcpyDtoDAsync_v2)                                                        \
    X(fill, cuMemsetD8Async)                                                                       \
    X(stream_create, cuStreamCreate)                                                               \
    X(stream_destroy, cuStreamDestroy_v2)                                                          \
    X(stream_query, cuStreamQuery)                                                                 \
    X(stream_synchronize, cuStreamSynchronize)                                                     \
    X(stream_capture_status, cuStreamIsCapturing)                                                  \
    X(swap_capture_mode, cuThreadExchangeStreamCaptureMode)                                        \
    X(stream_wait, cuStreamWaitEvent)                                                              \
    X(event_create, cuEventCreate)                                                                 \
    X(event_record, cuEventRecord)                                                                 \
    X(event_query, cuEventQuery)                                                                   \
    X(event_synchronize, cuEventSynchronize)

#define PW_DRIVER_REMAPPING(X)                                                                     \
    X(granularity, cuMemGetAllocationGranularity)                                                  \
    X(reserve, cuMemAddressReserve)                                                                \
    X(unreserve, cuMemAddressFree)                                                                 \
    X(create, cuMemCreate)                                                                         \
    X(release, cuMemRelease)                                                                       \
    X(map, cuMemMap)                                                                               \
    X(unmap, cuMemUnmap)                                                                           \
    X(set_access, cuMemSetAccess)                                                                  \
    X(export_handle, cuMemExportToShareableHandle)                                                 \
    X(import_handle, cuMemImportFromShareableHandle)

/* NULL before driver 525. */
#define PW_DRIVER_NEWER(X) X(stream_id, cuStreamGetId)

typedef struct {
#define PW_DECLARE(member, symbol) __typeof__(symbol) *member; /* NOLINT(bugprone-macro-*) */
    PW_DRIVER_BASICS(PW_DECLARE)
    PW_DRIVER_REMAPPING(PW_DECLARE)
    PW_DRIVER_NEWER(PW_DECLARE)
#undef PW_DECLARE
    bool has_remapping;
} pw_driver_table;

extern pw_driver_table pw_driver;

/* Loads and initialises the driver. The caller serialises calls. */
pageweave_status pw_driver_open(void);

/* Turns the result of `call` into a status and, on failure, the last error. */
pageweave_status pw_driver_check(CUresult result, const char *call);
#define PW_CALL(member, ...) pw_driver_check(pw_driver.member(__VA_ARGS__), PW_NAME_OF(member))
/* The same for a call that may wait for the GPU. */
#define PW_WAIT(member, ...) (PW_ASSERT_UNLOCKED(), PW_CALL(member, __VA_ARGS__))
#define PW_NAME_OF(member) (pw_driver_names.member)

typedef struct {
#define PW_DECLARE(member, symbol) const char *member;
    PW_DRIVER_BASICS(PW_DECLARE)
    PW_DRIVER_REMAPPING(PW_DECLARE)
#undef PW_DECLARE
} pw_driver_name_table;

extern const pw_driver_name_table pw_driver_names;
