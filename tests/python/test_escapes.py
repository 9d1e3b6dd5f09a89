"""offload:all when escaped tensors, or a graph's, are more than the GPU can hold."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pageweave
from harness import MIB, OURS, REAL_GPU, block, call, in_child
from paging import (
    ALL,
    LIMIT,
    as_launcher,
    assert_nothing_escaped,
    evicted,
    in_host_pages,
    key_of,
    moved,
    noise,
    read_raw,
    squeeze,
    traffic,
    write_raw,
)

SIZE = 4 * MIB


def tables_of_pointers(size, at_once):
    tensors, table = [], []
    for seed in range(2 * LIMIT // size):
        tensors.append(noise(size, seed).cuda())
        if at_once:
            table.append(tensors[-1].data_ptr())
    table = table or [each.data_ptr() for each in tensors]
    assert len(set(table)) == len(table)
    workspace = block(LIMIT // 2)
    for seed, address in enumerate(table):
        assert torch.equal(read_raw(address, size), noise(size, seed))
        write_raw(address, noise(size, 1000 + seed))
    assert all(torch.equal(t.cpu(), noise(size, 1000 + n)) for n, t in enumerate(tensors))
    assert [each.data_ptr() for each in tensors] == table
    assert in_host_pages() <= 2.7 * LIMIT
    del tensors, workspace
    assert not in_host_pages()


@pytest.mark.card
@pytest.mark.parametrize("at_once", [False, True])
@in_child(conf=ALL, card="data:real")
def test_escaped_tensors_may_outweigh_the_gpu_whatever_their_size(at_once):
    for size in (96 << 10, MIB, 5 * MIB):
        tables_of_pointers(size, at_once)


@pytest.mark.card
@pytest.mark.parametrize("card", ["", "driver:11040", "pinned:0", "vmm:off"])
def test_without_host_pages_the_error_names_the_line(card):
    conf = ALL if card and not REAL_GPU else f"{ALL},host_pages:off"
    message, _ = call(fill_with_escaped_tensors, conf=conf, card=f"data:real,{card}")
    place = re.search(
        r"cannot move.* The addresses of [\d.]+ MiB were taken at (.*?):(\d+)\.", message
    )
    assert Path(place[1]).read_text().splitlines()[int(place[2]) - 1].endswith("# this line")


def fill_with_escaped_tensors():
    tensors, addresses = [noise(SIZE, seed).cuda() for seed in range(10)], []
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        addresses.extend(each.data_ptr() for each in tensors)  # this line
    assert len(addresses) >= 4
    assert all(torch.equal(read_raw(at, SIZE), noise(SIZE, n)) for n, at in enumerate(addresses))
    del tensors[:2]
    assert all(torch.equal(each.cpu(), noise(SIZE, 2 + n)) for n, each in enumerate(tensors))
    return str(caught.value)


@pytest.mark.card
@in_child(conf=ALL, card="data:real")
def test_a_thread_may_use_an_address_while_another_has_the_pages_replaced():
    tensor, stop, rounds = noise(8 * MIB).cuda(), threading.Event(), []
    address = tensor.data_ptr()

    def work():
        while not stop.is_set():
            values = torch.full((2 * MIB,), float(len(rounds)))
            write_raw(address, values)
            rounds.append(torch.equal(read_raw(address, 8 * MIB), values))

    worker, places = threading.Thread(target=work), []
    worker.start()
    for _ in range(6):
        squeeze()
        places.append(in_host_pages() > 0)
        small = torch.zeros(1, device="cuda")
        for _ in range(3000):
            small.add_(1)
        places.append(in_host_pages() > 0)
    is_alive = worker.is_alive()
    stop.set()
    worker.join()
    assert is_alive
    assert places.count(True) >= 6
    assert places.count(False) >= 2
    assert len(rounds) > 6
    assert all(rounds)


@pytest.mark.card
@pytest.mark.parametrize("conf", [ALL, f"{ALL},host_pages:off"])
@in_child(card="data:real")
def test_a_graph_larger_than_the_gpu_runs_or_says_what_to_do(conf):
    sources = [noise(SIZE, seed).cuda() for seed in range(6)]
    targets = [torch.empty_like(each) for each in sources]
    graph, has_host_pages = torch.cuda.CUDAGraph(), conf == ALL
    refusal = pytest.raises(torch.cuda.OutOfMemoryError, match=r"(?s)test_escapes.py.*without one")
    with contextlib.nullcontext() if has_host_pages else refusal, torch.cuda.graph(graph):
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)
    if has_host_pages:
        graph.replay()
    del graph
    assert_nothing_escaped()
    for each in [targets] * has_host_pages + [sources]:
        assert all(torch.equal(one.cpu(), noise(SIZE, n)) for n, one in enumerate(each))


@pytest.mark.card
@in_child(conf=ALL, card="data:real")
def test_a_graph_that_makes_too_much_says_what_to_do():
    tensor, graph = evicted(), torch.cuda.CUDAGraph()
    with pytest.raises(torch.cuda.OutOfMemoryError, match="without one"), torch.cuda.graph(graph):
        tensor.repeat(8)
    del graph
    assert torch.equal(tensor.cpu(), noise(SIZE))


@pytest.mark.card
@pytest.mark.parametrize("count", [6, 4])
@in_child(conf=f"{OURS},offload:all,device_limit:48M", card="data:real")
def test_a_gpu_that_has_never_been_short_makes_room_for_a_graph(count):
    """At once if it is full, and otherwise at the second attempt."""
    tensors = [noise(8 * MIB - 1024, seed).cuda() for seed in range(count)]

    def capture():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, tensors[0].clone()

    assert moved() == (0, 0)
    if count == 4:
        with pytest.raises(torch.cuda.OutOfMemoryError, match="capture it again"):
            capture()
    graph, copy = capture()
    graph.replay()
    assert torch.equal(copy.cpu(), tensors[0].cpu())


@pytest.mark.card
@in_child(conf=f"{OURS},offload:all,device_limit:64M", card="data:real")
def test_a_graph_in_a_job_that_fits_keeps_promised_addresses_and_copies_nothing_to_the_host():
    tensors = [noise(8 * MIB, seed).cuda() for seed in range(6)]
    keys, graph = [key_of(each) for each in tensors], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for source, target in zip(tensors[:3], tensors[3:], strict=True):
            target.copy_(source)
    assert [each.data_ptr() for each in tensors] == keys
    graph.replay()
    assert all(torch.equal(each.cpu(), noise(8 * MIB, n % 3)) for n, each in enumerate(tensors))
    assert moved() == (0, 0)


@pytest.mark.card
@in_child(conf=ALL, card="data:real")
def test_ddp_with_large_buffers_alone():
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.Linear(512, 512, bias=False)
    model.register_buffer("positions", noise(2 * MIB))
    wrapped = torch.nn.parallel.DistributedDataParallel(model.cuda())
    wrapped(torch.ones(4, 512, device="cuda"))
    assert torch.equal(model.positions.cpu(), noise(2 * MIB))


@pytest.mark.once
@pytest.mark.parametrize(
    ("body", "read"),
    [
        ("tl.store(out + i, tl.load(in_ptr0 + (i + 1) - 2))", {"in_ptr0"}),
        ("tl.atomic_add(in_ptr0 + i, tl.load(out + i))", {"out"}),
        ("at = in_ptr0 + i; tl.store(at, 1)", {"out"}),
        ("helper(in_ptr0)", {"out"}),
        ("in_ptr0 += i; tl.store(out, tl.load(in_ptr0))", {"in_ptr0"}),
        ("out += in_ptr0; tl.store(out, 1)", set()),
        ("tl.load(out + tl.atomic_add(in_ptr0, 1))", {"out"}),
    ],
)
def test_a_kernel_only_reads_what_its_source_only_loads(body, read):
    from pageweave._paging.kernel_source import only_read

    assert only_read(f"def kernel(in_ptr0, out):\n    {body}") == read


@in_child(conf=ALL, card="card:t4,data:real")
def test_a_generated_kernels_write_is_kept_whatever_the_argument_is_called():
    """FlexAttention adds a learned bias's gradient into an argument named in_ptr."""
    from types import SimpleNamespace

    from pageweave._paging.launches import _generated_kernel, launching

    def run(_, *tensors):
        addresses = [as_launcher(each) for each in tensors]
        write_raw(addresses[1], read_raw(addresses[0], SIZE))

    source = "def kernel(in_ptr0, in_ptr1):\n    tl.atomic_add(in_ptr1, tl.load(in_ptr0))"
    kernel = SimpleNamespace(src=source, arg_names=["in_ptr0", "in_ptr1"], params=[])
    tensors = evicted(), evicted(seed=1)
    with traffic() as bytes_moved:
        launching(run, _generated_kernel)(SimpleNamespace(fn=kernel, triton_meta={}), *tensors)
        assert_nothing_escaped()
    assert bytes_moved == [2 * SIZE, SIZE]
    assert torch.equal(tensors[1].cpu(), noise(SIZE))


@pytest.mark.card
@in_child(conf=f"{OURS},offload:all", card="data:real")
def test_a_line_that_compares_addresses_before_they_escape_soon_costs_no_copy():
    source, addresses = block(SIZE), []
    for _ in range(50):
        target = block(SIZE)
        is_other = target.data_ptr() != source.data_ptr()
        addresses.append(target.data_ptr())
        assert is_other
    assert pageweave.stats()["devices"][0]["synchronizations"] < 10


@pytest.mark.card
@in_child(conf=ALL, card="data:real")
def test_a_new_thread_may_be_the_one_that_moves_escaped_tensors():
    tensors = [noise(SIZE, seed).cuda() for seed in range(5)]
    addresses, away = [each.data_ptr() for each in tensors], noise(MIB).cuda()
    key_of(away)
    for work in (away.data_ptr, lambda: block(4 * SIZE)):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
    assert all(torch.equal(read_raw(at, SIZE), noise(SIZE, n)) for n, at in enumerate(addresses))


@pytest.mark.card
@in_child(conf=ALL, card="data:real")
def test_no_prefetch_comes_between_making_room_and_a_capture():
    evicted()
    for _ in range(6):
        source, target = noise(MIB).cuda(), block(MIB).view(torch.float)
        key = key_of(source)
        source.sum()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            target.copy_(source)
        assert key_of(source) == key
        del source, target, graph


@in_child(conf=ALL)
def test_an_argument_that_an_operator_gives_new_memory_can_move():
    library = torch.library.Library("tests", "FRAGMENT")
    library.define("grow(Tensor tensor) -> ()")
    tensor = block(0)

    def grow(argument):
        torch._C.StorageBase.resize_(argument.untyped_storage(), SIZE)

    library.impl("grow", grow, "CUDA")
    torch.ops.tests.grow(tensor)
    tensor.resize_(SIZE).fill_(1)
    assert_nothing_escaped()


@pytest.mark.card
@in_child(conf=f"{ALL},overflow:64M,host_pages:off", card="data:real")
def test_a_tensor_that_has_overflowed_may_escape():
    tensors = [noise(SIZE, seed).cuda() for seed in range(10)]
    addresses = [each.data_ptr() for each in tensors * 2]
    for seed, each in enumerate(tensors):
        assert torch.equal(each.cpu(), noise(SIZE, seed))
        assert torch.equal(read_raw(addresses[seed], SIZE), noise(SIZE, seed))


@pytest.mark.card
@pytest.mark.since(2, 11)
@in_child(conf=ALL, card="data:real")
def test_a_python_override_that_falls_back_on_pytorchs_kernel_lets_nothing_escape():
    original, calls = torch.library.get_kernel("aten::neg", "CUDA"), []

    def override(keys, tensor):
        calls.append(tensor.shape)
        return original.call_boxed(keys, tensor)

    library = torch.library.Library("aten", "IMPL")
    library.impl("neg", override, "CUDA", with_keyset=True)
    source = evicted()
    result = source.neg()
    assert calls == [result.shape]
    assert_nothing_escaped()
    assert torch.equal(source.cpu(), noise(SIZE))
