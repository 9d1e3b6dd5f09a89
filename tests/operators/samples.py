"""OpInfo's samples, made large enough to be paged."""

import itertools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

PAGED = 64 << 10
LIMIT, LARGEST_INPUT = 256 << 20, 8 << 20
SAMPLES, CANDIDATES = 4, 60
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.complex64, torch.bool, torch.uint8)


def tensors_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def dtypes_of(entry):
    """The first that the entry supports, and half precision, which often has other kernels."""
    supported = entry.supported_dtypes("cuda")
    first = [dtype for dtype in DTYPES if dtype in supported][:1] or sorted(supported, key=str)[:1]
    return first + [torch.float16] * (torch.float16 in supported and first != [torch.float16])


def samples_of(entry, dtype):
    """Spread over the entry's list. They are made on the CPU, where kernels compute."""
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cuda")
    made = entry.sample_inputs("cpu", dtype, requires_grad=differentiable)
    found = [(each.input, each.args, each.kwargs) for each in itertools.islice(made, CANDIDATES)]
    found = [each for each in found if all(map(torch.numel, tensors_in(each)))] or found
    count = min(SAMPLES, len(found))
    return [found[(2 * i + 1) * len(found) // (2 * count)] for i in range(count)]


def padded(tensor):
    """The tensor on the GPU, with the same strides, in a storage that is large enough."""
    if tensor.layout != torch.strided:
        return tensor.detach().cuda().requires_grad_(tensor.requires_grad)
    values = tensor.detach().resolve_conj().resolve_neg()
    span = 1 + sum(
        (size - 1) * step for size, step in zip(values.shape, values.stride(), strict=True)
    )
    span = span if values.numel() else 0
    # One more, or the next block would start at this one's end, which passes even if it is freed.
    storage = torch.empty(
        max(span, PAGED // values.element_size()) + 1, dtype=values.dtype, device="cuda"
    )
    storage[:span].copy_(values.as_strided([span], [1]))
    moved = storage.as_strided(values.shape, values.stride()).detach()
    return moved.requires_grad_(tensor.requires_grad)


def on_gpu(sample):
    first, args, kwargs = tree_map_only(torch.Tensor, padded, sample)
    return first, args, {**kwargs, **({"device": "cuda"} if "device" in kwargs else {})}


def enlargements(sample, size_now):
    """Guesses at a sample in which that size has become large, by repeating along a dimension."""
    tensors = tensors_in(sample)
    if not tensors or any(each.layout != torch.strided for each in tensors):
        return
    first, times = tensors[0], -(-PAGED // size_now)
    if max(each.nbytes for each in tensors) * times > LARGEST_INPUT:
        return

    def repeated(chosen, dimension):
        def repeat(tensor):
            if not chosen(tensor):
                return tensor
            counts = [1] * max(tensor.dim(), 1)
            counts[dimension] = times
            return tensor.detach().repeat(counts).requires_grad_(tensor.requires_grad)

        return tree_map_only(torch.Tensor, repeat, sample)

    for at in (0, -1):
        size = first.shape[at:][:1]
        yield repeated(lambda each, at=at, size=size: each.shape[at:][:1] == size, at)
        if len(tensors) > 1:
            yield repeated(lambda each: each is first, at)
            yield repeated(lambda each: each is not first, at)
