/* The adapter's entry point, which Python calls once PyTorch has been imported. */
#include "adapter.h"
#include "compat/patches.h"
#include "compat/versions.h"
#include "translate.h"

/* Storing to this variable needs no write of ours, so its row is only probed. */
static const pageweave::Patch allocator_patch("c10::cuda::CUDACachingAllocator::allocator",
                                              [](const char *symbol, PyObject *) {
                                                  pageweave::find_symbol(symbol);
                                                  return std::vector<pageweave::Write>();
                                              });

/* Returns NULL, or why PyTorch keeps its own allocators. */
ADAPTER_EXPORT const char *pageweave_adapter_install() {
    return pageweave::reason_for_failure([] {
        TORCH_CHECK(!pageweave::caching::get()->initialized(), "CUDA has already been initialised");
        /* PyTorch parses its options once, and then insists that they name no foreign backend.
         * Have it do so now, while ours are out of the variable. */
        pageweave::caching::CUDAAllocatorConfig::instance();
        pageweave::commit_patches();
        pageweave::install_host_allocator();
        pageweave::install_device_allocator();
    });
}
