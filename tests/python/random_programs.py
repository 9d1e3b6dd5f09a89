"""Seeded programs that reach tensors in every way at once, each tensor beside its twin on the CPU.

A copy by the driver stands for a kernel on a raw pointer. The values are integers, so that any GPU
gives the CPU's. Where kernels compute nothing, as under checked launches, the twins follow only the
copies, and the simulator checks the kernels' addresses.
"""

import contextlib
import ctypes
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes

import simgpu
from harness import MIB, REAL_GPU

LIMIT = 64 * MIB
# Below what is paged, below a page, whole pages, and pages with loose ends.
SIZES = [16 << 10, 300 << 10, MIB, 2 * MIB, 3 * MIB + 512, 4 * MIB, 4 * MIB, 5 * MIB + 4096]
ACTIONS = {}


def action(weight):
    def register(method):
        ACTIONS[method.__name__] = weight
        return method

    return register


def raw_copy(target, source, size):
    stream = torch.cuda.current_stream().cuda_stream
    arguments = map(ctypes.c_size_t, (target, source, size, stream))
    result = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync(*arguments)
    assert not result, f"a copy from {source:#x} to {target:#x} gave {result}"


def raw_read(address, model):
    found = torch.empty_like(model)
    raw_copy(found.data_ptr(), address, found.nbytes)
    return found


@triton.jit
def rewrite(words, block: tl.constexpr):
    places = words + tl.program_id(0) * block + tl.arange(0, block)
    tl.store(places, tl.load(places) & 0xFFFF)


class Tagged(torch.Tensor):
    pass


def as_kind(tensor, kind):
    # Older versions of PyTorch cannot make a subclass while a dispatch mode is active.
    with _disable_current_modes():
        return tensor.as_subclass(kind)


class Wrapper(torch.Tensor):
    """Adds in place by reading with an operator, and writing through a raw pointer."""

    @staticmethod
    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        self, amount = args
        values = (self.inner.cpu() + amount) & 0xFFFF
        raw_copy(self.inner.data_ptr(), values.data_ptr(), values.nbytes)
        return self


@dataclass(eq=False)
class Pair:
    gpu: torch.Tensor
    cpu: torch.Tensor
    address: int = 0


def common(*pairs):
    return min(len(each.cpu) for each in pairs)


class Program:
    def __init__(self, seed, numerics, host_pages, size=5 * LIMIT // 2):
        self.choices, self.size = random.Random(seed), size
        self.numerics, self.host_pages = numerics, host_pages
        self.computes = numerics or REAL_GPU
        self.pairs, self.graphs, self.by_address, self.done = [], [], {}, Counter()

    def run(self, steps, actions=ACTIONS):
        """Each action comes up at least once. The tensors grow to `size` early on, and stay so."""
        weights = [ACTIONS[name] for name in actions]
        names = [*actions, *self.choices.choices(list(actions), weights, k=steps - len(actions))]
        self.choices.shuffle(names)
        for step, name in enumerate(names):
            try:
                self.grow()
                getattr(self, name)()
                self.done[name] += 1
            except torch.cuda.OutOfMemoryError as error:
                if self.host_pages:
                    raise
                self.recover(str(error))
            except AssertionError as error:
                raise AssertionError(f"step {step}, {name}: {error}") from error
        self.check_table(self.by_address.values())
        if not self.host_pages:
            self.free_all_that_cannot_move()
        for each in self.pairs:
            self.check(each)
        return self.done

    def recover(self, message):
        assert "cannot move" in message, message
        assert re.search(r"random_programs\.py:\d+", message), message
        self.done["refused"] += 1
        self.check_table(self.by_address.values())
        self.free_all_that_cannot_move()

    def free_all_that_cannot_move(self):
        torch.cuda.synchronize()
        self.graphs.clear()
        self.by_address.clear()
        self.pairs = [each for each in self.pairs if not each.address]

    def values(self, count):
        start, step = self.choices.randrange(1 << 16), self.choices.randrange(1, 256, 2)
        return (torch.arange(count, dtype=torch.int32) * step + start) & 0xFFFF

    def grow(self):
        for _ in range(3):
            if len(self.pairs) < 3 or sum(each.cpu.nbytes for each in self.pairs) < self.size:
                values = self.values(self.choices.choice(SIZES) // 4)
                self.pairs.append(Pair(values.cuda(), values))

    def pick(self, count=1):
        return self.choices.sample(self.pairs, count)

    def note(self, pair, address):
        assert pair.address in (0, address), "a tensor's address changed"
        assert self.by_address.setdefault(address, pair) is pair, "two tensors have one address"
        pair.address = address

    def kept(self, count):
        """Tensors whose addresses were taken earlier, or else are taken now."""
        while len(self.by_address) < count:
            self.take_address()
        return self.choices.sample(list(self.by_address.values()), count)

    def check(self, pair):
        assert torch.equal(pair.gpu.cpu(), pair.cpu), "a tensor differs from its twin"

    def check_table(self, pairs):
        for each in pairs:
            assert torch.equal(raw_read(each.address, each.cpu), each.cpu), "a raw read differs"

    def write_raw(self, pair):
        first = self.choices.choice([0, self.choices.randrange(len(pair.cpu))])
        values = self.values(len(pair.cpu) - first)
        raw_copy(pair.address + 4 * first, values.data_ptr(), values.nbytes)
        pair.cpu[first:] = values

    @action(8)
    def compute(self):
        first, second = self.pick(2)
        count = common(first, second)
        operator = self.choices.choice(
            [
                torch.bitwise_xor,
                lambda x, y: torch.stack([x, y]).amax(0),
                lambda x, y: torch.where(x > y, x, y.flip(0)),
                lambda x, y: torch._foreach_maximum([x], [y])[0],
            ]
        )
        on_gpu = operator(first.gpu[:count], second.gpu[:count])
        result = Pair(on_gpu, operator(first.cpu[:count], second.cpu[:count]))
        if not self.computes:
            result.gpu.copy_(result.cpu)
        self.pairs.append(result)

    @action(6)
    def update(self):
        target, source = self.pick(2)
        count, kind = common(target, source), self.choices.choice([torch.Tensor, Tagged])
        as_kind(target.gpu[:count], kind).bitwise_xor_(source.gpu[:count])
        if self.computes:
            target.cpu[:count].bitwise_xor_(source.cpu[:count])

    @action(8)
    def read(self):
        self.check(*self.pick())

    @action(8)
    def free(self):
        [pair] = self.pick()
        if not any(pair in operands for _, *operands in self.graphs):
            self.pairs.remove(pair)
            self.by_address.pop(pair.address, None)

    @action(3)
    def squeeze(self):
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            torch.empty(LIMIT + 1, dtype=torch.uint8, device="cuda")

    @action(6)
    def take_address(self):
        [pair] = self.pick()
        way = self.choices.choice(
            [
                lambda tensor: tensor.data_ptr(),
                lambda tensor: tensor[5:].data_ptr() - 20,
                lambda tensor: tensor.untyped_storage().data_ptr(),
                lambda tensor: as_kind(tensor, Tagged).data_ptr(),
            ]
        )
        self.note(pair, way(pair.gpu))

    @action(3)
    def look_up_by_address(self):
        [pair] = self.kept(1)
        assert self.by_address.get(pair.gpu.data_ptr()) is pair, "a tensor's address changed"

    @action(5)
    def read_through_a_kept_address(self):
        self.check_table(self.kept(1))

    @action(5)
    def write_through_a_kept_address(self):
        self.write_raw(*self.kept(1))

    @action(3)
    def copy_between_kept_addresses(self):
        target, source = self.kept(2)
        count = common(target, source)
        raw_copy(target.address, source.address, 4 * count)
        target.cpu[:count] = source.cpu[:count]

    @action(2)
    def gather_through_a_table(self):
        """Takes the inputs' addresses, then allocates the output, and only then launches."""
        table = self.pick(3)
        for each in table:
            self.note(each, each.gpu.data_ptr())
        count = common(*table) // 2
        values = torch.cat([each.cpu[:count] for each in table])
        output = Pair(torch.empty_like(values, device="cuda"), values)
        self.note(output, output.gpu.data_ptr())
        for index, each in enumerate(table):
            raw_copy(output.address + 4 * count * index, each.address, 4 * count)
        self.pairs.append(output)

    @action(3)
    def write_inside_torch_dispatch(self):
        [pair] = self.pick()
        Wrapper(pair.gpu).add_(7)
        pair.cpu.add_(7).bitwise_and_(0xFFFF)
        self.note(pair, pair.gpu.data_ptr())

    @action(2)
    def capture_a_graph(self):
        if len(self.graphs) == 2:
            self.delete_a_graph()
        (target, source), graph = self.pick(2), torch.cuda.CUDAGraph()
        count = common(target, source)
        with _disable_current_modes(), torch.cuda.graph(graph):
            target.gpu[:count].copy_(source.gpu[:count])
            target.gpu.bitwise_and_(0xFFFF)
        self.graphs.append((graph, target, source))

    @action(4)
    def replay_a_graph(self):
        if not self.graphs:
            self.capture_a_graph()
        graph, target, source = self.choices.choice(self.graphs)
        graph.replay()
        count = common(target, source)
        target.cpu[:count] = source.cpu[:count]

    @action(1)
    def delete_a_graph(self):
        torch.cuda.synchronize()
        del self.graphs[:1]

    def in_thread(self, pool, function):
        def run():
            # This also makes the context current, for the driver's calls.
            torch.cuda.synchronize()
            with simgpu.numerics_if(self.numerics):
                return function()

        return pool.submit(run)

    def visit(self, count):
        for each in self.pick(min(count, len(self.pairs))):
            self.check(each)

    @action(1)
    def run_a_program_in_another_thread(self):
        other = Program(self.choices.random(), self.numerics, self.host_pages, LIMIT // 4)
        with ThreadPoolExecutor(1) as pool:
            running = self.in_thread(pool, lambda: other.run(12, ("compute", "update", "free")))
            self.visit(12)
            running.result()

    @action(1)
    def use_a_kept_address_in_another_thread(self):
        """That thread makes no call into PyTorch for it, while this one causes shortages."""
        [pair], stop = self.kept(1), threading.Event()
        other = Program(self.choices.random(), self.numerics, self.host_pages)
        others = [each for each in self.pick(min(10, len(self.pairs))) if each is not pair]

        def use():
            while not stop.is_set():
                other.write_raw(pair)
                other.check_table([pair])

        with ThreadPoolExecutor(1) as pool:
            running = self.in_thread(pool, use)
            try:
                for index, each in enumerate(others):
                    self.check(each)
                    if index % 4 == 0:
                        self.squeeze()
            finally:
                stop.set()
                running.result()

    @action(2)
    def interrupt(self):
        """The work changes no value, so it does not matter how far it gets."""
        tensors = [each.gpu for each in self.pick(min(8, len(self.pairs)))]
        work = self.choices.choice(
            [
                lambda tensor: tensor + 1,
                lambda tensor: tensor.bitwise_and_(0xFFFF),
                lambda tensor: rewrite[(len(tensor) // 1024,)](tensor, 1024),
            ]
        )
        # Compiles the kernel, which is not what is to be interrupted.
        work(tensors[0])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in [self.choices.uniform(1e-4, 4e-3) for _ in range(8)]:
            # Python drops an interrupt that lands in a finalizer.
            deadline = time.monotonic() + 0.1
            try:
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    while time.monotonic() < deadline:
                        for each in tensors:
                            work(each)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                self.done["interrupts"] += 1
