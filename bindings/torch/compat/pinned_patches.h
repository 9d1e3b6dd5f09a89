/* Replacing the pinned allocator of a PyTorch that has no interface for that. */
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>

#include "compat/import_slots.h"

namespace pageweave {

/* Copies are reported by a plain function. Returns false for a build that calls it directly, and
 * not through an import slot, which leaves us deaf to them. */
inline bool redirect_pinned_calls(bool (*record_copy)(void *, void *, c10::cuda::CUDAStream),
                                  void (*empty_cache)()) {
    const char *record =
        "_ZN2at4cuda32CachingHostAllocator_recordEventEPvS1_N3c104cuda10CUDAStreamE";
    const char *empty = "_ZN2at4cuda31CachingHostAllocator_emptyCacheEv";
    redirect_imports("libtorch_", empty, reinterpret_cast<void *>(empty_cache));
    redirect_imports("libtorch_python", record, reinterpret_cast<void *>(record_copy));
    return redirect_imports("libtorch_cuda", record, reinterpret_cast<void *>(record_copy)) != 0;
}

/* PyTorch keeps using its own object, which from now on behaves as ours. It is static, so its
 * destructor is still called directly. */
inline void lend_virtual_table(const c10::Allocator &ours, c10::Allocator *theirs) {
    std::memcpy(static_cast<void *>(theirs), static_cast<const void *>(&ours), sizeof(void *));
}

} // namespace pageweave
