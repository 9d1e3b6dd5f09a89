"""offload:all keeps its rules for addresses, however code gets a pointer.

The cases move data only by copies, so they have real values with and without numerics.
"""

import contextlib
import ctypes
import functools
import os
import random
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import pageweave
import simgpu
from harness import MIB, REAL_GPU, Cases, call
from paging import (
    ALL,
    LIMIT,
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

cases = Cases()
SIZE = 4 * MIB
WAYS_IN_CPP = range(6)


@functools.cache
def extension():
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    loaded = ctypes.PyDLL(os.environ["EXTENSION"])
    loaded.take.restype = loaded.take_from_storage.restype = loaded.kept.restype = ctypes.c_size_t
    return loaded


def by_reference(tensor):
    """An at::Tensor is one pointer."""
    return ctypes.byref(ctypes.c_size_t(tensor._cdata))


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
def a_storage_that_python_passes_to_cpp_keeps_its_address():
    for make in (noise(SIZE).cuda, evicted):
        tensor = make()
        address = extension().take_from_storage(ctypes.py_object(tensor.untyped_storage()))
        assert_stays_valid(tensor, address, noise(SIZE))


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


def as_subclass(tensor, kind):
    # Older releases cannot do this under a dispatch mode.
    with _disable_current_modes():
        return tensor.as_subclass(kind)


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


def remembered(tensor):
    buffer = SimpleNamespace(data_ptr=functools.cache(lambda: tensor.data_ptr()))
    if buffer.data_ptr() % 16:
        raise AssertionError
    return buffer.data_ptr()


def rounded_down(tensor):
    return tensor.data_ptr() & -256


@cases.add
def every_way_in_python_gives_the_address_for_life():
    ways = [
        torch._C.TensorBase.data_ptr,
        lambda tensor: as_subclass(tensor, Tagged).data_ptr(),
        lambda tensor: as_subclass(tensor, Logged).data_ptr(),
        lambda tensor: torch.nn.Parameter(tensor).data_ptr(),
        lambda tensor: tensor.untyped_storage().data_ptr(),
        lambda tensor: tensor._typed_storage()._data_ptr(),
        lambda tensor: torch.utils._pytree.tree_map(torch.Tensor.data_ptr, [tensor])[0],
        lambda tensor: eval("tensor.data_ptr()", {"tensor": tensor}),
        lambda tensor: tensor[128:].data_ptr() - 512,
        under_a_default_device,
        from_safetensors,
        compared_and_kept,
        remembered,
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
    first, second = evicted(), as_subclass(evicted(), Tagged)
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


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    @property
    def pointer(self):
        return self.tensor.data_ptr() + 0


@cases.add
def an_address_that_is_compared_is_the_one_that_then_escapes():
    holder = Holder(evicted())
    is_same = holder.tensor.data_ptr() == holder.pointer
    assert is_same


@cases.add
def an_operator_may_wait_for_a_thread_that_takes_its_arguments_address():
    tensor, taken = evicted(), []
    key_of(tensor)

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            worker = threading.Thread(target=lambda: taken.append(args[0].data_ptr()))
            worker.start()
            worker.join()

    with Mode():
        torch.ops.aten._assert_async(tensor)
    assert_stays_valid(tensor, taken[0], noise(SIZE))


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


@cases.add
def an_address_that_an_operator_returns_stays_valid():
    extension()
    first, second = evicted(), evicted()
    with _disable_current_modes():
        borrowed, [address] = torch.ops.extension.borrow(first), torch.ops.extension.locate(second)
    assert_stays_valid(first, borrowed.data_ptr(), noise(SIZE))
    assert_stays_valid(second, address, noise(SIZE))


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
def a_pointer_that_is_cached_until_the_address_changes_is_always_valid():
    for size in (MIB // 2, SIZE):
        cached = None
        for seed in range(12):
            tensor = noise(size, seed).cuda()
            if tensor.data_ptr() != cached:
                cached = tensor.data_ptr()
            assert torch.equal(read_raw(cached, size), noise(size, seed))
            del tensor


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


COPY_ONE_WORD = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry copy(.param .u64 source, .param .u64 target) {
    .reg .b64 %from, %to;
    .reg .b32 %word;
    ld.param.u64 %from, [source];
    ld.param.u64 %to, [target];
    ld.u32 %word, [%from];
    st.u32 [%to], %word;
    ret;
}
"""


def run_an_extension_over_twice_the_gpu():
    tensors = [noise(2 * MIB, seed).cuda() for seed in range(LIMIT // MIB)]
    out, driver = torch.empty_like(tensors[0]), ctypes.CDLL("libcuda.so.1")
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    assert not driver.cuModuleLoadData(ctypes.byref(module), COPY_ONE_WORD)
    assert not driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"copy")
    for each in tensors * 2:
        assert not extension().launch_with_workspace(kernel, by_reference(each), by_reference(out))
    assert in_host_pages() >= LIMIT
    if REAL_GPU:
        assert out[0].item() == tensors[-1][0].item()
    else:
        assert simgpu.counter("launches_checked") >= 2 * len(tensors)
        assert not simgpu.counter("launches_unread")


@pytest.mark.card
def test_an_extension_that_is_no_operator_gives_its_kernels_valid_pointers(extension_file):
    call(run_an_extension_over_twice_the_gpu, conf=ALL, card="card:t4", EXTENSION=extension_file)
