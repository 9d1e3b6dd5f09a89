"""The device allocators that are compared, each reduced to a plug-in's two functions."""

import ctypes
import ctypes.util
import os
from ctypes import POINTER, c_bool, c_double, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import simgpu

from .children import ChildError

OURS = "backend:pageweave"
# Of libreplay.so's functions, each of which returns whether it succeeded.
_PARAMETERS: dict[str, list[type]] = {
    "replay_start": [c_size_t],
    "replay_memory": [c_void_p, POINTER(c_int64), c_size_t, POINTER(c_int64)],
    "replay_time": [c_void_p, c_int, POINTER(c_double)],
    "cudart_open": [],
    "jemalloc_open": [],
}


@dataclass(frozen=True)
class Allocator:
    name: str
    source: str  # "torch", "pageweave", a family in libreplay.so, or a plug-in's LIB:ALLOC:FREE
    conf: str = ""
    needs_card: bool = False


KNOWN = [
    Allocator("pageweave", "torch", OURS),
    Allocator("pageweave-c", "pageweave"),
    Allocator("native", "torch"),
    Allocator("expandable", "torch", "expandable_segments:True"),
    Allocator("jemalloc", "jemalloc"),
    Allocator("cudaMalloc", "cudart", needs_card=True),
    Allocator("cudaMallocAsync", "cudart_async", needs_card=True),
]
IN_PYTORCH = {each.name: each.conf for each in KNOWN if each.source == "torch"}


def plug_in(text: str) -> Allocator:
    library, *functions = text.rsplit(":", 2)
    if len(functions) != 2 or not all(functions):
        raise ValueError(f"a plug-in is given as LIB:ALLOC:FREE, not as {text!r}")
    path = Path(library).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"there is no library at {path}")
    return Allocator(f"{path.name}:{functions[0]}", ":".join([str(path), *functions]))


def jemalloc_variables() -> dict[str, str]:
    """Debian's build works in Python only if it is preloaded."""
    in_conda = Path(os.environ.get("CONDA_PREFIX", "/nowhere"), "lib/libjemalloc.so.2").exists()
    name = None if in_conda else ctypes.util.find_library("jemalloc")
    return {"LD_PRELOAD": name} if name else {}


def replayer() -> ctypes.CDLL:
    library = ctypes.CDLL(str(simgpu.BINARIES / "libreplay.so"))
    for name, parameters in _PARAMETERS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = c_bool, parameters
    return library


def _load_cudart() -> None:
    import torch  # noqa: F401

    mapped = [
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    ctypes.CDLL(next(name for name in mapped if "libcudart" in name), os.RTLD_GLOBAL)


def functions(allocator: Allocator) -> tuple[Any, Any, Any]:
    """Allocate, free, and what makes its streams if it has its own. Starts no driver."""
    source = allocator.source
    if source == "torch":
        import torch

        from pageweave import _adapter

        if allocator.conf == OURS and not _adapter.installed:
            raise ChildError(f"pageweave has no adapter for PyTorch {torch.__version__}")
        shim = _adapter.load("bench")
        return shim.torch_malloc, shim.torch_free, shim.torch_stream
    if source == "pageweave":
        from pageweave import _library

        return _library.library().pageweave_malloc, _library.library().pageweave_free, None
    if ":" in source:
        path, allocate, free = source.rsplit(":", 2)
        library = ctypes.CDLL(path)
        return library[allocate], library[free], None
    rivals = replayer()
    if source == "jemalloc" and not rivals.jemalloc_open():
        raise ChildError("it needs jemalloc 5.3: apt install libjemalloc2, or conda's libjemalloc")
    if source != "jemalloc":
        _load_cudart()
        if not rivals.cudart_open():
            raise ChildError("this CUDA runtime lacks it")
    return rivals[f"{source}_malloc"], rivals[f"{source}_free"], None
