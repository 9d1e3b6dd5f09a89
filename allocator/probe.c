#include "allocator/probe.h"

#include "allocator/pages.h"

typedef struct {
    pw_device *device;
    size_t size;
    CUdeviceptr address;
    CUmemGenericAllocationHandle handle;
    bool created;
    size_t mappings;
    CUstream stream;
} trial;

static pageweave_status map_again(trial *run) {
    CUdeviceptr at = run->address + run->mappings * run->size;
    PW_TRY(PW_CALL(map, at, run->size, 0, run->handle, 0));
    run->mappings++;
    return pw_grant_access(run->device, at, run->size);
}

/* A driver may offer a kind of handle and then refuse it. */
static pageweave_status create(trial *run) {
    pw_device *device = run->device;
    int offered = 0;
    pw_driver.device_attribute(&offered,
                               CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                               device->context->device);
    device->exportable = offered;
    CUmemAllocationProp properties = pw_page_properties(device);
    if (offered && pw_driver.create(&run->handle, run->size, &properties, 0) == CUDA_SUCCESS)
        return PAGEWEAVE_OK;
    device->exportable = false;
    properties = pw_page_properties(device);
    return PW_CALL(create, &run->handle, run->size, &properties, 0);
}

static pageweave_status try_mapping(trial *run) {
    int supported = 0;
    if (pw_driver.has_remapping)
        PW_TRY(PW_CALL(device_attribute, &supported,
                       CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                       run->device->context->device));
    if (!supported)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "the driver does not offer it");

    CUmemAllocationProp properties = pw_page_properties(run->device);
    PW_TRY(PW_CALL(granularity, &run->size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    PW_TRY(PW_CALL(reserve, &run->address, 2 * run->size, run->size, 0, 0));
    PW_TRY(create(run));
    run->created = true;
    return map_again(run);
}

static pageweave_status pass_through(const trial *run, CUdeviceptr in, CUdeviceptr out) {
    uint64_t written = ~(uint64_t)in, read = 0;
    pageweave_status status = PW_CALL(copy_to_device, in, &written, sizeof written, run->stream);
    if (status == PAGEWEAVE_OK)
        status = PW_CALL(copy_to_host, &read, out, sizeof read, run->stream);
    PW_TRY(PW_WAIT(stream_synchronize, run->stream));
    if (status == PAGEWEAVE_OK && read != written)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "a write to one address was not seen at the other");
    return status;
}

static pageweave_status try_aliasing(trial *run) {
    PW_TRY(map_again(run));
    PW_TRY(PW_CALL(stream_create, &run->stream, CU_STREAM_NON_BLOCKING));
    PW_TRY(pass_through(run, run->address, run->address + run->size));
    return pass_through(run, run->address + run->size, run->address);
}

static void clean_up(trial *run) {
    if (run->stream) {
        pw_driver.stream_synchronize(run->stream);
        pw_driver.stream_destroy(run->stream);
    }
    while (run->mappings--)
        pw_driver.unmap(run->address + run->mappings * run->size, run->size);
    if (run->created)
        pw_driver.release(run->handle);
    if (run->address)
        pw_driver.unreserve(run->address, 2 * run->size);
}

pageweave_status pw_probe(pw_device *device, size_t *granularity) {
    trial run = {.device = device};
    int ordinal = device->context->ordinal;
    pageweave_status status = try_mapping(&run);
    device->ability = status == PAGEWEAVE_OK ? PW_MAPPING : PW_SEGMENTS;
    if (status == PAGEWEAVE_OK && device->options->stitch) {
        status = try_aliasing(&run);
        if (status == PAGEWEAVE_OK)
            device->ability = PW_STITCHING;
    }
    clean_up(&run);
    *granularity = run.size;

    size_t driver_free = 0, total = 0;
    if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY &&
        pw_driver.memory_info(&driver_free, &total) == CUDA_SUCCESS && driver_free < 4 * run.size)
        return status;
    if (device->ability == PW_SEGMENTS)
        pw_say("GPU %d has no virtual memory management (%s); running without stitching, so "
               "memory can fragment",
               ordinal, pageweave_last_error());
    else if (status != PAGEWEAVE_OK)
        pw_say("GPU %d cannot map a page twice (%s); running without stitching, so more memory "
               "is reserved",
               ordinal, pageweave_last_error());
    return PAGEWEAVE_OK;
}
