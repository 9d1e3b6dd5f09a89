/* What the parts of the adapter offer one another. */
#pragma once

#define ADAPTER_EXPORT extern "C" __attribute__((visibility("default")))

namespace pageweave {

void install_device_allocator();
void install_host_allocator();

} // namespace pageweave
