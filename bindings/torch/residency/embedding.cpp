/* A lookup of a few rows reads them on the host, so that the table need not come back. */
#include <ATen/ops/embedding_native.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "residency/paged.h"
#include "translate.h"

namespace pageweave::paging {
namespace {

pageweave_buffer *table_on_host(const at::Tensor &table, const at::Tensor &indices) {
    Paged *paged =
        table.has_storage() ? Paged::of(*table.storage().unsafeGetStorageImpl()) : nullptr;
    pageweave_buffer *buffer = paged ? paged->buffer() : nullptr;
    bool usual = buffer && table.dim() == 2 && table.is_contiguous() && indices.numel() &&
                 indices.device() == table.device() &&
                 (indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt) &&
                 !is_capturing(c10::cuda::getCurrentCUDAStream(paged->device()));
    return usual && pageweave_buffer_prefers_gather(buffer, indices.numel() * table.size(1) *
                                                                table.element_size())
               ? buffer
               : nullptr;
}

/* Undefined if PyTorch's own kernel has to do it, or to complain. */
at::Tensor gathered(const at::Tensor &table, const at::Tensor &indices) {
    pageweave_buffer *buffer = table_on_host(table, indices);
    if (!buffer)
        return {};
    size_t row_size = table.size(1) * table.element_size();
    at::Tensor wanted = indices.cpu().to(at::kLong).contiguous();
    std::vector<size_t> offsets;
    for (int64_t row : c10::IntArrayRef(wanted.const_data_ptr<int64_t>(), wanted.numel())) {
        if (row < 0 || row >= table.size(0))
            return {};
        offsets.push_back(table.storage_offset() * table.element_size() + row * row_size);
    }
    std::vector<int64_t> shape = indices.sizes().vec();
    shape.push_back(table.size(1));
    at::Tensor rows = at::empty(shape, table.options().device(at::kCPU));
    pageweave_status status = pageweave_buffer_gather(buffer, offsets.data(), offsets.size(),
                                                      row_size, rows.mutable_data_ptr());
    return status == PAGEWEAVE_OK ? rows.to(table.device()) : at::Tensor();
}

at::Tensor embedding(const at::Tensor &table, const at::Tensor &indices, c10::SymInt padding,
                     bool scales, bool sparse) {
    at::Tensor rows = gathered(table, indices);
    return rows.defined()
               ? rows
               : at::native::embedding_symint(table, indices, std::move(padding), scales, sparse);
}

} // namespace

/* As the GPU's kernel it lies below autograd, tracing and every mode. Returns NULL, or what went
 * wrong. */
ADAPTER_EXPORT const char *pageweave_paging_gather_embeddings() {
    return reason_for_failure([] {
        static auto &library = *new torch::Library(torch::Library::IMPL, "aten",
                                                   c10::DispatchKey::CUDA, __FILE__, __LINE__);
        library.impl("embedding", TORCH_FN(embedding));
    });
}

} // namespace pageweave::paging
