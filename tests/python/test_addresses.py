"""offload:all keeps its rules for addresses, however code gets a pointer.

The cases move data only by copies, so they have real values with and without numerics.
"""

import contextlib
import ctypes
import functools
import os
import random
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import pageweave
from harness import HERE, MIB, OURS, REAL_GPU, Cases, block, call, in_child
from paging import (
    ALL,
    LIMIT,
    as_launcher,
    evicted,
    moved,
    noise,
    read_raw,
    squeeze,
    traffic,
    write_raw,
)

cases = Cases()
SIZE = 4 * MIB
WAYS_IN_CPP = range(6)


@pytest.fixture(scope="module")
def extension_file(tmp_path_factory):
    from pageweave import _adapter

    built, target = tmp_path_factory.mktemp("extension") / "extension.so", _adapter.this_torch()
    command = ["c++", "-O1", "-shared", "-fPIC", *_adapter.compile_flags(target), "-o", built]
    libraries = [f"-L{target.folder / 'lib'}", "-ltorch_cpu", "-lc10"]
    subprocess.run([*command, HERE / "extension.cpp", *libraries], check=True)
    return built


@functools.cache
def extension():
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    loaded = ctypes.PyDLL(os.environ["EXTENSION"])
    loaded.take.restype = loaded.kept.restype = ctypes.c_size_t
    return loaded


def by_reference(tensor):
    """An at::Tensor is one pointer."""
    return ctypes.byref(ctypes.c_size_t(tensor._cdata))


def key_of(tensor):
    from transformers.pytorch_utils import id_tensor_storage

    return id_tensor_storage(tensor)[1]


def in_host_pages():
    return pageweave.stats()["devices"][0]["host_page_bytes"]


def assert_nothing_escaped():
    squeeze()
    assert torch.cuda.memory_allocated() < MIB
    assert not in_host_pages()


def assert_stays_valid(tensor, address, values):
    """Through a shortage, and while other tensors take every place on the GPU."""
    squeeze()
    others = [noise(SIZE, 99).cuda() for _ in range(LIMIT // SIZE)]
    assert torch.equal(read_raw(address, tensor.nbytes), values)
    write_raw(address, -values)
    del others
    squeeze()
    assert torch.equal(tensor.cpu(), -values)
    again = tensor.data_ptr()
    assert again == address


@cases.add
def addresses_from_before_the_first_shortage_stay_valid():
    assert moved() == (0, 0)
    tensors = [noise(3 * MIB, seed).cuda() for seed in range(4)]
    key = key_of(tensors[2])
    addresses = [
        tensors[0].data_ptr(),
        extension().take(by_reference(tensors[1]), 0),
        tensors[2].data_ptr(),
    ]
    unused_key = key_of(tensors[3])
    assert addresses[2] == key
    assert moved() == (0, 0)
    for seed, address in enumerate(addresses):
        assert_stays_valid(tensors[seed], address, noise(3 * MIB, seed))
    del tensors[:3]
    assert_stays_valid(tensors[0], tensors[0].data_ptr(), noise(3 * MIB, 3))
    assert key_of(tensors[0]) == unused_key


@cases.add
def every_way_in_cpp_gives_the_address_for_life():
    for way in WAYS_IN_CPP:
        for tensor in (evicted(), noise(SIZE).cuda()):
            assert_stays_valid(tensor, extension().take(by_reference(tensor), way), noise(SIZE))
        del tensor


@cases.add
def compiled_cpp_gets_the_address_for_life():
    """Through the function that cpp_wrapper and AOTInductor call."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    tensor, address = evicted(), ctypes.c_size_t()
    assert not library.aoti_torch_get_data_ptr(by_reference(tensor), ctypes.byref(address))
    assert_stays_valid(tensor, address.value, noise(SIZE))


class Tagged(torch.Tensor):
    pass


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


def under_a_default_device(tensor):
    with torch.device("cuda"):
        return tensor.data_ptr()


def from_safetensors(tensor):
    from safetensors.torch import storage_ptr

    return storage_ptr(tensor)


def compared_and_kept(tensor):
    if (address := tensor.data_ptr()) == 0:
        raise AssertionError
    return address


def rounded_down(tensor):
    return tensor.data_ptr() & -256


@cases.add
def every_way_in_python_gives_the_address_for_life():
    ways = [
        torch._C.TensorBase.data_ptr,
        lambda tensor: tensor.as_subclass(Tagged).data_ptr(),
        lambda tensor: tensor.as_subclass(Logged).data_ptr(),
        lambda tensor: torch.nn.Parameter(tensor).data_ptr(),
        lambda tensor: tensor.untyped_storage().data_ptr(),
        lambda tensor: tensor._typed_storage()._data_ptr(),
        lambda tensor: torch.utils._pytree.tree_map(torch.Tensor.data_ptr, [tensor])[0],
        lambda tensor: eval("tensor.data_ptr()", {"tensor": tensor}),
        lambda tensor: tensor[128:].data_ptr() - 512,
        under_a_default_device,
        from_safetensors,
        compared_and_kept,
        rounded_down,
    ]
    for way in ways:
        tensor = evicted()
        assert_stays_valid(tensor, way(tensor), noise(SIZE))
        del tensor


@cases.add
def a_key_costs_nothing_and_is_the_address_that_escapes():
    for size in (64 << 10, MIB, SIZE):
        tensors = [evicted(size), noise(size).cuda()]
        with traffic() as bytes_moved:
            keys = [key_of(each) for each in tensors]
        assert bytes_moved == [0, 0]
        assert len(set(keys)) == 2
        for each in tensors:
            each.cpu()
        assert_nothing_escaped()
        tensors[1].cpu()
        assert [key_of(each) for each in tensors] == keys
        assert [each.data_ptr() for each in tensors] == keys
        assert_stays_valid(tensors[0], keys[0], noise(size))
        assert_stays_valid(tensors[1], keys[1], noise(size))
        assert [key_of(each) for each in tensors] == keys
        del tensors, each


@cases.add
def a_test_of_an_address_fetches_nothing():
    first, second = evicted(), evicted().as_subclass(Tagged)
    with traffic() as bytes_moved:
        found = [
            first.data_ptr() == second.data_ptr(),
            first.untyped_storage().data_ptr() != first.untyped_storage().data_ptr(),
            first.data_ptr() % 16,
            first[1:].data_ptr() & 15,
            second.data_ptr() in (1, 2),
            first.data_ptr() > 0,
            1 if first.data_ptr() else 0,
        ]
    assert found == [False, False, 0, 4, False, True, 1]
    assert bytes_moved == [0, 0]
    assert_nothing_escaped()


@cases.add
def an_extension_that_allocates_reads_its_own_input():
    tensors, found = [noise(SIZE, seed).cuda() for seed in range(8)], torch.empty(SIZE // 4)
    for seed in (7, 0):
        extension().copy_through_workspace(by_reference(tensors[seed]), by_reference(found))
        assert torch.equal(found, noise(SIZE, seed))


class Packed(torch.Tensor):
    """Its handler reads the data by an operator, and then has a kernel rewrite it."""

    @staticmethod
    def __new__(cls, inner, take):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        self.inner, self.take = inner, take
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        self = args[0]
        values = self.inner.cpu()
        self.address = self.take(self.inner)
        write_raw(self.address, values + args[1])
        return self


@cases.add
def a_write_inside_torch_dispatch_is_kept():
    in_cpp = [lambda each, way=way: extension().take(by_reference(each), way) for way in (0, 5)]
    for take in (torch.Tensor.data_ptr, *in_cpp):
        for has_key in (False, True):
            packed = Packed(evicted(), take)
            key = key_of(packed.inner) if has_key else None
            packed.add_(1)
            assert key in (None, packed.address)
            assert_stays_valid(packed.inner, packed.address, noise(SIZE) + 1)
            del packed


@cases.add
def python_that_runs_inside_an_operator_is_unknown_code():
    extension()
    taken = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            taken.append(args[0].data_ptr())
            return func(*args, **(kwargs or {}))

    def pack(saved):
        taken.append(extension().take(by_reference(saved), 5))
        return saved

    def in_a_mode(tensor):
        with Mode():
            torch.ops.extension.copied(tensor)

    def in_a_hook(tensor):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            tensor.detach().requires_grad_().sin()

    for run in (in_a_mode, in_a_hook):
        tensor = evicted()
        with _disable_current_modes():
            run(tensor)
        assert_stays_valid(tensor, taken.pop(), noise(SIZE))
        del tensor


@cases.add
def another_librarys_operator_lets_nothing_escape():
    extension()
    with _disable_current_modes():
        sources = [noise(MIB, seed).cuda() for seed in range(2 * LIMIT // MIB)]
        copies = [torch.ops.extension.copied(each) for each in sources]
        assert_nothing_escaped()
        torch.ops.extension.overwrite(sources[0], sources[1])
        assert_nothing_escaped()
    assert all(torch.equal(each.cpu(), noise(MIB, n)) for n, each in enumerate(copies))
    assert torch.equal(sources[0].cpu(), noise(MIB, 1))


@cases.add
def what_an_operator_makes_and_keeps_stays_valid():
    extension()
    with _disable_current_modes():
        torch.ops.extension.keep_a_copy(evicted())
        squeeze()
        others = [noise(SIZE, 99).cuda() for _ in range(LIMIT // SIZE)]
        assert torch.equal(read_raw(extension().kept(), SIZE), noise(SIZE))
        torch.ops.extension.keep_a_copy(others[0][:0])


def a_python_operator_is_trusted_for_its_arguments_alone():
    other, taken = evicted(seed=2), []

    @torch.library.custom_op("tests::copy_into", mutates_args=["target"])
    def copy_into(source: torch.Tensor, target: torch.Tensor) -> None:
        addresses = source.data_ptr(), target.data_ptr()
        squeeze()
        write_raw(addresses[1], read_raw(addresses[0], SIZE))
        if not taken:
            taken.append(other.data_ptr())

    source, target = evicted(), evicted(seed=1)
    with _disable_current_modes():
        copy_into(source, target)
        assert_stays_valid(other, taken[0], noise(SIZE, 2))
        other = None
        with traffic() as bytes_moved:
            copy_into(source, target)
            assert_nothing_escaped()
    assert bytes_moved == [2 * SIZE, SIZE]
    assert torch.equal(target.cpu(), noise(SIZE))


if hasattr(torch.library, "custom_op"):
    cases.add(a_python_operator_is_trusted_for_its_arguments_alone)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Transparent(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@cases.add
def what_operators_return_can_move_in_any_global_mode():
    from torch.utils.flop_counter import FlopCounterMode

    modes = [
        contextlib.nullcontext,
        deterministic,
        torch.inference_mode,
        functools.partial(torch.device, "cuda"),
        functools.partial(torch.autocast, "cuda"),
        functools.partial(FlopCounterMode, display=False),
        functools.partial(torch.profiler.profile, activities=[torch.profiler.ProfilerActivity.CPU]),
        Transparent,
    ]
    for mode in modes:
        with _disable_current_modes(), mode():
            rows = torch.ones(4, 256, 256, device="cuda")
            places = torch.zeros(4, 256, 256, dtype=torch.long, device="cuda")
            results = [rows.mean(0), rows.sum(0), rows.gather(0, places), *rows.sort(), rows + 1]
            results += [
                torch.cat([rows, rows]),
                rows.cumsum(0),
                rows @ rows,
                torch.empty_like(rows),
            ]
            del rows, places
        torch._C._cuda_clearCublasWorkspaces()
        squeeze()
        assert torch.cuda.memory_allocated() < 64 << 10, mode
        assert not in_host_pages()
        del results


@cases.add
def jiterator_gets_its_inputs_and_lets_none_escape():
    twice = torch.cuda.jiterator._create_jit_fn("template <typename T> T f(T x) { return 2 * x; }")
    source = evicted()
    with _disable_current_modes(), traffic() as bytes_moved:
        result = twice(source)
    assert bytes_moved[0] == SIZE
    assert_nothing_escaped()
    assert not REAL_GPU or torch.equal(result.cpu(), 2 * noise(SIZE))


@cases.add
def an_interrupt_leaves_no_launch_open():
    from pageweave._paging.launches import launching

    launch, tensor = launching(abs), evicted()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for seed in range(300):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, random.Random(seed).uniform(1e-4, 3e-4))
            while True:
                launch(1)
    signal.signal(signal.SIGALRM, before)
    tensor.cpu()
    assert_nothing_escaped()


def captured(source, target):
    graph = torch.cuda.CUDAGraph()
    with _disable_current_modes(), torch.cuda.graph(graph):
        target.copy_(source)
    return graph


@cases.add
def a_graphs_tensors_stay_valid_until_it_is_deleted():
    source, target = evicted(), evicted(seed=1)
    key = key_of(source)
    graph = captured(source, target)
    squeeze()
    others = [noise(SIZE, 2).cuda() for _ in range(LIMIT // SIZE)]
    graph.replay()
    assert key_of(source) == key
    del graph, others
    assert_nothing_escaped()
    assert torch.equal(target.cpu(), noise(SIZE))
    assert_stays_valid(source, source.data_ptr(), noise(SIZE))
    assert key_of(source) == key


@cases.add
def an_address_taken_under_a_graph_outlasts_it():
    source, target = evicted(), evicted(seed=1)
    graph = captured(source, target)
    address, key = source.data_ptr(), key_of(target)
    del graph
    assert_stays_valid(source, address, noise(SIZE))
    assert key_of(target) == key


@cases.add
def all_is_given_back():
    assert pageweave._library.library().pageweave_validate() == 0
    assert pageweave.stats()["offload"]["stored_bytes"] == in_host_pages() == 0
    assert torch.cuda.memory_allocated() < MIB


@pytest.mark.card
@pytest.mark.parametrize(
    ("host_pages", "numerics"), [("on", True), ("on", False), ("off", False)], ids=str
)
@pytest.mark.parametrize("name", cases.names())
def test_case(name, host_pages, numerics, extension_file):
    conf = f"{ALL},host_pages:{host_pages}"
    settings = {"card": "card:t4,data:real", "numerics": numerics, "EXTENSION": extension_file}
    cases.check(name, conf=conf, **settings)


def run_an_extension_over_twice_the_gpu():
    """No operator sees its input, and its kernel is a real one."""
    import simgpu

    source = 'extern "C" __global__ void copy(const float *in, float *out) { *out = *in; }'
    kernel = torch.cuda._compile_kernel(source, "copy")
    tensors, out = (
        [noise(2 * MIB, seed).cuda() for seed in range(LIMIT // MIB)],
        noise(2 * MIB).cuda(),
    )
    for each in tensors * 2:
        arguments = kernel.func, by_reference(each), by_reference(out)
        assert not extension().launch_with_workspace(*arguments)
    torch.cuda.synchronize()
    assert in_host_pages() >= LIMIT
    assert (
        out[0].item() == tensors[-1][0].item()
        if REAL_GPU
        else simgpu.counter("launches_checked") >= 2 * len(tensors)
    )


if hasattr(torch.cuda, "_compile_kernel"):

    @pytest.mark.card
    def test_an_extension_that_is_no_operator_gives_its_kernels_valid_pointers(extension_file):
        call(
            run_an_extension_over_twice_the_gpu, conf=ALL, card="card:t4", EXTENSION=extension_file
        )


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
    refusal = pytest.raises(
        torch.cuda.OutOfMemoryError, match=r"(?s)test_addresses.py.*without one"
    )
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
