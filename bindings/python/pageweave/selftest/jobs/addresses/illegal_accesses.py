"""Ways in which a kernel could be given an address with no memory behind it."""

from pathlib import Path

import torch

from ...probes import words
from ...problems import require
from . import support
from .support import Abilities, advance, evict_all, evicted, filled, require_values


class _Tagged(torch.Tensor):
    pass


def the_address_of_a_subclass(_: Abilities) -> None:
    tensors = [evicted(1), filled(2)]
    for value, each in enumerate(tensors, 1):
        advance(each.as_subclass(_Tagged).data_ptr(), value)
    words.require_no_mismatch("the kernel read wrong words")
    require_values(tensors, 2, "the write was lost")


def a_table_of_pointers(_: Abilities) -> None:
    """As a grouped matrix product, which takes all addresses and then allocates its output."""
    tensors = [filled(value) for value in range(4)]
    evict_all()
    table = [each.data_ptr() for each in tensors]
    support.outgrow_the_gpu()
    evict_all()
    for value, address in enumerate(table):
        advance(address, value)
    words.require_no_mismatch("the kernel read wrong words")
    require_values(tensors, 1, "the write was lost")


def a_jiterator_kernel(_: Abilities) -> None:
    source = "template <typename T> T weighted(T x, T y) { return x + 2 * y; }"
    weighted = torch.cuda.jiterator._create_jit_fn(source)
    first, second = evicted(1), evicted(2)
    require(support.computed(weighted(first, second), 5), "the result is wrong")


def more_addresses_than_the_gpu_holds(abilities: Abilities) -> None:
    """With host pages they all stay valid. Without, the error must name the line that took them."""
    tensors, table = [], []
    try:
        for value in range(support.TOO_MANY):
            tensors.append(filled(value))
            table.append(tensors[-1].data_ptr())
    except torch.cuda.OutOfMemoryError as error:
        explained = "cannot move" in str(error) and f"{Path(__file__).name}:" in str(error)
        require(explained, "the error does not say who took the addresses")
        abilities.host_pages = False
    else:
        require(abilities.host_pages, "they all fit, although host pages are turned off")
    for value, address in enumerate(table):
        advance(address, value)
    words.require_no_mismatch("the kernel read wrong words")
    require_values(tensors[: len(table)], 1, "the write was lost")
