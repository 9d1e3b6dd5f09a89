"""DistributedDataParallel with large buffers, and Ctrl-C in the middle of a launch."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ...problems import require
from . import support
from .support import Abilities, evict_all, filled, holds

_INTERRUPTS = 100
_SECONDS_TO_WAIT = 0.05


def ddp_with_only_large_buffers(abilities: Abilities) -> None:
    if not dist.is_available() or not dist.is_gloo_available():
        abilities.left_out.add("DDP")
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    model, buffer = torch.nn.Linear(128, 128).cuda(), filled(7)
    model.register_buffer("positions", buffer)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        evict_all()
        parallel(torch.ones(4, 128).cuda()).sum().backward()
    require(holds(buffer, 7), "the buffer changed")
    gradient = model.bias.grad
    require(gradient is not None and support.computed(gradient, 8), "the gradient is wrong")
    dist.destroy_process_group()


def _interrupt(launch: Callable[[], object], delay: float) -> bool:
    """Launches until a timer interrupts. Python drops an interrupt that lands in a finalizer."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    with contextlib.suppress(KeyboardInterrupt):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            while time.monotonic() < deadline:
                launch()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return False
    return True


def interrupted_launches(abilities: Abilities) -> None:
    launch = abilities.triton_increment or (lambda tensor: tensor.add_(1))
    target = filled(0, support.MIB)
    launch(target)
    evict_all()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays = [0.001 + 7e-6 * index for index in range(_INTERRUPTS)]
    landed = sum(_interrupt(lambda: launch(target), delay) for delay in delays)
    require(landed > _INTERRUPTS // 2, "most interrupts were lost")
    support.outgrow_the_gpu()
    target.copy_(filled(1, support.MIB))
    evict_all()
    launch(target)
    require(support.computed(target, 2), "a later launch is wrong")
