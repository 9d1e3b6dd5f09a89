"""Large operators on the host are charged to the cost model and not computed, so that a job which
keeps its weights there needs no RAM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .control import driver
from .numerics import (
    extent,
    has_wrappers,
    is_pretending,
    tensors_in,
    touches_no_element,
    written_by,
)

_SMALLEST = 8 << 20


def _shaped_as(tensor: torch.Tensor, device: str, pinned: bool = False) -> torch.Tensor:
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device, pin_memory=pinned
    )


class HollowHost(TorchDispatchMode):
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_pretending():
            return operator(*args, **kwargs)
        if has_wrappers(types) or any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        inputs = tensors_in((args, kwargs))
        stays = all(each.is_cpu for each in inputs) and str(kwargs.get("device") or "cpu") == "cpu"
        if not stays or sum(map(extent, inputs)) < _SMALLEST:
            return operator(*args, **kwargs)
        if operator is torch.ops.aten._pin_memory.default:
            return _shaped_as(args[0], "cpu", pinned=True)
        if touches_no_element(operator):
            return operator(*args, **kwargs)
        written = written_by(operator, args, kwargs)
        if written:
            result = written[0] if operator._schema.returns else None
        else:
            shapes = tree_map_only(torch.Tensor, lambda each: _shaped_as(each, "meta"), args)
            options = {key: value for key, value in kwargs.items() if key != "device"}
            made = operator(*shapes, **options)
            result = tree_map_only(torch.Tensor, lambda each: _shaped_as(each, "cpu"), made)
        driver().simgpu_charge_host(sum(map(extent, [*inputs, *(written or tensors_in(result))])))
        return result
