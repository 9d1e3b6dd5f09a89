"""Tensors as parcels: this holds, frees and allocates device storage as the library asks.

It works on any allocator. It asks for errands rather than be called back, because an exception
inside a callback, such as Ctrl-C, would be lost.
"""

import ctypes
import itertools
import threading
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ._library import OUT_OF_HOST_MEMORY, check, library

NOW, WHEN_IDLE = 0, 1
_SEND, _SEND_IF_IDLE, _RELEASE, _FETCH = 1, 2, 3, 4
_UNCHANGED = 1

_library = library()
_tags = itertools.count(1)
_by_tag: "weakref.WeakValueDictionary[int, Parcel]" = weakref.WeakValueDictionary()
_by_storage: "weakref.WeakValueDictionary[int, Parcel]" = weakref.WeakValueDictionary()
_ledgers: dict[int, c_void_p] = {}


def _references(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


# What a storage counts when only its Python object is left, which depends on the version.
_IDLE = _references(_probe := torch.UntypedStorage(1))


def ledger(device: int) -> c_void_p:
    if device not in _ledgers:
        opened = c_void_p()
        check(_library.pageweave_ledger_open(byref(opened), device))
        _ledgers.setdefault(device, opened)
    return _ledgers[device]


def run_errands(device: int) -> None:
    tag = c_uint64()
    while errand := _library.pageweave_next_errand(_ledgers[device], byref(tag)):
        parcel = _by_tag.get(tag.value)
        if parcel is not None:
            parcel.attend(errand)


def flush(device: int) -> None:
    _library.pageweave_ledger_flush(_ledgers[device])
    run_errands(device)


class Parcel:
    """One storage, shared by all the saves of it and of its views.

    Once released, the storage is held weakly. If someone else keeps it alive, it is used as it
    is then, just as it would be without offload.
    """

    _handle = c_void_p()

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Parcel":
        storage = tensor.untyped_storage()
        parcel = _by_storage.get(storage._cdata)
        # While a weak reference to a storage lasts, no other storage can get its address.
        known = parcel is not None and parcel._weak.cdata == storage._cdata
        if parcel is None or not known or parcel._size != storage.nbytes():
            parcel = _by_storage[storage._cdata] = cls(storage)
        return parcel

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.device = storage.device.index
        self.saves = 0
        self._claims = 0
        self._size = storage.nbytes()
        self._lock = threading.Lock()
        # Not Python's kind, which offload:auto could not see, and which can outlive the data.
        self._weak = StorageWeakRef(storage)
        self._held: torch.UntypedStorage | None = storage
        self._incoming: torch.UntypedStorage | None = None
        self._last_saved: tuple[weakref.ref[torch.Tensor], int] | None = None
        self._stream = torch.cuda.current_stream(self.device)
        self._handle = c_void_p()
        tag = next(_tags)
        check(
            _library.pageweave_parcel_open(
                byref(self._handle), ledger(self.device), c_size_t(self._size), c_uint64(tag)
            )
        )
        _by_tag[tag] = self

    def __del__(self, close: "ctypes._NamedFuncPointer" = _library.pageweave_parcel_close) -> None:
        close(self._handle)

    def save(self, tensor: torch.Tensor, urgency: int) -> None:
        stream = torch.cuda.current_stream(self.device)
        # The block may belong to another stream than the one that will wait for the copy.
        tensor.record_stream(stream)
        with self._lock:
            last = self._last_saved
            same = last is not None and last[0]() is tensor and last[1] == tensor._version
            self._last_saved = (weakref.ref(tensor), tensor._version)
            self._held, self._stream = tensor.untyped_storage(), stream
            rank = c_uint64(torch._C._autograd._get_sequence_nr())
            check(_library.pageweave_parcel_save(self._handle, urgency, rank, same * _UNCHANGED))
        run_errands(self.device)

    def claim(self) -> torch.UntypedStorage:
        """The storage, ready for the current stream."""
        with self._lock:
            storage = self._alive()
            if storage is None and self._incoming is None:
                self._incoming = self._allocate()
            target = None if storage is not None else self._incoming
            check(
                _library.pageweave_parcel_claim(
                    self._handle,
                    c_void_p(None if target is None else target.data_ptr()),
                    self._current_stream(),
                )
            )
            storage = target if storage is None else storage
            assert storage is not None
            self._held, self._weak, self._incoming = storage, StorageWeakRef(storage), None
            self._claims += 1
            if self._claims % self.saves == 0:
                self._release()
        run_errands(self.device)
        return storage

    def attend(self, errand: int) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            if errand == _RELEASE:
                self._release()
            elif errand == _FETCH:
                self._fetch()
            elif self._held is not None and (errand == _SEND or _references(self._held) == _IDLE):
                source, stream = c_void_p(self._held.data_ptr()), c_void_p(self._stream.cuda_stream)
                _succeeded(_library.pageweave_parcel_send(self._handle, source, stream))
        finally:
            self._lock.release()

    def _alive(self) -> torch.UntypedStorage | None:
        return torch.UntypedStorage._new_with_weak_ptr(self._weak.cdata)

    def _current_stream(self) -> c_void_p:
        return c_void_p(torch.cuda.current_stream(self.device).cuda_stream)

    def _allocate(self) -> torch.UntypedStorage:
        with torch.cuda.device(self.device):
            return torch.UntypedStorage(self._size, device=torch.device("cuda", self.device))

    def _release(self) -> None:
        if _succeeded(_library.pageweave_parcel_release(self._handle)):
            self._held = self._incoming = None

    def _fetch(self) -> None:
        if self._alive() is not None or self._incoming is not None:
            return
        try:
            self._incoming = self._allocate()
        except torch.cuda.OutOfMemoryError:
            return
        target = c_void_p(self._incoming.data_ptr())
        check(_library.pageweave_parcel_fetch(self._handle, target, self._current_stream()))


def _succeeded(status: int) -> bool:
    """Data for which the host has no room stays where it is."""
    if status != OUT_OF_HOST_MEMORY:
        check(status)
    return not status
