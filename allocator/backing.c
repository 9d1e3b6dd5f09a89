#include "allocator/backing.h"

#include "allocator/pages.h"

/* From CUDA 12.2, which the header that we are built with may predate. */
enum { LOCATION_HOST_NUMA = 3, ATTRIBUTE_HOST_NUMA_ID = 134 };

static atomic_size_t host_page_bytes;

size_t pw_host_page_bytes(void) { return host_page_bytes; }

static CUmemAllocationProp host_properties(const pw_device *device) {
    int node = 0;
    pw_driver.device_attribute(&node, (CUdevice_attribute)ATTRIBUTE_HOST_NUMA_ID,
                               device->context->device);
    /* A machine with no NUMA nodes gives -1, which the driver would refuse. */
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = (CUmemLocationType)LOCATION_HOST_NUMA, .id = node < 0 ? 0 : node}};
}

static void count(pw_device *device, const pw_home *home, bool created) {
    if (!home->backing.on_host) {
        (created ? pw_class_up : pw_class_down)(device->stats.held_bytes, PAGEWEAVE_LARGE,
                                                home->size);
        return;
    }
    (created ? pw_count_up : pw_count_down)(&device->stats.host_page_bytes, home->size);
    host_page_bytes += created ? home->size : -home->size;
}

pageweave_status pw_backing_create(pw_device *device, pw_home *home, bool on_host) {
    if (!on_host)
        PW_TRY(pw_room_for(device, home->size, device->headroom));
    CUmemAllocationProp properties = on_host ? host_properties(device) : pw_page_properties(device);
    pageweave_status status =
        PW_CALL(create, &home->backing.page.handle, home->size, &properties, 0);
    if (on_host && status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "the driver would not pin %s of host pages",
                       PW_SIZE(home->size));
    PW_TRY(status);
    home->backing.page.created = true;
    home->backing.on_host = on_host;
    count(device, home, true);
    return PAGEWEAVE_OK;
}

pageweave_status pw_backing_map(pw_device *device, pw_home *home) {
    if (!home->backing.page.mapped) {
        PW_TRY(PW_CALL(map, home->start, home->size, 0, home->backing.page.handle, 0));
        home->backing.page.mapped = true;
        device->stats.map_calls++;
    }
    return pw_grant_access(device, home->start, home->size);
}

pageweave_status pw_backing_unmap(pw_device *device, pw_home *home) {
    if (home->backing.page.mapped) {
        PW_TRY(PW_CALL(unmap, home->start, home->size));
        home->backing.page.mapped = false;
        device->stats.unmap_calls++;
    }
    return PAGEWEAVE_OK;
}

pageweave_status pw_backing_drop(pw_device *device, pw_home *home) {
    PW_TRY(pw_backing_unmap(device, home));
    if (home->backing.page.created) {
        PW_TRY(PW_CALL(release, home->backing.page.handle));
        count(device, home, false);
        home->backing = (pw_backing){0};
    }
    return PAGEWEAVE_OK;
}
