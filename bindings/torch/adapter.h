/* What the parts of the adapter offer one another. */
#pragma once

#include <cstddef>

#define ADAPTER_EXPORT extern "C" __attribute__((visibility("default")))

namespace pageweave {

void install_device_allocator();
void install_host_allocator();

ADAPTER_EXPORT void *pageweave_adapter_allocate_optional(size_t size, int device);

} // namespace pageweave
