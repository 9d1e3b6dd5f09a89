"""Living beside other code in the process: pools, foreign streams, the driver, and checkers."""

import contextlib
import ctypes

import pytest
import torch

import pageweave
import simgpu
from harness import GIB, MIB, OURS, TORCH, block, call, in_child


def driver():
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def in_a_graph(kept):
    kept.append(torch.cuda.CUDAGraph())
    with torch.cuda.graph(kept[-1]):
        yield


@contextlib.contextmanager
def in_a_mem_pool(kept):
    kept.append(torch.cuda.MemPool())
    with torch.cuda.use_mem_pool(kept[-1]):
        yield


@pytest.mark.parametrize("conf", [f"{OURS},device_limit:1G", OURS])
@pytest.mark.parametrize(
    "pool", [in_a_graph, pytest.param(in_a_mem_pool, marks=pytest.mark.since(2, 6))]
)
@in_child(card="memory:4G")
def test_pools_and_blocks_have_one_budget(conf, pool):
    if conf == OURS:
        torch.cuda.set_per_process_memory_fraction(0.25)
    pools, ordinary = [], block(768 * MIB)
    with pool(pools), pytest.raises(torch.cuda.OutOfMemoryError):
        block(768 * MIB)
    del ordinary
    with pool(pools):
        pooled = block(768 * MIB)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="pools hold 7"):
        block(768 * MIB)
    block(200 * MIB)
    del pooled, pools[:]
    block(1000 * MIB)
    assert simgpu.counter("held_peak") <= GIB


@pytest.mark.since(2, 8)
@in_child(conf=f"{OURS},device_limit:1G")
def test_a_pool_that_was_offered_is_used_before_failing():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = block(768 * MIB).data_ptr()
    assert block(768 * MIB).data_ptr() == address


@pytest.mark.card
@pytest.mark.parametrize("card", ["driver:13000", "driver:11040"])
@in_child(numerics=True)
def test_streams_are_destroyed_before_their_tensors_and_their_handles_reused(card):
    recorded, kept = torch.ones(MIB, device="cuda"), []
    torch.cuda.synchronize()
    for value in range(4):
        handle = ctypes.c_void_p()
        assert not driver().cuStreamCreate(ctypes.byref(handle), 1)
        stream = torch.cuda.ExternalStream(handle.value)
        with torch.cuda.stream(stream):
            made = recorded * value + 1
            recorded.record_stream(stream)
            kept.append(made.to("cpu", non_blocking=True))
            made.to("cpu", non_blocking=True)
        assert not driver().cuStreamDestroy_v2(handle)
        del made
    del recorded
    torch.zeros(16 * MIB, device="cuda")
    torch.cuda.synchronize()
    assert [each.unique().item() for each in kept] == [1, 2, 3, 4]
    del kept
    pageweave.empty_host_cache()


def context_after(pinned):
    torch.empty(8, pin_memory=True) if pinned else block(8)
    driver().cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
    return context.value


@pytest.mark.card
@pytest.mark.parametrize("pinned", [False, True])
def test_the_first_tensor_makes_a_context_current(pinned):
    assert call(context_after, pinned)[0]


@pytest.mark.two_cards
@pytest.mark.parametrize(
    ("conf", "card"), [(OURS, "devices:2"), (f"{OURS},vmm:off", "devices:2,peers:off")]
)
@in_child()
def test_a_copy_between_cards_is_captured(conf, card):
    source, target = block(1000, "cuda:0"), block(1000, "cuda:1")
    graph, other = torch.cuda.CUDAGraph(), torch.cuda.Stream(1)
    with torch.cuda.stream(other), torch.cuda.device(0), torch.cuda.graph(graph):
        target.copy_(source)
    source.copy_(torch.full((1000,), 5, dtype=torch.uint8))
    graph.replay()
    torch.cuda.synchronize(0)
    assert target.cpu().unique().item() == 5


@in_child(card="devices:2,peers:off")
def test_without_peer_access_its_capture_names_the_cure():
    source, target = block(1000, "cuda:0"), block(1000, "cuda:1")
    graph, other = torch.cuda.CUDAGraph(), torch.cuda.Stream(1)
    capturing = contextlib.ExitStack()
    for context in (torch.cuda.stream(other), torch.cuda.device(0), torch.cuda.graph(graph)):
        capturing.enter_context(context)
    with capturing, pytest.raises(RuntimeError, match="vmm:off"):
        target.copy_(source)


@pytest.mark.card
@in_child(conf=f"{OURS},device_limit:64M,overflow:1G", fresh=True)
def test_the_sanitizer_hears_of_every_block():
    if TORCH >= (2, 4):
        from torch.cuda import _gpu_trace as trace

        hooks = (
            trace.register_callback_for_memory_allocation,
            trace.register_callback_for_memory_deallocation,
        )
    else:
        from torch.utils import _cuda_trace as trace

        hooks = (
            trace.register_callback_for_cuda_memory_allocation,
            trace.register_callback_for_cuda_memory_deallocation,
        )
    torch._C._activate_gpu_trace() if TORCH >= (2, 4) else torch._C._activate_cuda_trace()
    heard = [], []
    for register, addresses in zip(hooks, heard, strict=True):
        register(addresses.append)
    addresses = [block(size).data_ptr() for size in (100, 8 * MIB, 100 * MIB)]
    assert heard == (addresses, addresses)


def kept_after_a_free():
    free = torch.cuda.mem_get_info()[0]
    block(GIB)
    torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(GIB))
    return free - torch.cuda.mem_get_info()[0]


@pytest.mark.parametrize("value", ["0", "1"])
def test_caching_can_be_turned_off_by_the_variable(value):
    kept, said = call(kept_after_a_free, PYTORCH_NO_CUDA_MEMORY_CACHING=value)
    assert (kept == 0, len(said)) == (value == "1", int(value))


@in_child(conf=f"{OURS},overflow:4G", card="card:t4,memory:2G")
def test_cublas_starts_on_a_card_that_has_overflowed():
    weights = [torch.empty(4096, 4096, device="cuda") for _ in range(40)]
    adapters = [torch.empty(16, 4096, device="cuda") for _ in range(800)]
    assert torch.cuda.mem_get_info()[0] >= 128 * MIB
    adapters[0] @ weights[0]


def work_while_mapping_fails():
    kept = torch.arange(MIB).cuda()
    simgpu.fail("cuMemSetAccess", lasting=True, error=600)
    doubled = torch.cat([kept] * 8) * 2
    torch.cuda.empty_cache()
    return doubled.sum().item(), torch.cuda.memory_reserved() >= torch.cuda.memory_allocated()


def test_a_job_goes_on_when_mapping_starts_to_fail():
    result, [notice] = call(work_while_mapping_fails, numerics=True)
    assert result == (8 * MIB * (MIB - 1), True)
    assert "plain allocations" in notice
