/* Saved tensors as parcels. A storage is spilled by taking its memory away and restored by giving
 * it new memory, so no reference count changes and Python's lock is never needed. */
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace pageweave {

struct Record;

/* The same storage and version counter with no autograd history, so that a saved output makes no
 * cycle. */
at::Tensor alias_of(const at::Tensor &tensor);

/* One save of a storage, which stays spillable while nothing but such saves refers to it. */
class Save {
  public:
    static bool can_keep(const at::Tensor &tensor);

    explicit Save(const at::Tensor &tensor);
    Save(const Save &) = delete;
    Save &operator=(const Save &) = delete;
    ~Save();

    /* Only its description may be read: its data may be away. */
    const at::Tensor &description() const { return alias_; }

    /* A new alias, ready for the current stream. */
    at::Tensor claim();

  private:
    at::Tensor alias_;
    std::shared_ptr<Record> record_;
};

} // namespace pageweave
