"""What the cases share. A tensor holds one integer in every word, for the probes' kernel."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from ...probes import words
from ...problems import require
from ...settings import ADDRESS_LIMIT

MIB = 2**20
SIZE = 4 * MIB
# So many tensors of that size are half as much again as the GPU holds.
TOO_MANY = 3 * ADDRESS_LIMIT // 2 // SIZE


@dataclass
class Abilities:
    """What can be used on this machine. The cases correct it as they find out."""

    supports_triton: bool
    host_pages: bool
    left_out: set[str] = field(default_factory=set)

    @functools.cached_property
    def triton_increment(self) -> Callable[[torch.Tensor], None] | None:
        """A Triton kernel that adds 1 in place, if Triton can compile here."""
        if self.supports_triton:
            # It fails in many ways, as without a C compiler. No tensor is involved yet.
            with contextlib.suppress(Exception):
                from . import triton_kernel

                triton_kernel.compile_increment()
                return triton_kernel.increment
        self.left_out.add("Triton")
        return None


def filled(value: int, size: int = SIZE) -> torch.Tensor:
    return torch.full((size // 4,), value, dtype=torch.int32).cuda()


def holds(tensor: torch.Tensor, value: int) -> bool:
    return bool(tensor.cpu().eq(value).all())


# Compares what PyTorch's or Triton's kernels have computed. They compute nothing on the simulator,
# where the self-test puts a check of their addresses here.
computed: Callable[[torch.Tensor, int], bool] = holds


def require_values(tensors: Iterable[torch.Tensor], first: int, otherwise: str) -> None:
    """The tensors must hold consecutive values."""
    require(all(holds(each, value) for value, each in enumerate(tensors, first)), otherwise)


def advance(address: int, value: int, size: int = SIZE) -> None:
    words.advance(address, size, value)


def evict_all() -> None:
    """A request that cannot be met, even once all that can move has left the GPU."""
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        torch.empty(ADDRESS_LIMIT + 1, dtype=torch.uint8, device="cuda")


def evicted(value: int) -> torch.Tensor:
    tensor = filled(value)
    evict_all()
    return tensor


def outgrow_the_gpu() -> None:
    """An ordinary job that passes only while paging works."""
    tensors = [filled(100 + index) for index in range(TOO_MANY)]
    require_values(tensors, 100, "a tensor changed while it was paged")
