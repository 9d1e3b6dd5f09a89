/* Seeing C++ code reach for a tensor's storage.
 *
 * `const_data_ptr()` is an inline read, for which PyTorch has no hook. But every way from a tensor
 * to its data first calls one of two virtual functions, `has_storage` and `storage`, so their
 * places in the virtual table are replaced. A storage that comes from Python with no tensor is seen
 * as it is unwrapped. Who is calling is told by the return address. */
#pragma once

#include <c10/core/StorageImpl.h>

#include <string>

namespace pageweave {

enum class CallSite : uint8_t {
    /* PyTorch's autograd, views and bindings. They launch no kernel, and hand no pointer on. */
    BOOKKEEPING = 1,
    /* PyTorch's kernels, and its accessors, which any code may have called. */
    PYTORCH,
    FOREIGN,
};

/* It takes a look at the loaded libraries only the first time that it meets an address. */
CallSite kind_of_call_site(const void *return_address);

/* The innermost foreign code on this thread's stack, for a message. Empty if there is none. */
std::string name_foreign_caller();

/* Whether the patches, once committed, do see PyTorch's accessors. Ask before observing. */
bool sees_accessors();

/* The observer may throw to the accessor's caller. It gets no tensor if a storage is unwrapped. */
void observe_storage_access(void (*observer)(c10::StorageImpl &, const c10::TensorImpl *,
                                             const void *return_address));

} // namespace pageweave
