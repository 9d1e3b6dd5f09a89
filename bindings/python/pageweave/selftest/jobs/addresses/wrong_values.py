"""Ways in which a write could be lost, or a read find another tensor's bytes, with no error."""

import ctypes
from pathlib import Path
from typing import Any

import torch

from ...probes import driver, words
from ...problems import require
from . import support
from .support import SIZE, Abilities, advance, evict_all, evicted, filled, holds

# at::TensorBase::const_data_ptr<int>(), whose template has changed between versions.
_CONST_DATA_PTR = [f"_ZNK2at10TensorBase14const_data_ptrIi{part}EEPKT_v" for part in ("Li0E", "")]


def a_const_pointer_from_before_a_shortage(abilities: Abilities) -> None:
    """As a C++ extension that takes its input's pointer, and then allocates its output.

    It comes first, since it needs a GPU that has never been full."""
    library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    found = [library[name] for name in _CONST_DATA_PTR if hasattr(library, name)]
    if not found:
        abilities.left_out.add("const_data_ptr")
        return
    const_data_ptr, tensor = found[0], filled(1)
    const_data_ptr.restype = ctypes.c_size_t
    address = const_data_ptr(ctypes.byref(ctypes.c_size_t(tensor._cdata)))
    others = [filled(2) for _ in range(support.TOO_MANY)]
    require(driver.read(address, SIZE) == words.filled(SIZE, 1), "it names other bytes")
    require(holds(others[0], 2), "a tensor changed while it was paged")


def an_address_as_a_key(_: Abilities) -> None:
    tensors = [filled(1), evicted(2)]
    keys = [each.untyped_storage().data_ptr() for each in tensors]
    support.outgrow_the_gpu()
    support.require_values(tensors, 1, "a tensor changed while it was paged")
    require([each.data_ptr() for each in tensors] == keys, "a tensor's address changed")


class _Wrapper(torch.Tensor):
    """Its one operator reads the inner tensor, and then has a kernel add 1 to it."""

    wrapped: torch.Tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        inner = args[0].wrapped
        value = int(inner.cpu()[0])
        advance(inner.data_ptr(), value)
        return args[0]


def a_write_inside_torch_dispatch(_: Abilities) -> None:
    inner = evicted(1)
    wrapper = torch.Tensor._make_wrapper_subclass(
        _Wrapper, inner.shape, dtype=inner.dtype, device=inner.device
    )
    wrapper.wrapped = inner
    for _step in range(2):
        wrapper.add_(1)
        evict_all()
    words.require_no_mismatch("the kernel read wrong words")
    require(holds(inner, 3), "the write was lost")


def a_write_long_after_the_address_was_taken(_: Abilities) -> None:
    tensor = filled(1)
    address = tensor.data_ptr()
    for value in (1, 2):
        evict_all()
        require(holds(tensor, value), "the write was lost")
        evict_all()
        advance(address, value)
    evict_all()
    words.require_no_mismatch("the kernel read wrong words")
    require(holds(tensor, 3), "the write was lost")


def a_write_by_triton(abilities: Abilities) -> None:
    if increment := abilities.triton_increment:
        tensor = evicted(1)
        for _ in range(2):
            increment(tensor)
            evict_all()
        require(support.computed(tensor, 3), "the write was lost")
