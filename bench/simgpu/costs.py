"""Charging each CUDA operator to the simulator's cost model, from its shapes."""

from collections.abc import Sequence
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


class Costs(TorchDispatchMode):
    """An operator takes the longer of its arithmetic and its memory traffic."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_pretending():
            return operator(*args, **kwargs)
        if has_wrappers(types):
            return NotImplemented
        result = operator(*args, **kwargs)
        if touches_no_element(operator):
            return result
        tensors = tensors_in((args, kwargs, result))
        on_card = [tensor for tensor in tensors if tensor.is_cuda]
        # The driver charges for transfers itself.
        if on_card and all(tensor.is_cuda or not tensor.dim() for tensor in tensors):
            count = flop_registry.get(operator.overloadpacket)
            stream = torch.cuda.current_stream(on_card[0].device)
            driver().simgpu_charge(
                stream.device_index,
                stream.cuda_stream,
                count(*_ungrouped(operator, args), **kwargs, out_val=result) if count else 0,
                on_card[0].element_size() == 2,
                sum(min(extent(t), t.numel() * t.element_size()) for t in on_card),
            )
        return result
