"""Offload where the C++ owner cannot be built. There is no policy: a tensor is copied out when it
is saved and back when it is needed, in the order of the current stream.
"""

import weakref
from ctypes import byref, c_void_p

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ._library import OUT_OF_HOST_MEMORY, check, library

# Below this, the calls cost more than the memory is worth.
_SMALLEST = 64 * 1024
# Kernels are chosen by the address modulo this, and a restored storage starts at a multiple.
_ALIGNMENT = 256


def _is_worth_moving(tensor: torch.Tensor) -> bool:
    """A result that records gradients, and fills most of its storage. Others tend to be shared."""
    if type(tensor) is not torch.Tensor or not tensor.is_cuda or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or tensor.is_conj() or tensor.is_neg() or not torch._C._has_storage(tensor):
        return False
    storage = tensor.untyped_storage()
    return (
        not (tensor if tensor._base is None else tensor._base).is_leaf
        and _SMALLEST <= storage.nbytes() <= 2 * tensor.nbytes
        and storage.data_ptr() % _ALIGNMENT == 0
        and not torch.cuda.is_current_stream_capturing()
    )


class Saved:
    """Hooks turn off autograd's check for changes in place, so this makes it instead."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._version = tensor._version
        self._shape = () if tensor.is_nested else tensor.shape
        # An output that held its own node would never be freed.
        self._alias = tensor if tensor.is_leaf else tensor.detach()
        self._copy = c_void_p()
        if _is_worth_moving(tensor):
            self._write_back(tensor)

    def _write_back(self, tensor: torch.Tensor) -> None:
        storage, stream = tensor.untyped_storage(), torch.cuda.current_stream(tensor.device)
        self._size, device = storage.nbytes(), tensor.device.index
        status = library().pageweave_write_back(
            byref(self._copy), storage.data_ptr(), self._size, device, stream.cuda_stream
        )
        if status == OUT_OF_HOST_MEMORY:
            return
        check(status)
        weakref.finalize(self, library().pageweave_discard, self._copy).atexit = False
        tensor.record_stream(stream)
        self._placement = (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._storage = StorageWeakRef(storage)
        # It goes on sharing the version counter, but not the storage.
        self._alias.data = tensor.new_empty(0)

    def unpack(self) -> torch.Tensor:
        alias = self._alias
        if alias._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{alias.type()} {list(self._shape)}] is at "
                f"version {alias._version}; expected version {self._version} instead."
            )
        if not self._copy:
            return alias
        # If the script has kept it, it is used as it is, just as it would be without offload.
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        if storage is None:
            storage = alias.new_empty(self._size, dtype=torch.uint8).untyped_storage()
            stream = torch.cuda.current_stream(alias.device).cuda_stream
            check(library().pageweave_restore(self._copy, storage.data_ptr(), stream))
        return alias.new_empty(0).set_(storage, *self._placement)
