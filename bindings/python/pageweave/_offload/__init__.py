"""Offload of what autograd saves: checkpoints, offload_activations, offload:auto and Unsloth."""

import functools

from .._patches import table
from .._patches.applying import Patcher, apply_on_import


def _patch_unsloth(patcher: Patcher) -> None:
    # Not at the top: importing it starts the watch on addresses, which most jobs do not need.
    from . import unsloth

    unsloth.patch(patcher)


@functools.cache
def watch_for_unsloth() -> None:
    apply_on_import(table.UNSLOTH, _patch_unsloth)
