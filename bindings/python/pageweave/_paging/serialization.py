"""`torch.save` and `torch.load`.

A job that resumes often loads its state to the CPU, and keeps all of it there until the last tensor
has been copied to the GPU. Paged, those copies take the same RAM again. So what came from a GPU and
is loaded to the CPU waits in scratch files.
"""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._adapter import check
from .._library import say
from .._patches.applying import Patcher
from . import native
from .giving_back import Transfer
from .scratch_files import ScratchFiles

# So much of each checkpoint stays in RAM, so that loading a small one writes nothing.
_KEPT_IN_RAM = 8 << 20
_SMALLEST_MOVED = 128 << 10

Restore = Callable[[torch.UntypedStorage, str], Any]


class _Load(Transfer):
    has_complained = False

    def __init__(self, is_mapped: bool) -> None:
        super().__init__()
        self._may_move = not is_mapped

    @functools.cached_property
    def _files(self) -> ScratchFiles:
        return ScratchFiles()

    def restore(self, original: Restore, storage: torch.UntypedStorage, location: str) -> Any:
        references = sys.getrefcount(storage)
        restored = original(storage, location)
        if not str(location).startswith("cuda"):
            return restored
        self.count(storage.nbytes())
        if (
            not self._may_move
            or self.size <= _KEPT_IN_RAM
            or storage.nbytes() < _SMALLEST_MOVED
            or restored is not storage
            # A function given as map_location may have kept the storage, or shared it.
            or sys.getrefcount(storage) != references + 1
            or storage.device.type != "cpu"
            or storage.is_shared()
            or storage.resizable()
        ):
            return restored
        try:
            return self._files.copy_of(storage)
        except OSError as error:
            self._may_move = False
            if not _Load.has_complained:
                _Load.has_complained = True
                say(f"torch.load keeps the checkpoint in RAM, because {error}; see TMPDIR")
            return restored


_starting: contextvars.ContextVar[_Load | None] = contextvars.ContextVar("load", default=None)


def _loading(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_and_give_back(*args: Any, **kwargs: Any) -> Any:
        this = _Load(is_mapped=kwargs.get("overall_storage") is not None)
        _starting.set(this)
        try:
            loaded = load(*args, **kwargs)
        finally:
            _starting.set(None)
        this.finish()
        return loaded

    return load_and_give_back


def _restoring(choose: Callable[[Any], Restore]) -> Callable[[Any], Restore]:
    @functools.wraps(choose)
    def choose_for_this_load(map_location: Any) -> Restore:
        # Only `_load`'s own call counts. The legacy format restores a storage before it fills it.
        this = _starting.get()
        _starting.set(None)
        restore = choose(map_location)
        return functools.partial(this.restore, restore) if this else restore

    return choose_for_this_load


class _CountingWriter(Transfer):
    def __init__(self, writer: Any) -> None:
        super().__init__()
        self._writer = writer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        self._writer.write_record(name, data, size)
        self.count(size)


def _saving(save: Callable[..., None]) -> Callable[..., None]:
    """It needs no other change, since it copies only one storage at a time to the CPU."""

    @functools.wraps(save)
    def save_and_give_back(obj: Any, zip_file: Any, *args: Any, **kwargs: Any) -> None:
        writer = _CountingWriter(zip_file)
        save(obj, writer, *args, **kwargs)
        writer.finish()

    return save_and_give_back


def watch(patcher: Patcher) -> None:
    patcher.replace("_save", _saving)
    patcher.replace("_load", _loading)
    patcher.replace("_get_restore_location", _restoring)
    whole = torch.UntypedStorage(1, device="cpu")
    part = whole[:1]
    check(native.unit.pageweave_paging_unmap_copied_files(whole._cdata, part._cdata))
