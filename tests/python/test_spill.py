"""offload:auto leaves autograd's behaviour as it is. Each case runs on a card with room under
PyTorch's allocator, and then on pageweave with everything idle forced off the card."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pageweave
import simgpu
from harness import MIB, NATIVE, OURS, REAL_GPU, call, collect

LIMIT = 24 * MIB
AUTO = f"{OURS},offload:auto,device_limit:{LIMIT},pinned_limit:2M"
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def squeeze():
    """A request that cannot be met, even once all that is idle has been spilled."""
    if torch.cuda.get_allocator_backend() == "pageweave":
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            torch.empty(LIMIT, dtype=torch.uint8, device="cuda")


def leaf(seed=0):
    values = torch.randn(512, 64, generator=torch.Generator().manual_seed(seed))
    return values.cuda().requires_grad_()


def finish(loss, *leaves, **options):
    squeeze()
    return [each.cpu() for each in torch.autograd.grad(loss, leaves, **options)]


@case
def views_and_changes_in_place():
    x = leaf()
    y = x * 2
    y[:, :7].mul_(3).relu_()
    loss = (y.t()[1:].sin().sum() + y[3].expand(512, 64).cos().sum()) * y.exp().mean()
    del y
    return finish(loss, x)


@case
def retained_graph_and_double_backward():
    x = leaf()
    loss = (x * 2).sin().exp().sum()
    first = finish(loss, x, retain_graph=True)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return first + finish(slope.square().sum(), x)


@case
def both_checkpoint_modes_with_dropout():
    results = []
    for run in (checkpoint, pageweave.checkpoint):
        for reentrant in (True, False):
            torch.manual_seed(0)
            x = leaf()
            hidden = (x * 2).exp()
            for _ in range(3):
                hidden = run(lambda h: nn.Dropout(0.2)(h.sin()), hidden, use_reentrant=reentrant)
            loss = hidden.sum()
            del hidden
            squeeze()
            loss.backward()
            results.append(x.grad.cpu())
    return results


@case
def autocast():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 128)).cuda()
    with torch.autocast("cuda", torch.float16):
        loss = net(leaf()).float().square().mean()
    return finish(loss, *net.parameters())


@case
def a_change_in_place_raises():
    x = leaf()
    y = x * 2
    loss = y.sin().sum()
    y.add_(1)
    del y
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        finish(loss, x)
    return []


@case
def replaced_data_is_seen():
    x, frozen = leaf(), nn.Parameter(leaf(1).detach(), requires_grad=False)
    loss = ((x * 2).sin() * frozen).sum()
    frozen.data = leaf(2).detach()
    return finish(loss, x)


@case
def a_function_gets_its_parameter_back():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, weight):
            ctx.save_for_backward(value, weight)
            return value * weight.factor

        @staticmethod
        def backward(ctx, gradient):
            value, weight = ctx.saved_tensors
            return gradient * weight.factor * value, None

    x, weight = leaf(), nn.Parameter(leaf(1).detach(), requires_grad=False)
    weight.factor = 3
    return finish(Scale.apply(x * 2, weight).sum(), x)


@case
def the_scripts_own_hooks_come_first():
    x, packed = leaf(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(1) or t, lambda t: t):
        y = (x * 2).sin()
    loss = y.cos().sum()
    del y
    return [torch.tensor(packed), *finish(loss, x)]


@case
def a_storage_that_python_holds_stays():
    x = leaf()
    y = x * 2
    storage, loss = y.untyped_storage(), y.sin().cos().sum()
    del y
    squeeze()
    return [x.new_empty(0).set_(storage).cpu(), *finish(loss, x)]


@case
def torch_func():
    def loss(value):
        result = (value * 2).sin().exp().sum()
        squeeze()
        return result

    x = leaf()
    inner = torch.func.grad(loss)(x)
    return [torch.func.vmap(torch.func.grad(loss))(x[:4].detach()).cpu(), *finish(loss(inner), x)]


@case
def forward_mode():
    x = leaf()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, leaf(1).detach())
        tangent = torch.autograd.forward_ad.unpack_dual((dual + dual).sin().sum()).tangent
    return finish(tangent, x)


@case
def four_threads_on_their_own_streams():
    def work(index):
        with simgpu.numerics_if(not REAL_GPU), torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                x = leaf(index)
                hidden = x
                for _ in range(6):
                    hidden = (hidden * 2).sin()
                [gradient] = finish(hidden.sum(), x)
        return gradient

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, range(4)))


@case
def dropped_graphs_leave_nothing():
    x = leaf()
    collect()
    before = torch.cuda.memory_allocated()
    for _ in range(5):
        loss = (x * 2).sin().exp().sum()
        squeeze()
        del loss
    assert torch.cuda.memory_allocated() - before == 0
    assert pageweave.stats()["offload"]["stored_bytes"] == 0
    return []


def run_all():
    outcomes = {}
    for name, function in CASES.items():
        before = pageweave.stats()["offload"]["bytes_to_host"]
        results = [each.detach() for each in function()]
        outcomes[name] = results, pageweave.stats()["offload"]["bytes_to_host"] - before
    return outcomes


@functools.cache
def outcomes(conf):
    return call(run_all, conf=conf, numerics=True)[0]


@pytest.mark.card
@pytest.mark.parametrize("name", CASES)
def test_behaviour_is_as_without(name):
    (expected, _), (got, moved) = outcomes(NATIVE)[name], outcomes(AUTO)[name]
    assert moved > 0
    for mine, theirs in zip(got, expected, strict=True):
        assert torch.equal(mine, theirs)


def compiled():
    x = leaf()
    block = torch.compile(lambda h: (h * 2).sin().cos(), backend="aot_eager", fullgraph=True)
    loss = block(block(block(x))).sum()
    squeeze()
    loss.backward()
    return pageweave.stats()["offload"]["bytes_to_device"]


@pytest.mark.card
def test_compiled_blocks_spill():
    assert call(compiled, conf=AUTO)[0] > 0


def lengths_that_jump():
    from simgpu import costs

    x = torch.ones(64 * MIB // 4, device="cuda", requires_grad=True)
    weight = torch.ones(4096, 4096, device="cuda")
    steps = []
    for depth in (24, 24, 24, 24, 40, 4, 4):
        before = pageweave.stats()["offload"]["bytes_to_host"], costs.seconds()
        with costs.Costs():
            hidden = x.view(4096, 4096)
            for _ in range(depth):
                hidden = (hidden @ weight).sin()
            free = torch.cuda.mem_get_info()[0]
            hidden.sum().backward()
        moved = pageweave.stats()["offload"]["bytes_to_host"] - before[0]
        steps.append({"moved": moved, "seconds": costs.seconds() - before[1], "free": free})
    return steps


def test_copies_start_early_after_the_first_step_and_a_larger_step_succeeds():
    conf = f"{OURS},offload:auto,headroom:100M"
    roomy, _ = call(lengths_that_jump, conf=conf, card="schedule:clock")
    tight, _ = call(lengths_that_jump, conf=conf, card="schedule:clock,memory:1500M")
    # Times are the cost model's, so they are the same in every run.
    assert tight[3]["seconds"] < 1.01 * roomy[3]["seconds"] < tight[0]["seconds"]
    assert all(step["free"] >= 100 * MIB for step in tight)
    assert tight[4]["moved"] > 2 * tight[3]["moved"] > 0
    assert tight[6]["moved"] == 0
