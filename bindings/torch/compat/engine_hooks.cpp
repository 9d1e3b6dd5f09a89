#include "compat/engine_hooks.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>

#include "compat/patches.h"
#include "compat/versions.h"

namespace pageweave {
namespace {

using torch::autograd::Engine;

/* A member function takes its object as the first argument. */
using HooksGetter = std::unique_ptr<torch::autograd::SavedVariableHooks> (*)(Engine *);
HooksGetter original_getter;
HooksProvider our_provider;

const void *innermost_pack_hook() {
    const auto &stack = at::SavedTensorDefaultHooks::get_tls_state().stack;
    if (stack.empty())
        return nullptr;
    const auto &pack = stack.top().first;
    return pack SINCE_2_5(.ptr(&pack.pyinterpreter()));
}

std::unique_ptr<torch::autograd::SavedVariableHooks> get_hooks(Engine *engine) {
    bool usable = at::SavedTensorDefaultHooks::is_enabled()
        SINCE_2_5(&&!at::SavedTensorDefaultHooks::get_tls_state().is_tracing);
    auto ours = usable ? our_provider(innermost_pack_hook()) : nullptr;
    return ours ? std::move(ours) : original_getter(engine);
}

/* Where the Itanium ABI keeps a virtual function's place in its table. */
size_t getter_slot() {
    auto member = &Engine::get_default_saved_variable_hooks;
    uintptr_t offset = 0;
    std::memcpy(&offset, &member, sizeof offset);
    return offset / sizeof(void *);
}

/* The class's table is changed, not the object: PyTorch makes the engine anew after a fork. */
const Patch engine_patch("torch::autograd::Engine::get_default_saved_variable_hooks",
                         [](const char *default_engine, PyObject *) -> std::vector<Write> {
                             Engine &engine =
                                 reinterpret_cast<Engine &(*)()>(find_symbol(default_engine))();
                             void **slot = *reinterpret_cast<void ***>(&engine) + getter_slot();
                             if (!original_getter)
                                 original_getter = reinterpret_cast<HooksGetter>(*slot);
                             return {{slot, reinterpret_cast<void *>(get_hooks)}};
                         });

} // namespace

void provide_saved_tensor_hooks(HooksProvider provider) { our_provider = provider; }

} // namespace pageweave
