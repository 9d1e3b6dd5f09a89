"""Offload against plain checkpointing, bit for bit, in the cases that have broken others."""

import contextlib
import functools
import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as stock

import pageweave
import simgpu
from harness import MIB, NATIVE, OURS, REAL_GPU, Cases, call, collect, in_child, run_cases
from pageweave import _adapter
from pageweave._library import library
from pageweave._offload import owner, plain_copies

cases = Cases()
ROWS, WIDTH, LAYERS = 1024, 32, 4
HIDDEN_BYTES = ROWS * WIDTH * 4


def offload_stats():
    return pageweave.stats()["offload"]


def notice_dropped_inputs():
    """With no C++ part that takes another block, where otherwise any operator does."""
    if not owner.load():
        with pageweave.offload_activations():
            pass


def direct(function, *args, **kwargs):
    return function(*args, **kwargs)


def ways():
    """Each way to offload, and the way that it must equal, as (runner, context)."""
    for reentrant in (True, False):
        yield [
            (functools.partial(run, use_reentrant=reentrant), contextlib.nullcontext)
            for run in (pageweave.checkpoint, stock.checkpoint)
        ]
    yield [(direct, pageweave.offload_activations), (direct, contextlib.nullcontext)]


class Net(nn.Module):
    def __init__(self, way, dropout=0.0, devices=("cuda",)):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.context = way
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(dropout)).to(
                devices[index * len(devices) // (LAYERS + 1)]
            )
            for index in range(LAYERS + 1)
        )

    def forward(self, seed, rows=ROWS):
        data = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))
        with self.context():
            hidden = self.layers[0](data.to(self.layers[0][0].weight.device)).float()
            for layer in self.layers[1:]:
                hidden = self.run(self.step, layer, hidden.to(layer[0].weight.device))
        return hidden.square().mean()

    def step(self, layer, hidden):
        return hidden + layer(hidden)

    def gradients(self):
        return [weight.grad.cpu() for weight in self.parameters()]


def same_as_plain(job):
    """`job(way)` returns tensors, which offload must not change, though it really moves data."""

    @functools.wraps(job)
    def compare():
        for ours, plain in ways():
            before = offload_stats()["bytes_to_device"]
            got = job(ours)
            assert offload_stats()["bytes_to_device"] > before, ours
            expected = job(plain)
            assert len(got) == len(expected) > 0
            for mine, theirs in zip(got, expected, strict=True):
                assert torch.equal(mine, theirs), ours
                assert mine.any()

    return cases.add(compare)


@cases.add
def first_use_under_inference_mode():
    for way, _ in ways():
        net = Net(way)
        with torch.inference_mode():
            net(0)
        with torch.no_grad():
            net(0)
    assert offload_stats()["bytes_to_host"] == 0
    one_step()


@same_as_plain
def one_step(way):
    net = Net(way)
    net(0).backward()
    return net.gradients()


@same_as_plain
def larger_than_the_ring(way):
    net = Net(way)
    net(0, rows=72 * ROWS + 1).backward()
    return net.gradients()


@same_as_plain
def interleaved(way):
    net = Net(way)
    first, second = net(0), net(1)
    second.backward()
    third = net(2)
    first.backward()
    third.backward()
    return net.gradients()


@same_as_plain
def retained_graph(way):
    net = Net(way)
    loss = net(0)
    for _ in range(3):
        loss.backward(retain_graph=True)
        net(1).backward()
    return net.gradients()


@same_as_plain
def dropout(way):
    net = Net(way, dropout=0.3)
    for seed in range(2):
        net(seed).backward()
    return net.gradients()


@same_as_plain
def autocast_with_fp32_inputs(way):
    net = Net(way)
    # Past the range of fp16, and with more digits than bf16 has.
    net.step = lambda layer, hidden: hidden.sin() * 1e5 + layer(hidden / 1e5)
    with torch.autocast("cuda", torch.float16):
        loss = net(0)
    (loss / 1e25).backward()
    return [gradient.nan_to_num(0, 0, 0) for gradient in net.gradients()[:2]]


@same_as_plain
def trained_on_another_stream(way):
    net = Net(way)
    net(0).backward()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for seed in range(2):
            net(seed).backward()
    torch.cuda.current_stream().wait_stream(stream)
    gradients = net.gradients()
    torch.cuda.synchronize()
    return gradients


@same_as_plain
def trained_by_two_threads(way):
    nets = [Net(way), Net(way)]
    numerics = not REAL_GPU

    def train(net):
        with simgpu.numerics_if(numerics):
            for seed in range(3):
                net(seed).backward()

    with ThreadPoolExecutor(len(nets)) as pool:
        list(pool.map(train, nets))
    return nets[0].gradients() + nets[1].gradients()


def two_devices(way):
    net = Net(way, devices=("cuda:0", "cuda:1"))
    for seed in range(2):
        net(seed).backward()
    return net.gradients()


if not REAL_GPU:
    two_devices = same_as_plain(two_devices)


@cases.add
def keywords_and_tuples():
    def layer(pair, factor, *, gate, name):
        assert name == "text"
        return (pair[0] * pair[1][0]).sin() * gate * factor, None

    def gradients(run):
        torch.manual_seed(0)
        leaves = [torch.randn(ROWS, WIDTH).cuda().requires_grad_() for _ in range(3)]
        out, nothing = run(
            layer, (leaves[0] * 2, (leaves[1] * 2,)), 3, gate=leaves[2] * 2, name="text"
        )
        assert nothing is None
        notice_dropped_inputs()
        out.sum().backward()
        return torch.stack([leaf.grad.cpu() for leaf in leaves])

    expected = gradients(functools.partial(stock.checkpoint, use_reentrant=False))
    for options in ({}, {"use_reentrant": False}, {"use_reentrant": True}):
        before = offload_stats()["bytes_to_device"]
        assert torch.equal(gradients(functools.partial(pageweave.checkpoint, **options)), expected)
        assert offload_stats()["bytes_to_device"] - before == 3 * HIDDEN_BYTES


VIEWS = [
    lambda base: base.t(),
    lambda base: base.expand(3, ROWS, WIDTH),
    lambda base: base[:, : WIDTH - 3],
    lambda base: base.flatten()[7:],
]


class Peek(torch.autograd.Function):
    """Shows what backward is given."""

    @staticmethod
    def forward(ctx, tensor, seen):
        ctx.save_for_backward(tensor)
        ctx.seen = seen
        return tensor.sum()

    @staticmethod
    def backward(ctx, gradient):
        (tensor,) = ctx.saved_tensors
        ctx.seen.append(tensor.detach()[1:])
        return gradient.expand(tensor.shape), None


@same_as_plain
def views_keep_their_layout_and_outlive_backward(way):
    run, context = way
    torch.manual_seed(0)
    leaf = torch.randn(ROWS, WIDTH).cuda().requires_grad_()
    seen = []
    with context():
        loss = sum(
            run(Peek.apply, view(leaf * (2 + index)), seen) for index, view in enumerate(VIEWS)
        )
    loss.backward()
    del loss
    # Whatever was freed too early is overwritten now.
    filler = [torch.full((ROWS, WIDTH), 7.0, device="cuda") for _ in range(16)]
    del filler
    layouts = [torch.tensor([*t.stride(), t.storage_offset(), t.data_ptr() % 256]) for t in seen]
    return layouts + [tensor.cpu() for tensor in seen]


@same_as_plain
def a_reused_address_is_another_tensor(way):
    run, context = way
    leaf = torch.linspace(1, 2, ROWS * WIDTH).cuda().requires_grad_()
    addresses, loss = [], 0
    with context():
        for factor in range(1, 13):
            hidden = leaf * factor
            # Through the usual method, the tensor would stay on the GPU.
            addresses.append(torch._C.TensorBase.data_ptr(hidden))
            loss = loss + run(torch.sin, hidden).sum()
            del hidden
    if run is not direct and run.func is pageweave.checkpoint:
        assert len(set(addresses)) < len(addresses)
    loss.backward()
    return [leaf.grad.cpu()]


@cases.add
def changing_a_saved_tensor_still_raises():
    leaf = torch.ones(ROWS, WIDTH, device="cuda", requires_grad=True)
    for pair in ways():
        for run, context in pair:
            for rows, kept in ((ROWS, True), (ROWS, False), (1, True)):
                hidden = leaf[:rows] * 2
                with context():
                    loss = run(torch.sin, hidden).sum()
                hidden[0].add_(1)
                if not kept:
                    del hidden
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()


@cases.add
def a_tensor_that_is_still_alive_is_used_as_it_is():
    def gradient(run, context):
        leaf = torch.ones(ROWS, WIDTH, device="cuda", requires_grad=True)
        hidden = leaf * 2
        with context():
            loss = run(torch.sin, hidden).sum()
        hidden.data.add_(1)
        loss.backward()
        return leaf.grad.cpu()

    for ours, plain in ways():
        assert torch.equal(gradient(*ours), gradient(*plain))


@cases.add
def parameters_never_move():
    before = offload_stats()["bytes_to_host"]
    small = torch.ones(2, 512, device="cuda", requires_grad=True)
    trained, frozen = (nn.Linear(512, 512).cuda().requires_grad_(flag) for flag in (True, False))
    with pageweave.offload_activations():
        loss = (trained(frozen(small)) @ frozen.weight.detach().t()).sum()
    loss.backward()
    assert offload_stats()["bytes_to_host"] == before


def memory():
    stats = pageweave.stats()
    host = stats["host"]["pinned_bytes"] + stats["host"]["pageable_bytes"]
    return torch.cuda.memory_allocated(), stats["offload"]["stored_bytes"], host


@cases.add
def a_thousand_forwards_with_no_backward():
    leaf = torch.ones(ROWS // 2, WIDTH, device="cuda", requires_grad=True)
    gc.disable()
    try:
        for (run, context), _ in ways():
            before = offload_stats()["bytes_to_host"]
            for count in range(1000):
                with context():
                    # It lasts into the next round, by when its input has been dropped.
                    _ = run(torch.sin, leaf * 2)
                if count == 2:
                    warm = memory()
            assert memory() == warm
            assert run is direct or offload_stats()["bytes_to_host"] > before
    finally:
        gc.enable()


@cases.add
def an_exception_in_mid_step():
    def fail(*_):
        raise KeyboardInterrupt

    for way, _ in ways():
        net = Net(way)
        for count in range(12):
            layer = net.layers[2]
            register = layer.register_forward_hook if count % 2 else layer[0].weight.register_hook
            handle = register(fail)
            with pytest.raises(KeyboardInterrupt):
                net(0).backward()
            handle.remove()
            net.zero_grad()
            # The engine holds on to a failed backward until the next.
            net(0).backward()
            collect()
            if count == 1:
                warm = memory()
        assert memory() == warm
        assert offload_stats()["stored_bytes"] == 0
    one_step()


@cases.add
def the_card_really_is_relieved():
    for (ours, _), plain in ((pair, pair[1]) for pair in ways()):
        held = []
        for way in (ours, plain):
            net = Net(way)
            before = torch.cuda.memory_allocated()
            loss = net(0)
            notice_dropped_inputs()
            held.append(torch.cuda.memory_allocated() - before)
            gone = weakref.ref(loss)
            del loss
            assert gone() is None
        assert held[1] - held[0] >= LAYERS * HIDDEN_BYTES


SET_UPS = {
    "2 GiB pinned": (OURS, "2G"),
    "64 MiB pinned": (OURS, "64M"),
    "1 MiB pinned": (OURS, "1M"),
    "nothing pinned": (OURS, "0"),
    "PyTorch's allocator": (NATIVE, "1M"),
}


@pytest.mark.card
@pytest.mark.parametrize("case", cases.names())
@pytest.mark.parametrize("set_up", SET_UPS)
def test_offload(set_up, case):
    conf, budget = SET_UPS[set_up]
    cases.check(
        case, conf=conf, card="devices:2", numerics=True, PAGEWEAVE_CONF=f"pinned_limit:{budget}"
    )


def without_the_owner(functions):
    def refuse(*_):
        raise _adapter.AdapterError("no C++ compiler was found")

    _adapter.obtain = refuse
    return run_cases(functions)


@pytest.mark.once
def test_plain_copies_take_over_where_no_cpp_can_be_built():
    functions = list(cases.functions.values())
    outcomes, said = call(
        without_the_owner,
        functions,
        conf=NATIVE,
        card="devices:2",
        numerics=True,
        PAGEWEAVE_CONF="pinned_limit:4M",
    )
    assert outcomes == dict.fromkeys(cases.names())
    [notice] = said
    assert "will not overlap" in notice


def idle_save():
    """Its input is dropped only after the block, so nothing has evicted it yet."""
    with pageweave.offload_activations():
        hidden = torch.ones(ROWS, WIDTH, device="cuda", requires_grad=True) * 2
        return hidden.sin()


@in_child(conf=NATIVE)
def test_no_plain_copy_is_left_of_a_save_that_is_dropped_while_another_thread_evicts():
    without_the_owner([])
    discard = library().pageweave_discard

    def discard_and_switch_threads(copy):
        discard(copy)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(plain_copies.evict_idle).result()

    library().pageweave_discard = discard_and_switch_threads
    dropped, kept = idle_save(), idle_save()
    # Making the second save evicted the first, whose end now evicts the second.
    assert offload_stats()["stored_bytes"] == HIDDEN_BYTES
    del dropped
    assert offload_stats()["bytes_to_host"] == 2 * HIDDEN_BYTES
    del kept
    idle_save()
    assert offload_stats()["stored_bytes"] == 0


def train_and_report():
    one_step()
    pinned = torch.arange(MIB).pin_memory()
    assert torch.equal(pinned.cuda(non_blocking=True).cpu(), pinned)
    del pinned
    torch.cuda.synchronize()
    pageweave.empty_host_cache()
    return pageweave.stats(), Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("source", ["preloaded", "in a conda environment", "none"])
def test_the_jemalloc_pool(source, tmp_path):
    variables = {"LD_PRELOAD": "libjemalloc.so.2"} if source == "preloaded" else {}
    if "conda" in source:
        # Debian's build stands in for conda-forge's, once there is room for its thread-local data.
        variables = {"GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=8192"}
        (tmp_path / "lib").mkdir()
        shutil.copy(next(Path("/usr/lib").glob("*/libjemalloc.so.2")), tmp_path / "lib")
    (stats, loaded), said = call(
        train_and_report,
        conf=f"{OURS},host_pool:jemalloc",
        numerics=True,
        CONDA_PREFIX=tmp_path,
        **variables,
    )
    assert (str(tmp_path) in loaded) == ("conda" in source)
    assert stats["host"]["pinned_bytes"] <= stats["offload"]["ring_bytes"] + MIB
    if source == "none":
        assert stats["host"]["pool"] == "pageweave"
        assert "conda install -c conda-forge libjemalloc" in said[0]
    else:
        assert (stats["host"]["pool"], said) == ("jemalloc", [])


def moved_in_one_step():
    for way, _ in ways():
        Net(way)(0).backward()
    return offload_stats()["bytes_to_host"]


@pytest.mark.parametrize(("option", "notice"), [("offload:off", None), ("host_limit:0", "stay")])
def test_offload_can_be_kept_from_moving_anything(option, notice):
    moved, said = call(moved_in_one_step, conf=f"{OURS},{option}", numerics=True)
    assert moved == 0
    assert [notice in line for line in said] == ([True] if notice else [])
