#include "allocator/caller.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <atomic>
#include <cstring>

#include "adapter.h"
#include "pageweave.h"

namespace pageweave {
namespace {

std::atomic<const char *(*)(size_t)> adviser{nullptr};

} // namespace

ADAPTER_EXPORT void pageweave_adapter_set_adviser(const char *(*function)(size_t)) {
    adviser = function;
}

/* A trial's error is never read, and is not worth Python's lock. */
const char *advise(size_t size) {
    auto function = adviser.load();
    return function && !is_cudnn_trial() ? function(size) : nullptr;
}

/* An operation that records gradients makes its node, and then its few results. */
unsigned activation_flag(size_t size) {
    constexpr size_t SMALLEST = 64 << 10, RESULTS_PER_NODE = 3;
    if (size < SMALLEST)
        return 0;
    thread_local struct {
        uint64_t node;
        size_t results_left;
    } last;
    uint64_t node = at::sequence_number::peek();
    if (node != last.node)
        last = {node, RESULTS_PER_NODE};
    if (!last.results_left || !c10::GradMode::is_enabled())
        return 0;
    last.results_left--;
    return PAGEWEAVE_ACTIVATION;
}

/* Tensors are allocated by way of libtorch_cpu. A convolution asks for its workspace directly. */
int is_cudnn_trial() {
    std::array<void *, 48> frames{};
    int count = backtrace(frames.data(), frames.size());
    bool direct = false;
    for (int index = 0; index < count; index++) {
        Dl_info frame{};
        if (!dladdr(frames[index], &frame))
            continue;
        if (!direct && std::strstr(frame.dli_fname, "libtorch_cpu"))
            return 0;
        direct = direct || std::strstr(frame.dli_fname, "libtorch_cuda");
        if (direct && frame.dli_sname && std::strstr(frame.dli_sname, "convolution"))
            return 1;
    }
    return 0;
}

} // namespace pageweave
