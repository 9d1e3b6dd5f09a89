"""The two things that PyTorch's `checkpoint` calls. Scripts bind that name early, so these are what
offload and lean patch."""

from collections.abc import Callable
from typing import Any

import torch

from .applying import Patcher
from .probes import PatchError
from .table import GENERATORS


def reentrant_function() -> Any:
    """PyTorch's own class, even where another library has taken its name."""
    for each in torch.autograd.Function.__subclasses__():
        if (each.__module__, each.__name__) == ("torch.utils.checkpoint", "CheckpointFunction"):
            return each
    raise PatchError("CheckpointFunction is no longer a plain autograd Function")


def replace_generator(patcher: Patcher, change: Callable[[Any], Any]) -> None:
    """It is what the non-reentrant mode runs."""
    patcher.replace(next(each.name for each in GENERATORS if patcher.has(each.name)), change)
