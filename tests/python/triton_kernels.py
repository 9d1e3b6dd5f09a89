"""In a module of its own, since Triton takes time to import."""

import triton
import triton.language as tl


@triton.jit
def copy_row(source, target, count: tl.constexpr):
    offsets = tl.arange(0, count)
    tl.store(target + offsets, tl.load(source + offsets))
