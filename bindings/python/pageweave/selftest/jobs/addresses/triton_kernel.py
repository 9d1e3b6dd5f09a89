"""A Triton kernel that writes to an argument with the name that Inductor gives to inputs."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024


# Triton reads the annotations, and in some versions rejects any but its own.
@triton.jit
def _increment(in_ptr0, block: tl.constexpr):  # type: ignore[no-untyped-def]
    places = in_ptr0 + tl.program_id(0) * block + tl.arange(0, block)
    tl.store(places, tl.load(places) + 1)


def compile_increment() -> None:
    _increment.warmup(torch.int32, block=_BLOCK, grid=(1,))


def increment(tensor: torch.Tensor) -> None:
    _increment[(tensor.numel() // _BLOCK,)](tensor, block=_BLOCK)
