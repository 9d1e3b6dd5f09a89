"""Turning pageweave on: options to the library, then the adapter into PyTorch."""

import ctypes
import functools
import os
import re
import sys

from . import _adapter, _backends, _library, _offload, _setting
from ._patches import table
from ._patches.applying import Patcher, apply, insist

# One of PyTorch's defaults. Some of the variable's readers, its own among them, fail on an empty
# one, and Unsloth fills in a missing one.
_NO_CHANGE = "release_lock_on_cudamalloc:False"

_SIGNATURES: _library.Signatures = {
    "pageweave_adapter_install": (ctypes.c_char_p,),
    "pageweave_adapter_set_explainer": (None, ctypes.py_object),
    "pageweave_adapter_address": (ctypes.c_void_p, ctypes.c_void_p),
}

_gave_up = False
_rewriting = False


@functools.cache
def _say_once(message: str) -> None:
    _library.say(message)


def _for_torch(theirs: str) -> str:
    """Before 2.10 PyTorch rejects the memory fraction's key, which the library applies itself."""
    version = getattr(sys.modules.get("torch"), "__version__", None)
    if version is not None and _adapter.minor_of(version) < 10:
        theirs = re.sub(r"(^|,)per_process_memory_fraction:[^,]*", "", theirs).lstrip(",")
    return theirs or _NO_CHANGE


def _apply(setting: str) -> str:
    """Gives the library its options, and returns what PyTorch may see."""
    named = _backends.read(setting)
    path = _library.path_in(setting)
    _library.load(path)
    theirs = _for_torch(_library.configure(setting))
    if named.other:
        _say_once(f"backend:{named.other} is ignored; to use it, take backend:{named.ours} out")
    # A child may start in another folder.
    relative = named.path not in ("", path)
    _setting.remember(_setting.merge(setting, f'backend:"{path}"') if relative else setting, theirs)
    return theirs


def configure(setting: str) -> None:
    global _rewriting
    names = [name for name in _setting.VARIABLES if name in os.environ]
    theirs = _apply(setting)
    _rewriting = True
    try:
        for name in names or _setting.VARIABLES[:1]:
            os.environ[name] = theirs
    finally:
        _rewriting = False


def _turn_off_nccl_registration() -> None:
    """It would outlive the mapping of free pages. Expandable segments turn it off too."""
    for prefix in ("TORCH_", ""):
        name = f"{prefix}NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
        if os.environ.get(name, "0").lower() not in ("0", "n", "no", "f", "false"):
            os.environ[name] = "0"
            _library.say(f"{name} is ignored; to register buffers with NCCL, put them in a MemPool")


def _become_the_allocator(patcher: Patcher) -> None:
    if refusal := _library.declare(patcher.unit, _SIGNATURES).pageweave_adapter_install():
        raise RuntimeError(f"PyTorch refused it: {refusal.decode()}")
    _adapter.installed = patcher.unit


def _install_adapter() -> None:
    import torch

    from ._account import failure

    if torch.cuda.is_initialized():
        raise RuntimeError(
            "it was turned on too late: CUDA is already in use. Set PYTORCH_CUDA_ALLOC_CONF "
            "before the first CUDA tensor is made; in a notebook, restart the kernel first"
        )
    insist(table.ALLOCATOR, _become_the_allocator)
    if not apply(table.PINNED_COPIES):
        _library.configure("pinned_reuse:sync")
    apply(table.PINNED_CACHE)
    apply(table.SHARING)
    _turn_off_nccl_registration()
    failure.answer(_adapter.load("adapter"))
    if _adapter.this_torch().minor > _adapter.NEWEST_MINOR:
        _library.say(
            f"PyTorch {torch.__version__} is newer than 2.{_adapter.NEWEST_MINOR}, the last that "
            "this release knows; the adapter for that one compiles against it, and is in use"
        )


@functools.cache
def _mark_optimizer_steps() -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def mark(*_: object) -> None:
        # A call into the library would break the graph of a compiled step.
        if not torch.compiler.is_compiling():
            _library.library().pageweave_mark_step()

    register_optimizer_step_post_hook(mark)


def _start_offload(mode: str) -> None:
    if mode == "checkpoints":
        from ._offload import checkpoints

        checkpoints.offload_all_checkpoints()
    elif mode == "auto" and _adapter.installed:
        from ._offload import saving

        saving.offload_when_needed()
    elif mode == "all" and _adapter.installed:
        from . import _paging

        _paging.start()


def _start_monitor() -> None:
    from ._account import monitor

    monitor.start_with_cuda()


def _start_lean() -> None:
    from . import _lean

    _lean.apply_to_every_model()


def _start_integrations() -> None:
    mode = _library.offload_mode()
    is_watched = _adapter.installed and (_library.report_path() or _library.log_interval())
    for name, is_wanted, start in (
        ("marking a trace's steps", _library.is_tracing(), _mark_optimizer_steps),
        ("logging and the report", is_watched, _start_monitor),
        ("lean:on", _library.is_lean(), _start_lean),
        (f"offload:{mode}", True, functools.partial(_start_offload, mode)),
    ):
        try:
            if is_wanted:
                start()
        except (ImportError, AttributeError) as error:
            _say_once(f"{name} is off, because this PyTorch lacks what it uses: {error}")
    # Unsloth may have been imported already, and its patches depend on whether paging is on.
    _offload.watch_for_unsloth()


def attach() -> None:
    """Becomes PyTorch's allocator, or says once why not and lets the job run."""
    global _gave_up
    if not _adapter.installed and not _gave_up:
        try:
            _install_adapter()
        except RuntimeError as error:
            _gave_up = True
            _library.say(f"{table.ALLOCATOR.without}, because {error}")
    _start_integrations()


def _pass_on(theirs: str) -> None:
    """PyTorch would read the variable when CUDA starts, had the adapter not made it do so early."""
    import torch

    if _adapter.installed and theirs != _NO_CHANGE and not torch.cuda.is_initialized():
        newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        (newer or torch.cuda.memory._set_allocator_settings)(theirs)


def variable_changes(assigned: str) -> str:
    """The script assigns to a public variable after importing torch. Returns what PyTorch sees."""
    if _rewriting or (_adapter.installed and _setting.is_as_left(assigned)):
        return assigned
    setting = _setting.restored(assigned)
    if _setting.is_ours(setting):
        theirs = _apply(setting)
        attach()
    elif _setting.backend_in(setting):
        if _adapter.installed:
            _library.say("still on: PyTorch's allocator cannot change once torch is imported")
        return setting
    else:
        theirs = _for_torch(_library.configure(setting))
        _setting.amend(setting, theirs)
    _pass_on(theirs)
    return theirs


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return f"'{text}'" if '"' in text else f'"{text}"'


def install(**options: object) -> None:
    """Does what `backend:pageweave` does, with options as keywords: `install(headroom="1G")`.

    Call it before CUDA is first used. Unlike the variable, it raises if it cannot take effect.
    """
    entries = [f"{key}:{_spell(value)}" for key, value in options.items()]
    earlier = _setting.current() or "backend:pageweave"
    torch = sys.modules.get("torch")
    if _adapter.installed or not (torch and torch.cuda.is_initialized()):
        configure(",".join([earlier, *entries]))
    import torch

    if not _adapter.installed:
        try:
            _install_adapter()
        except RuntimeError as error:
            raise RuntimeError(f"pageweave is off, because {error}") from None
    _start_integrations()
