/* offload:auto. Autograd asks its engine for hooks for each tensor that it saves. Answering there
 * covers every thread, and Python, torch.func and the script's own hooks see nothing of it. */
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <optional>

#include "adapter.h"
#include "compat/import_slots.h"
#include "compat/versions.h"
#include "keeper.h"

namespace pageweave {
namespace {

namespace autograd = torch::autograd;

std::atomic<uint64_t> saves_seen{0};

/* The node that is saving was the last to be made. */
bool is_output(const at::Tensor &tensor) {
    const autograd::Node *maker = autograd::impl::grad_fn_unsafe(tensor);
    return maker && maker->sequence_nr() + 1 == at::sequence_number::peek();
}

class Hooks final : public autograd::SavedVariableHooks {
  public:
    void call_pack_hook(const at::Tensor &tensor) override {
        saves_seen.fetch_add(1, std::memory_order_relaxed);
        version_ = tensor._version();
        bool leaf = !autograd::impl::grad_fn_unsafe(tensor);
        if (leaf && tensor.requires_grad()) {
            held_ = tensor;
            return;
        }
        if (!is_output(tensor))
            input_.emplace(tensor.getIntrusivePtr());
        if (Save::can_keep(tensor))
            save_.emplace(tensor);
        else
            held_ = leaf ? tensor : alias_of(tensor);
    }

    at::Tensor call_unpack_hook() override {
        /* Hooks turn off autograd's own check. */
        const at::Tensor &saved = save_ ? save_->description() : held_;
        TORCH_CHECK(saved._version() == version_,
                    "one of the variables needed for gradient computation has been modified by an "
                    "inplace operation: [",
                    saved.toString(), " ", saved.is_nested() ? c10::IntArrayRef() : saved.sizes(),
                    "] is at version ", saved._version(), "; expected version ", version_,
                    " instead. Hint: enable anomaly detection to find the operation that failed to "
                    "compute its gradient, with torch.autograd.set_detect_anomaly(True).");
        /* Autograd keeps an input itself, and so sees it if its .data has been replaced. */
        auto input = input_ ? input_->lock() : nullptr;
        if (input && input->has_storage() && saved.has_storage() &&
            !input->unsafe_storage().is_alias_of(saved.unsafeGetTensorImpl()->unsafe_storage()))
            return at::Tensor(std::move(input));
        return save_ ? save_->claim() : held_;
    }

    SINCE_2_7(
        std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
            const override { return std::nullopt; })

  private:
    std::optional<Save> save_;
    at::Tensor held_;
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> input_;
    int64_t version_ = 0;
};

/* A member function takes its object as the first argument. */
using HooksGetter = std::unique_ptr<autograd::SavedVariableHooks> (*)(autograd::Engine *);
HooksGetter original_getter;

std::unique_ptr<autograd::SavedVariableHooks> get_hooks(autograd::Engine *engine) {
    auto theirs = original_getter(engine);
    if (theirs || !at::SavedTensorDefaultHooks::is_enabled()
                      SINCE_2_5(|| at::SavedTensorDefaultHooks::get_tls_state().is_tracing))
        return theirs;
    return std::make_unique<Hooks>();
}

/* Where the Itanium ABI keeps a virtual function's place in its table. */
size_t getter_slot() {
    auto member = &autograd::Engine::get_default_saved_variable_hooks;
    uintptr_t offset = 0;
    std::memcpy(&offset, &member, sizeof offset);
    return offset / sizeof(void *);
}

} // namespace

/* The class's table is changed, not the object: PyTorch makes the engine anew after a fork. */
ADAPTER_EXPORT bool pageweave_spill_install() {
    void **table = *reinterpret_cast<void ***>(&autograd::Engine::get_default_engine());
    original_getter = reinterpret_cast<HooksGetter>(table[getter_slot()]);
    return overwrite_pointer(&table[getter_slot()], reinterpret_cast<void *>(get_hooks));
}

ADAPTER_EXPORT uint64_t pageweave_spill_saves_seen() { return saves_seen; }

} // namespace pageweave
