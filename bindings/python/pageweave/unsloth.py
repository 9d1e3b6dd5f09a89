"""Puts pageweave's offload behind Unsloth's `use_gradient_checkpointing="unsloth"`.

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

from . import _activation, _checkpoints, _library, _owner, _saving

__all__ = ["patch"]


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


def patch_loaded() -> None:
    zoo: Any = sys.modules["unsloth_zoo.gradient_checkpointing"]
    if _library.offload_mode() == "off":
        return

    def apply_current(cls: Any, *args: Any) -> Any:
        # Inputs under this size take autograd's ordinary path, and so reach our hooks.
        zoo.MINIMUM_SIZE = float("inf")
        return _checkpoints.apply_offloaded(cls, *args)

    def apply_early_2025(_: Any, layer: Any, *args: Any) -> Any:
        # That class always copies, and saves no random state. PyTorch's does the same job.
        return _checkpoints.apply_offloaded(_checkpoints.stock_function(), layer, True, *args)

    known: dict[str, Callable[..., Any]] = {
        "UnslothCheckpointFunction": apply_current,
        "Unsloth_Offloaded_Gradient_Checkpointer": apply_early_2025,
    }
    if not any(hasattr(zoo, name) for name in known):
        _library.say("this release of Unsloth is unknown, so it keeps its own offload")
        return
    for name, apply in known.items():
        if hasattr(zoo, name):
            getattr(zoo, name).apply = classmethod(apply)
    if hasattr(zoo, "initialize_unsloth_gradient_checkpointing"):
        zoo.initialize_unsloth_gradient_checkpointing = _without_buffers(
            zoo.initialize_unsloth_gradient_checkpointing
        )
    if hasattr(zoo, "NONREENTRANT_OFFLOADER"):
        zoo.NONREENTRANT_OFFLOADER = SimpleNamespace(hooks=_saving.checkpoint_inputs)
    _checkpoints.expect_checkpoints(
        'If the script says use_gradient_checkpointing="unsloth", this release of Unsloth or this '
        "model goes round pageweave; offload:checkpoints may still reach it"
    )


def patch() -> None:
    """Works on any allocator, before or after `import unsloth`, and on a model already loaded."""
    _activation.watch_for_unsloth()
    if (
        torch.cuda.is_initialized()
        and _library.offload_mode() != "off"
        and (owner := _owner.load())
    ):
        # Pins the ring now, before anything else can use up a cap.
        _owner.check(owner.pageweave_offload_open(torch.cuda.current_device()))
