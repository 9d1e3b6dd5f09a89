/* Autograd asks its engine for hooks for each tensor that it saves. Answering there covers every
 * thread, and Python, torch.func and the script's own hooks see nothing of it. */
#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <memory>

namespace pageweave {

/* Is given the address of the innermost Python pack hook, or NULL. Returning no hooks leaves the
 * tensor to that one. It is not asked while hooks are disabled or the compiler is tracing. */
using HooksProvider = std::unique_ptr<torch::autograd::SavedVariableHooks> (*)(const void *pack);

/* Call it before the patch of the engine is committed. */
void provide_saved_tensor_hooks(HooksProvider provider);

} // namespace pageweave
