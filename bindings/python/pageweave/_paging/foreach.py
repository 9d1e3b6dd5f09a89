"""Operators on lists of tensors, in portions, since all of an operator's tensors must be resident.

Each position of such a list is computed by itself, so the results are the same. An optimizer's
whole update is done portion by portion, and its state therefore crosses the link once.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._patches.applying import Patcher
from . import native


def _portions(lists: Sequence[Sequence[Any]], device: torch.device) -> Iterator[slice]:
    most = native.unit.pageweave_paging_portion(device.index)
    start = size = 0
    for position, row in enumerate(zip(*filter(None, lists), strict=True)):
        more = sum(each.nbytes for each in row if each is not None and not each.is_sparse)
        if size and size + more > most:
            yield slice(start, position)
            start, size = position, 0
        size += more
    yield slice(start, None)


def _kind(tensor: torch.Tensor, model: torch.Tensor) -> tuple[object, ...]:
    if tensor.layout != torch.strided or model.layout != torch.strided:
        return (tensor.layout,)
    dense = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1]).is_contiguous()
    alike = tensor.shape == model.shape and tensor.stride() == model.stride()
    return tensor.device, tensor.dtype, dense, alike or not tensor.dim()


def _lists_to_split(values: Sequence[Any]) -> list[Sequence[torch.Tensor]]:
    """Empty if PyTorch could choose another kernel for a part than for the whole."""
    lists: list[Any] = [each for each in values if isinstance(each, list | tuple) and each]
    tensors = [each for each in lists if isinstance(each[0], torch.Tensor)]
    if not tensors or len(set(map(len, lists))) > 1 or not tensors[0][0].is_cuda:
        return []
    if not all(isinstance(one, torch.Tensor) for each in tensors for one in each):
        return []
    if next(_portions(tensors, tensors[0][0].device)).stop is None:
        return []
    uniform = all(len(set(map(_kind, each, tensors[0]))) == 1 for each in tensors)
    return tensors if uniform else []


def _in_portions(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    lists = _lists_to_split([*args, *kwargs.values()])
    if not lists:
        return function(*args, **kwargs)

    def part_of(value: Any, portion: slice) -> Any:
        # addcdiv and addcmul may get their scalars as one tensor on the host.
        packed = (
            isinstance(value, torch.Tensor) and value.is_cpu and value.shape == (len(lists[0]),)
        )
        return value[portion] if packed or isinstance(value, list | tuple) else value

    results = [
        function(
            *(part_of(value, portion) for value in args),
            **{name: part_of(value, portion) for name, value in kwargs.items()},
        )
        for portion in _portions(lists, lists[0][0].device)
    ]
    if results[0] is None:
        return None
    return type(results[0])(each for result in results for each in result)


def _splitting(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def split(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if not native.has_woken.value:
            try:
                return function(*args, **kwargs)
            except torch.cuda.OutOfMemoryError:
                # Its results were what first filled the GPU.
                if function.__name__.endswith("_"):
                    raise
        return _in_portions(function, args, kwargs)

    # TorchScript knows PyTorch's functions by identity.
    if hasattr(torch.jit, "script"):
        torch.jit._builtins._register_builtin(split, f"aten::{function.__name__}")
    return split


class _Key(tuple[Any, ...]):
    """A device and a dtype, which a dictionary can hold many times."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def _split_groups(group: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(group)
    def split(*args: Any, **kwargs: Any) -> Any:
        groups = group(*args, **kwargs)
        if torch.compiler.is_compiling() or not native.has_woken.value:
            return groups
        parts = {}
        for key, (lists, indices) in groups.items():
            is_whole = key[0].type != "cuda" or not _lists_to_split(lists)
            for portion in [slice(None)] if is_whole else _portions(lists, key[0]):
                part = [each[portion] for each in lists], indices[portion]
                parts[_Key(key) if portion.start else key] = part
        return parts

    return split


def split_lists(patcher: Patcher) -> None:
    for patch in patcher.patches:
        if patch.module == "torch":
            patcher.replace(patch.name, _splitting)
    grouping = "Optimizer._group_tensors_by_device_and_dtype"
    patcher.replace(grouping, lambda group: staticmethod(_split_groups(group)))
