"""Under any saved-tensor hooks autograd hands back new Python objects. This gives a custom Function
and a checkpoint's recompute the ones that they saved, or failing that their class and attributes.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.weak

from .._patches.applying import Patcher
from .._patches.checkpoints import replace_generator

# Nothing is remembered unless something is offloading.
reasons: list[object] = []


class _Original:
    """It does not keep the tensor alive, or nothing could be evicted."""

    def __init__(self, tensor: torch.Tensor, is_input: bool) -> None:
        self._kind = type(tensor)
        # A weak reference would keep a module from swapping a parameter.
        lasts = isinstance(tensor, torch.nn.Parameter)
        self._tensor: Callable[[], Any] = (
            (lambda: tensor) if lasts else torch.utils.weak.TensorWeakRef(tensor)
        )
        # What is set later on an output may refer to its graph, which would then never be freed.
        self._attributes = vars(tensor) if is_input or vars(tensor) else {}

    def restore(self, unpacked: torch.Tensor) -> torch.Tensor:
        tensor: torch.Tensor | None = self._tensor()
        if tensor is unpacked or (tensor is not None and _share_storage(tensor, unpacked)):
            return tensor
        # A class with a dispatch of its own has made the unpacked tensor itself.
        plain = self._kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if plain and type(unpacked) is torch.Tensor and not hasattr(self._kind, "__slots__"):
            unpacked.__class__ = self._kind
        unpacked.__dict__ = {**self._attributes, **vars(unpacked)}
        return unpacked


def _share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    """And see it alike, which they may not if an output's `.data` has been replaced by a view."""
    stored = torch._C._has_storage(first) and torch._C._has_storage(second)
    return (
        stored
        and torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]
        and _layout(first) == _layout(second)
    )


def _layout(tensor: torch.Tensor) -> object:
    with torch._C.DisableTorchFunction():
        if tensor.is_nested or tensor.layout != torch.strided:
            return None
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _remember(values: Sequence[object], are_inputs: bool) -> dict[int, _Original]:
    if not reasons or torch.compiler.is_compiling():
        return {}
    return {
        index: _Original(each, are_inputs or each.requires_grad)
        for index, each in enumerate(values)
        if isinstance(each, torch.Tensor)
    }


def _restore(originals: dict[int, _Original], values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        originals[index].restore(each) if index in originals else each
        for index, each in enumerate(values)
    )


def _remembering(save: Any) -> Any:
    @functools.wraps(save)
    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        save(ctx, *tensors)
        ctx._pageweave_originals = _remember(tensors, False)

    return save_for_backward


def _restoring(unpack: Any) -> property:
    def saved_tensors(ctx: Any) -> tuple[Any, ...]:
        # In forward mode the same name gives what save_for_forward was given.
        originals = {} if ctx.saved_for_forward else getattr(ctx, "_pageweave_originals", {})
        return _restore(originals, unpack.__get__(ctx))

    return property(saved_tensors)


def _preserving(generator: Any) -> Any:
    signature = inspect.signature(generator)

    @functools.wraps(generator)
    def preserving_generator(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = signature.bind(function, *args, **kwargs).arguments.get("args", ())
        originals = _remember(inputs, True)
        if originals:
            # The last node's results pass for outputs when they are saved, and newer releases of
            # PyTorch save the inputs without making a node. So one is made here.
            torch._C._functions.UndefinedGrad()

        def recompute(*unpacked: Any, **keywords: Any) -> Any:
            return function(*_restore(originals, unpacked), **keywords)

        return generator(recompute if originals else function, *args, **kwargs)

    return preserving_generator


def preserve(patcher: Patcher) -> None:
    patcher.replace("FunctionCtx.save_for_backward", _remembering)
    patcher.replace("BackwardCFunction.saved_tensors", _restoring)
    replace_generator(patcher, _preserving)
