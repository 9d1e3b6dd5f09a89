"""offload:all moves only the rows that an operator uses, and gives it the same values."""

import contextlib
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import simgpu
from harness import REAL_GPU, TORCH, Cases, call, in_child
from paging import ALL, both_ways, kernels_compute, noise, read_raw, squeeze, traffic

pytestmark = pytest.mark.card
cases = Cases()
EXPERTS, SHAPE = 32, (256, 256)
ROW = 4 * SHAPE[0] * SHAPE[1]


def stack(seed=0):
    """8 MiB of small integers, on which any GPU's arithmetic gives the CPU's; and its twin."""
    twin = noise(EXPERTS * ROW, seed).round().view(EXPERTS, *SHAPE)
    weights = twin.cuda()
    squeeze()
    return weights, twin


def assert_same(found, expected):
    assert (found.shape, found.stride()) == (expected.shape, expected.stride())
    assert not kernels_compute() or torch.equal(found.cpu(), expected)


def check_reads(reads):
    """Each is a function of a stack, and the bytes that it should fetch."""
    for read, size in reads:
        weights, twin = stack()
        with traffic() as moved:
            found = read(weights)
        assert moved == [size, 0], (read.__code__.co_firstlineno, moved)
        assert_same(found, read(twin))


def on(like, values, **options):
    return torch.tensor(values, device=like.device, **options)


@cases.add
def views_fetch_their_own_bytes():
    check_reads(
        [
            (lambda w: torch.nn.functional.linear(torch.ones(2, 256, device=w.device), w[5]), ROW),
            (lambda w: w[31].t() @ w[31], ROW),
            (lambda w: w[3:6].sum(0), 3 * ROW),
            (lambda w: w[0] + w[30], 2 * ROW),
            (lambda w: torch.stack([w[9], w[2], w[20]]), 3 * ROW),
            (lambda w: w[::8] * 2, 4 * ROW),
            (lambda w: w[7, 3].clone(), 1024),
            (lambda w: w.view(-1)[ROW // 4 + 3 : ROW // 2].double(), ROW - 12),
            (lambda w: w[4].expand(3, *SHAPE).contiguous(), ROW),
            (lambda w: w[0] + w[1, 0], EXPERTS * ROW),
            (lambda w: w[:, 0].clone(), 32 * 1024),
            (lambda w: w[:, :, 0].clone(), EXPERTS * ROW),
        ]
    )


@cases.add
def lookups_fetch_the_rows_that_they_name():
    embedding = torch.nn.functional.embedding
    check_reads(
        [
            (lambda w: w[on(w, [30, 1, 30, -1])], 3 * ROW),
            (lambda w: w[on(w, [[1, 2], [3, 4]], dtype=torch.int32)], 4 * ROW),
            (lambda w: w[[6, 0]], 2 * ROW),
            (lambda w: w[on(w, [6, 0, 9, 0])[::2]], 2 * ROW),
            (lambda w: w[2::2].index_select(0, on(w, [1, 14])), 2 * ROW),
            (lambda w: w.transpose(1, 2)[on(w, [8, 9])], 2 * ROW),
            (lambda w: w.transpose(0, 1).index_select(-2, on(w, [8])), ROW),
            (lambda w: w[on(w, [8, 2]), on(w, [0, 255])], 2 * ROW),
            (lambda w: embedding(on(w, [[7, 0], [8188, 7]]), w.view(-1, 256)[3:]), 4 * 1024),
            (lambda w: w.view(EXPERTS, -1, 1).transpose(1, 2)[on(w, [3])], ROW),
            (lambda w: w[torch._neg_view(on(w, [-3]))], EXPERTS * ROW),
            (lambda w: w[on(w, list(range(EXPERTS)))], EXPERTS * ROW),
        ]
    )


@cases.add
def a_lookup_is_exact_even_where_kernels_compute_nothing():
    weights, twin = stack()
    assert torch.equal(weights[on(weights, [17, 4])].cpu(), twin[[17, 4]])


@cases.add
def parts_stay_and_serve_every_kind_of_use():
    weights, twin = stack()
    weights[on(weights, [3, 8])]
    with traffic() as moved:
        found = weights[3] + weights[8], weights[8, :128].clone(), weights[[8]]
    assert moved == [0, 0]
    assert torch.cuda.memory_allocated() < 10 * ROW
    assert_same(found[0], twin[3] + twin[8])
    with traffic() as moved:
        assert torch.equal(weights.cpu(), twin)
    assert moved == [(EXPERTS - 2) * ROW, 0]


@cases.add
def an_index_that_is_out_of_range_is_left_to_pytorch():
    # A GPU's own complaint would end the process.
    for wrong in [] if REAL_GPU else [[EXPERTS], [-EXPERTS - 1]]:
        weights, _ = stack()
        complaint = pytest.raises(IndexError) if kernels_compute() else contextlib.nullcontext()
        with traffic() as moved, complaint:
            weights[on(weights, wrong)]
        assert moved[0] == EXPERTS * ROW
    with pytest.raises((IndexError, RuntimeError)):
        stack()[0][torch.ones(2, device="cuda")]


@cases.add
def a_product_with_no_rows_fetches_nothing():
    weight = stack()[0].view(-1, 256)
    with traffic() as moved:
        result = torch.nn.functional.linear(torch.empty(0, 256, device="cuda"), weight)
    assert result.shape == (0, len(weight))
    # The CPU's stand-in for a kernel is given all of its arguments.
    assert moved == [0, 0] or (kernels_compute() and not REAL_GPU)


def grouped_products():
    if TORCH < (2, 9):
        return []
    import transformers.integrations.moe  # noqa: F401

    return [torch.ops.transformers.grouped_mm_fallback, torch._grouped_mm]


@cases.add
def grouped_products_leave_out_empty_groups():
    ends = torch.tensor([0] * 4 + [2] * 20 + [3] * 7 + [6], dtype=torch.int32)
    states = noise(6 * 1024, 1).round().view(6, 256)
    for product in grouped_products():
        weights, twin = stack()
        with traffic() as moved:
            found = product(states.cuda(), weights.transpose(1, 2), offs=ends.cuda())
        is_stood_in_for = product is not torch._grouped_mm and kernels_compute() and not REAL_GPU
        assert moved == [(EXPERTS if is_stood_in_for else 3) * ROW, 0]
        assert_same(found, product(states, twin.transpose(1, 2), offs=ends))


def writes_to_a_cache():
    """Each changes one position of two heads, in a cache of [head, position, width]."""

    def new(cache):
        return torch.full((2, 1, 256), 7.0, device=cache.device)

    return [
        lambda cache: cache.index_copy_(1, on(cache, [5]), new(cache)),
        lambda cache: cache.index_add_(1, on(cache, [4095]), new(cache)),
        lambda cache: cache.index_fill_(1, on(cache, [0]), 3),
        lambda cache: cache.__setitem__((slice(None), on(cache, [-2])), new(cache)),
        lambda cache: cache.__setitem__((slice(None), slice(9, 10)), new(cache)),
        lambda cache: cache[:, 11].mul_(3),
    ]


@cases.add
def a_write_to_a_cache_moves_only_its_position():
    for is_on_gpu in False, True:
        for write in writes_to_a_cache():
            cache, twin = (each.view(2, -1, 256) for each in stack())
            if is_on_gpu:
                cache.sum()
            with traffic() as moved:
                write(cache)
                squeeze()
            assert moved == [0 if is_on_gpu else 2048, 2048], (write.__code__.co_firstlineno, moved)
            write(twin)
            assert_same(cache, twin)


@cases.add
def a_write_reaches_the_parts_and_the_whole():
    weights, twin = stack()
    for each in weights, twin:
        each[3].clone(), each[4].clone()
        each[3].copy_(each[20].clone())
        each[4, 7:9] = torch.ones(2, 256).to(each.device)
        each.view(-1)[5 * ROW // 4 - 4 : 5 * ROW // 4 + 4] = torch.arange(8.0).to(each.device)
    for read in (lambda w: w[[3, 4, 5]]), (lambda w: w):
        assert torch.equal(read(weights).cpu(), read(twin))


@cases.add
def a_result_that_outgrows_its_view_is_not_lost():
    weights, twin = stack()
    for each in weights, twin:
        with pytest.warns(UserWarning, match="resized"):
            torch.add(torch.ones(2, *SHAPE, device=each.device), 1, out=each[6])
    assert_same(weights, twin)


@cases.add
def operators_that_reach_past_their_view_get_the_whole():
    def gaps(result):
        return result.as_strided(SHAPE, (256, 1), 5 * ROW // 4).cpu()

    alias = torch.ops.aten._reshape_alias_copy
    weights, twin = stack()
    assert torch.equal(alias(weights[::8], (3, 65536), (65536, 1)).cpu(), twin[:3].flatten(1))
    weights, twin = stack()
    found, expected = (torch.slice_scatter(w[3], w[9, :2], 0, 4, 6) for w in (weights, twin))
    assert torch.equal(found.cpu(), expected)
    # The stand-in for a kernel does not copy the gaps of a view.
    if REAL_GPU or not kernels_compute():
        weights, twin = stack()
        ones = torch.ones(SHAPE).cuda()
        assert torch.equal(gaps(torch.select_scatter(weights[::31], ones, 0, 1)), twin[5])


@cases.add
def a_hook_inside_an_operator_sees_every_row():
    ends = torch.tensor([0] * 4 + [2] * 28, dtype=torch.int32).cuda()
    uses = [lambda w: torch.ones(2, *SHAPE, device="cuda", requires_grad=True) * w[::31]]
    for product in grouped_products():
        states = torch.ones(2, 256, device="cuda", requires_grad=True)
        uses.append(functools.partial(product, states, offs=ends))
    for use in uses:
        weights, twin = stack()
        seen = []

        def pack(saved, weights=weights, seen=seen):
            seen.append(weights[5].cpu())
            return saved

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            use(weights)
        assert seen
        assert all(torch.equal(each, twin[5]) for each in seen)


class Meddler(TorchDispatchMode):
    """Runs `action` inside the first operator that is given a part of the stack."""

    def __init__(self, weights, action):
        super().__init__()
        self.storage, self.action, self.results = weights.untyped_storage()._cdata, action, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_ours = (
            args and torch.is_tensor(args[0]) and args[0].untyped_storage()._cdata == self.storage
        )
        if is_ours and not operator.is_view and not self.results:
            self.results.append(self.action())
        return operator(*args, **(kwargs or {}))


@cases.add
def code_inside_an_operator_may_use_more_than_its_rows():
    uses = [lambda w: w[5].add_(1), lambda w: w[5] * 2, lambda w: w.index_fill_(0, on(w, [5]), 2)]
    for use in uses:
        for action in (
            lambda w: w[6].cpu(),
            lambda w: w.cpu()[6],
            lambda w: read_raw(w[6].data_ptr(), ROW).view(SHAPE),
        ):
            weights, twin = stack()
            with Meddler(weights, functools.partial(action, weights)) as meddler:
                found = use(weights)
            assert torch.equal(meddler.results[0], twin[6])
            assert_same(found, use(twin))
            squeeze()
            assert_same(weights, twin)
            del weights, found


@cases.add
def another_thread_may_use_the_whole_during_a_read_of_a_part():
    weights, twin = stack()
    with ThreadPoolExecutor(1) as pool:

        def read_whole():
            with torch.cuda.stream(torch.cuda.Stream()):
                return weights.cpu()

        with Meddler(weights, lambda: pool.submit(read_whole).result(30)) as meddler:
            found = weights[5] * 2
    assert torch.equal(meddler.results[0], twin)
    assert_same(found, twin[5] * 2)


@cases.add
def another_thread_waits_for_a_write_to_a_part():
    weights, twin = stack()
    seen = []
    reader = threading.Thread(target=lambda: seen.append(weights.cpu()))
    with Meddler(weights, lambda: (reader.start(), reader.join(0.2))):
        weights[5].copy_(twin[6])
    reader.join()
    twin[5] = twin[6]
    assert torch.equal(seen[0], twin)


@cases.add
def the_profiler_still_sees_the_operators_inside_a_product():
    weight = torch.ones(SHAPE, device="cuda")
    with torch.autograd.profiler.profile() as profile:
        torch.nn.functional.linear(weight, weight)
    assert {"aten::linear", "aten::t", "aten::mm"} <= {
        each.name for each in profile.function_events
    }


@cases.add
def gradients_flow_through_parts():
    weights, twin = (each[:12].clone() for each in stack())
    for each in weights.requires_grad_(), twin.requires_grad_():
        squeeze()
        (each[on(each, [2, 9])].sum(0) @ each[4]).sum().backward()
    assert_same(weights.grad, twin.grad)


@both_ways
@pytest.mark.parametrize("name", cases.names())
def test_case(name, numerics):
    conf = f"{ALL},pinned_limit:32M"
    cases.check(name, conf=conf, card="card:3090,context:0,data:real", numerics=numerics)


@pytest.mark.two_cards
@in_child(conf=ALL, card="devices:2,data:real")
def test_indices_are_read_in_the_order_of_their_own_gpu():
    twin = noise(EXPERTS * ROW).view(EXPERTS, *SHAPE)
    weights, indices = twin.to("cuda:1"), torch.zeros(2, dtype=torch.long).to("cuda:1")
    squeeze("cuda:1")
    # Until the first GPU has a context, PyTorch only pretends to switch back to it.
    torch.empty(1, device="cuda:0")
    indices.copy_(torch.tensor([9, 4]).pin_memory(), non_blocking=True)
    assert torch.cuda.current_device() == 0
    assert torch.equal(weights.index_select(0, indices).cpu(), twin[[9, 4]])


def random_use(draws):
    """A function of a stack. Where kernels compute nothing, it only copies."""
    expert, other = draws.sample(range(EXPERTS), 2)
    start, length = draws.randrange(128), draws.choice([1, 3, 64, 128])
    values = noise(length * 1024, expert).round().view(length, 256)
    rows = slice(start, start + length)
    copies = [
        lambda w: w[expert, rows].copy_(values),
        lambda w: w[expert].copy_(w[other].clone()),
        lambda w: w[expert : expert + 3].clone(),
        lambda w: w[expert, rows].clone(),
    ]
    kernels = [
        lambda w: w[on(w, [expert, other])],
        lambda w: w[expert].add_(w[other]).remainder_(5),
        lambda w: w.index_copy_(1, on(w, [start]), values[:1].expand(EXPERTS, 1, 256).to(w.device))[
            0
        ],
        lambda w: w.index_put_((on(w, [expert, expert]),), on(w, 1.0), accumulate=True)[expert],
        lambda w: w[:, start].neg(),
        lambda w: w.neg_()[other],
    ]
    return draws.choice(2 * copies + kernels * kernels_compute())


def use_at_random(seed, numerics):
    def run(thread):
        draws = random.Random(100 * seed + thread)
        with simgpu.numerics_if(numerics), torch.cuda.stream(torch.cuda.Stream()):
            own = [stack(each) for each in range(2)]
            for _ in range(120):
                use, (weights, twin) = random_use(draws), draws.choice(own)
                assert torch.equal(use(weights).cpu(), use(twin))
                expert = draws.randrange(EXPERTS)
                assert torch.equal(shared[expert].clone().cpu(), shared_twin[expert])
                if draws.random() < 0.1:
                    squeeze()
            assert all(torch.equal(weights.cpu(), twin) for weights, twin in own)

    shared, shared_twin = stack(9)
    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))


@both_ways
@pytest.mark.parametrize("seed", range(2))
def test_threads_use_parts_at_random(seed, numerics):
    card = f"data:real,schedule:random,launches:{'ignored' if numerics else 'checked'}"
    conf = f"{ALL},device_limit:40M,pinned_limit:{'32M' if seed else '0'}"
    call(use_at_random, seed, numerics and not REAL_GPU, conf=conf, card=card)
