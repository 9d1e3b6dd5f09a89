"""Correct scripts that do what autograd cannot see. Each gives what it gives without offload."""

import contextlib
import ctypes
import functools
import subprocess
import traceback
import weakref
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint as stock
from torch.utils._pytree import tree_map

import pageweave
import simgpu
from harness import MIB, NATIVE, OURS, block, call, in_child
from pageweave import _adapter
from test_owner import Keeps

LIMIT = 24 * MIB
SHAPE = (256, 256)
SIZE = 256 * 256 * 4
CASES = {}


def case(*variants, moves=True):
    def add(function):
        for variant in variants or [None]:
            name = f"{function.__name__}-{variant.__name__}" if variant else function.__name__
            CASES[name] = functools.partial(function, variant) if variant else function, moves
        return function

    return add


def direct(function, *args):
    return function(*args)


def in_a_block(function, *args):
    with pageweave.offload_activations():
        return function(*args)


def ways(set_up):
    ours = set_up in ("ours", "native", "no compiler")
    run = pageweave.checkpoint if ours else stock.checkpoint
    return {
        "reentrant": functools.partial(run, use_reentrant=True),
        "non-reentrant": functools.partial(run, use_reentrant=False),
        "activations": direct if set_up in ("plain", "auto") else in_a_block,
    }


def leaf(seed=0):
    values = torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))
    return values.cuda().requires_grad_()


def squeeze(run):
    """Has all that is idle leave, and writes over what is then free."""
    x = torch.ones(SHAPE, device="cuda", requires_grad=True)
    for _ in range(2):
        run(torch.sin, x * 2)
    if torch.cuda.get_allocator_backend() == "pageweave":
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            block(LIMIT)
    [block(SIZE).fill_(255) for _ in range(16)]


def gradient(run, loss, x):
    squeeze(run)
    loss.backward()
    return x.grad.cpu()


def through_data(hidden):
    hidden.data.mul_(3)


def through_the_storage(hidden):
    hidden.new_empty(0).set_(hidden.untyped_storage()).add_(1)


def through_dlpack(hidden):
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(hidden.detach())).add_(1)


@case(through_data, through_the_storage, through_dlpack)
def an_input_is_changed_and_dropped(change, run):
    x = leaf()
    hidden = x * 2
    loss = run(torch.sin, hidden).sum()
    squeeze(run)
    change(hidden)
    del hidden
    return gradient(run, loss, x)


@case(moves=False)
def the_scripts_hooks_have_copied_an_input(run):
    """Of two blocks of hooks the inner one counts, so `offload_activations` is not nested."""
    x = leaf()
    hidden = x * 2
    with torch.autograd.graph.save_on_cpu():
        loss = (direct if run is in_a_block else run)(torch.sin, hidden).sum()
    hidden.data.zero_()
    return gradient(run, loss, x)


@case()
def an_input_is_changed_by_its_own_layer(run):
    def layer(hidden):
        result = hidden.sin()
        hidden.data.mul_(0.5)
        return result

    x = leaf()
    return gradient(run, run(layer, x * 2).sum(), x)


class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value.clone()

    @staticmethod
    def backward(ctx, slope):
        return slope * ctx.saved_tensors[0].data.mul_(0.5)


@case()
def backward_changes_what_the_next_backward_reads(run):
    x = leaf()
    loss = run(Halves.apply, x * 2).sum()
    squeeze(run)
    loss.backward(retain_graph=True)
    return gradient(run, loss, x)


def by_another(hidden):
    hidden.data = hidden.data + 1


def by_its_transpose(hidden):
    hidden.data = hidden.data.t()


def by_another_twice(hidden):
    by_another(hidden)
    by_another(hidden)


@case(by_another, by_its_transpose, by_another_twice, moves=False)
def data_is_replaced(replace, run):
    results = []
    for device, rows in (("cuda", 256), ("cuda", 4), ("cpu", 4)):
        for function, of_output in ((torch.sin, False), (Halves.apply, False), (torch.exp, True)):
            for keeps in (False, True):
                x = leaf()
                hidden = x[:rows, :rows].to(device) * 2
                result = run(function, hidden)
                loss = result.sum()
                replace(result if of_output else hidden)
                if not keeps:
                    del hidden, result
                results.append(gradient(run, loss, x))
    return torch.stack(results)


@contextlib.contextmanager
def pytorchs():
    yield torch.cuda.Stream()


@contextlib.contextmanager
def external():
    """It is destroyed with its work unfinished, which CUDA allows."""
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    yield torch.cuda.ExternalStream(handle.value)
    assert driver.cuStreamDestroy_v2(handle) == 0


@case(pytorchs, external)
def a_stream_uses_what_autograd_keeps(make_stream, run):
    results = []
    for writes in (False, True):
        x, total = leaf(), torch.zeros(SHAPE, device="cuda")
        hidden = x * 2
        loss = run(torch.sin, hidden).sum()
        with make_stream() as side:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                total += hidden.data.add_(1) if writes else hidden.detach()
            done = side.record_event()
        del hidden
        squeeze(run)
        done.wait()
        results += [gradient(run, loss, x), total.cpu()]
    return torch.stack(results)


@case(pytorchs, external)
def a_whole_step_runs_on_a_stream(make_stream, run):
    torch.cuda.synchronize()
    with make_stream() as side, torch.cuda.stream(side):
        x = leaf()
        hidden = x * 2
        for _ in range(4):
            hidden = run(torch.sin, hidden)
        result = gradient(run, hidden.sum(), x)
        del x, hidden
        torch.cuda.synchronize()
    return result


@case(pytorchs, external)
def a_stream_that_forward_recorded_reads_in_backward(make_stream, run):
    class Reads(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            ctx.save_for_backward(value)
            return value.clone()

        @staticmethod
        def backward(ctx, slope):
            (value,) = ctx.saved_tensors
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                total.add_(value.detach())
            return slope

    x, total = leaf(), torch.zeros(SHAPE, device="cuda")
    with make_stream() as side:
        hidden = x * 2
        hidden.record_stream(side)
        loss = run(Reads.apply, hidden).sum()
        del hidden
        squeeze(run)
        loss.backward()
        del loss
        squeeze(run)
        torch.cuda.synchronize()
        # PyTorch's own allocator asks the stream about what was recorded.
        torch.cuda.empty_cache()
    return total.cpu()


def read_at(address):
    result = torch.empty(SHAPE)
    torch.cuda.synchronize()
    copy = ctypes.CDLL("libcuda.so.1").cuMemcpyDtoHAsync_v2
    assert copy(*map(ctypes.c_size_t, (result.data_ptr(), address, SIZE, 0))) == 0
    torch.cuda.synchronize()
    return result


def of_the_tensor(hidden):
    return functools.partial(read_at, hidden.data_ptr())


def through_tree_map(hidden):
    return functools.partial(read_at, *tree_map(torch.Tensor.data_ptr, [hidden]))


def of_a_view(hidden):
    return functools.partial(read_at, hidden.detach()[1:].data_ptr() - 256 * 4)


def of_the_storage(hidden):
    return functools.partial(read_at, hidden.untyped_storage().data_ptr())


def of_the_array_interface(hidden):
    return functools.partial(read_at, hidden.detach().__cuda_array_interface__["data"][0])


def in_compiled_code(hidden):
    def take(tensor):
        return tensor.data_ptr()

    return functools.partial(read_at, torch.compile(take, backend="eager")(hidden.detach()))


def as_tensor(storage):
    if hasattr(storage, "_fix_weakref"):
        storage._fix_weakref()
    return torch.empty(0, device="cuda").set_(storage).view(SHAPE).cpu()


def as_a_weak_reference(hidden):
    reference = weakref.ref(hidden.untyped_storage())
    return lambda: as_tensor(reference())


def as_pytorchs_weak_reference(hidden):
    reference = StorageWeakRef(hidden.untyped_storage())
    return lambda: as_tensor(torch.UntypedStorage._new_with_weak_ptr(reference.cdata))


@case(
    of_the_tensor,
    through_tree_map,
    of_a_view,
    of_the_storage,
    of_the_array_interface,
    in_compiled_code,
    as_a_weak_reference,
    as_pytorchs_weak_reference,
)
def an_address_is_kept_until_backward(take, run):
    results = []
    for before_the_save in (True, False):
        x = leaf()
        hidden = x * 2
        read = take(hidden) if before_the_save else None
        loss = run(torch.sin, run(torch.sin, hidden)).sum()
        read = read or take(hidden)
        del hidden
        squeeze(run)
        results += [read(), gradient(run, loss, x)]
    return torch.stack(results)


@case()
def a_library_only_compares_addresses(run):
    from transformers.pytorch_utils import id_tensor_storage

    x = leaf()
    hidden = x * 2
    loss = run(torch.sin, hidden).sum()
    id_tensor_storage(hidden)
    del hidden
    return gradient(run, loss, x)


def refuse_to_compile():
    def refuse(*_):
        raise _adapter.AdapterError("no C++ compiler was found")

    _adapter.obtain = refuse


def run_all(set_up):
    if set_up == "no compiler":
        refuse_to_compile()
    outcomes, runs = {}, ways(set_up)
    for name, (function, _) in CASES.items():
        for way, run in runs.items():
            before = pageweave.stats()["offload"]["bytes_to_device"]
            try:
                result = function(run)
            except Exception:
                result = traceback.format_exc()
            outcomes[name, way] = result, pageweave.stats()["offload"]["bytes_to_device"] - before
    return outcomes


SMALL = f"{OURS},device_limit:{LIMIT}"
SET_UPS = {
    "ours": SMALL,
    "checkpoints": f"{SMALL},offload:checkpoints",
    "auto": f"{SMALL},offload:auto",
    "native": NATIVE,
    "no compiler": NATIVE,
}


@functools.cache
def outcomes(set_up):
    return call(run_all, set_up, conf=SET_UPS.get(set_up), numerics=True)[0]


@pytest.mark.card
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("set_up", SET_UPS)
def test_the_result_is_as_without_offload(set_up, name):
    for way in ways("plain"):
        (expected, _), (got, moved) = outcomes("plain")[name, way], outcomes(set_up)[name, way]
        assert isinstance(expected, torch.Tensor), expected
        assert isinstance(got, torch.Tensor), got
        assert torch.equal(got, expected), way
        assert moved > 0 or not CASES[name][1], way


@pytest.mark.card
@pytest.mark.parametrize("compiles", [True, False])
@in_child(conf=NATIVE, numerics=True)
def test_what_came_before_the_first_offload_counts(compiles):
    x, side = leaf(), torch.cuda.Stream()
    hidden = x * 2
    expected, read = hidden.detach().cpu(), of_the_tensor(hidden)
    if not compiles:
        refuse_to_compile()
    offload = pageweave.offload_activations
    late = x * 3
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        late.data.fill_(4)
    with offload():
        loss = hidden.sin().sum() + Keeps.apply(x, late).sum()
    del hidden, late
    squeeze(in_a_block)
    torch.cuda.current_stream().wait_stream(side)
    assert torch.equal(read(), expected)
    assert torch.equal(gradient(in_a_block, loss, x), expected.cos() * 2 + 4)
    assert pageweave.stats()["offload"]["bytes_to_device"] == SIZE


SWITCHES = """
typedef struct { long device, id; } stream;
void set_current(stream) __asm__("_ZN3c104cuda20setCurrentCUDAStreamENS0_10CUDAStreamE");
void switch_to(long id) { set_current((stream){1, id}); }
"""


@in_child(conf=NATIVE)
def test_tensors_that_cpp_frees_while_offload_starts_stay_valid():
    from pageweave._offload import addresses

    leaves = [torch.ones(4, device="cuda") for _ in range(8)]
    for each in leaves:
        each.grad = torch.ones_like(each)
    original, sizes = addresses._keep_in_place, []

    def free_the_gradients_first(value):
        for each in leaves:
            each.grad = None
        sizes.append(value.numel())
        original(value)

    addresses._keep_in_place = free_the_gradients_first
    addresses._keep_what_exists()
    assert sizes.count(4) == 16


@pytest.mark.card
@in_child(conf=NATIVE, numerics=True)
def test_a_stream_that_an_extension_makes_current_is_waited_for(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "extension.so"]
    subprocess.run(command, input=SWITCHES.encode(), check=True)
    squeeze(in_a_block)
    switch_to = ctypes.CDLL(tmp_path / "extension.so").switch_to
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    # It is first used before offload has had a chance to notice it.
    for _ in range(2):
        x, late = leaf(), torch.ones(SHAPE, device="cuda")
        side.wait_stream(main)
        switch_to(ctypes.c_long(side.stream_id))
        assert torch.cuda.current_stream() == side
        late.fill_(4)
        switch_to(ctypes.c_long(main.stream_id))
        loss = in_a_block(Keeps.apply, x, late).sum()
        del late
        squeeze(in_a_block)
        main.wait_stream(side)
        assert gradient(in_a_block, loss, x).eq(4).all()
    assert pageweave.stats()["offload"]["bytes_to_device"] == 2 * SIZE


@pytest.mark.parametrize("conf", [NATIVE, OURS])
@in_child()
def test_real_launches_leave_a_lone_checkpoints_input_free_to_move(conf):
    run, x = pageweave.checkpoint, torch.ones(SHAPE, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    loss = run(lambda hidden: hidden.sin().sum(), x * 2)
    for _ in range(40):
        loss = loss + loss
    assert torch.cuda.memory_allocated() - before < SIZE
    loss.backward()
    assert pageweave.stats()["offload"]["bytes_to_device"] == SIZE


@pytest.mark.card
@pytest.mark.parametrize("through_python", [True, False])
@in_child(conf=NATIVE, numerics=True)
def test_the_plug_in_honours_record_stream(through_python):
    path = Path(pageweave.__file__).with_name("libpageweave.so")
    names, memory = ("pageweave_malloc", "pageweave_free"), torch.cuda.memory
    if through_python:
        plug_in = memory.CUDAPluggableAllocator(path, *names)
    else:
        functions = (getattr(ctypes.CDLL(path), name) for name in names)
        addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in functions)
        plug_in = memory._CUDAAllocator(torch._C._cuda_customAllocator(*addresses))
    memory.change_current_allocator(plug_in)
    source, total = torch.ones(SHAPE, device="cuda"), torch.zeros(SHAPE, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        total += source
    source.record_stream(side)
    waits = simgpu.is_active() and simgpu.counter("cuCtxSynchronize")
    del source
    [block(SIZE).fill_(255) for _ in range(4)]
    if simgpu.is_active():
        assert (simgpu.counter("cuCtxSynchronize") == waits) == through_python
    torch.cuda.synchronize()
    assert total.eq(1).all()
