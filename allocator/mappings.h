/* The cache of mappings. Each stays mapped after its block is freed, and is checked only when
 * wanted, so nothing is ever invalidated. */
#pragma once

#include "allocator/types.h"

/* These are for stitch.c. A new mapping maps nothing, and may be dropped while it is
 * idle. */
pageweave_status pw_mapping_create(pw_device *device, pw_stream *stream, size_t pages,
                                   pw_mapping **mapping);
pageweave_status pw_mapping_map(pw_device *device, pw_mapping *mapping, size_t position,
                                uint32_t page);
pageweave_status pw_mapping_unmap(pw_device *device, pw_mapping *mapping, size_t position);

/* Call once pages have been mapped or unmapped. */
void pw_mapping_list_runs(pw_mapping *mapping, bool usable);

pageweave_status pw_mapping_grant_access(const pw_device *device, const pw_mapping *mapping);

/* For what a position holds, which may be PW_NO_PAGE. */
static inline bool pw_is_marked(const pw_device *device, uint32_t page) {
    return page < device->page_count && device->pages[page].marked;
}

/* Whether no work can still be using an idle mapping. */
bool pw_mapping_is_quiet(pw_device *device, const pw_mapping *mapping);

void pw_mapping_leave(pw_device *device, const pw_block *block);

/* May release the lock, to wait for the GPU. */
void pw_mappings_enforce_budget(pw_device *device);

/* Unmaps the marked pages from every mapping. They must be idle. */
pageweave_status pw_mappings_drop_marked(pw_device *device);
