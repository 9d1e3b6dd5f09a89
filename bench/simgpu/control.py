"""Starting a process on the simulated GPU, and reading its counters from inside."""

import ctypes
import functools
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path

CARDS = ("m40", "p40", "t4", "h100")
_BENCH = Path(__file__).resolve().parents[1]
# In the installed package, or in a checkout.
_BUILT = _BENCH / "lib" if (_BENCH / "lib").exists() else _BENCH.parent / "build" / "bench"
BINARIES = Path(os.environ.get("SIMGPU_DIR", _BUILT))
# The result and the parameters, as in simgpu.h.
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "simgpu_configure": (None, [c_char_p]),
    "simgpu_counter": (c_int64, [c_char_p, c_int]),
    "simgpu_reset_peaks": (None, []),
    "simgpu_fail": (None, [c_char_p, c_uint, c_bool, c_int]),
    "simgpu_hazard": (c_char_p, []),
    "simgpu_kernel": (c_int, [c_char_p, c_int, c_void_p, c_void_p, c_size_t]),
    "simgpu_charge": (c_int, [c_int, c_void_p, c_double, c_bool, c_size_t]),
    "simgpu_charge_host": (None, [c_size_t]),
    "simgpu_host_access": (c_int, [c_char_p, c_void_p, c_size_t]),
}


def _prepend(variables: dict[str, str], name: str, value: object) -> None:
    variables[name] = os.pathsep.join(filter(None, [str(value), variables.get(name)]))


def environment(settings: str = "", base: Mapping[str, str] | None = None) -> dict[str, str]:
    """The environment in which a child process finds the simulated GPU instead of a driver."""
    folder = BINARIES / "simgpu"
    if not (folder / "libcuda.so.1").exists():
        raise FileNotFoundError(f"the simulated GPU is not in {folder}; run `make build`")
    variables = dict(os.environ if base is None else base, SIMGPU=settings)
    # cuDNN's attention, which PyTorch prefers on an H100, is not simulated.
    variables["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
    _prepend(variables, "LD_LIBRARY_PATH", folder)
    # By name, because LD_PRELOAD cannot hold a path with a space in it.
    _prepend(variables, "LD_PRELOAD", "libcuda.so.1")
    return with_benchmarks(variables)


def with_benchmarks(variables: dict[str, str]) -> dict[str, str]:
    """Lets a child import this package and those beside it."""
    _prepend(variables, "PYTHONPATH", _BENCH)
    return variables


def is_active() -> bool:
    """Whether this process runs on the simulated GPU."""
    return hasattr(ctypes.CDLL(None), "simgpu_counter")


@functools.cache
def driver() -> ctypes.CDLL:
    if not is_active():
        raise RuntimeError("this process was not started on the simulated GPU")
    library = ctypes.CDLL(None)
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = signature
    return library


def configure(settings: str) -> None:
    driver().simgpu_configure(settings.encode())


def counter(name: str, device: int = 0) -> int:
    return int(driver().simgpu_counter(name.encode(), device))


def reset_peaks() -> None:
    driver().simgpu_reset_peaks()


def fail(function: str | None, nth: int = 1, lasting: bool = False, error: int = 999) -> None:
    """Makes the nth call from now fail. An nth of 0 turns faults off."""
    driver().simgpu_fail(None if function is None else function.encode(), nth, lasting, error)


def hazard() -> str:
    """The first thing that would have gone wrong on a card, or an empty string."""
    return str(driver().simgpu_hazard().decode())


def numerics_if(wanted: bool) -> AbstractContextManager[object]:
    """Real numerics, which import torch, or nothing."""
    if not wanted:
        return nullcontext()
    from .numerics import RealNumerics

    return RealNumerics()


def small_values_if_simulated() -> AbstractContextManager[object]:
    """Real values for masks and the like, which a real card has anyway."""
    if not is_active():
        return nullcontext()
    from .small_values import SmallValues

    configure("schedule:eager")
    return SmallValues()
