"""Taking a patch's target away, and seeing what has been patched."""

import contextlib
import ctypes
import importlib.util
import inspect
import sys
import types
from pathlib import Path

import numpy
import torch

import pageweave
from pageweave._patches import probes, table

PACKAGE = str(Path(pageweave.__file__).parent)
# These take long to import, and only the extras have them. The extras probe the real ones.
STOOD_IN_FOR = ("bitsandbytes", "unsloth", "unsloth_zoo")


def is_installed_and_expected(patch):
    if patch.package in STOOD_IN_FOR:
        return patch.since != table.NO_RELEASE
    if not importlib.util.find_spec(patch.package):
        return False
    return probes.is_expected(patch)


def stand_in_for(wanted):
    """A module with all that the table names in it, as in a release that has this target."""
    oldest, newest = table.CHECKED[wanted.package]
    sys.modules[wanted.package] = types.ModuleType(wanted.package)
    sys.modules[wanted.package].__version__ = newest if wanted.until == table.NO_RELEASE else oldest
    module = sys.modules[wanted.module] = types.ModuleType(wanted.module)
    for feature in table.FEATURES:
        for patch in feature.patches:
            if patch.module == wanted.module:
                kind, _, name = patch.name.rpartition(".")
                if kind and not hasattr(module, kind):
                    setattr(module, kind, type(kind, (), {}))
                setattr(
                    getattr(module, kind, module),
                    name,
                    eval(f"lambda out=None: {patch.uses or None}"),
                )


class Absent:
    """Hides what a class inherits."""

    def __get__(self, *_):
        raise AttributeError("it has been renamed")


def change_symbol(wanted, symbol):
    """A library's symbol cannot be renamed, so the table is made to ask for another."""
    for feature in table.FEATURES:
        rows = (row._replace(symbol=symbol) if row == wanted else row for row in feature.patches)
        feature.patches = tuple(rows)


def _hide_operator(name, undo):
    namespace = type(torch.ops.aten)
    look_up = namespace.__getattr__
    namespace.__getattr__ = lambda self, each: look_up(self, each + "_gone" * (each == name))
    undo.callback(setattr, namespace, "__getattr__", look_up)


@contextlib.contextmanager
def taken_away(patch):
    with contextlib.ExitStack() as undo:
        if patch.symbol:
            change_symbol(patch, f"{patch.symbol}_renamed")
        holder, names = (None, []) if patch.symbol else probes.find(patch)
        for name in names:
            if name in vars(holder):
                undo.callback(setattr, holder, name, vars(holder)[name])
                delattr(holder, name)
            else:
                undo.callback(delattr, holder, name)
            if holder is torch.ops.aten:
                _hide_operator(name, undo)
            elif isinstance(holder, type) and name in dir(holder):
                setattr(holder, name, Absent())
        yield


def python_targets():
    """What each row that Python replaces refers to just now, if its module has been imported."""
    found = {}
    for patch in {patch for feature in table.FEATURES for patch in feature.patches}:
        if patch.module in sys.modules and not patch.symbol:
            with contextlib.suppress(AttributeError, probes.PatchError):
                holder, names = probes.find(patch)
                found[patch] = [inspect.getattr_static(holder, name) for name in names]
    return found


def changed_since(before):
    now = python_targets()
    return {
        patch
        for patch, values in before.items()
        if list(map(id, values)) != list(map(id, now[patch]))
    }


def pointers_into(unit):
    """How many words in the data of PyTorch's libraries point into this part of the adapter."""
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [
        (*(int(each, 16) for each in fields[0].split("-")), fields[1], Path(fields[5]).name)
        for fields in maps
        if len(fields) == 6
    ]
    ours = [span for span in spans if span[3].startswith(f"{unit}-2.")]
    low, high, count = ours[0][0], ours[-1][1], 0
    for index, (start, end, rights, name) in enumerate(spans[:-1]):
        # The tables that the loader protects lie just before the data that stays writable.
        is_data = rights.startswith("rw") or spans[index + 1][2].startswith("rw")
        if name.startswith(("libtorch", "libc10")) and is_data and rights[::2] == "r-":
            words = numpy.frombuffer((ctypes.c_char * (end - start)).from_address(start), "u8")
            count += int(((words >= low) & (words < high)).sum())
    return count


def _is_ours(value):
    function = value.fget if type(value) is property else value
    function = function.__func__ if type(function) in (classmethod, staticmethod) else function
    return type(function) is types.FunctionType and function.__code__.co_filename.startswith(
        PACKAGE
    )


def our_functions_in_other_modules():
    """By name, also in those modules' classes."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith("pageweave") or name == __name__ or not hasattr(module, "__dict__"):
            continue
        classes = [
            each
            for each in vars(module).values()
            if issubclass(type(each), type) and vars(each).get("__module__") in (name, None)
        ]
        for holder in (module, *classes):
            for attribute, value in vars(holder).items():
                if _is_ours(value):
                    found[f"{name}.{getattr(holder, '__qualname__', '')}.{attribute}"] = value
    return found
