"""Finding out whether a patch's target is there, and is as expected. No probe changes anything."""

import ctypes
import fnmatch
import functools
import importlib
import inspect
import re
import sys
from typing import Any

from .table import CHECKED, Patch


class PatchError(RuntimeError):
    pass


def version_of(package: str) -> str:
    if package not in CHECKED:
        return sys.version.split()[0]
    if known := getattr(sys.modules.get(package), "__version__", None):
        return str(known)
    # Not at the top, since this module is loaded at every `import torch`.
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "of an unknown release"


def _is_among(package: str, oldest: str, newest: str) -> bool:
    """An unknown release counts as newer than any that was checked."""
    first, installed, last = (
        [int(part) for part in re.findall(r"\d+", each)[:2]] or [9998]
        for each in (oldest, version_of(package), newest)
    )
    return first <= installed <= last


def was_checked(package: str) -> bool:
    """Whether the installed release of this library is one whose source was read."""
    return _is_among(package, *CHECKED[package])


def is_expected(patch: Patch) -> bool:
    return _is_among(patch.package, patch.since, patch.until)


def find(patch: Patch) -> tuple[Any, list[str]]:
    """What has the target, and the names that the target has there."""
    *path, last = patch.name.split(".")
    module = sys.modules.get(patch.module) or importlib.import_module(patch.module)
    holder = functools.reduce(getattr, path, module)
    # A class also answers to the names of its metaclass, such as __call__.
    is_there = hasattr(holder, last) and (not isinstance(holder, type) or last in dir(holder))
    names = fnmatch.filter(dir(holder), last) if "*" in last else [last] * is_there
    if not names:
        raise PatchError("it is not there")
    return holder, names


def _examine(patch: Patch, unit: ctypes.CDLL | None) -> None:
    holder, names = find(patch) if patch.module else (None, [])
    for name in names if patch.uses else ():
        function = inspect.unwrap(getattr(holder, name))
        used = {*inspect.signature(function).parameters, *function.__code__.co_names}
        if lacking := set(patch.uses.split()) - used:
            raise PatchError(f"it no longer uses {min(lacking)}")
    if patch.symbol:
        assert unit
        # Python's lock is kept, since the holder is a Python object.
        kind = ctypes.PYFUNCTYPE(ctypes.c_char_p, *[ctypes.c_char_p] * 2, ctypes.py_object)
        stage = kind(("pageweave_stage_patch", unit))
        if reason := stage(patch.name.encode(), patch.symbol.encode(), holder):
            raise PatchError(reason.decode(errors="replace"))


def probe(patch: Patch, unit: ctypes.CDLL | None) -> bool:
    """Whether the patch applies to this release. Raises if it should, and cannot. A patch in C++ is
    left staged in the unit, to be committed or discarded."""
    try:
        _examine(patch, unit)
    except Exception as error:
        if not is_expected(patch):
            return False
        release = f"{patch.package} {version_of(patch.package)}"
        raise PatchError(f"{patch.target} cannot be patched in {release}: {error}") from error
    return True
