/* A lookup in a table that is paged out copies the rows straight into its result. That is exact,
 * since the kernel would only copy them too, and needs no room for the table. */
#include <ATen/ops/empty.h>
#include <ATen/ops/index_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <torch/library.h>

#include "residency/holds.h"
#include "translate.h"

namespace pageweave::paging {
namespace {

c10::DispatchKeySet below(c10::DispatchKeySet keys) {
    return keys &
           c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect)
               .add(c10::DispatchKey::PythonDispatcher);
}

/* Undefined if PyTorch's own kernel has to do it, or to complain. The table is then ready for it.
 */
template <typename... Arguments>
at::Tensor looked_up(c10::DispatchKeySet keys, const at::Tensor &table,
                     const Arguments &...others) {
    Holds &holds = Holds::of_this_thread();
    Paged *paged = holds.awaiting_lookup(*table.unsafeGetTensorImpl());
    if (!paged)
        return {};
    Selection selection = lookup_of(table, others...);
    auto stream = c10::cuda::getCurrentCUDAStream(paged->device());
    std::optional<Footprint> footprint;
    if (selection.is_side_by_side && below(keys).highestPriorityTypeId() == c10::DispatchKey::CUDA)
        footprint = Footprint::of(selection, stream);
    if (footprint) {
        std::vector<int64_t> shape = selection.indices->sizes().vec();
        shape.insert(shape.end(), table.sizes().begin() + 1, table.sizes().end());
        at::Tensor rows = at::empty(shape, table.options());
        if (pageweave_buffer_read_rows(paged->buffer(), footprint->rows(), rows.mutable_data_ptr(),
                                       stream) == PAGEWEAVE_OK)
            return rows;
    }
    holds.use(table.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl(), Use::READ);
    holds.make_ready();
    return {};
}

at::Tensor index(c10::DispatchKeySet keys, const at::Tensor &table,
                 const c10::List<std::optional<at::Tensor>> &indices) {
    at::Tensor rows = looked_up(keys, table, indices);
    return rows.defined() ? rows : at::_ops::index_Tensor::redispatch(below(keys), table, indices);
}

at::Tensor index_select(c10::DispatchKeySet keys, const at::Tensor &table, int64_t dimension,
                        const at::Tensor &indices) {
    at::Tensor rows = looked_up(keys, table, dimension, indices);
    return rows.defined()
               ? rows
               : at::_ops::index_select::redispatch(below(keys), table, dimension, indices);
}

} // namespace

/* These kernels lie below autograd, tracing and every mode, and just above the GPU's own. An
 * embedding calls the second. Returns NULL, or what went wrong. */
ADAPTER_EXPORT const char *pageweave_paging_serve_lookups() {
    return reason_for_failure([] {
        static auto &library = *new torch::Library(
            torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
        library.impl("index.Tensor", TORCH_FN(index));
        library.impl("index_select", TORCH_FN(index_select));
        are_lookups_served = true;
    });
}

} // namespace pageweave::paging
