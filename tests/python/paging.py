"""What the tests of offload:all share."""

import contextlib
import ctypes

import pytest
import torch

import pageweave
from harness import MIB, OURS, REAL_GPU

LIMIT = 24 * MIB
ALL = f"{OURS},offload:all,device_limit:{LIMIT},poison:on"


# With numerics for the values, and with PyTorch's own CUDA code and checked launches for addresses.
both_ways = pytest.mark.parametrize(
    "numerics", [True] if REAL_GPU else [True, False], ids="numerics:{}".format
)


def kernels_compute():
    return REAL_GPU or torch._C._len_torch_dispatch_stack() > 0


def is_paging():
    return torch.cuda.get_allocator_backend() == "pageweave"


def squeeze(device="cuda"):
    """A request that cannot be met, even once all that can move has been evicted."""
    if is_paging():
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            torch.empty(LIMIT + 1, dtype=torch.uint8, device=device)


def moved():
    """Bytes to the device and to the host."""
    counted = pageweave.stats()["offload"]
    return counted["bytes_to_device"], counted["bytes_to_host"]


@contextlib.contextmanager
def traffic():
    found, before = [], moved()
    yield found
    found += [now - then for now, then in zip(moved(), before, strict=True)]


def noise(size, seed=0):
    """So many bytes of floats, on the host."""
    return torch.randn(size // 4, generator=torch.Generator().manual_seed(seed))


def read_raw(address, size):
    """None if nothing is mapped there."""
    torch.cuda.synchronize()
    found = torch.empty(size // 4)
    copy = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync
    refused = copy(*map(ctypes.c_size_t, (found.data_ptr(), address, size, 0)))
    torch.cuda.synchronize()
    return None if refused else found


def write_raw(address, values):
    torch.cuda.synchronize()
    copy = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync
    assert not copy(*map(ctypes.c_size_t, (address, values.data_ptr(), values.nbytes, 0)))
    torch.cuda.synchronize()


def evicted(size=4 * MIB, seed=0):
    tensor = noise(size, seed).cuda()
    squeeze()
    return tensor


def as_launcher(tensor):
    """The address as Triton's own code gets it, which inside a launch is only borrowed."""
    return eval("[tensor.data_ptr()]", {"__name__": "triton.runtime", "tensor": tensor})[0]


def key_of(tensor):
    from transformers.pytorch_utils import id_tensor_storage

    return id_tensor_storage(tensor)[1]


def in_host_pages():
    return pageweave.stats()["devices"][0]["host_page_bytes"]


def assert_nothing_escaped():
    squeeze()
    assert torch.cuda.memory_allocated() < MIB
    assert not in_host_pages()
