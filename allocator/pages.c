#include "allocator/pages.h"

static CUmemLocation location_of(int ordinal) {
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal};
}

CUmemAllocationProp pw_page_properties(const pw_device *device) {
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes =
                                     device->exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                        : CU_MEM_HANDLE_TYPE_NONE,
                                 .location = location_of(device->context->ordinal)};
}

static pageweave_status set_access(const pw_device *device, uintptr_t address, size_t size,
                                   CUmemAccess_flags access) {
    CUmemAccessDesc grants[PW_MAX_DEVICES];
    size_t count = 0;
    for (int ordinal = 0; ordinal < PW_MAX_DEVICES; ordinal++)
        if (ordinal == device->context->ordinal || (device->peers >> ordinal & 1))
            grants[count++] = (CUmemAccessDesc){location_of(ordinal), access};
    return PW_CALL(set_access, address, size, grants, count);
}

pageweave_status pw_grant_access(const pw_device *device, uintptr_t address, size_t size) {
    return set_access(device, address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

pageweave_status pw_forbid_writes(const pw_device *device, uintptr_t address, size_t size) {
    return set_access(device, address, size, CU_MEM_ACCESS_FLAGS_PROT_READ);
}

pageweave_status pw_room_for(pw_device *device, size_t bytes, size_t keep_free) {
    if (bytes > pw_room_under_limit(device))
        return PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
    size_t driver_free = 0, total = 0;
    PW_TRY(PW_CALL(memory_info, &driver_free, &total));
    device->ceiling = pw_saturating_sub(pw_reserved(device) + driver_free, device->headroom);
    return bytes + keep_free <= driver_free ? PAGEWEAVE_OK : PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
}

pageweave_status pw_pages_populate(pw_device *device, pw_run run) {
    CUmemAllocationProp properties = pw_page_properties(device);
    size_t size = device->page_size;
    for (size_t index = run.first; index < run.first + run.count; index++) {
        pw_page *page = &device->pages[index];
        if (!page->created) {
            PW_TRY(PW_CALL(create, &page->handle, size, &properties, 0));
            page->created = true;
            pw_count_up(&device->stats.handles, 1);
            pw_class_up(device->stats.held_bytes, PAGEWEAVE_LARGE, size);
        }
        if (!page->mapped) {
            PW_TRY(PW_CALL(map, pw_page_address(device, index), size, 0, page->handle, 0));
            page->mapped = true;
            device->stats.map_calls++;
        }
    }
    return pw_grant_access(device, pw_page_address(device, run.first), run.count * size);
}

static bool unmap(pw_device *device, size_t index) {
    if (PW_CALL(unmap, pw_page_address(device, index), device->page_size) != PAGEWEAVE_OK)
        return false;
    device->pages[index].mapped = false;
    device->stats.unmap_calls++;
    return true;
}

pw_run pw_pages_unmap(pw_device *device, pw_run run) {
    pw_run done = {run.first + run.count, 0};
    while (done.first > run.first && unmap(device, done.first - 1))
        done = (pw_run){done.first - 1, done.count + 1};
    return done;
}

void pw_pages_drop(pw_device *device, pw_run run) {
    for (size_t index = run.first; index < run.first + run.count; index++) {
        pw_page *page = &device->pages[index];
        if (page->mapped)
            unmap(device, index);
        if (page->created && !page->mapped && PW_CALL(release, page->handle) == PAGEWEAVE_OK) {
            page->created = false;
            pw_count_down(&device->stats.handles, 1);
            pw_class_down(device->stats.held_bytes, PAGEWEAVE_LARGE, device->page_size);
        }
        device->stranded_pages |= page->created;
    }
}
