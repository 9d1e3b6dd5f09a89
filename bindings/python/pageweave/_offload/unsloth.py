"""The patches behind Unsloth's `use_gradient_checkpointing="unsloth"`.

Unsloth's classes are changed in place, since it binds them under many names and recognises them
by `__name__`. They still run the layer and its recompute; only the saved input is ours.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._patches import table
from .._patches.applying import Patcher, outcome
from .._patches.checkpoints import reentrant_function
from . import checkpoints, saving


class _NoBuffers(TorchFunctionMode):
    """Unsloth's set-up pins 50 MiB, a quarter of the smallest cap seen, which nothing would use."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty:
            return function(0, dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        return function(*args, **kwargs)


def _without_buffers(initialize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(initialize)
    def initialize_without_buffers(*args: Any, **kwargs: Any) -> Any:
        with _NoBuffers():
            return initialize(*args, **kwargs)

    return initialize_without_buffers


def _apply_current(cls: Any, *args: Any) -> Any:
    # Inputs under this size take autograd's ordinary path, and so reach our hooks.
    vars(sys.modules["unsloth_zoo.gradient_checkpointing"])["MINIMUM_SIZE"] = float("inf")
    return checkpoints.apply_offloaded(cls, *args)


def patch(patcher: Patcher) -> None:
    if not saving.is_on() and not outcome(table.PAGING):
        return
    stock = reentrant_function()

    def apply_early_2025(_: Any, layer: Any, *args: Any) -> Any:
        # That class always copies, and saves no random state. PyTorch's does the same job.
        return checkpoints.apply_offloaded(stock, layer, True, *args)

    patcher.replace("UnslothCheckpointFunction.apply", lambda _: classmethod(_apply_current))
    patcher.replace(
        "Unsloth_Offloaded_Gradient_Checkpointer.apply", lambda _: classmethod(apply_early_2025)
    )
    patcher.replace("initialize_unsloth_gradient_checkpointing", _without_buffers)
    patcher.replace(
        "NONREENTRANT_OFFLOADER", lambda _: SimpleNamespace(hooks=saving.checkpoint_inputs)
    )
    checkpoints.expect_checkpoints(
        'If the script says use_gradient_checkpointing="unsloth", this release of Unsloth or this '
        "model goes round pageweave; offload:checkpoints may still reach it"
    )
