"""The fine-tune that dies of pinned memory, end to end. Memory is the simulator's count."""

import pytest

import pageweave
import simgpu
from harness import GIB, MIB, NATIVE, OURS, WORKLOADS, call, notices, python
from suite import placement, traces
from suite.allocators import Allocator

SCRIPT = WORKLOADS / "finetune.py"
HIDDEN_STATES_PER_TOKEN = 28 * 4 * 3072 * 2


def test_pytorch_alone_dies_at_the_copy_to_the_host():
    done = python(SCRIPT, conf=NATIVE, card="pinned:1G", check=False)
    assert done.returncode
    assert "step 1:" not in done.stdout
    assert 'hidden_states.to("cpu", non_blocking=True)' in done.stderr
    assert "CUDA error: out of memory" in done.stderr


@pytest.mark.parametrize(("cap", "by_path"), [("1G", False), ("200M", True), ("0", False)])
def test_it_finishes_under_any_pinned_cap(cap, by_path):
    path = python("-m", "pageweave", "path").stdout.strip()
    done = python(
        SCRIPT, "--steps=4", conf=f"backend:{path}" if by_path else OURS, card=f"pinned:{cap}"
    )
    assert "finished" in done.stdout
    [notice] = notices(done)
    assert "pageable memory" in notice


def watch_finetune(*arguments):
    from workloads import finetune

    options = finetune.parse(list(arguments))
    model = finetune.build(options)
    names = ("cuMemHostAlloc", "pageable_copies", "pinned_peak", "held_peak")
    steps = [
        {"tokens": tokens, **{name: simgpu.counter(name) for name in names}}
        for tokens, _ in finetune.train(model, options)
    ]
    return steps, pageweave.stats()


@pytest.mark.once
def test_with_no_cap_it_pins_little_and_holds_little(tmp_path):
    trace = tmp_path / "trace.csv"
    (steps, stats), said = call(watch_finetune, "--steps=16", conf=f"{OURS},trace:{trace}")
    longest = max(step["tokens"] for step in steps)
    assert not said
    assert 1 <= steps[-1]["pinned_peak"] / (longest * HIDDEN_STATES_PER_TOKEN) <= 1.25
    assert stats["host"]["pageable_blocks"] == 0
    assert steps[-1]["cuMemHostAlloc"] == steps[3]["cuMemHostAlloc"]

    recorded = traces.read(trace)
    replayed = placement.measure(Allocator("ours", "pageweave"), recorded, "m40", 2, timed=False)
    assert recorded.peak_live > 15 * GIB
    assert len(replayed["handles_by_step"]) == recorded.steps == 16 // 4
    assert recorded.peak_live / steps[-1]["held_peak"] >= 0.99
    assert replayed["smallest_card"] / recorded.peak_live <= 1.01


def small_llama(device):
    import torch

    from workloads import finetune

    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    options = finetune.parse(
        [
            "--shape=tiny",
            f"--device={device}",
            "--tokens",
            "64",
            "320",
            "--accumulate=2",
            "--steps=8",
        ]
    )
    losses = [loss for _, loss in finetune.train(finetune.build(options), options)]
    return losses, pageweave.stats()["devices"].get(0)


@pytest.fixture(scope="module")
def cpu_losses():
    (losses, _), _ = call(small_llama, "cpu", conf=NATIVE)
    assert len(set(losses)) == len(losses)
    return losses


@pytest.fixture(scope="module")
def tight():
    """A card with six pages to spare, which rounding needs. The peak depends on transformers."""
    (_, device), _ = call(small_llama, "cuda", numerics=True)
    return (device["peak_allocated_bytes"] // (2 * MIB) + 6) * 2 * MIB


@pytest.mark.parametrize(
    ("options", "card"), [("", ""), ("pinned_reuse:sync", "pinned:2M,schedule:random")]
)
def test_a_small_llama_on_a_tight_card_matches_the_cpu(cpu_losses, tight, options, card):
    (losses, device), _ = call(
        small_llama,
        "cuda",
        conf=f"{OURS},{options}",
        card=f"context:0,memory:{tight},{card}",
        numerics=True,
    )
    assert losses == cpu_losses
    assert device["stitched_blocks"] >= 5
    assert device["peak_allocated_bytes"] > 0.8 * tight


@pytest.mark.card_only
def test_a_small_llama_matches_the_allocator_of_pytorch():
    (first, _), _ = call(small_llama, "cuda", conf=NATIVE)
    (second, _), _ = call(small_llama, "cuda", conf=NATIVE)
    assert first == second, "PyTorch's allocator does not agree with itself on this card"
    (losses, device), _ = call(small_llama, "cuda", conf=f"{OURS},page_size:2M,pinned_limit:2M")
    assert losses == first
    assert device["stitched_blocks"] > 0


@pytest.mark.card_only
def test_the_full_finetune_finishes_with_little_pinned():
    done = python(SCRIPT, "--steps=4", conf=f"{OURS},device_limit:23G,pinned_limit:200M")
    assert "finished" in done.stdout
    assert "nan" not in done.stdout
