/* The storages that autograd saves, on any of PyTorch's allocators.
 *
 * Such a storage is idle while nothing but its saves refers to it. Nothing can then write to it,
 * whether autograd would see that or not. */
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "pageweave.h"

namespace pageweave {

class SavedStorage;

/* The same storage and version counter with no autograd history, so that a saved output makes no
 * cycle. */
at::Tensor alias_of(const at::Tensor &tensor);

/* One save of a storage. */
class Save {
  public:
    static bool can_move(const at::Tensor &tensor, pageweave_urgency urgency);

    Save(const at::Tensor &tensor, pageweave_urgency urgency);

    /* It has the tensor's shape and version counter, but no storage. */
    const at::Tensor &description() const { return description_; }

    /* A new alias, ready for the current stream. */
    at::Tensor acquire();

  private:
    struct Forget {
        void operator()(pageweave_buffer *buffer) const { pageweave_buffer_forget(buffer); }
    };

    at::Tensor description_;
    std::shared_ptr<SavedStorage> storage_;
    std::unique_ptr<pageweave_buffer, Forget> counted_;
};

/* Flushes the managers on which this thread has saved since it last did. Returns the GPUs that
 * have a checkpoint's input among those saves, a bit for each. */
uint64_t flush_saves();

/* Where Python's object for a storage keeps its weak references. Call it before the first save. */
void set_weak_list_offset(ptrdiff_t offset);

} // namespace pageweave
