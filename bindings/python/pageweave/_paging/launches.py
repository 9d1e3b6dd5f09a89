"""Functions that launch kernels on raw pointers, and keep none. trust.py lists them.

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
from .kernel_source import only_read
from .trust import LIBRARIES, was_checked

# Given a call's arguments, yields some of its tensors, and whether each is written.
Declare = Callable[..., Iterable[tuple[Any, bool]]]


def launching(function: Callable[..., Any], declare: Declare | None = None) -> Any:
    site = id(function)

    def declare_and_call(args: Any, kwargs: Any) -> Any:
        for value, writes in declare(*args, **kwargs) if declare else ():
            owner.check(owner.native.pageweave_paging_declare(owner.storage_of(value), writes))
        return function(*args, **kwargs)

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        return owner.launch(site, functools.partial(declare_and_call, args, kwargs))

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


def _generated_kernel(tuner: Any, *args: Any, **kwargs: Any) -> Iterable[tuple[Any, bool]]:
    """A descriptor or a tuple could hold a tensor that another argument only reads."""
    source = getattr(tuner.fn, "src", None) if owner.has_woken.value else None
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


def _wrap(module: str, path: str, is_reader: bool) -> None:
    holder: Any = sys.modules[module]
    kind, _, name = path.rpartition(".")
    holder = getattr(holder, kind, None) if kind else holder
    if function := getattr(holder, name, None):
        declare = _generated_kernel if kind == "CachingAutotuner" else None
        if is_reader and was_checked(module.partition(".")[0]):
            declare = _reads_all_but_out(function)
        setattr(holder, name, launching(function, declare))


def _trust_declared_writes(package: str) -> None:
    if was_checked(package):
        owner.native.pageweave_paging_trust_writes(package.encode())


def watch() -> None:
    for package, library in LIBRARIES.items():
        for target in (*library.launchers, *library.readers):
            module, path = target.split(":")
            after_import(module, functools.partial(_wrap, module, path, target in library.readers))
        if library.declares_writes:
            after_import(package, functools.partial(_trust_declared_writes, package))
