"""Unsloth's integration, against a module that has the names of Unsloth's and copies as it does.

This needs no Unsloth. tests/extras/test_unsloth.py has the real one.
"""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pageweave
import simgpu
from harness import MIB, NATIVE, OURS, call

ROWS, WIDTH, LAYERS = 4096, 32, 3
ZOO = """
import torch

MINIMUM_SIZE = 1024
NONREENTRANT_OFFLOADER = None
own_copies = 0


def initialize_unsloth_gradient_checkpointing(dtype=None):
    global CPU_BUFFERS
    CPU_BUFFERS = [torch.empty(25 << 20, dtype=dtype, device="cpu", pin_memory=True)]


class UnslothCheckpointFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, preserve_rng_state, hidden):
        global own_copies
        ctx.layer = layer
        own_copies += hidden.numel() > MINIMUM_SIZE
        ctx.save_for_backward(hidden.cpu() if hidden.numel() > MINIMUM_SIZE else hidden)
        return layer(hidden)

    @staticmethod
    def backward(ctx, gradient):
        hidden = ctx.saved_tensors[0].cuda().detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(hidden).backward(gradient)
        return None, None, hidden.grad


class Unsloth_Offloaded_Gradient_Checkpointer(UnslothCheckpointFunction):
    @staticmethod
    def forward(ctx, layer, hidden):
        return UnslothCheckpointFunction.forward(ctx, layer, False, hidden)

    @staticmethod
    def backward(ctx, gradient):
        return UnslothCheckpointFunction.backward(ctx, gradient)[1:]
"""


def import_zoo():
    package = Path("unsloth_zoo")
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "gradient_checkpointing.py").write_text(ZOO)
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module("unsloth_zoo.gradient_checkpointing")


def gradients(run):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH).cuda() for _ in range(LAYERS + 1)]
    hidden = layers[0](torch.randn(ROWS, WIDTH).cuda())
    for layer in layers[1:]:
        hidden = run(layer, hidden)
    hidden.square().mean().backward()
    return torch.stack([layer.weight.grad.cpu() for layer in layers])


def train_by_each_route(patch):
    """Returns Unsloth's own copies, the bytes that its set-up pinned, and ours for each route."""
    expected = gradients(lambda layer, hidden: checkpoint(layer, hidden, use_reentrant=True))
    zoo = import_zoo()
    if patch:
        pageweave.unsloth.patch()
    before = simgpu.counter("pinned")
    zoo.initialize_unsloth_gradient_checkpointing(torch.float16)
    pinned, moved = simgpu.counter("pinned") - before, []
    for route in (
        lambda layer, hidden: zoo.UnslothCheckpointFunction.apply(layer, True, hidden),
        zoo.Unsloth_Offloaded_Gradient_Checkpointer.apply,
    ):
        before = pageweave.stats()["offload"]["bytes_to_host"]
        assert torch.equal(gradients(route), expected)
        moved.append(pageweave.stats()["offload"]["bytes_to_host"] - before)
    return zoo.own_copies, pinned, moved


@pytest.mark.parametrize(("conf", "patch"), [(OURS, False), (NATIVE, True)])
def test_its_checkpoints_are_ours_and_its_set_up_pins_nothing(conf, patch, tmp_path):
    found, said = call(train_by_each_route, patch, conf=conf, numerics=True, cwd=tmp_path)
    own_copies, pinned, moved = found
    assert (own_copies, pinned, said) == (0, 0, [])
    # The last layer's input may be needed again before its copy has started.
    assert min(moved) >= (LAYERS - 1) * ROWS * WIDTH * 4


def test_with_offload_off_it_keeps_its_own(tmp_path):
    conf = f"{OURS},offload:off"
    found, _ = call(train_by_each_route, False, conf=conf, numerics=True, cwd=tmp_path)
    own_copies, pinned, moved = found
    assert (own_copies, moved) == (2 * LAYERS, [0, 0])
    assert pinned >= 50 * MIB
