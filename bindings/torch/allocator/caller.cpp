#include "allocator/caller.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <cstring>

#include "pageweave.h"

namespace pageweave {

/* An operation that records gradients makes its node, and then its few results. A custom
 * Function, such as a reentrant checkpoint, may make any number, with both modes of gradients off.
 */
unsigned activation_flag(size_t size) {
    constexpr size_t RESULTS_PER_NODE = 3;
    if (size < PAGEWEAVE_SMALLEST_MOVED)
        return 0;
    thread_local struct {
        uint64_t node;
        size_t results_left;
    } last;
    uint64_t node = at::sequence_number::peek();
    if (node != last.node)
        last = {node, RESULTS_PER_NODE};
    if (!last.results_left)
        return 0;
    const auto &state = c10::AutogradState::get_tls_state();
    if (!state.get_grad_mode())
        return state.get_fw_grad_mode() || state.get_inference_mode() ? 0 : PAGEWEAVE_ACTIVATION;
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
