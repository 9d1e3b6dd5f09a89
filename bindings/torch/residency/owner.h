/* PyTorch's storages as buffers: the one owner behind every kind of offload. The library decides
 * and orders; this swaps a storage's memory, which changes no reference count and so never needs
 * Python's lock. It works on any of PyTorch's allocators.
 *
 * Data is copied only while it is idle. Nothing can then write to it, whether autograd would see
 * that or not. */
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "pageweave.h"

namespace pageweave {

class Record;

/* The same storage and version counter with no autograd history, so that a saved output makes no
 * cycle. */
at::Tensor alias_of(const at::Tensor &tensor);

/* One save of a storage, which is idle while nothing but such saves refers to it. */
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
    std::shared_ptr<Record> record_;
    std::unique_ptr<pageweave_buffer, Forget> counted_;
};

/* Opens it on first use. */
pageweave_manager *manager_of(c10::DeviceIndex device);

/* Flushes the managers on which this thread has saved since it last did. Returns the devices that
 * have a checkpoint's input among those saves, a bit for each. */
uint64_t flush_saves();

/* From now on no save moves anything, since any storage can be paged. */
void leave_saves_to_paging();

/* Where Python's object for a storage keeps its weak references. Call it before the first save. */
void set_weak_list_offset(ptrdiff_t offset);

} // namespace pageweave
