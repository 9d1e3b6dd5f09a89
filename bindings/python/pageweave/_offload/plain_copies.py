"""Offload where the C++ owner cannot be built. There is no policy: a storage is copied out once
nothing else refers to it, and back when it is needed. Streams cannot be watched from here, so the
whole device is waited for around each copy.
"""

import functools
import sys
import threading
import weakref
from ctypes import byref, c_void_p
from typing import Any

import torch

from .._library import OUT_OF_HOST_MEMORY, check, library

# Kernels are chosen by the address modulo this, and a restored storage starts at a multiple.
_ALIGNMENT = 256

_lock = threading.RLock()
# The records whose data is on the GPU, by their storage.
_resident: "weakref.WeakValueDictionary[int, _Record]" = weakref.WeakValueDictionary()
# The saves of inputs, by the identity of the input and then of the save.
_inputs: "dict[int, weakref.WeakValueDictionary[int, Saved]]" = {}


def _is_worth_moving(tensor: torch.Tensor) -> bool:
    """A result that records gradients, and fills most of its storage. Others tend to be shared."""
    if type(tensor) is not torch.Tensor or not tensor.is_cuda or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or tensor.is_conj() or tensor.is_neg() or not torch._C._has_storage(tensor):
        return False
    storage = tensor.untyped_storage()
    return (
        not (tensor if tensor._base is None else tensor._base).is_leaf
        and library().pageweave_smallest_moved() <= storage.nbytes() <= 2 * tensor.nbytes
        # Memory that is borrowed may be written by its lender.
        and storage.resizable()
        and storage.data_ptr() % _ALIGNMENT == 0
        and not torch.cuda.is_current_stream_capturing()
    )


def _is_output(tensor: torch.Tensor) -> bool:
    """The node that is saving was the last to be made."""
    maker: Any = tensor.grad_fn
    return bool(maker._sequence_nr() + 1 == torch._C._autograd._get_sequence_nr())


class _Data:
    """A storage, or its copy on the host.

    Only its record refers to it, and nothing may do so weakly. Python runs `__del__` once, and
    before it clears weak references. Through one, another thread could make a copy that is never
    discarded.
    """

    __slots__ = ("_copy", "_device", "_size", "_was_restored", "storage")

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage: Any = storage
        self._device = storage.device
        self._size = 0
        self._copy = c_void_p()
        self._was_restored = False

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        library().pageweave_discard(self._copy)
        # The script may have recorded any stream on the memory that the tensor had at first.
        if self._was_restored and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(self._device)

    def is_idle(self) -> bool:
        """This alone refers to the Python object, which alone refers to the storage."""
        return bool(
            self.storage is not None
            and sys.getrefcount(self.storage) == _references_when_idle()
            and not weakref.getweakrefcount(self.storage)
            and torch._C._storage_Use_Count(self.storage._cdata) == 1
            and self.storage.nbytes()
        )

    def evict(self) -> None:
        """The storage stays if the host has no room for it."""
        self._size, stream = self.storage.nbytes(), torch.cuda.current_stream(self._device)
        torch.cuda.synchronize(self._device)
        status = library().pageweave_write_back(
            byref(self._copy),
            self.storage.data_ptr(),
            self._size,
            self._device.index,
            stream.cuda_stream,
        )
        if status != OUT_OF_HOST_MEMORY:
            check(status)
            stream.synchronize()
            self.storage = None

    def restore(self) -> torch.UntypedStorage:
        stream = torch.cuda.current_stream(self._device)
        memory = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        check(library().pageweave_restore(self._copy, memory.data_ptr(), stream.cuda_stream))
        stream.synchronize()
        # Whoever gets the storage may write to it.
        library().pageweave_discard(self._copy)
        self._copy, self._was_restored = c_void_p(), True
        self.storage = storage = memory.untyped_storage()
        return storage


class _Record:
    """What all the saves of one storage share."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.saves = self.unpacks = 0
        self._data = _Data(storage)
        _resident[storage._cdata] = self

    def evict_if_idle(self) -> None:
        if self._data.is_idle():
            _resident.pop(self._data.storage._cdata, None)
            self._data.evict()

    def acquire(self) -> torch.UntypedStorage:
        if self._data.storage is None:
            _resident[self._data.restore()._cdata] = self
        return self._data.storage  # type: ignore[no-any-return]


@functools.cache
def _references_when_idle() -> int:
    """That of an object with one owner, as this version of Python and of PyTorch count it."""
    owner = [torch.UntypedStorage(0)]
    return sys.getrefcount(owner[0])


def evict_idle(in_backward: bool = False) -> None:
    """In backward, only what each of its nodes has used. The rest is about to be needed."""
    if not _resident or torch.cuda.is_current_stream_capturing():
        return
    with _lock:
        for record in list(_resident.values()):
            if record.unpacks >= record.saves or not (in_backward or record.unpacks):
                record.unpacks = 0
                record.evict_if_idle()


@functools.cache
def watch_replaced_data() -> torch.library.Library:
    """Autograd keeps a saved input itself, so it sees a later `input.data = other`. Each such
    assignment asks this operator first, and from then on the input's saves keep it too."""
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, other: torch.Tensor) -> Any:
        for save in list(_inputs.get(id(tensor), {}).values()):
            save.keep(tensor)
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, other)

    kernels = torch.library.Library("aten", "IMPL")
    for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
        kernels.impl(operator, kernel, key)
    return kernels


class Saved:
    """Hooks turn off autograd's check for changes in place, so this makes it instead."""

    def __init__(self, tensor: torch.Tensor) -> None:
        evict_idle()
        self._version = tensor._version
        self._shape = () if tensor.is_nested else tensor.shape
        # An output that held its own node would never be freed.
        self._alias = tensor if tensor.is_leaf else tensor.detach()
        self._record: _Record | None = None
        if not tensor.is_leaf and not _is_output(tensor):
            if id(tensor) not in _inputs:
                weakref.finalize(tensor, _inputs.pop, id(tensor), None).atexit = False
            _inputs.setdefault(id(tensor), weakref.WeakValueDictionary())[id(self)] = self
        if _is_worth_moving(tensor):
            storage = tensor.untyped_storage()
            with _lock:
                self._record = _resident.get(storage._cdata) or _Record(storage)
                self._record.saves += 1
            self._placement = (tensor.storage_offset(), tensor.shape, tensor.stride())
            # It goes on sharing the version counter, but not the storage.
            self._alias.data = tensor.new_empty(0)

    def keep(self, tensor: torch.Tensor) -> None:
        self._alias, self._record = tensor, None

    def unpack(self) -> torch.Tensor:
        alias, record = self._alias, self._record
        if alias._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{alias.type()} {list(self._shape)}] is at "
                f"version {alias._version}; expected version {self._version} instead."
            )
        if not record:
            return alias
        with _lock:
            storage = record.acquire()
            evict_idle(in_backward=True)
            record.unpacks += 1
        # The result shares the version counter, so that a change to it in place is seen too.
        unpacked = alias.detach()
        unpacked.data = alias.new_empty(0).set_(storage, *self._placement)
        return unpacked
