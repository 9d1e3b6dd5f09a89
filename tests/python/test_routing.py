"""Mixtures of experts on the simulator: their routing, their costs and the benchmark's bounds."""

import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import simgpu
from harness import GIB, MIB, NATIVE, call, in_child
from simgpu.costs import Costs
from simgpu.routing import Routing
from simgpu.small_values import SmallValues
from test_tools import command

once = pytest.mark.once
on_a_3090 = in_child(conf=NATIVE, card="card:3090,schedule:clock")


def drawn(routing, layer=None, tokens=4096):
    return routing.choose(layer or torch.nn.Identity(), tokens, 64, 8)


def shares(chosen):
    return chosen.flatten().bincount(minlength=64) / chosen.numel()


def repeated(chosen):
    return (chosen[1:, :, None] == chosen[:-1, None]).any(-1).float().mean().item()


@once
def test_a_uniform_routing_is_seeded_distinct_and_even():
    chosen = drawn(Routing(seed=1))
    assert chosen.equal(drawn(Routing(seed=1)))
    assert not chosen.equal(drawn(Routing(seed=2)))
    assert chosen.sort().values.diff().all()
    assert shares(chosen).tolist() == pytest.approx([1 / 64] * 64, rel=0.2)
    assert repeated(chosen) == pytest.approx(8 / 64, abs=0.01)
    with pytest.raises(ValueError, match="none of uniform, skewed"):
        Routing("zipf")


@once
def test_a_skewed_routing_has_lasting_favourites_in_each_layer_and_reuses_experts():
    routing, layer = Routing("skewed"), torch.nn.Identity()
    prompt = drawn(routing, layer)
    decoded = torch.cat([drawn(routing, layer, 1) for _ in range(1000)])
    favourites = shares(prompt).topk(16).indices
    for chosen in (prompt, decoded):
        assert shares(chosen)[favourites].sum() == pytest.approx(0.52, abs=0.03)
        assert repeated(chosen) > repeated(chosen[torch.randperm(len(chosen))]) + 0.15
    assert shares(drawn(routing))[favourites].sum() < 0.4


class Router(torch.nn.Linear):
    def __init__(self):
        super().__init__(256, 128, device="cuda")
        self.seen = []

    def forward(self, states):
        weights, chosen = super().forward(states).topk(8)
        self.seen.append(chosen.cpu())
        return states * weights.sum(-1, keepdim=True)


@pytest.mark.parametrize(("tokens", "inference"), [(1, False), (4096, False), (4096, True)])
@on_a_3090
def test_choices_are_in_the_gpus_memory_and_what_follows_from_them_is_computed(tokens, inference):
    class Masks(torch.nn.Module):
        def forward(self, scores):
            chosen = scores.topk(8).indices
            mask = torch.nn.functional.one_hot(chosen, 128).permute(2, 1, 0)
            return chosen, mask.sum((1, 2)), chosen.int().histc(128, 0, 127), torch.where(mask[5])

    log = []
    with torch.inference_mode(inference), SmallValues(Routing(log=log)) as mode:
        scores = torch.empty(tokens, 128, device="cuda")
        chosen, sums, histogram, (_, rows) = Masks()(scores)
        # Outside a module, it is more likely to be a classifier's accuracy.
        scores.topk(5)
    [(_, expected)] = log
    assert chosen.cpu().equal(expected)
    assert sums.tolist() == histogram.tolist() == expected.flatten().bincount(None, 128).tolist()
    assert sorted(rows.tolist()) == torch.where(expected == 5)[0].tolist()
    assert not mode.unknown_reads


@once
@on_a_3090
def test_a_router_that_takes_maxima_gets_distinct_experts_and_known_scores_are_obeyed():
    class TopTwoRouter(torch.nn.Module):
        def forward(self, scores):
            first = scores.argmax(-1)
            return first, scores.max(-1).indices

    with SmallValues():
        first, second = TopTwoRouter()(torch.empty(512, 16, device="cuda"))
        assert len(first.unique()) == 16
        assert (first != second).all()
        assert TopTwoRouter()(torch.eye(16).cuda())[0].tolist() == list(range(16))


@pytest.mark.parametrize("reentrant", [False, True])
@on_a_3090
def test_a_checkpoint_is_recomputed_with_the_routing_of_its_own_forward_pass(reentrant):
    router, states = Router(), torch.empty(64, 256, device="cuda", requires_grad=True)
    with SmallValues(Routing("skewed")):
        losses = [checkpoint(router, states, use_reentrant=reentrant).sum() for _ in range(3)]
        for index in (1, 0, 2):
            losses[index].backward()
            assert len(router.seen) > 3
            assert [each.equal(router.seen[-1]) for each in router.seen[:3]].index(True) == index


def route_one_token(implementation):
    """The modelled time of its kernels, and the bytes of its experts."""
    import transformers

    config = transformers.Qwen3MoeConfig(experts_implementation=implementation)
    torch.set_default_dtype(torch.float16)
    with torch.device("cuda"):
        block = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config)
        states, log = torch.empty(1, 1, 2048), []
    with torch.no_grad(), SmallValues(Routing(log=log)) as mode:
        seconds = kernel_seconds(lambda: block(states))
    assert not mode.unknown_reads
    return seconds, len(log[0][1].unique()) * 9 * MIB


@pytest.mark.since(2, 11)
@pytest.mark.parametrize(
    ("implementation", "card", "rate", "crossings"),
    [
        ("eager", "3090", 936e9, 1),
        # It reads the chosen experts, writes a copy, and reads that.
        ("batched_mm", "3090", 936e9, 3),
        ("grouped_mm", "3090", 936e9, 1),
        ("grouped_mm", "p40", 346e9, 1),
    ],
)
def test_each_implementation_costs_the_experts_that_were_chosen(
    implementation, card, rate, crossings
):
    settings = {"conf": NATIVE, "card": f"card:{card},schedule:clock"}
    (seconds, chosen), _ = call(route_one_token, implementation, **settings)
    assert chosen == 72 * MIB
    # The rest is the launches of small kernels.
    assert 0 < seconds - crossings * chosen / rate < 400e-6


def kernel_seconds(work):
    before = simgpu.counter("kernel_nanoseconds")
    with Costs():
        work()
    return (simgpu.counter("kernel_nanoseconds") - before) / 1e9


@on_a_3090
def test_an_operator_costs_the_rows_that_it_touches():
    table = torch.empty(256, MIB, device="cuda")
    rows, index = torch.empty(4, MIB, device="cuda"), torch.arange(4).cuda()
    for work in (
        lambda: table[index],
        lambda: table.index_select(0, index),
        lambda: torch.nn.functional.embedding(index, table),
        lambda: table.index_copy_(0, index, rows),
        lambda: table.index_put_((index,), rows),
    ):
        assert 32 * MIB < kernel_seconds(work) * 936e9 < 52 * MIB
    assert kernel_seconds(lambda: rows[:0] @ table.T) == pytest.approx(2e-6, rel=0.01)
    assert kernel_seconds(lambda: rows @ table.T) > GIB / 936e9


@pytest.mark.since(2, 11)
@on_a_3090
def test_a_grouped_product_costs_its_arithmetic():
    left = torch.empty(8192, 4096, dtype=torch.bfloat16, device="cuda")
    right = torch.empty(4, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    ends = torch.tensor([4096, 4096, 8192, 8192], dtype=torch.int32).cuda()
    for operands in ((left, right), (left.T, left)):
        seconds = kernel_seconds(lambda pair=operands: torch._grouped_mm(*pair, ends))
        assert seconds == pytest.approx(2 * 8192 * 4096 * 4096 / 71e12, rel=0.01)


@once
def test_lru_misses_a_whole_cycle_that_is_too_long_and_keeps_what_is_used_often():
    from suite.belady import lru_fetched, peak_live

    cycle = [{storage: 10} for storage in range(4)]
    assert lru_fetched(cycle * 2, 39) == [10] * 8
    assert lru_fetched(cycle * 2, 40) == [10] * 4 + [0] * 4
    assert lru_fetched([{key: 10} for key in (0, 1, 0, 2, 0, 1)], 20) == [10, 10, 0, 10, 0, 10]
    assert (peak_live(cycle), peak_live(cycle * 2)) == (10, 40)


@pytest.mark.since(2, 11)
def test_the_benchmarks_lru_misses_the_share_of_uniform_experts_that_has_no_room():
    from suite import experts, tables

    found = experts.measure("uniform", "offload:all", "3090", layers=2, warm_up=12, measured=12)
    assert found["read"] == 2 * 8 * 9 * MIB
    absent = 1 - found["room"] / (2 * 128 * 9 * MIB)
    assert found["lru_in"] == pytest.approx(absent * found["read"], rel=0.15)
    assert 0 < found["least_in"] < min(found["lru_in"], found["bytes_in"])
    results = {"sources": {"memory": "", "step_time": ""}, "offload": {}, "context": {}}
    [table] = tables.job_tables(results | {"experts": {"uniform": {"offload:all": found}}})
    assert table.rows[0][2] == f"{found['lru_in'] / GIB:.2f}"


@once
def test_simulate_routes_tokens_to_all_experts_and_says_so(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "class Gate(torch.nn.Linear):\n"
        "    def forward(self, states):\n"
        "        return super().forward(states).topk(2).indices\n"
        "chosen = Gate(512, 16).cuda()(torch.randn(256, 512, device='cuda'))\n"
        "assert len(chosen.unique()) == 16\n"
    )
    [process] = json.loads(command("simulate", "--json", "job.py", cwd=tmp_path).stdout)[
        "processes"
    ]
    assert process["routing"] == "uniform"
    assert not process["unknown_reads"]
