"""Puts pageweave's offload behind Unsloth's `use_gradient_checkpointing="unsloth"`."""

import torch

from . import _adapter
from ._offload import owner, saving, watch_for_unsloth

__all__ = ["patch"]


def patch() -> None:
    """Works on any allocator, before or after `import unsloth`, and on a model already loaded."""
    watch_for_unsloth()
    if torch.cuda.is_initialized() and saving.is_on() and (unit := owner.load()):
        # Pins the ring now, before anything else can use up a cap.
        _adapter.check(unit.pageweave_offload_open(torch.cuda.current_device()))
