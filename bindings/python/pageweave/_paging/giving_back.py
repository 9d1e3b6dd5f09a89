"""Giving host memory back while a checkpoint is saved or loaded, and afterwards."""

import ctypes

import torch

from .. import _library

# What is given back may have to be pinned and written again. That is small beside a checkpoint
# with this share of the offloaded bytes, but not beside a log or an adapter that each step saves.
_LARGE_SHARE = 1 / 4
_TRIM_INTERVAL = 8 << 20
# glibc maps a larger block by itself, and unmaps it when it is freed.
_LARGEST_IN_THE_HEAP = 32 << 20


def _trim_heap() -> None:
    """Each tensor passes through a block of malloc's. glibc keeps those once they are freed, and
    seldom uses one again, because an aligned request needs a larger hole than it leaves."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


class Transfer:
    """One save or load."""

    def __init__(self) -> None:
        self.size = self._untrimmed = 0

    def count(self, size: int) -> None:
        """Call it for each tensor, or piece of one, that is copied to the CPU."""
        self.size += size
        self._untrimmed += size if size <= _LARGEST_IN_THE_HEAP else 0
        if self._untrimmed > _TRIM_INTERVAL:
            self._untrimmed = 0
            _trim_heap()

    def finish(self) -> None:
        if self.size <= _TRIM_INTERVAL:
            return
        _trim_heap()
        # It is not in a forked worker, where the library's locks may be held for good.
        if not torch.cuda.is_initialized():
            return
        if self.size >= _LARGE_SHARE * _library.counters()["offload"]["stored_bytes"]:
            # A failure to free memory is no reason to fail a save.
            _library.library().pageweave_offload_empty_cache()
