"""DistributedDataParallel's start, which would put the whole model into one tensor.

Every rank must divide the work alike, so nothing here depends on how full a GPU is.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._patches import table
from .._patches.applying import Patcher, apply

_BUCKET = 1 << 20


def _broadcasting_copies(broadcast: Callable[..., None]) -> Callable[..., None]:
    """A collective on a weight itself would let its address escape."""

    @functools.wraps(broadcast)
    def by_copies(
        process_group: Any,
        tensors: Sequence[torch.Tensor],
        buffer_size: int,
        *rest: Any,
        **named: Any,
    ) -> None:
        small = [each for each in tensors if each.nbytes < _BUCKET or not each.is_cuda]
        # PyTorch refuses an empty list.
        if small:
            broadcast(process_group, small, min(buffer_size, _BUCKET), *rest, **named)
        for each in tensors:
            if each.nbytes >= _BUCKET and each.is_cuda:
                copy = each.detach().clone()
                broadcast(process_group, [copy], buffer_size, *rest, **named)
                each.detach().copy_(copy)

    return by_copies


def _dividing_first_bucket(assign: Callable[..., Any]) -> Callable[..., Any]:
    """Among more than two ranks, other buckets would add up in another order."""

    @functools.wraps(assign)
    def divided(tensors: Any, limits: Sequence[int], *rest: Any, **named: Any) -> Any:
        is_whole = list(limits) == [sys.maxsize] and dist.is_initialized()
        return assign(
            tensors,
            [_BUCKET] if is_whole and dist.get_world_size() <= 2 else limits,
            *rest,
            **named,
        )

    return divided


def _patch(patcher: Patcher) -> None:
    patcher.replace("_broadcast_coalesced", _broadcasting_copies)
    patcher.replace("_compute_bucket_assignment_by_size", _dividing_first_bucket)


def divide_start() -> None:
    if dist.is_available():
        apply(table.DDP, _patch)
