"""Charging each CUDA operator to the simulator's cost model, from its shapes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from .control import counter, driver
from .numerics import extent, has_wrappers, is_pretending, on_host, tensors_in, touches_no_element

aten = torch.ops.aten
_GATHERS = (aten.index, aten.index_select, aten.embedding, aten.gather)
_PUTS = (aten.index_put_, aten._index_put_impl_)
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.matmul, aten.linear)
_GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")


def seconds() -> float:
    """The modelled time once the card has finished."""
    torch.cuda.synchronize()
    return counter("nanoseconds") / 1e9


def disk_seconds() -> float:
    """The modelled time for which the disk has been busy."""
    return counter("disk_nanoseconds") / 1e9


def _ungrouped(operator: Any, args: Sequence[Any]) -> Sequence[Any]:
    """PyTorch counts attention only with as many key heads as query heads."""
    if "flash_attention" not in operator.name():
        return args
    return [
        torch.empty(len(each), args[0].shape[1], *each.shape[2:], device="meta")
        if isinstance(each, torch.Tensor) and each.dim() == 4
        else each
        for each in args
    ]


def _size(tensor: torch.Tensor) -> int:
    if not tensor.is_cuda or tensor.layout != torch.strided:
        return 0
    return min(extent(tensor), tensor.numel() * tensor.element_size())


def _elements_put(table: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> int:
    given = [each for each in indices if each is not None]
    if any(each.dtype in (torch.bool, torch.uint8) for each in given):
        return table.numel()
    whole = [size for size, index in itertools.zip_longest(table.shape, indices) if index is None]
    return math.prod([*torch.broadcast_shapes(*(each.shape for each in given)), *whole])


def _elements_touched(operator: Any, args: Any, result: Any) -> int | None:
    """Of the first argument, for an operator that may leave most of it alone."""
    packet = operator.overloadpacket
    if packet in _GATHERS:
        return int(result.numel())
    if packet in _PUTS:
        return _elements_put(args[0], args[1])
    if packet in (aten.index_copy_, aten.index_add_):
        return int(args[3].numel())
    return None


def _groups(
    left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor | None
) -> Iterator[tuple[int, int, int]]:
    """The rows, depth and columns of the product for each group that is not empty."""
    shape = [left.shape[-2], left.shape[-1], right.shape[-1]]
    if ends is None:
        yield from itertools.repeat((shape[0], shape[1], shape[2]), len(left))
        return
    divided = 0 if right.dim() == 3 else 2 if left.dim() == 3 else 1
    start, total = 0, shape[divided]
    # Offsets that were never computed may be anything.
    for end in (min(each, total) for each in on_host(ends).tolist()):
        if end > start:
            shape[divided], start = end - start, end
            yield shape[0], shape[1], shape[2]


def _grouped_kernels(operator: Any, args: Any, kwargs: Any) -> list[tuple[int, int]]:
    """The arithmetic and the memory traffic of each kernel."""
    left, right, ends = (*args, kwargs.get("offs"))[:3]
    kernels = [
        (2 * m * k * n, (m * k + k * n + m * n) * left.element_size())
        for m, k, n in _groups(left, right, ends)
    ]
    # PyTorch has one kernel for all groups only here. Elsewhere it loops over them on the host.
    is_fused = (
        operator.namespace == "aten"
        and left.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(left.device)[0] in (9, 10)
    )
    if is_fused or not kernels:
        return [(sum(each[0] for each in kernels), sum(each[1] for each in kernels))]
    return kernels


def charge(
    operator: Any,
    args: Any,
    kwargs: Any,
    result: Any,
    is_mapped: Callable[[torch.Tensor], bool] | None = None,
) -> None:
    """An operator takes the longer of its arithmetic and its memory traffic. What `is_mapped` from
    the host also crosses the link, once."""
    if touches_no_element(operator):
        return
    inputs, results = tensors_in((args, kwargs)), tensors_in(result)
    tensors = [*inputs, *results]
    on_card = [tensor for tensor in tensors if tensor.is_cuda]
    # The driver charges for transfers itself.
    if not on_card or not all(tensor.is_cuda or not tensor.dim() for tensor in tensors):
        return
    touched = _elements_touched(operator, args, result)
    is_empty = operator.overloadpacket in _PRODUCTS and not result.numel()

    def traffic(tensor: torch.Tensor) -> int:
        if touched is not None and tensor is args[0]:
            return min(_size(tensor), touched * tensor.element_size())
        return 0 if is_empty else _size(tensor)

    if operator.name() in _GROUPED:
        kernels = _grouped_kernels(operator, args, kwargs)
    else:
        count = flop_registry.get(operator.overloadpacket)
        flops = count(*_ungrouped(operator, args), **kwargs, out_val=result) if count else 0
        kernels = [(flops, sum(map(traffic, on_card)))]
    stream, is_half = torch.cuda.current_stream(on_card[0].device), on_card[0].element_size() == 2
    for flops, size in kernels:
        driver().simgpu_charge(stream.device_index, stream.cuda_stream, flops, is_half, size)
    if is_mapped:
        crossing = (sum(map(traffic, filter(is_mapped, each))) for each in (inputs, results))
        driver().simgpu_charge_link(stream.device_index, stream.cuda_stream, *crossing)


class Costs(TorchDispatchMode):
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_pretending():
            return operator(*args, **kwargs)
        if has_wrappers(types):
            return NotImplemented
        result = operator(*args, **kwargs)
        charge(operator, args, kwargs, result)
        return result
