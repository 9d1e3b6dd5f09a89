#include "residency/observers.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <memory>

#include "residency/owner.h"

namespace pageweave {
namespace {

void *begin_span(const char *name) try {
    auto listeners = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
    if (!listeners)
        return nullptr;
    auto span = std::make_unique<at::RecordFunction>(std::move(*listeners));
    span->before(name, c10::ArrayRef<const c10::IValue>());
    return span.release();
} catch (...) {
    return nullptr;
}

void end_span(void *span) { delete static_cast<at::RecordFunction *>(span); }

void after_node(const at::RecordFunction & /*call*/, at::ObserverContext * /*context*/) {
    auto node = torch::autograd::get_current_node();
    const auto *accumulator = dynamic_cast<torch::autograd::AccumulateGrad *>(node.get());
    if (accumulator && accumulator->variable.grad().defined())
        allocator_services()->label(accumulator->variable.grad().unsafeGetTensorImpl(),
                                    PAGEWEAVE_GRADIENTS);
}

} // namespace

void name_spans_in_the_profiler() { pageweave_set_profiler(begin_span, end_span); }

/* Has autograd's thread label each gradient as it is made. No other thread may read one meanwhile.
 * It needs pageweave as PyTorch's allocator. */
ADAPTER_EXPORT void pageweave_offload_label_gradients() {
    at::addGlobalCallback(at::RecordFunctionCallback(nullptr, after_node)
                              .scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

} // namespace pageweave
