"""Charging each CUDA operator to the simulator's cost model, from its shapes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from .control import counter, driver
from .numerics import extent, has_wrappers, is_pretending, tensors_in, touches_no_element


def seconds() -> float:
    """The modelled time once the card has finished."""
    torch.cuda.synchronize()
    return counter("nanoseconds") / 1e9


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


def _traffic(tensors: Iterable[torch.Tensor]) -> int:
    return sum(min(extent(each), each.numel() * each.element_size()) for each in tensors)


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
    count = flop_registry.get(operator.overloadpacket)
    stream = torch.cuda.current_stream(on_card[0].device)
    driver().simgpu_charge(
        stream.device_index,
        stream.cuda_stream,
        count(*_ungrouped(operator, args), **kwargs, out_val=result) if count else 0,
        on_card[0].element_size() == 2,
        _traffic(each for each in on_card if each.layout == torch.strided),
    )
    if is_mapped:
        crossing = (_traffic(filter(is_mapped, each)) for each in (inputs, results))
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
