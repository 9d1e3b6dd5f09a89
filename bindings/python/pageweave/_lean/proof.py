"""Showing that a function treats each token alone, by watching its operators on a few tokens.

The number of tokens is a prime that divides no other size, so the dimension that holds them can be
told in any tensor. Every operator must keep that dimension, and be of a kind that cannot act along
it. Values play no part, so the answer holds for all inputs.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_OVERWRITING = {aten.bernoulli_, aten.copy_, aten.fill_, aten.zero_}
_ELEMENTWISE = _OVERWRITING | {
    aten._prelu_kernel,
    aten._to_copy,
    aten._unsafe_view,
    aten.clone,
    aten.div_,
    aten.gelu,
    aten.glu,
    aten.hardswish,
    aten.hardtanh,
    aten.leaky_relu,
    aten.masked_fill,
    aten.mish,
    aten.native_dropout,
    aten.softplus,
    aten.zeros_like,
}
# These mix along the dimension that they name, or along one that their result lacks.
_MIXING = {
    aten._fused_rms_norm if hasattr(aten, "_fused_rms_norm") else aten.native_layer_norm,
    aten._log_softmax,
    aten._safe_softmax if hasattr(aten, "_safe_softmax") else aten._softmax,
    aten._softmax,
    aten.addmm,
    aten.amax,
    aten.baddbmm,
    aten.bmm,
    aten.cat,
    aten.linalg_vector_norm,
    aten.max,
    aten.mean,
    aten.mm,
    aten.native_layer_norm,
    aten.std,
    aten.sum,
    aten.var,
}
# bitsandbytes' 8-bit product is not one of them: it looks for outliers among all tokens.
_PRODUCTS = {"bitsandbytes::gemm_4bit"}
_WHOLE_SLICE = 2**62


class _UnprovenError(Exception):
    pass


@dataclass
class Findings:
    output: torch.Tensor
    axis: int  # of the output, along which the tokens lie
    trained: list[torch.Tensor]  # what else needs a gradient: parameters, or stand-ins for them
    bytes_per_token: int  # of all results along the way
    is_random: bool
    scalars: list[str]  # that its arithmetic used


def sample_size(shapes: Iterable[Sequence[int]]) -> int:
    """Attention with sinks has one key more than it is given."""
    sizes = {size + extra for shape in shapes for size in shape if size for extra in (0, 1)}
    return next(
        number
        for number in itertools.count(11)
        if all(number % factor for factor in range(2, number))
        and all(size % number for size in sizes)
    )


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


class _Watcher(TorchDispatchMode):
    def __init__(self, tokens: int, is_strict: bool) -> None:
        super().__init__()
        self._tokens, self._is_strict = tokens, is_strict
        # Holding the tensors keeps their identities from being reused.
        self._made: dict[int, torch.Tensor] = {}
        self._unwritten: set[int] = set()
        self.trained: dict[int, torch.Tensor] = {}
        self.size, self.is_random = 0, False
        self.scalars: list[Any] = []

    def axes(self, tensor: torch.Tensor) -> list[int]:
        return [axis for axis, size in enumerate(tensor.shape) if size and not size % self._tokens]

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        for each in inputs:
            # A view that was taken without gradients still claims to need one.
            if each.requires_grad and (each.grad_fn or not each._is_view()):
                self.trained[id(each)] = each
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.is_random |= is_random
        if torch.Tag.pointwise in operator.tags:
            self.scalars += [repr(each) for each in args if isinstance(each, int | float)]
        if self._is_strict and not self._may_run(operator, args, kwargs, inputs, is_random):
            raise _UnprovenError
        result = operator(*args, **kwargs)
        outputs = _tensors(result)
        if self._is_strict and not all(self._keeps_tokens(operator, inputs, t) for t in outputs):
            raise _UnprovenError
        if operator.is_view or operator.overloadpacket is aten._unsafe_view:
            if id(args[0]) in self._made:
                self._made.update((id(each), each) for each in outputs)
        elif not operator._schema.is_mutable:
            self._made.update((id(each), each) for each in outputs)
            self.size += sum(t.numel() * t.element_size() for t in outputs if self.axes(t))
        if operator.overloadpacket in _UNINITIALISED and self.axes(result):
            self._unwritten.add(id(result))
        elif operator.overloadpacket in _OVERWRITING:
            self._unwritten.discard(id(result))
        return result

    def _may_run(
        self, operator: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], is_random: bool
    ) -> bool:
        kind = operator.overloadpacket
        if "c10d" in operator.namespace:
            return False
        if operator._schema.is_mutable and ("out" in kwargs or id(args[0]) not in self._made):
            return False
        holders = [each for each in inputs if self.axes(each)]
        if not holders:
            # One draw for all tokens would become one for each tile.
            return not is_random
        if kind in _UNINITIALISED:
            return True
        names = (each.name for each in operator._schema.arguments)
        named = dict(zip(names, args, strict=False)) | kwargs
        if kind is aten.slice and not named.get("start") and named.get("step", 1) == 1:
            end = named.get("end")
            if end is None or end >= _WHOLE_SLICE:
                return True
        if operator.is_view and kind not in (aten.slice, aten.split, aten.split_with_sizes):
            return kind not in (aten.as_strided, aten.diagonal, aten.unfold)
        if operator.is_view or kind in (aten.cat, aten._softmax, aten._log_softmax):
            return all(named.get("dim", 0) % t.dim() not in self.axes(t) for t in holders)
        is_known = kind in _ELEMENTWISE or kind in _MIXING or operator.name() in _PRODUCTS
        return is_known or torch.Tag.pointwise in operator.tags

    def _keeps_tokens(self, operator: Any, inputs: list[Any], output: torch.Tensor) -> bool:
        axes = self.axes(output)
        if not any(map(self.axes, inputs)):
            # Anything else that has an entry for each token, such as a position, could tell them
            # apart.
            return not axes or operator.overloadpacket in _UNINITIALISED | {aten.expand}
        if operator.overloadpacket in _UNINITIALISED and not axes:
            return True
        return len(axes) == 1 and axes[0] != output.dim() - 1

    def saw_every_kernel(self) -> bool:
        """One that PyTorch does not dispatch, such as Triton's, fills an empty tensor unseen."""
        return not self._unwritten


def examine(
    function: Callable[..., Any], samples: Sequence[torch.Tensor], tokens: int, is_strict: bool
) -> Findings | None:
    """Without `is_strict` the caller vouches for the function, and it is only measured."""
    watcher = _Watcher(tokens, is_strict)
    try:
        with torch.no_grad(), watcher:
            output = function(*samples)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception:
        # If the function is at fault, and not the sample, the real call will raise this again.
        return None
    if type(output) is not torch.Tensor or not output.is_floating_point():
        return None
    axes = watcher.axes(output)
    if len(axes) != 1 or output.shape[axes[0]] != tokens:
        return None
    if is_strict and not watcher.saw_every_kernel():
        return None
    trained = list(watcher.trained.values())
    size = watcher.size // tokens
    return Findings(output, axes[0], trained, size, watcher.is_random, watcher.scalars)


def prove(
    function: Callable[..., Any], samples: Sequence[Any], axes: Sequence[int | None], tokens: int
) -> Findings | None:
    """Also on twice the tokens, since Python may have made a number out of their count."""
    findings = examine(function, samples, tokens, is_strict=True)
    doubled = [
        each if axis is None else torch.cat([each, each], axis)
        for each, axis in zip(samples, axes, strict=True)
    ]
    again = findings and examine(function, doubled, 2 * tokens, is_strict=False)
    return findings if findings and again and again.scalars == findings.scalars else None
