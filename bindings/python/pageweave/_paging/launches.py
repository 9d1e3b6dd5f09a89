"""Functions that launch kernels on raw pointers, and keep none: Triton, bitsandbytes and Unsloth.

While one runs, a tensor whose address it takes is held, and counts as written unless it has been
declared as only read. Its address does not escape.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._imports import after_import
from . import owner

# Given a call's arguments, yields some of its tensors, and whether each is written.
Declare = Callable[..., Iterable[tuple[Any, bool]]]

# These write to nothing but their `out`.
_READERS = {
    "_gemv_rows",
    "dequantize_4bit",
    "dequantize_blockwise",
    "fast_dequantize",
    "fast_gemv",
    "gemv_4bit",
    "int8_linear_matmul",
}


def launching(function: Callable[..., Any], declare: Declare | None = None) -> Any:
    site = id(function)

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        native = owner.native
        native.pageweave_paging_begin_launch(site)
        try:
            for value, writes in declare(*args, **kwargs) if declare else ():
                owner.check(native.pageweave_paging_declare(owner.storage_of(value), writes))
            return function(*args, **kwargs)
        finally:
            native.pageweave_paging_end_launch()

    return launch


def _reads_all_but_out(function: Callable[..., Any]) -> Declare:
    names = list(inspect.signature(function).parameters)

    def declare(*args: Any, **kwargs: Any) -> Iterable[tuple[Any, bool]]:
        # Until then nothing is clean, so there is nothing to save.
        if not owner.has_woken.value:
            return
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            # A quantisation state has the scales.
            tensor = value if isinstance(value, torch.Tensor) else getattr(value, "absmax", None)
            if isinstance(tensor, torch.Tensor):
                yield tensor, name == "out"

    return declare


def _watch_functions(module_name: str) -> None:
    members = vars(sys.modules[module_name])
    for name, function in list(members.items()):
        if not inspect.isfunction(function) or inspect.unwrap(function).__globals__ is not members:
            continue
        if name in _READERS:
            members[name] = launching(function, _reads_all_but_out(function))
        elif "get_ptr" in inspect.unwrap(function).__code__.co_names or name == "launch":
            members[name] = launching(function)


def _generated_kernel(tuner: Any, *args: Any, **_: Any) -> Iterable[tuple[Any, bool]]:
    """The compiler names the arguments of its own kernels by their use."""
    if not owner.has_woken.value or getattr(tuner, "custom_kernel", True):
        return
    for name, value in zip(tuner.fn.arg_names, args, strict=False):
        if isinstance(value, torch.Tensor):
            yield value, not name.startswith("in_ptr") or name in tuner.mutated_arg_names


def _watch_method(module: str, kind: str, method: str, declare: Declare | None = None) -> None:
    def patch() -> None:
        found = getattr(sys.modules[module], kind, None)
        if hasattr(found, method):
            setattr(found, method, launching(getattr(found, method), declare))

    after_import(module, patch)


def watch() -> None:
    _watch_method("triton.runtime.jit", "JITFunction", "run")
    _watch_method("triton.runtime.interpreter", "InterpretedFunction", "run")
    _watch_method("triton.backends.nvidia.driver", "CudaLauncher", "__call__")
    for module in (
        "torch._inductor.runtime.triton_heuristics",
        "torch._inductor.triton_heuristics",
    ):
        _watch_method(module, "CachingAutotuner", "run", _generated_kernel)
    for module in (
        "bitsandbytes.functional",
        "unsloth.kernels.triton_launch",
        "unsloth.kernels.utils",
    ):
        after_import(module, functools.partial(_watch_functions, module))
