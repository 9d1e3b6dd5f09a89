/* The adapter's entry point, which Python calls once PyTorch has been imported. */
#include <string>

#include "adapter.h"
#include "versions.h"

/* Returns NULL, or why PyTorch keeps its own allocators. */
ADAPTER_EXPORT const char *pageweave_adapter_install() {
    static std::string reason;
    try {
        TORCH_CHECK(!pageweave::caching::get()->initialized(), "CUDA has already been initialised");
        /* PyTorch parses its options once, and then insists that they name no foreign backend.
         * Have it do so now, while ours are out of the variable. */
        pageweave::caching::CUDAAllocatorConfig::instance();
        pageweave::install_host_allocator();
        pageweave::install_device_allocator();
        return nullptr;
    } catch (const c10::Error &error) {
        reason = error.what_without_backtrace();
    } catch (const std::exception &error) {
        reason = error.what();
    }
    return reason.c_str();
}
