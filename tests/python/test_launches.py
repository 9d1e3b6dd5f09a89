"""The simulator's check of the pointers that real launches are given."""

import ctypes
import subprocess

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import launches
import simgpu
from harness import MIB, NATIVE, OURS, TORCH, call, in_child
from launches import BYTES, FAULTS, SIDE, hazard_of, matrix, matrix_at, run_correctly

CARD = "card:a100"

# Each route makes a function that hands one matrix to a kernel.


def elementwise():
    return torch.neg


def strided():
    return lambda operand: operand.t() + matrix()


def reduction():
    return torch.sum


def indexing():
    return lambda operand: matrix()[:, operand.view(torch.int64)[0]]


def concatenation():
    return lambda operand: torch.cat([matrix(), matrix(), operand])


def foreach():
    return lambda operand: torch._foreach_add([matrix(), matrix()], [matrix(), operand])


def foreach_with_scalars():
    return lambda operand: torch._foreach_mul([matrix(), operand], [1.0, 2.0])


def fused_optimizer():
    def step(operand):
        lists = [[matrix()] for _ in range(4)]
        options = {"lr": 1, "beta1": 0, "beta2": 0, "weight_decay": 0, "eps": 1}
        torch._fused_adam_(*lists, [], [operand[0, 0]], **options, amsgrad=False, maximize=False)

    return step


def cublas():
    return lambda operand: matrix() @ operand


def cublas_batched():
    return lambda operand: torch.bmm(matrix().view(4, SIDE, -1), operand.view(4, -1, SIDE))


def cublaslt_bias():
    return lambda operand: functional.linear(matrix(), matrix(), operand[0])


def cudnn():
    return lambda operand: functional.conv2d(
        operand.view(1, 4, -1, SIDE), matrix().view(-1, 4, 8, 8)[:4]
    )


def cudnn_batch_norm():
    return lambda operand: torch.cudnn_batch_norm(
        matrix().view(1, SIDE, 16, 16), matrix()[0], operand[0], None, None, True, 0.1, 1e-5
    )


def cufft():
    return lambda operand: torch.fft.fft(operand.view(torch.complex64))


def cusolver():
    return lambda operand: torch.linalg.householder_product(matrix(), operand[0])


def attention(backend, dtype):
    def attend(operand):
        heads = [each.view(dtype).view(1, 4, -1, 64) for each in (matrix(), matrix(), operand)]
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(*heads, dropout_p=0.5)

    return attend


def efficient_attention():
    """It is also given pointers to a seed on the host, which it does not use."""
    return attention(SDPBackend.EFFICIENT_ATTENTION, torch.float32)


def flash_attention():
    return attention(SDPBackend.FLASH_ATTENTION, torch.float16)


def jiterator():
    return torch.cuda.jiterator._create_jit_fn("template <typename T> T twice(T x) { return 2*x; }")


def triton_kernel():
    from triton_kernels import copy_row

    return lambda operand: copy_row[(1,)](operand, matrix(), SIDE)


def through_the_driver(image, name, in_one_buffer):
    driver, module, function = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.c_void_p()
    assert not driver.cuModuleLoadData(ctypes.byref(module), image)
    assert not driver.cuModuleGetFunction(ctypes.byref(function), module, name)

    def launch(operand):
        target = matrix()
        # Triton adds pointers to scratch memory, which may be null.
        values = (ctypes.c_void_p * 4)(operand.data_ptr(), target.data_ptr())
        start, size = ctypes.addressof(values), ctypes.c_size_t(ctypes.sizeof(values))
        each = (ctypes.c_void_p * 4)(*range(start, start + size.value, 8))
        extra = (ctypes.c_void_p * 5)(1, start, 2, ctypes.addressof(size), 0)
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        arguments = (None, extra) if in_one_buffer else (each, None)
        driver.cuLaunchKernel(function, 1, 1, 1, 128, 1, 1, 0, stream, *arguments)

    return launch


def compiled_by_triton():
    from triton_kernels import copy_row

    return copy_row[(1,)](matrix(), matrix(), SIDE).asm


def ptx():
    return through_the_driver(compiled_by_triton()["ptx"].encode(), b"copy_row", False)


def cubin_with_one_buffer():
    return through_the_driver(compiled_by_triton()["cubin"], b"copy_row", True)


def inductor():
    return torch.compile(lambda operand: operand.sin() + 1)


ROUTES = {
    elementwise: "neg_kernel_cuda",
    strided: "CUDAFunctor_add",
    reduction: "reduce_kernel",
    indexing: "index_elementwise_kernel",
    concatenation: "CatArrayBatchedCopy",
    foreach: "multi_tensor_apply_kernel",
    foreach_with_scalars: "TensorListScalarListMetadata",
    fused_optimizer: "FusedOptimizerTensorListMetadata",
    cublas: "cublasGemmEx" if TORCH >= (2, 16) else "cublasSgemm_v2",
    cublas_batched: "cublasGemmStridedBatchedEx"
    if TORCH >= (2, 16)
    else "cublasSgemmStridedBatched",
    cublaslt_bias: "cublasLtMatmul",
    cudnn: "cudnnBackendExecute",
    cudnn_batch_norm: "cudnnBatchNormalizationForwardTrainingEx",
    cufft: "cufftXtExec",
    cusolver: "cusolverDnSorgqr",
    efficient_attention: "fmha_cutlassF",
    flash_attention: "flash_fwd",
    jiterator: "twice_vectorized",
    triton_kernel: "copy_row",
    ptx: "copy_row",
    cubin_with_one_buffer: "copy_row",
    inductor: "triton_",
}
# Triton's launchers refuse a pointer that the driver does not know.
REFUSED = {(triton_kernel, launches.placeholder), (inductor, launches.placeholder)}
PLANTED = [(route, fault) for route in ROUTES for fault in FAULTS if (route, fault) not in REFUSED]


def name_of(function):
    return function.__name__


@pytest.mark.parametrize(("route", "fault"), PLANTED, ids=name_of)
def test_a_planted_fault_is_caught_with_the_kernels_name(route, fault):
    hazard = hazard_of(route, fault, card=CARD)
    assert FAULTS[fault] in hazard
    assert ROUTES[route] in hazard


def run_all_correctly():
    for route in ROUTES:
        run_correctly(route)


@pytest.mark.parametrize("conf", [OURS, NATIVE])
def test_correct_programs_pass(conf):
    call(run_all_correctly, conf=conf, card=CARD)


@pytest.mark.parametrize("card", ["m40", "v100", "t4", "4090", "h100", "5090"])
@pytest.mark.parametrize("route", [strided, reduction], ids=name_of)
def test_the_code_for_each_architecture_is_read(route, card):
    assert ROUTES[route] in hazard_of(route, launches.freed, card=f"card:{card}")


@pytest.mark.parametrize("fault", [launches.unmapped, *launches.RACES[:2]], ids=name_of)
def test_pytorchs_own_allocator_is_checked_too(fault):
    assert FAULTS[fault] in hazard_of(elementwise, fault, conf=NATIVE)


def given_back_to_the_driver(launch):
    operand = torch.empty(64 * MIB, device="cuda")
    launch(operand[32 * MIB :])
    address = operand[32 * MIB :].data_ptr()
    del operand
    torch.cuda.empty_cache()
    launch(matrix_at(address))


@pytest.mark.parametrize("conf", [OURS, NATIVE])
def test_memory_that_went_back_to_the_driver_is_out_of_reach(conf):
    assert "cannot reach" in hazard_of(reduction, given_back_to_the_driver, conf=conf)


def pageable(launch):
    on_host = torch.zeros(64 * MIB, dtype=torch.uint8)
    launch(matrix_at(on_host.data_ptr()))


def test_pageable_host_memory_is_out_of_reach():
    assert "cannot reach" in hazard_of(elementwise, pageable)


def on_the_second_gpu(launch):
    operand = torch.empty(SIDE, SIDE, device="cuda:1")
    launch(matrix_at(operand.data_ptr()))


def test_another_gpus_memory_is_out_of_reach():
    hazard = hazard_of(elementwise, on_the_second_gpu, card="devices:2")
    assert "GPU 0 cannot reach" in hazard


def unmapped_too_early(launch):
    driver, size = ctypes.CDLL(None), ctypes.c_size_t
    operand = torch.empty(64 * MIB, device="cuda")
    launch(operand)
    # PyTorch's expandable segments map pages of this size.
    driver.cuMemUnmap(size(operand.data_ptr()), size(20 * MIB))


def test_an_unmap_must_wait_for_the_kernel():
    conf = "expandable_segments:True"
    hazard = hazard_of(elementwise, unmapped_too_early, conf=conf, fresh=True)
    assert "was unmapped while" in hazard
    assert ROUTES[elementwise] in hazard


def overwritten_long_after(launch):
    def and_many_more(operand):
        launch(operand)
        other = matrix()
        for _ in range(10_000):
            other.fill_(1)

    launches.overwritten_on_another_stream(and_many_more)


def test_a_launch_is_remembered_however_many_follow():
    assert ROUTES[elementwise] in hazard_of(elementwise, overwritten_long_after)


def read_before_the_product_ends(launch):
    result = launch(matrix())
    with torch.cuda.stream(torch.cuda.Stream()):
        result.cpu()


def test_a_librarys_result_is_known_to_be_written():
    hazard = hazard_of(cublas, read_before_the_product_ends)
    assert f"without waiting for {ROUTES[cublas]}, which writes" in hazard


def captured(launch, operand):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(operand)
    assert not simgpu.hazard()
    return graph


def replayed(fault):
    def plant(launch):
        def capture_and_replay(operand):
            # torch.cuda.graph would wait for the GPU, and so hide a race.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                launch(operand)
                graph.capture_end()
            assert not simgpu.hazard()
            graph.replay()

        fault(capture_and_replay)

    return plant


def unmapped_at_replay(launch):
    replayed(launches.unmapped)(launch)


def unordered_at_replay(launch):
    replayed(launches.filled_on_another_stream)(launch)


def freed_before_a_replay(launch):
    block = torch.empty(16 * BYTES, device="cuda")
    graph = captured(launch, matrix_at(block.data_ptr() + 8 * BYTES))
    graph.replay()
    assert not simgpu.hazard()
    del block
    graph.replay()


@pytest.mark.parametrize("route", [elementwise, cublas, triton_kernel], ids=name_of)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (unmapped_at_replay, "cannot reach"),
        (freed_before_a_replay, "no live block"),
        (unordered_at_replay, "without waiting for a copy"),
    ],
)
def test_a_graphs_kernels_are_checked_at_each_replay(route, fault, words):
    hazard = hazard_of(route, fault, card=CARD)
    assert words in hazard
    assert ROUTES[route] in hazard


@pytest.mark.parametrize("conf", [OURS, NATIVE])
@in_child(card=CARD)
def test_a_correct_graph_passes_and_counts_at_replay(conf):
    def step(operand):
        # The sum of so many elements clears its semaphores with a fill.
        return functional.dropout(operand @ operand).expand(64, -1, -1).contiguous().sum()

    operand = matrix()
    step(operand)
    before = simgpu.counter("launches_checked")
    graph = captured(step, operand)
    at_capture = simgpu.counter("launches_checked")
    # PyTorch fills the generator's seed and offset before the capture begins.
    assert at_capture - before <= 2
    for _ in range(3):
        graph.replay()
    assert simgpu.counter("launches_checked") - at_capture >= 3 * 4


@in_child(card=CARD)
def test_null_pinned_and_end_pointers_pass():
    from triton_kernels import copy_row

    host = launches.pinned()
    matrix_at(host.data_ptr()).neg()
    functional.layer_norm(matrix(), [SIDE])
    for size in (BYTES, 64 * MIB):
        block = torch.empty(size, dtype=torch.uint8, device="cuda")
        copy_row[(1,)](matrix_at(block.data_ptr() + size), block.view(torch.float32), SIDE)
    # Its backward pass counts with reverse iterators.
    table = torch.empty(SIDE, SIDE, device="cuda", requires_grad=True)
    indices = torch.zeros(4096, dtype=torch.int64, device="cuda")
    functional.embedding(indices, table, scale_grad_by_freq=True).sum().backward()
    assert simgpu.counter("launches_checked") > 8
    assert not simgpu.counter("launches_unread")


@pytest.mark.parametrize("card", ["card:t4", "card:a100", "card:h100"])
@in_child()
def test_a_seed_that_looks_like_a_freed_block_passes(card):
    torch.manual_seed(torch.empty(64 * MIB, device="cuda").data_ptr() + 48 * MIB)
    operand = matrix()
    functional.dropout(operand.normal_().uniform_().bernoulli_())
    torch.randperm(100, device="cuda")
    assert simgpu.counter("launches_checked") >= 5


@pytest.mark.parametrize("conf", [OURS, NATIVE])
@in_child(card=CARD)
def test_stale_pointers_in_padding_and_unused_slots_pass(conf):
    for count in (60, 2):
        tensors = [torch.empty(4 * MIB, device="cuda") for _ in range(count)]
        torch._foreach_add_(tensors, tensors)
        torch.cat([each[:SIDE] for each in tensors])
        functional.leaky_relu(tensors[-1][::2]).view(SIDE, -1).sort()
        del tensors
        torch.cuda.empty_cache()
    assert simgpu.counter("launches_checked") >= 8
    assert not simgpu.counter("launches_unread")


@in_child(card=CARD)
def test_a_launch_that_cannot_be_read_is_counted():
    # This reduction is compiled at run time, and takes one struct.
    operand = matrix()
    operand.prod(0)
    assert simgpu.counter("launches_unread") == 1
    assert not simgpu.counter("launches_checked")


@pytest.mark.since(2, 16)
@in_child(card=CARD)
def test_a_list_of_more_pointers_than_are_checked_counts_as_unread():
    tensors = [torch.empty(SIDE, device="cuda") for _ in range(513)]
    torch._foreach_neg_(tensors[:512])
    assert (simgpu.counter("launches_checked"), simgpu.counter("launches_unread")) == (1, 0)
    torch._foreach_neg_(tensors)
    assert (simgpu.counter("launches_checked"), simgpu.counter("launches_unread")) == (1, 1)


def count_one_launch():
    matrix().neg()
    return simgpu.counter("launches_checked"), simgpu.counter("launches_unread")


def test_kernels_count_as_unread_where_they_cannot_be_unpacked(tmp_path):
    for library in ("liblz4.so.1", "libzstd.so.1"):
        subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / library], check=True)
    counts, _ = call(count_one_launch, LD_LIBRARY_PATH=tmp_path)
    assert counts == (0, 1)


@in_child(card="launches:ignored")
def test_ignored_launches_are_neither_checked_nor_counted():
    for route in (elementwise, cublas, cublaslt_bias, cudnn):
        launches.unmapped(launches.warmed_up(route))
    assert simgpu.counter("launches_checked") == simgpu.counter("launches_unread") == 0
