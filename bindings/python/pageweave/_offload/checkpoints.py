"""PyTorch's checkpointing, with the inputs waiting on the host."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint as stock

from .._patches import table
from .._patches.applying import Patcher, apply
from .._patches.checkpoints import reentrant_function, replace_generator
from . import owner, saving
from .watchdog import expect_by_first_step

_OPTIONS = {
    name
    for name, parameter in inspect.signature(stock.checkpoint).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
} | {"preserve_rng_state", "use_reentrant", "context_fn", "determinism_check", "debug"}


def apply_offloaded(function_class: Any, *args: Any) -> Any:
    """Runs a reentrant checkpoint class, whether or not its own `apply` has been replaced."""
    with saving.checkpoint_inputs(args):
        return super(function_class, function_class).apply(*args)


class _Slot:
    """Where a tensor was, in arguments that have been flattened."""

    def __init__(self, index: int) -> None:
        self.index = index


def _replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Looks into tuples alone: a function may change a list or a dict that it is given."""
    if type(value) is tuple:
        return tuple(_replace(each, kind, change) for each in value)
    return change(value) if isinstance(value, kind) else value


def _take_out(tensors: list[torch.Tensor], tensor: torch.Tensor) -> _Slot:
    tensors.append(tensor)
    return _Slot(len(tensors) - 1)


def _call(function: Callable[..., Any], layout: Any, *tensors: torch.Tensor) -> Any:
    args, kwargs = _replace(layout, _Slot, lambda slot: tensors[slot.index])
    return function(*args, **dict(kwargs))


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`torch.utils.checkpoint.checkpoint`, with the inputs offloaded until backward.

    Tensors in keywords and tuples count as inputs, in both modes. Without `use_reentrant`, the
    mode is the non-reentrant one that PyTorch recommends.
    """
    options = {name: kwargs.pop(name) for name in list(kwargs) if name in _OPTIONS}
    options["use_reentrant"] = bool(options.get("use_reentrant"))
    if torch.compiler.is_compiling():
        return stock.checkpoint(function, *args, **options, **kwargs)

    tensors: list[torch.Tensor] = []
    layout = _replace(
        (args, tuple(kwargs.items())), torch.Tensor, functools.partial(_take_out, tensors)
    )
    # Unsloth replaces PyTorch's function with one that forces the reentrant mode.
    run = getattr(stock, "_unsloth_pristine_checkpoint", stock.checkpoint)
    with saving.checkpoint_inputs(tensors):
        return run(functools.partial(_call, function, layout), *tensors, **options)


def expect_checkpoints(hint: str) -> None:
    expect_by_first_step(
        lambda: saving.checkpoints_seen, f"a training step passed with no layer offloaded. {hint}"
    )


def _offloading(generator: Any) -> Any:
    @functools.wraps(generator)
    def offloading_generator(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with saving.checkpoint_inputs():
            yield from generator(*args, **kwargs)

    return offloading_generator


def _patch(patcher: Patcher) -> None:
    offloaded: Any = classmethod(apply_offloaded)
    patcher.replace("CheckpointFunction.apply", lambda _: offloaded, reentrant_function())
    replace_generator(patcher, _offloading)
    expect_checkpoints("offload:checkpoints needs gradient checkpointing to be turned on")


def offload_all_checkpoints() -> None:
    """Turns on offload:checkpoints."""
    if saving.is_on() and apply(table.CHECKPOINTS, _patch):
        owner.load()
