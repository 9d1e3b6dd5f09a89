#include "residency/footprints.h"

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAException.h>
#include <c10/util/SmallVector.h>

#include <algorithm>

#include "compat/versions.h"

namespace pageweave::paging {
namespace {

/* A view of more rows counts as one that reaches from the first to the last. */
constexpr size_t MOST_ROWS_OF_A_VIEW = 1024;

/* A tensor's dimensions, but for one that may be left out, as rows of adjacent bytes. */
struct Layout {
    struct Axis {
        size_t size, stride;
    };
    size_t row_size, row_count = 1;
    c10::SmallVector<Axis, 4> axes; /* along which the rows repeat */

    explicit Layout(const c10::TensorImpl &tensor, int64_t left_out = -1)
        : row_size(tensor.itemsize()) {
        c10::SmallVector<Axis, 6> all;
        for (int64_t each = 0; each < tensor.dim(); each++)
            if (each != left_out && tensor.size(each) > 1 && tensor.strides()[each])
                all.push_back({static_cast<size_t>(tensor.size(each)),
                               static_cast<size_t>(tensor.strides()[each]) * tensor.itemsize()});
        std::sort(all.begin(), all.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
        for (Axis axis : all) {
            if (axis.stride <= row_size) {
                row_size += (axis.size - 1) * axis.stride;
            } else {
                axes.push_back(axis);
                row_count *= axis.size;
            }
        }
    }

    /* Given where each slice starts. */
    std::vector<size_t> offsets_from(std::vector<size_t> offsets) const {
        for (Axis axis : axes)
            for (size_t i = 0, count = offsets.size(); i < count * (axis.size - 1); i++)
                offsets.push_back(offsets[i] + axis.stride);
        return offsets;
    }
};

const c10::TensorImpl *tensor_in(const c10::IValue &value) {
    return value.isTensor() && value.toTensor().defined() ? value.unsafeToTensorImpl() : nullptr;
}

bool are_indices(const c10::TensorImpl *indices, const c10::TensorImpl &table,
                 bool may_be_on_host) {
    return indices && is_plain(*indices) && !indices->is_neg() &&
           (indices->dtype() == at::kLong || indices->dtype() == at::kInt) &&
           (indices->device() == table.device() || (may_be_on_host && indices->is_cpu()));
}

/* Otherwise PyTorch would give the result the order of their strides. */
bool would_be_contiguous(const Selection &selection) {
    const c10::TensorImpl &table = *selection.table;
    int64_t expected = 1;
    for (int64_t each = table.dim(); --each; expected *= table.size(each))
        if (table.strides()[each] != expected)
            return false;
    return !selection.dimension && selection.indices->is_contiguous() && !table.is_conj() &&
           !table.is_neg();
}

/* Of several tensors of indices, the one whose slices are the quickest to copy. */
template <typename Indices>
Selection by_list(const c10::TensorImpl *table, size_t count, Indices indices_at, bool is_lookup) {
    if (!table || !is_plain(*table) || static_cast<int64_t>(count) > table->dim())
        return {};
    Selection best;
    int given = 0;
    size_t least = 0;
    for (int64_t each = 0; each < static_cast<int64_t>(count); each++) {
        const c10::TensorImpl *indices = indices_at(each);
        if (!indices)
            continue;
        if (!are_indices(indices, *table, true))
            return {};
        auto most = static_cast<size_t>(indices->numel());
        Layout slice(*table, each);
        size_t cost = most * slice.row_count * (slice.row_size + PAGEWEAVE_SMALLEST_MOVED);
        if (!given++ || cost < least) {
            best = {table, indices, each, most, true};
            least = cost;
        }
    }
    best.is_side_by_side = is_lookup && given == 1 && would_be_contiguous(best);
    return best;
}

Selection along(const c10::TensorImpl *table, int64_t dimension, const c10::TensorImpl *indices,
                bool is_lookup) {
    if (!table || !is_plain(*table) || !are_indices(indices, *table, false) || indices->dim() != 1)
        return {};
    dimension += dimension < 0 ? table->dim() : 0;
    if (dimension < 0 || dimension >= table->dim())
        return {};
    Selection found{table, indices, dimension, static_cast<size_t>(indices->numel())};
    found.is_side_by_side = is_lookup && would_be_contiguous(found);
    return found;
}

/* One factor is a stack of matrices. The other is cut into a group for each, by rows or columns. */
Selection by_groups(const c10::TensorImpl *left, const c10::TensorImpl *right,
                    const c10::TensorImpl *ends) {
    if (!left || !right || !is_plain(*left) || !is_plain(*right) ||
        std::minmax({left->dim(), right->dim()}) != std::pair<int64_t, int64_t>(2, 3))
        return {};
    const c10::TensorImpl *stack = left->dim() == 3 ? left : right;
    if (!are_indices(ends, *stack, false) || ends->dim() != 1 || ends->numel() != stack->size(0))
        return {};
    auto members = static_cast<size_t>(stack == left ? right->size(1) : left->size(0));
    return {stack, ends, 0, members, false, true};
}

std::vector<int64_t> values_of(const c10::TensorImpl &indices, c10::cuda::CUDAStream stream) {
    c10::DeviceGuard guard(stream.device());
    Footprint extent = Footprint::extent_of(indices);
    c10::StorageImpl &storage = *indices.unsafe_storage().unsafeGetStorageImpl();
    const char *bytes = static_cast<const char *>(pointer_of(storage).get()) + extent.start;
    std::vector<char> copied;
    if (!indices.is_cpu()) {
        copied.resize(extent.end - extent.start);
        C10_CUDA_CHECK(
            cudaMemcpyAsync(copied.data(), bytes, copied.size(), cudaMemcpyDeviceToHost, stream));
        bytes = copied.data();
    }
    /* Indices in pinned memory may be the target of a copy that is still under way. */
    C10_CUDA_CHECK(cudaStreamSynchronize(stream));
    std::vector<int64_t> values(indices.numel());
    for (int64_t i = 0; i < indices.numel(); i++) {
        int64_t place = 0;
        for (int64_t each = indices.dim(), rest = i; each--; rest /= indices.size(each))
            place += rest % indices.size(each) * indices.strides()[each];
        values[i] = indices.dtype() == at::kLong ? reinterpret_cast<const int64_t *>(bytes)[place]
                                                 : reinterpret_cast<const int32_t *>(bytes)[place];
    }
    return values;
}

/* None if the ends are out of order. */
std::vector<int64_t> groups_with_members(const std::vector<int64_t> &ends) {
    std::vector<int64_t> groups;
    for (size_t each = 0; each < ends.size(); each++) {
        int64_t start = each ? ends[each - 1] : 0;
        if (ends[each] < start)
            return {};
        if (ends[each] > start)
            groups.push_back(static_cast<int64_t>(each));
    }
    return groups;
}

} // namespace

bool is_plain(const c10::TensorImpl &tensor) {
    return tensor.unsafe_storage() && !tensor.is_python_dispatch() && !tensor.is_nested() &&
           !tensor.is_quantized() && !tensor.has_symbolic_sizes_strides() && tensor.numel() &&
           !tensor.key_set().has(c10::DispatchKey::Functionalize) && !tensor._is_zerotensor();
}

Selection selection_of(Selector selector, c10::ArrayRef<const c10::IValue> inputs) {
    switch (selector) {
    case Selector::LOOKUP:
    case Selector::INDEXING: {
        if (!inputs[1].isList())
            return {};
        c10::ArrayRef<c10::IValue> list = inputs[1].toListRef();
        return by_list(
            tensor_in(inputs[0]), list.size(), [&](int64_t i) { return tensor_in(list[i]); },
            selector == Selector::LOOKUP);
    }
    case Selector::LOOKUP_ALONG:
    case Selector::INDEXING_ALONG:
        return inputs[1].isInt() ? along(tensor_in(inputs[0]), inputs[1].toInt(),
                                         tensor_in(inputs[2]), selector == Selector::LOOKUP_ALONG)
                                 : Selection{};
    case Selector::GROUPS:
    case Selector::GROUPS_BY_OPERATORS:
        return by_groups(tensor_in(inputs[0]), tensor_in(inputs[1]), tensor_in(inputs[2]));
    default: return {};
    }
}

Selection lookup_of(const at::Tensor &table, const c10::List<std::optional<at::Tensor>> &indices) {
    return by_list(
        table.unsafeGetTensorImpl(), indices.size(),
        [&](int64_t i) {
            std::optional<at::Tensor> each = indices.get(i);
            return each && each->defined() ? each->unsafeGetTensorImpl() : nullptr;
        },
        true);
}

Selection lookup_of(const at::Tensor &table, int64_t dimension, const at::Tensor &indices) {
    return along(table.unsafeGetTensorImpl(), dimension, indices.unsafeGetTensorImpl(), true);
}

Footprint Footprint::extent_of(const c10::TensorImpl &tensor) {
    int64_t last = tensor.storage_offset();
    for (int64_t each = 0; each < tensor.dim(); each++)
        last += (tensor.size(each) - 1) * tensor.strides()[each];
    return {static_cast<size_t>(tensor.storage_offset()) * tensor.itemsize(),
            static_cast<size_t>(last + 1) * tensor.itemsize()};
}

Footprint Footprint::of(const c10::TensorImpl &view) {
    Footprint found = extent_of(view);
    Layout layout(view);
    size_t extent = found.end - found.start;
    /* Each row costs a call, and then a second copy. */
    bool is_one = layout.row_count > MOST_ROWS_OF_A_VIEW ||
                  layout.row_count * (2 * layout.row_size + PAGEWEAVE_SMALLEST_MOVED) >= extent;
    found.row_size = is_one ? extent : layout.row_size;
    found.offsets = is_one ? std::vector{found.start} : layout.offsets_from({found.start});
    found.row_count = found.offsets.size();
    return found;
}

Footprint Footprint::at_most(const Selection &selection) {
    Footprint found = extent_of(*selection.table);
    Layout layout(*selection.table, selection.dimension);
    found.row_size = layout.row_size;
    found.row_count = layout.row_count * selection.most;
    return found;
}

std::optional<Footprint> Footprint::of(const Selection &selection, c10::cuda::CUDAStream stream) {
    const c10::TensorImpl &table = *selection.table;
    std::vector<int64_t> picked = values_of(*selection.indices, stream);
    if (selection.has_group_ends)
        picked = groups_with_members(picked);
    Footprint found = at_most(selection);
    int64_t length = table.size(selection.dimension);
    for (int64_t index : picked) {
        index += index < 0 && selection.counts_from_end ? length : 0;
        if (index < 0 || index >= length)
            return std::nullopt;
        found.offsets.push_back(found.start +
                                index * table.strides()[selection.dimension] * table.itemsize());
    }
    if (!selection.is_side_by_side) {
        std::sort(found.offsets.begin(), found.offsets.end());
        found.offsets.erase(std::unique(found.offsets.begin(), found.offsets.end()),
                            found.offsets.end());
    }
    found.offsets = Layout(table, selection.dimension).offsets_from(std::move(found.offsets));
    found.row_count = found.offsets.size();
    return found.row_count ? std::optional(std::move(found)) : std::nullopt;
}

bool Footprint::add(const Footprint &other) {
    if (row_size != other.row_size)
        return false;
    start = std::min(start, other.start);
    end = std::max(end, other.end);
    if (offsets != other.offsets)
        offsets.insert(offsets.end(), other.offsets.begin(), other.offsets.end());
    row_count = offsets.size();
    return true;
}

bool Footprint::has_rows_of(const Footprint &other) const {
    return std::all_of(other.offsets.begin(), other.offsets.end(), [&](size_t offset) {
        auto after = std::upper_bound(offsets.begin(), offsets.end(), offset);
        return after != offsets.begin() && offset + other.row_size <= after[-1] + row_size;
    });
}

} // namespace pageweave::paging
