"""What PyTorch's own allocator gives, beyond plain blocks: history, graphs, pools and sharing."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pageweave
import simgpu
from harness import MIB, NATIVE, OURS, REAL_GPU, TORCH, block, call, in_child, python

# Copies move their data, but kernels do nothing, so that a graph's replay is what is seen.
REAL_COPIES = "data:real"


def check_snapshot():
    stats = torch.cuda.memory_stats()
    segments = torch.cuda.memory_snapshot()
    for segment in segments:
        assert sum(each["size"] for each in segment["blocks"]) == segment["total_size"]
    for field, name in [
        ("total_size", "reserved"),
        ("allocated_size", "allocated"),
        ("active_size", "active"),
        ("requested_size", "requested"),
    ]:
        assert sum(each[field] for each in segments) == stats[f"{name}_bytes.all.current"]


def the_marked_allocation():
    return block(40 * MIB + 3)


@pytest.mark.card
@in_child()
def test_history_and_snapshots_open_in_pytorchs_viewer(tmp_path):
    from torch.cuda import _memory_viz

    torch.cuda.memory._record_memory_history(stacks="python")
    blocks = [block(size) for size in [16 * MIB] * 8 + [100]]
    del blocks[:8:2]
    stitched = the_marked_allocation()
    assert pageweave.stats()["devices"][0]["stitched_blocks"] == 1
    check_snapshot()
    address = stitched.data_ptr()
    [listed] = [s for s in torch.cuda.memory._snapshot()["segments"] if s["address"] == address]
    assert "the_marked_allocation" in [frame["name"] for frame in listed["blocks"][0]["frames"]]
    del stitched
    with pytest.raises(torch.cuda.OutOfMemoryError):
        block(1 << 40)

    torch.cuda.memory._dump_snapshot(str(tmp_path / "snapshot.pickle"))
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    trace = snapshot["device_traces"][0]
    assert [entry["action"] for entry in trace if entry.get("addr") == address] == [
        *("segment_alloc", "alloc", "free_requested", "free_completed", "segment_free")
    ]
    assert trace[-1]["action"] == "oom"
    for draw in (_memory_viz.trace_plot, _memory_viz.segment_plot, _memory_viz.segsum):
        assert draw(snapshot)

    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    emptied = [entry for entry in trace if "empty_cache" in str(entry)]
    assert {entry["action"] for entry in emptied} == {"segment_free"}
    assert sum(entry["size"] for entry in emptied) == reserved - torch.cuda.memory_reserved()

    torch.cuda.memory._record_memory_history(max_entries=3, stacks="python")
    block(1)
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    assert [entry["size"] for entry in trace if entry["action"] != "snapshot"] == [1, 1, 1]
    torch.cuda.memory._record_memory_history(None)
    assert not torch.cuda.memory._snapshot()["device_traces"][0]


@pytest.mark.card
@in_child(card=REAL_COPIES)
def test_a_graph_keeps_its_memory_and_replays():
    source, result = block(4 * MIB), block(4 * MIB)
    dropped, side = block(8 * MIB), torch.cuda.Stream()
    dropped.record_stream(side)
    staged = torch.full((MIB,), 9, dtype=torch.uint8).pin_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local" if REAL_GPU else "global"):
        between = torch.empty_like(source).copy_(source)
        between[:MIB].copy_(staged, non_blocking=True)
        result.copy_(between)
        # None of this may disturb the capture.
        del between, dropped, staged
        torch.empty(MIB, pin_memory=True)
        if not REAL_GPU:
            with ThreadPoolExecutor(1) as other:
                other.submit(block, 64 * MIB).result()
    check_snapshot()
    for value in (1, 2):
        torch.cuda.empty_cache()
        filler = [torch.zeros(MIB, dtype=torch.uint8).pin_memory() for _ in range(4)]
        source.copy_(torch.full((4 * MIB,), value, dtype=torch.uint8))
        graph.replay()
        assert result.cpu().unique_consecutive().tolist() == [9, value]
    del graph, filler
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() < 8 * MIB + 4096
    assert pageweave.stats()["host"]["blocks"] == 0
    assert torch.cuda.memory_reserved() <= 18 * MIB


@in_child(card="memory:1G")
def test_each_allocator_empties_the_others_cache():
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    begin = getattr(torch._C, "_cuda_beginAllocateCurrentStreamToPool")  # noqa: B009
    end = getattr(torch._C, "_cuda_endAllocateToPool", None)
    block(600 * MIB)
    with torch.cuda.stream(stream):
        begin(0, pool)
        pooled = block(600 * MIB)
        (end or torch._C._cuda_endAllocateCurrentStreamToPool)(0, pool)
    pooled.record_stream(torch.cuda.current_stream())
    assert torch.cuda.memory_allocated() == 600 * MIB
    assert pageweave.stats()["devices"][0]["held_bytes"] == 0
    del pooled
    torch._C._cuda_releasePool(0, pool)
    block(600 * MIB)


def in_a_mem_pool():
    outside, pool = block(4 * MIB), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = block(4 * MIB)
    owners = {each["address"]: each["segment_pool_id"] for each in torch.cuda.memory_snapshot()}
    assert owners[inside.data_ptr()] == pool.id
    assert owners[outside.data_ptr()] == (0, 0)
    check_snapshot()


def with_the_cache_off():
    torch.cuda.memory.caching_allocator_enable(False)
    uncached = block(MIB)
    raw = torch.cuda.memory.caching_allocator_alloc(MIB)
    assert torch.cuda.memory_allocated() == 0
    torch.cuda.memory.caching_allocator_enable(True)
    torch.cuda.memory.caching_allocator_delete(raw)
    del uncached


def every_memory_call():
    memory = torch.cuda.memory
    raw = memory.caching_allocator_alloc(1000)
    assert memory.memory_allocated() == 1024
    memory.caching_allocator_delete(raw)
    memory.reset_accumulated_memory_stats()
    memory._set_allocator_settings("max_split_size_mb:64")
    assert memory.memory_stats_as_nested_dict()["allocation"]["all"]["allocated"] == 0
    if TORCH >= (2, 6):
        with_the_cache_off()
        memory.set_per_process_memory_fraction(0.5)
        assert memory.get_per_process_memory_fraction() == 0.5
    if TORCH >= (2, 10):
        staged = torch.empty(MIB, dtype=torch.uint8, pin_memory=True)
        assert memory.host_memory_stats()["active_bytes.current"] == staged.numel()
        memory.reset_peak_host_memory_stats()
        memory.reset_accumulated_host_memory_stats()
        block(4 * MIB)
        assert torch.accelerator.max_memory_allocated() == 4 * MIB
        assert torch.accelerator.get_memory_info() == memory.mem_get_info()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
        torch.accelerator.reset_accumulated_memory_stats()
        assert torch.accelerator.max_memory_reserved() == 0
    if TORCH >= (2, 5):
        in_a_mem_pool()


@pytest.mark.card
def test_every_memory_call():
    call(every_memory_call)


@pytest.mark.card
@in_child(card="card:t4")
def test_reduce_overhead_records_replays_and_returns_to_a_checkpoint():
    from torch._inductor.cudagraph_trees import get_manager

    first = torch.compile(lambda x: x @ x @ x, mode="reduce-overhead")
    branches = [torch.compile(f, mode="reduce-overhead") for f in (lambda x: x @ x, torch.mm)]
    x = torch.ones(256, 256, device="cuda")
    with torch.no_grad():
        for step in range(8):
            torch.compiler.cudagraph_mark_step_begin()
            y = first(x)
            branches[0](y) if step < 4 else branches[1](y, y)
    manager = get_manager(0, create_if_none_exists=False)
    assert manager.debug_checkpointing_counter > 0
    assert manager.current_node.graph is not None


@pytest.mark.card
@in_child(card=REAL_COPIES)
def test_a_data_loader_forks_and_pins():
    kept = [block(MIB), torch.ones(MIB).pin_memory()]
    data = torch.arange(64 * 1024).view(64, 1024)
    loader = torch.utils.data.DataLoader(
        data, 8, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for _ in range(2):
        batches = [(each.is_pinned(), each.cuda(non_blocking=True)) for each in loader]
        assert all(pinned for pinned, _ in batches)
        assert torch.equal(torch.cat([each.cpu() for _, each in batches]), data)
    del kept


@in_child(card="memory:2G")
def test_headroom_is_left_for_cublas_once_a_peak_has_passed():
    free = torch.cuda.mem_get_info()[0]
    block(free)
    assert torch.cuda.mem_get_info()[0] >= 128 * MIB
    square = torch.ones(64, 64, device="cuda")
    square @ square


@pytest.mark.card
@in_child(conf=NATIVE, numerics=True)
def test_the_plain_functions_work_as_a_plug_in_and_raise_when_exhausted():
    path = Path(pageweave.__file__).with_name("libpageweave.so")
    plug_in = torch.cuda.memory.CUDAPluggableAllocator(path, "pageweave_malloc", "pageweave_free")
    torch.cuda.memory.change_current_allocator(plug_in)
    for _ in range(3):
        with pytest.raises(torch.cuda.OutOfMemoryError, match=r"^CUDA out of memory\. Tried"):
            block(1 << 40)
    gc.collect()
    assert torch.ones(1000, device="cuda").sum().item() == 1000
    assert block(0).numel() == 0
    assert pageweave.stats()["devices"][0]["peak_blocks"] > 0
    assert REAL_GPU or simgpu.counter("cuMemCreate")


LEFT_BEHIND = """
import torch, pageweave
leaf = torch.ones(1 << 22, device="cuda", requires_grad=True)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = leaf.detach() + 1
torch.cuda.memory._record_memory_history(stacks="python")
staged = leaf.detach().to("cpu", non_blocking=True)
spillable = (leaf * 2).sin()
hooks = pageweave.offload_activations()
hooks.__enter__()
in_flight = (leaf * 2).sin().sin().sin()
"""


@pytest.mark.card
@pytest.mark.parametrize(("ending", "status"), [("", 0), ("raise KeyboardInterrupt", -2)])
def test_exit_is_clean_with_everything_left_behind(ending, status):
    conf = f"{OURS},offload:auto,pinned_limit:20M"
    done = python("-c", LEFT_BEHIND + ending, conf=conf, card="card:t4", check=False)
    assert done.returncode == status, done.stderr
    assert not [word for word in ("Error", "ignored", "hazard", "Fatal") if word in done.stderr]


@pytest.mark.parametrize(
    "card", [f"card:{name}" for name in ("m40", "p40", "v100", "t4", "a100", "3060", "l4", "h100")]
)
@in_child()
def test_attention_runs_on_each_architecture(card):
    query = torch.empty(1, 8, 4096, 64, dtype=torch.half, device="cuda", requires_grad=True)
    torch.nn.functional.scaled_dot_product_attention(query, query, query).sum().backward()
    assert torch.cuda.max_memory_allocated() < 8 * 4096 * 4096 * 2
