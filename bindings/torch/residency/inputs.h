/* Autograd keeps a saved input itself, so it sees a later `input.data = other`. Offload cannot, or
 * nothing would be idle. It keeps the input from the moment of such an assignment instead. */
#pragma once

#include <ATen/core/Tensor.h>

#include <list>

namespace pageweave {

/* One save of an input. */
class Input {
  public:
    explicit Input(const at::Tensor &tensor);
    Input(const Input &) = delete;
    Input &operator=(const Input &) = delete;
    ~Input();

    /* The input if it has been given other data since, and otherwise an undefined tensor. */
    at::Tensor if_replaced() const;

  private:
    /* While this lasts, no other tensor can get the address by which the save is found. */
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor_;
    std::list<at::Tensor>::iterator save_;
};

/* Call it once. */
void watch_replaced_data();

} // namespace pageweave
