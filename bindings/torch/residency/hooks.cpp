/* What autograd saves, handed to the owner; and the entry points that Python calls. */
#include <torch/csrc/autograd/function.h>

#include <optional>

#include "adapter.h"
#include "compat/engine_hooks.h"
#include "compat/patches.h"
#include "compat/versions.h"
#include "residency/inputs.h"
#include "residency/observers.h"
#include "residency/owner.h"
#include "residency/progress.h"
#include "residency/saved.h"
#include "translate.h"

namespace pageweave {
namespace {

namespace autograd = torch::autograd;

/* Python marks a block by pushing one of these pack hooks, which are then never called. */
const void *checkpoint_marker, *activations_marker;
std::atomic<bool> offloads_when_needed{false};
std::atomic<uint64_t> saves_seen{0};

/* Not a mask or a slice, which other layers share, and whose copy would free nothing. */
bool is_layer_input(const at::Tensor &tensor) {
    return tensor.requires_grad() && 2 * tensor.nbytes() >= tensor.storage().nbytes();
}

/* The node that is saving was the last to be made. */
bool is_output(const at::Tensor &tensor) {
    const autograd::Node *maker = autograd::impl::grad_fn_unsafe(tensor);
    return maker && maker->sequence_nr() + 1 == at::sequence_number::peek();
}

class Hooks final : public autograd::SavedVariableHooks {
  public:
    explicit Hooks(pageweave_urgency urgency) : urgency_(urgency) {}

    void call_pack_hook(const at::Tensor &tensor) override {
        saves_seen.fetch_add(1, std::memory_order_relaxed);
        version_ = tensor._version();
        bool leaf = !autograd::impl::grad_fn_unsafe(tensor);
        if (leaf && tensor.requires_grad()) {
            held_ = tensor;
            return;
        }
        if (!is_output(tensor))
            input_.emplace(tensor);
        if (!Save::can_move(tensor, urgency_))
            held_ = leaf ? tensor : alias_of(tensor);
        else if (urgency_ == PAGEWEAVE_MOVE_NOW && !is_layer_input(tensor))
            save_.emplace(tensor, PAGEWEAVE_MOVE_WHEN_IDLE);
        else
            save_.emplace(tensor, urgency_);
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
        if (at::Tensor replaced = input_ ? input_->if_replaced() : at::Tensor(); replaced.defined())
            return replaced;
        return save_ ? save_->acquire() : held_;
    }

    SINCE_2_7(
        std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
            const override { return std::nullopt; })

  private:
    pageweave_urgency urgency_;
    std::optional<Save> save_;
    at::Tensor held_;
    std::optional<Input> input_;
    int64_t version_ = 0;
};

std::unique_ptr<autograd::SavedVariableHooks> hooks_under(const void *pack) {
    if (pack ? pack != checkpoint_marker && pack != activations_marker : !offloads_when_needed)
        return nullptr;
    return std::make_unique<Hooks>(!pack                       ? PAGEWEAVE_MOVE_WHEN_NEEDED
                                   : pack == checkpoint_marker ? PAGEWEAVE_MOVE_NOW
                                                               : PAGEWEAVE_MOVE_WHEN_IDLE);
}

} // namespace

/* Those that return text return NULL, or what went wrong. */

/* Call it once, with its patches staged. */
ADAPTER_EXPORT const char *pageweave_offload_install(const void *checkpoint,
                                                     const void *activations,
                                                     ptrdiff_t weak_list_offset) {
    return reason_for_failure([&] {
        set_weak_list_offset(weak_list_offset);
        checkpoint_marker = checkpoint;
        activations_marker = activations;
        provide_saved_tensor_hooks(hooks_under);
        commit_patches();
        watch_replaced_data();
        name_spans_in_the_profiler();
    });
}

ADAPTER_EXPORT void pageweave_offload_when_needed() { offloads_when_needed = true; }

ADAPTER_EXPORT uint64_t pageweave_offload_saves_seen() { return saves_seen; }

ADAPTER_EXPORT const char *pageweave_offload_open(int device) {
    return reason_for_failure([&] { manager_of(static_cast<c10::DeviceIndex>(device)); });
}

/* Saves a layer's input ahead of autograd. That starts the write-back of the layer before's, which
 * is idle by now. */
ADAPTER_EXPORT const char *pageweave_offload_start(c10::TensorImpl *input, Save **started) {
    return reason_for_failure([&] {
        at::Tensor tensor(
            c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(input));
        if (Save::can_move(tensor, PAGEWEAVE_MOVE_NOW) && is_layer_input(tensor))
            *started = new Save(tensor, PAGEWEAVE_MOVE_NOW);
    });
}

/* A block's own saves and its end set the pace. */
ADAPTER_EXPORT void pageweave_offload_begin() { stop_reporting_operators(); }

/* Ends a block, and the saves that were started for it. */
ADAPTER_EXPORT const char *pageweave_offload_finish(Save **started, size_t count) {
    return reason_for_failure([&] {
        std::for_each(started, started + count, std::default_delete<Save>());
        report_next_operators(flush_saves());
    });
}

} // namespace pageweave
