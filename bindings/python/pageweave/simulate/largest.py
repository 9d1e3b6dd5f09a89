"""The largest tensors that are live, with the lines that made them."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from .. import _account, _adapter, _library
from ..bench.simgpu.small_values import calling_line

_LABELLED, _LISTED = 1 << 20, 8
_LIVE = 1


class _Extent(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("requested", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("state", ctypes.c_int),
        ("small", ctypes.c_int),
    )


class _Block(ctypes.Structure):
    _fields_ = (
        ("requested", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("device", ctypes.c_int),
        ("stream", ctypes.c_void_p),
        ("overflowed", ctypes.c_int),
        ("serial", ctypes.c_int64),
        ("kind", ctypes.c_int),
    )


def _block_at(address: int | None) -> _Block:
    """All zeros if there is none."""
    block = _Block()
    _library.library().pageweave_describe(address, ctypes.byref(block), ctypes.sizeof(block))
    return block


def _address(tensor: torch.Tensor) -> int | None:
    """`data_ptr()` would change how it is paged."""
    adapter = _adapter.installed
    return adapter.pageweave_adapter_address(tensor._cdata) if adapter else None


def has_overflowed(tensor: torch.Tensor) -> bool:
    return bool(_block_at(_address(tensor)).overflowed)


def _look(shape: Sequence[int]) -> str | None:
    if len(shape) == 4 and shape[2] == shape[3] >= 512 and shape[1] > 1:
        return "attention"
    return "logits" if len(shape) in (2, 3) and shape[-1] >= 32000 and shape[-2] >= 512 else None


class Origins:
    def __init__(self) -> None:
        self._by_address: dict[int | None, tuple[int, dict[str, Any]]] = {}
        self._extents = (_Extent * 4096)()

    def note(self, tensor: torch.Tensor, operator: Any) -> None:
        if tensor.numel() * tensor.element_size() >= _LABELLED:
            address = _address(tensor)
            self._by_address[address] = (
                _block_at(address).serial,
                {
                    "what": f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}",
                    "operator": operator.overloadpacket.__name__,
                    "line": calling_line(),
                    "kind": _look(tensor.shape),
                },
            )

    def largest(self, device: int) -> list[dict[str, Any]]:
        list_extents = _library.library().pageweave_list_extents
        while (count := list_extents(device, self._extents, len(self._extents))) > len(
            self._extents
        ):
            self._extents = (_Extent * (2 * count))()
        live = [each for each in self._extents[:count] if each.state == _LIVE]
        live.sort(key=lambda each: -each.requested)
        return [self._describe(each) for each in live[:_LISTED]]

    def _describe(self, extent: _Extent) -> dict[str, Any]:
        block = _block_at(extent.address)
        serial, origin = self._by_address.get(extent.address, (None, {}))
        if serial != block.serial:
            origin = {"what": "a block", "operator": "", "line": "", "kind": None}
        return {"bytes": extent.requested, "use": _account.KINDS[block.kind]} | origin
