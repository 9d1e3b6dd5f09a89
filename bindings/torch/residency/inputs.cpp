#include "residency/inputs.h"

#include <torch/library.h>

#include <mutex>
#include <unordered_map>

namespace pageweave {
namespace {

/* Nothing is freed under its lock, since that can call into Python. */
struct SavedInputs {
    std::mutex lock;
    /* For each save of a tensor, the tensor once its data has been replaced. */
    std::unordered_map<const c10::TensorImpl *, std::list<at::Tensor>> saves;
};

/* Never destroyed: graphs are freed until the very end of the process. */
SavedInputs &saved_inputs = *new SavedInputs; /* NOLINT(bugprone-unhandled-exception-at-new) */

/* Each assignment to `.data`, from Python or from C++, asks this first. It answers as PyTorch's own
 * kernel does. */
bool has_compatible_shallow_copy_type(const at::Tensor &self, const at::Tensor &from) {
    {
        /* A tensor's second reference can take Python's lock, so that is made before ours. */
        const at::Tensor second = self; /* NOLINT(performance-unnecessary-copy-initialization) */
        std::lock_guard<std::mutex> guard(saved_inputs.lock);
        auto found = saved_inputs.saves.find(self.unsafeGetTensorImpl());
        if (found != saved_inputs.saves.end())
            for (at::Tensor &save : found->second)
                if (!save.defined())
                    save = second;
    }
    return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

} // namespace

Input::Input(const at::Tensor &tensor) : tensor_(tensor.getIntrusivePtr()) {
    std::lock_guard<std::mutex> guard(saved_inputs.lock);
    auto &saves = saved_inputs.saves[tensor.unsafeGetTensorImpl()];
    save_ = saves.emplace(saves.end());
}

Input::~Input() {
    std::unique_lock<std::mutex> guard(saved_inputs.lock);
    auto found = saved_inputs.saves.find(tensor_._unsafe_get_target());
    at::Tensor freed_last = std::move(*save_);
    found->second.erase(save_);
    if (found->second.empty())
        saved_inputs.saves.erase(found);
    guard.unlock();
}

at::Tensor Input::if_replaced() const {
    std::unique_lock<std::mutex> guard(saved_inputs.lock);
    bool replaced = save_->defined();
    guard.unlock();
    /* Only the destructor takes it away. */
    return replaced ? *save_ : at::Tensor();
}

void watch_replaced_data() {
    /* Never destroyed, since that would take the kernels away. */
    static auto &kernels =
        *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    using Key = c10::DispatchKey;
    for (Key key : {Key::CPU, Key::CUDA, Key::AutogradCPU, Key::AutogradCUDA})
        kernels.impl("_has_compatible_shallow_copy_type",
                     torch::dispatch(key, TORCH_FN(has_compatible_shallow_copy_type)));
}

} // namespace pageweave
