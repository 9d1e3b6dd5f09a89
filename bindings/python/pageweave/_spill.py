"""Turning on offload:auto."""

import ctypes
import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, FunctionCtx

from . import _adapter
from ._library import say
from ._watchdog import expect_by_first_step


def _keep_saved_parameters() -> None:
    """Under hooks a custom Function gets new objects back, without a Parameter's attributes."""
    save = FunctionCtx.save_for_backward
    unpack = torch._C._FunctionBase.__dict__["saved_tensors"].__get__

    @functools.wraps(save)
    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        save(ctx, *tensors)
        ctx._pageweave_parameters = {
            index: each
            for index, each in enumerate(tensors)
            if isinstance(each, torch.nn.Parameter)
        }

    def saved_tensors(ctx: Any) -> tuple[Any, ...]:
        parameters = getattr(ctx, "_pageweave_parameters", {})
        return tuple(parameters.get(index, each) for index, each in enumerate(unpack(ctx)))

    FunctionCtx.save_for_backward = save_for_backward  # type: ignore[assignment, method-assign]
    BackwardCFunction.saved_tensors = property(saved_tensors)  # type: ignore[assignment]


@functools.cache
def start() -> None:
    try:
        unit = _adapter.load("spill")
    except (_adapter.AdapterError, OSError) as error:
        say(f"offload:auto is off, because it cannot be used with this PyTorch: {error}")
        return
    unit.pageweave_spill_install.restype = ctypes.c_bool
    unit.pageweave_spill_saves_seen.restype = ctypes.c_uint64
    if not unit.pageweave_spill_install():
        say("offload:auto is off, because autograd's engine cannot be changed")
        return
    _keep_saved_parameters()
    expect_by_first_step(
        unit.pageweave_spill_saves_seen,
        "a training step passed and offload:auto saw no saved tensor, so it could free nothing",
    )
