"""CUDAPluggableAllocator ignores `record_stream` unless it is given a function for that."""

import ctypes
import functools
from typing import Any

from ._patches.applying import Patcher


def _connecting(initialize: Any) -> Any:
    @functools.wraps(initialize)
    def connecting(self: Any, path_to_so_file: Any, alloc_fn_name: str, free_fn_name: str) -> None:
        initialize(self, path_to_so_file, alloc_fn_name, free_fn_name)
        library = ctypes.CDLL(path_to_so_file)
        if free_fn_name == "pageweave_free" and hasattr(library, "pageweave_get_stream_recorder"):
            library.pageweave_get_stream_recorder.restype = ctypes.c_void_p
            self.allocator().set_record_stream_fn(library.pageweave_get_stream_recorder())

    return connecting


def connect_record_stream(patcher: Patcher) -> None:
    patcher.replace("CUDAPluggableAllocator.__init__", _connecting)
