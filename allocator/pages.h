/* Physical pages and their mappings. */
#pragma once

#include "allocator/types.h"

CUmemAllocationProp pw_page_properties(const pw_device *device);

/* Opens mapped addresses to the GPU and its peers. */
pageweave_status pw_grant_access(const pw_device *device, uintptr_t address, size_t size);
pageweave_status pw_forbid_writes(const pw_device *device, uintptr_t address, size_t size);

/* Fails unless `bytes` more fit under the limit and leave `keep_free` in the driver. */
pageweave_status pw_room_for(pw_device *device, size_t bytes, size_t keep_free);

/* Backs the heap's addresses. After a failure, drop the run. */
pageweave_status pw_pages_populate(pw_device *device, pw_run run);

/* Unmaps from the top down until the driver refuses, and returns the pages to drop. */
pw_run pw_pages_unmap(pw_device *device, pw_run run);

/* Unmaps and releases. What the driver refuses stays on record as stranded, where a later
 * populate reuses it and a later drop tries again. */
void pw_pages_drop(pw_device *device, pw_run run);
