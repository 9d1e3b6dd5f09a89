"""CUDAPluggableAllocator ignores `record_stream` unless it is given a function for that."""

import ctypes
import functools
from typing import Any

from ._patches.applying import Patcher


def _connecting(initialize: Any) -> Any:
    @functools.wraps(initialize)
    def connecting(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if "pageweave_free" not in (*args, *kwargs.values()):
            return
        library = ctypes.CDLL(args[0] if args else kwargs["path_to_so_file"])
        if hasattr(library, "pageweave_get_stream_recorder"):
            library.pageweave_get_stream_recorder.restype = ctypes.c_void_p
            self.allocator().set_record_stream_fn(library.pageweave_get_stream_recorder())

    return connecting


def connect_record_stream(patcher: Patcher) -> None:
    patcher.replace("CUDAPluggableAllocator.__init__", _connecting)
