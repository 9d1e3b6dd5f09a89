"""What PyTorch's memory calls do on pageweave."""

import random
import subprocess
import sys

import pytest
import torch

import pageweave
import simgpu
from harness import MIB, NATIVE, OURS, REAL_GPU, TORCH, block, call, in_child

RING_MIB = 8


@pytest.mark.card
@in_child()
def test_statistics_peaks_and_empty_cache():
    assert torch.cuda.get_allocator_backend() == "pageweave"
    assert torch.cuda.memory_allocated() == 0
    kept, dropped = block(1000), block(100 * MIB)
    assert torch.cuda.memory_allocated() == 100 * MIB + 1024
    assert torch.cuda.memory_stats()["requested_bytes.small_pool.current"] == kept.numel()
    del dropped
    assert torch.cuda.max_memory_allocated() == 100 * MIB + 1024
    assert torch.cuda.memory_reserved() > 100 * MIB
    free = torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] >= free + 90 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 1024
    assert torch.cuda.max_memory_reserved() == pageweave.stats()["devices"][0]["page_size"]
    assert "Allocated memory" in torch.cuda.memory_summary()
    assert block(0).data_ptr() == 0
    if hasattr(getattr(torch, "accelerator", None), "memory_allocated"):
        assert torch.accelerator.memory_allocated() == 1024


@pytest.mark.card
@in_child(numerics=True)
def test_a_request_larger_than_the_card_raises_and_work_goes_on():
    seen = []
    total = torch.cuda.mem_get_info()[1]
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: seen.append(figures))
    with pytest.raises(
        torch.cuda.OutOfMemoryError,
        match=r"(?s)^CUDA out of memory\. Tried to allocate .* larger than the whole GPU",
    ):
        block(2 * total)
    assert [figures[:3] for figures in seen] == [(0, 2 * total, total)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    assert torch.ones(1000, device="cuda").sum().item() == 1000


@pytest.mark.card
@in_child()
def test_the_memory_fraction_is_a_limit():
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(0.05)
    block(total // 25)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="memory fraction"):
        block(total // 15)


@pytest.mark.card
@in_child()
def test_the_profiler_sees_memory():
    block(1)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        block(3 * MIB)
    field = "self_device_memory_usage" if TORCH >= (2, 4) else "self_cuda_memory_usage"
    changes = [getattr(event, field) for event in profile.events()]
    assert sorted(filter(None, changes)) == [-3 * MIB, 3 * MIB]


def reuse_under_a_side_stream(record):
    side = torch.cuda.Stream()
    source = torch.ones(MIB, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        total = source.sum()
    if record:
        source.record_stream(side)
    del source
    torch.zeros(MIB, device="cuda")
    side.synchronize()
    return total.item()


def test_record_stream_prevents_a_race_that_the_simulator_sees():
    assert call(reuse_under_a_side_stream, True, numerics=True)[0] == MIB
    with pytest.raises(AssertionError, match="race: "):
        call(reuse_under_a_side_stream, False, numerics=True)


@pytest.mark.card
@pytest.mark.parametrize("conf", [OURS, f"{OURS},pinned_reuse:sync", f"{OURS},pinned_limit:0"])
@in_child(numerics=True)
def test_pinned_blocks_are_not_reused_under_a_copy(conf):
    copies = []
    for value in range(40):
        staged = torch.empty(MIB, pin_memory=True).fill_(value)
        assert staged.is_pinned() == ("pinned_limit" not in conf)
        copies.append(staged[1000:].to("cuda", non_blocking=True))
    assert [(copy.min().item(), copy.max().item()) for copy in copies] == [
        (n, n) for n in range(40)
    ]
    host = pageweave.stats()["host"]
    assert 0 < host["peak_pinned_bytes"] + host["peak_pageable_bytes"] < 32 * MIB


@pytest.mark.since(2, 5)
@pytest.mark.parametrize(("conf", "pinned"), [(NATIVE, 64), (OURS, 33 * 1.125 + RING_MIB)])
@in_child()
def test_pinned_sizes_and_emptying_the_host_cache(conf, pinned):
    staged = block(33 * MIB).to("cpu", non_blocking=True)
    assert staged.is_pinned()
    assert simgpu.counter("pinned") == pinned * MIB
    del staged
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    assert simgpu.counter("pinned") == 0


@pytest.mark.parametrize("card", ["devices:2", "devices:2,peers:off", "devices:2,vmm:off"])
@in_child(numerics=True)
def test_copies_between_two_cards(card):
    numbers = torch.arange(4 * MIB, dtype=torch.float32)
    there = numbers.to("cuda:0").to("cuda:1")
    assert torch.equal((there + 1).to("cuda:0").cpu(), numbers + 1)
    assert torch.cuda.memory_allocated(1) == 16 * MIB
    assert torch.cuda.memory_allocated(0) == 0


@pytest.mark.card
@in_child(conf=f"{OURS},device_limit:400M,page_size:2M", numerics=True)
def test_a_seeded_schedule_of_real_kernels_on_aliased_pages():
    draw, streams = random.Random(0), [torch.cuda.Stream() for _ in range(3)]
    live, checks = {}, []
    for mark in range(3000 if REAL_GPU else 200):
        slot = draw.randrange(16)
        if slot not in live:
            with torch.cuda.stream(stream := draw.choice(streams)):
                size = draw.randint(1, draw.choice([1000, MIB, 10 * MIB]))
                live[slot] = (
                    torch.full((size,), mark, dtype=torch.int32, device="cuda"),
                    mark,
                    stream,
                )
            continue
        (tensor, expected, writer), reader = live.pop(slot), draw.choice(streams)
        reader.wait_stream(writer)
        tensor.record_stream(reader)
        with torch.cuda.stream(reader):
            checks.append((tensor.min() == expected) & (tensor.max() == expected))
        del tensor
        if not draw.randrange(100):
            torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert all(checks)
    assert pageweave.stats()["devices"][0]["stitched_blocks"] > 3


def test_with_no_driver_the_library_says_so(tmp_path):
    # The loader gives up at this, so a machine's own driver is not found either.
    (tmp_path / "libcuda.so.1").write_text("not a library")
    code = (
        "import ctypes, pageweave._library as own\n"
        "print(own.library().pageweave_malloc(ctypes.c_size_t(1), 0, None))"
    )
    variables = {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, text=True
    )
    assert done.stdout == "0\n"
    assert "no NVIDIA driver" in done.stderr
