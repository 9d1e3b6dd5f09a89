"""A simulated run's weights are meaningless, so it must never replace or delete real ones."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pageweave._imports import after_import

_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npy", ".npz", ".pkl"}
# Of the first run, whose own files a later one may replace.
_began = float(os.environ["PAGEWEAVE_SIMULATE_BEGAN"])
written: list[str] = []


class WouldOverwrite(BaseException):
    """Ends the script, past its `except Exception`."""


def _check(target: Any, any_name: bool = False) -> bool:
    """Returns whether the target is a file of weights."""
    if not isinstance(target, str | bytes | os.PathLike) or not torch.cuda.is_initialized():
        return False
    path = Path(os.fsdecode(target))
    if not any_name and path.suffix not in _SUFFIXES:
        return False
    if path.is_file() and path.stat().st_ctime < _began:
        raise WouldOverwrite(f"before it could replace or delete {path}")
    return True


def _note(target: Any, any_name: bool = False) -> None:
    if _check(target, any_name) and os.path.abspath(os.fsdecode(target)) not in written:
        written.append(os.path.abspath(os.fsdecode(target)))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)) or event == "os.remove":
        _check(args[0])
    elif event == "os.rename":
        _check(args[1])
    elif event == "shutil.rmtree" and isinstance(args[0], str | os.PathLike):
        for each in Path(args[0]).rglob("*"):
            _check(each)


def _guarded(save: Callable[..., Any], keyword: str) -> Callable[..., Any]:
    """These write from C++ or Rust, which Python's audit events do not see."""

    @functools.wraps(save)
    def guarded_save(*args: Any, **kwargs: Any) -> Any:
        _note(args[1] if len(args) > 1 else kwargs.get(keyword), any_name=True)
        return save(*args, **kwargs)

    return guarded_save


def _guard_safetensors() -> None:
    module: Any = sys.modules["safetensors.torch"]
    module.save_file = _guarded(module.save_file, "filename")


def protect_existing_weights() -> None:
    sys.addaudithook(_audit)
    torch.save = _guarded(torch.save, "f")
    after_import("safetensors.torch", _guard_safetensors)
