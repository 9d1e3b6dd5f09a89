/* Whatever allocator PyTorch has, through the interface that tensors use, for the benchmark. */
#include "adapter.h"
#include "compat/versions.h"

using c10::cuda::CUDAStream;

namespace {

/* Those that this thread has asked for. */
thread_local std::vector<CUDAStream> streams;
thread_local cudaStream_t current;

} // namespace

ADAPTER_EXPORT cudaStream_t torch_stream(int number) {
    return streams.emplace_back(number ? c10::cuda::getStreamFromPool()
                                       : c10::cuda::getDefaultCUDAStream());
}

ADAPTER_EXPORT void *torch_malloc(size_t size, int /*device*/, cudaStream_t stream) {
    for (size_t index = 0; stream != current; index++) {
        c10::cuda::setCurrentCUDAStream(streams[index]);
        current = streams[index];
    }
    try {
        return pageweave::caching::get()->allocate(size).release_context();
    } catch (const c10::OutOfMemoryError &) {
        return nullptr;
    }
}

ADAPTER_EXPORT void torch_free(void *block) { pageweave::caching::get()->raw_deleter()(block); }
