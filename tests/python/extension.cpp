/* A user's C++ extension. A copy by the driver stands for each kernel. */
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/python_stub.h>
#include <torch/library.h>

extern "C" int cuMemcpyAsync(const void *, const void *, size_t, void *);
extern "C" int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                              unsigned, void *, void **, void **);

namespace torch {
c10::Storage createStorage(PyObject *);
} // namespace torch

namespace {

void kernel(const void *to, const void *from, size_t size) {
    TORCH_CHECK(!cuMemcpyAsync(to, from, size, nullptr), "illegal address");
}

const void *kept_pointer;

} // namespace

/* These are no operators. */
extern "C" {

const void *take(const at::Tensor &tensor, int way) {
    switch (way) {
    case 0: return tensor.const_data_ptr();
    case 1: return tensor.const_data_ptr<float>();
    case 2: return tensor.storage().data();
    case 3: return tensor.storage().data_ptr().get();
    case 4: return tensor.data_ptr();
    default: return tensor.data_ptr<float>();
    }
}

/* What pybind11 does for a parameter of type `at::Storage`. */
const void *take_from_storage(PyObject *storage) { return torch::createStorage(storage).data(); }

/* Takes the input's pointer, allocates, and only then reads. */
void copy_through_workspace(const at::Tensor &in, const at::Tensor &out) {
    const void *source = in.const_data_ptr();
    at::Tensor first = at::empty_like(in), second = at::empty_like(in);
    kernel(first.data_ptr(), source, in.nbytes());
    kernel(second.data_ptr(), first.const_data_ptr(), in.nbytes());
    out.copy_(second);
}

/* The same with a real kernel, whose parameters are an input and an output. */
int launch_with_workspace(void *function, const at::Tensor &in, const at::Tensor &out) {
    const void *source = in.const_data_ptr();
    at::Tensor workspace = at::empty_like(in);
    void *target = workspace.data_ptr(), *arguments[] = {&source, &target};
    int status = cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr);
    out.copy_(workspace);
    return status;
}

const void *kept() { return kept_pointer; }
}

TORCH_LIBRARY(extension, library) {
    library.def("copied(Tensor source) -> Tensor", [](const at::Tensor &source) {
        const void *from = source.const_data_ptr();
        at::Tensor scratch = at::empty_like(source), result = at::empty_like(source);
        kernel(scratch.data_ptr(), from, source.nbytes());
        kernel(result.data_ptr(), scratch.data_ptr(), source.nbytes());
        return result;
    });
    /* Its schema is inferred, and so does not show the write. */
    library.def("overwrite", [](const at::Tensor &target, const at::Tensor &source) {
        kernel(target.data_ptr(), source.const_data_ptr(), source.nbytes());
    });
    library.def("borrow(Tensor source) -> Tensor", [](const at::Tensor &source) {
        return at::from_blob(source.data_ptr(), source.sizes(), source.options());
    });
    library.def("locate(Tensor source) -> int[]", [](const at::Tensor &source) {
        return std::vector{reinterpret_cast<int64_t>(source.const_data_ptr())};
    });
    library.def("keep_a_copy(Tensor source) -> ()", [](const at::Tensor &source) {
        static auto &cache = *new at::Tensor;
        cache = source.numel() ? at::empty_like(source) : at::Tensor();
        if (cache.defined())
            kernel(kept_pointer = cache.data_ptr(), source.const_data_ptr(), source.nbytes());
    });
}
