"""Functions that launch kernels on raw pointers, and keep none. The table of patches lists them.

While one runs, a tensor whose address it takes is held, and counts as written unless it has been
declared as only read. Its address does not escape.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._adapter import check
from .._imports import after_import
from .._patches import table
from .._patches.applying import Patcher, apply_on_import
from .._patches.probes import was_checked
from . import native
from .kernel_source import only_read
from .trust import DECLARE_WRITES

# Given a call's arguments, yields some of its tensors, and whether each is written.
Declare = Callable[..., Iterable[tuple[Any, bool]]]


def launching(function: Callable[..., Any], declare: Declare | None = None) -> Any:
    site = id(function)

    def declare_and_call(args: Any, kwargs: Any) -> Any:
        for value, writes in declare(*args, **kwargs) if declare else ():
            check(native.unit.pageweave_paging_declare(native.storage_of(value), writes))
        return function(*args, **kwargs)

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        return native.launch(site, functools.partial(declare_and_call, args, kwargs))

    return launch


def _reads_all_but_out(function: Callable[..., Any]) -> Declare:
    names = list(inspect.signature(function).parameters)

    def declare(*args: Any, **kwargs: Any) -> Iterable[tuple[Any, bool]]:
        # Until then nothing is clean, so there is nothing to save.
        if not native.has_woken.value:
            return
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            # A quantisation state has the scales.
            tensor = value if isinstance(value, torch.Tensor) else getattr(value, "absmax", None)
            if isinstance(tensor, torch.Tensor):
                yield tensor, name == "out"

    return declare


def _generated_kernel(tuner: Any, *args: Any, **kwargs: Any) -> Iterable[tuple[Any, bool]]:
    """A descriptor or a tuple could hold a tensor that another argument only reads."""
    source = getattr(tuner.fn, "src", None) if native.has_woken.value else None
    is_plain = all(isinstance(each, torch.Tensor | int | float) for each in args)
    if not source or not is_plain or any(map(torch.is_tensor, kwargs.values())):
        return
    # Constants may be left out of the call, which shifts the arguments after them.
    names = tuner.fn.arg_names
    constants = {each.name for each in tuner.fn.params if each.is_constexpr}
    constants.update(each for each in tuner.triton_meta.get("constants", ()) if each in names)
    is_aligned = True
    for name, value in zip(names, args, strict=False):
        is_aligned = is_aligned and name not in constants
        if isinstance(value, torch.Tensor):
            yield value, not is_aligned or name not in only_read(source)


def _launching_reader(function: Callable[..., Any]) -> Any:
    return launching(function, _reads_all_but_out(function))


def _wrap(patcher: Patcher) -> None:
    for patch in patcher.patches:
        if patch in table.READERS.patches and was_checked(patch.package):
            patcher.replace(patch.name, _launching_reader)
        else:
            declare = _generated_kernel if patch.name == "CachingAutotuner.run" else None
            patcher.replace(patch.name, functools.partial(launching, declare=declare))


def _trust_declared_writes(package: str) -> None:
    if was_checked(package):
        native.unit.pageweave_paging_trust_writes(package.encode())


def watch() -> None:
    apply_on_import(table.LAUNCHERS, _wrap)
    apply_on_import(table.READERS, _wrap)
    for package in DECLARE_WRITES:
        after_import(package, functools.partial(_trust_declared_writes, package))
