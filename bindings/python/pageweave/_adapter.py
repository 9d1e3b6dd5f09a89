"""Compiling the C++ adapter against the user's PyTorch, once for all processes."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ._library import Signatures, declare, library, say

_PACKAGE = Path(__file__).resolve().parent
_SOURCES, _HEADER = _PACKAGE / "adapter", _PACKAGE / "include" / "pageweave.h"
# Builds from source, and patch releases, can differ in these under one minor version.
_INTERFACES = (
    "c10/cuda/CUDACachingAllocator.h",
    "c10/cuda/CUDAAllocatorConfig.h",
    "c10/core/CachingDeviceAllocator.h",
    "c10/core/StorageImpl.h",
    "c10/core/impl/PyInterpreter.h",
    "c10/core/TensorImpl.h",
    "ATen/core/CachingHostAllocator.h",
    "ATen/SavedTensorHooks.h",
    "ATen/record_function.h",
    "torch/csrc/autograd/engine.h",
    "torch/csrc/autograd/function.h",
    "torch/csrc/autograd/functions/accumulate_grad.h",
)
_OLDEST_MINOR, NEWEST_MINOR = 3, 16
LIBRARIES = ("c10", "c10_cuda", "torch_cpu", "torch_cuda")
# Offload needs autograd's private headers, so a release that breaks it costs nothing else.
UNITS = {
    "adapter": ("allocator/*.cpp", "compat/patches.cpp"),
    "offload": ("residency/*.cpp", "compat/*.cpp"),
    "bench": ("bench/*.cpp",),
}


# The allocator's unit, once pageweave is PyTorch's allocator.
installed: ctypes.CDLL | None = None


class AdapterError(RuntimeError):
    """There can be no adapter for this PyTorch on this machine."""


def minor_of(version: str) -> int:
    major, minor = (int(part) for part in version.split(".")[:2])
    return 100 * (major - 2) + minor


class Target(NamedTuple):
    version: str
    new_abi: bool
    folder: Path

    @property
    def minor(self) -> int:
        return minor_of(self.version)

    @property
    def headers(self) -> Path:
        places = (
            place for place in self._places_for_headers() if (place / _INTERFACES[0]).is_file()
        )
        if found := next(places, None):
            return found
        raise AdapterError(f"its headers are missing from {self.folder / 'include'}")

    def _places_for_headers(self) -> Iterator[Path]:
        """As pip and conda lay them out, before asking PyTorch, which imports setuptools."""
        yield self.folder / "include"
        yield self.folder.joinpath("../../../../include").resolve()
        with contextlib.suppress(ImportError):
            from torch.utils.cpp_extension import include_paths

            yield from map(Path, include_paths())


def this_torch() -> Target:
    import torch

    if not torch.version.cuda:
        raise AdapterError("it is not a CUDA build")
    return Target(
        str(torch.__version__), torch._C._GLIBCXX_USE_CXX11_ABI, Path(torch.__file__).parent
    )


def translation_unit(unit: str) -> str:
    """All its sources as one, because PyTorch's headers take nearly all of the time."""
    sources = sorted(source for pattern in UNITS[unit] for source in _SOURCES.glob(pattern))
    return "".join(f'#include "{source.relative_to(_SOURCES)}"\n' for source in sources)


def compile_flags(target: Target) -> list[str]:
    return [
        "-std=c++20" if target.minor >= 14 else "-std=c++17",
        f"-DTORCH_MINOR={target.minor}",
        *(
            f"-DSINCE_2_{minor}(...)={'__VA_ARGS__' * (target.minor >= minor)}"
            for minor in range(_OLDEST_MINOR, NEWEST_MINOR + 1)
        ),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(target.new_abi)}",
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
        "-DNDEBUG",
        f"-I{_HEADER.parent}",
        f"-I{_SOURCES / 'cuda'}",
        f"-I{_SOURCES}",
        *("-isystem", str(target.headers)),
    ]


def _compiler() -> list[str]:
    for command in (shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]):
        if command and shutil.which(command[0]):
            return command
    raise AdapterError("no C++ compiler was found; install g++, or set CXX")


def build(target: Target, unit: str, output: Path) -> None:
    """Never leaves a partly written file under the final name."""
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        built = Path(scratch, output.name)
        command = [
            *_compiler(),
            *("-O2", "-s", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden"),
            *("-o", str(built)),
            *compile_flags(target),
            *("-x", "c++", "-", "-x", "none"),
            f"-L{target.folder / 'lib'}",
            # A conda build keeps its libraries at the top of the environment.
            f"-L{target.folder.parents[2]}",
            "-Wl,--no-as-needed",
            *(f"-l{name}" for name in LIBRARIES),
        ]
        done = subprocess.run(
            command, input=translation_unit(unit).encode(), capture_output=True, check=False
        )
        if done.returncode:
            log = output.with_suffix(".log")
            log.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + done.stderr)
            raise AdapterError(f"the adapter does not compile for it; see {log}")
        built.replace(output)


def file_name(target: Target, unit: str) -> str:
    """The same for all builds of PyTorch that one binary can serve."""
    headers = [target.headers / name for name in _INTERFACES]
    digest = hashlib.sha256(repr((target.new_abi, platform.machine())).encode())
    for file in [*headers, _HEADER, *sorted(_SOURCES.rglob("*.[ch]*"))]:
        digest.update(file.read_bytes() if file.exists() else b"")
    return f"{unit}-2.{target.minor}-{digest.hexdigest()[:16]}.so"


def _cache_folders() -> Iterator[Path]:
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pageweave")
    # Anyone can create this name, and what lies in it gets loaded.
    shared = Path(tempfile.gettempdir(), f"pageweave-{os.getuid()}")
    with contextlib.suppress(OSError):
        shared.mkdir(mode=0o700, exist_ok=True)
        status = shared.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            yield shared


def obtain(target: Target, unit: str, rebuild: bool = False) -> Path:
    """The adapter's path. Of several ranks, one compiles and the others wait for it."""
    if target.minor < _OLDEST_MINOR:
        raise AdapterError(f"version 2.{_OLDEST_MINOR} or newer is needed")
    name = file_name(target, unit)
    if (_PACKAGE / "prebuilt" / name).exists() and not rebuild:
        return _PACKAGE / "prebuilt" / name
    problem = None
    for folder in _cache_folders():
        adapter = folder / name
        try:
            if adapter.exists() and not rebuild:
                return adapter
            folder.mkdir(parents=True, exist_ok=True)
            with adapter.with_suffix(".lock").open("w") as lock:
                # Some network file systems have no locks, which only wastes work.
                with contextlib.suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if rebuild or not adapter.exists():
                    if target.minor <= NEWEST_MINOR:
                        say(f"compiling its {unit} part, once, for PyTorch {target.version}")
                    build(target, unit, adapter)
            return adapter
        except OSError as error:
            problem = error
    raise AdapterError(f"there is nowhere to keep the adapter ({problem}); set XDG_CACHE_HOME")


def check(reason: bytes | None) -> None:
    """For the result of an entry point that returns NULL, or what went wrong."""
    if reason:
        import torch

        is_full = reason.startswith(b"CUDA out of memory")
        kind = torch.cuda.OutOfMemoryError if is_full else RuntimeError
        raise kind(reason.decode(errors="replace"))


_loaded: dict[str, ctypes.CDLL] = {}


def load(unit: str, signatures: Signatures | None = None) -> ctypes.CDLL:
    """Globally, because one unit calls the other."""
    import torch

    library()
    try:
        if unit not in _loaded:
            try:
                path = obtain(this_torch(), unit)
                _loaded[unit] = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
            except OSError:
                # It is damaged, or was built on a machine with newer system libraries.
                path = obtain(this_torch(), unit, rebuild=True)
                _loaded[unit] = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
    except (AdapterError, OSError) as error:
        raise AdapterError(
            f"its C++ part cannot be used with PyTorch {torch.__version__}: {error}"
        ) from None
    return declare(_loaded[unit], signatures or {})
