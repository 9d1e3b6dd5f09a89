"""Results and arguments of operators, which must stay free to move.

Each case keeps more of them than the GPU holds. They are smaller than a page, since such a tensor
could not move at all if its address had escaped.
"""

from collections.abc import Callable

import torch

from ...probes import words
from ...problems import require
from ...settings import ADDRESS_LIMIT
from . import support
from .support import MIB, Abilities, advance, filled

_COUNT = 5 * ADDRESS_LIMIT // 4 // MIB


def _keep_results(operator: Callable[[], torch.Tensor], value: int) -> None:
    kept = [operator() for _ in range(_COUNT)]
    require(kept[0].nbytes == MIB, "the results have another size than planned")
    require(all(support.computed(each, value) for each in kept), "a result is wrong")


def results_of_reductions(_: Abilities) -> None:
    rows = filled(3, 2 * MIB).float().view(2, -1)
    _keep_results(lambda: rows.mean(0), 3)
    _keep_results(lambda: rows.sum(0), 6)


def results_of_gather_and_sort(_: Abilities) -> None:
    rows = filled(3, MIB).view(-1, 64)
    places = torch.zeros(rows.shape, dtype=torch.long).cuda()
    _keep_results(lambda: rows.gather(1, places), 3)
    _keep_results(lambda: rows.sort().values, 3)


def results_in_deterministic_mode(_: Abilities) -> None:
    """In this mode PyTorch fills each new tensor."""
    source = filled(3, MIB)
    torch.set_deterministic_debug_mode("warn")
    try:
        _keep_results(lambda: torch.empty_like(source).copy_(source), 3)
    finally:
        torch.set_deterministic_debug_mode("default")


def arguments_of_a_custom_operator(_: Abilities) -> None:
    library = torch.library.Library("pageweave_selftest", "DEF")
    library.define("advance(Tensor(a!) words, int value) -> ()")
    library.impl("advance", lambda tensor, value: advance(tensor.data_ptr(), value, MIB), "CUDA")
    tensors = []
    for value in range(_COUNT):
        tensors.append(filled(value, MIB))
        torch.ops.pageweave_selftest.advance(tensors[-1], value)
    words.require_no_mismatch("the kernel read wrong words")
    support.require_values(tensors, 1, "the write was lost")
