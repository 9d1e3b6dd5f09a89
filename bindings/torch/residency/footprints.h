/* Which bytes of its storage an operator uses through one tensor. */
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/cuda/CUDAStream.h>

#include <optional>
#include <vector>

#include "pageweave.h"

namespace pageweave::paging {

/* How an operator picks slices of one of its arguments, the table. */
enum class Selector : uint8_t {
    NONE,
    LOOKUP,              /* index: (table, indices), into a new tensor */
    INDEXING,            /* the same arguments, in any other operator */
    LOOKUP_ALONG,        /* index_select: (table, dimension, indices), into a new tensor */
    INDEXING_ALONG,      /* the same arguments, in any other operator */
    GROUPS,              /* a grouped product: (left, right, the ends of the groups) */
    GROUPS_BY_OPERATORS, /* the same, as a loop over views in Python */
    PRODUCT,             /* a matrix product, which reads nothing if a factor is empty */
};

struct Selection {
    const c10::TensorImpl *table = nullptr, *indices = nullptr;
    int64_t dimension = 0;
    size_t most = 0;              /* slices that it can pick */
    bool counts_from_end = false; /* a negative index does */
    bool has_group_ends = false;  /* in place of indices */
    bool is_side_by_side = false; /* the result is just those slices, one after the other */
};

/* Its table is NULL unless the indices can be read, and mean what they usually do. */
Selection selection_of(Selector selector, c10::ArrayRef<const c10::IValue> inputs);
Selection lookup_of(const at::Tensor &table, const c10::List<std::optional<at::Tensor>> &indices);
Selection lookup_of(const at::Tensor &table, int64_t dimension, const at::Tensor &indices);

/* Whether its bytes are where its sizes and strides say, in its own storage. */
bool is_plain(const c10::TensorImpl &tensor);

struct Footprint {
    size_t start = 0, end = 0; /* of the tensor */
    size_t row_size = 0, row_count = 0;
    std::vector<size_t>
        offsets{}; /* of the rows; none until a selection's indices have been read */

    /* These need a plain tensor. The second has as many rows as the selection can pick. */
    static Footprint extent_of(const c10::TensorImpl &tensor);
    static Footprint of(const c10::TensorImpl &view);
    static Footprint at_most(const Selection &selection);

    /* Waits for the stream, for which the indices must be ready. Gives
     * nothing if one is out of range, so that PyTorch's own kernel complains. */
    static std::optional<Footprint> of(const Selection &selection, c10::cuda::CUDAStream stream);

    pageweave_rows rows() const {
        return {offsets.empty() ? nullptr : offsets.data(), row_count, row_size};
    }

    /* Fails if their rows differ in size. */
    bool add(const Footprint &other);

    bool spans(const Footprint &other) const { return start <= other.start && other.end <= end; }

    /* The offsets must be sorted. */
    bool has_rows_of(const Footprint &other) const;
};

} // namespace pageweave::paging
