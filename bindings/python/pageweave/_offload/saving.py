"""The blocks, and the option, in which what autograd saves is offloaded."""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from ctypes import byref, c_void_p, sizeof

import torch

from .. import _adapter, _library
from .._patches import table
from .._patches.applying import Patcher, apply, outcome
from . import addresses, identity, owner
from .plain_copies import Saved, evict_idle
from .watchdog import expect_by_first_step

checkpoints_seen = 0


def _patch(patcher: Patcher) -> None:
    identity.preserve(patcher)
    addresses.watch(patcher)


def is_on() -> bool:
    """Whether saved tensors are offloaded. Where any tensor can be paged, there is no need. It
    loads no library, since the script may yet name one."""
    is_off = _library.is_loaded() and _library.offload_mode() == "off"
    return not is_off and not outcome(table.PAGING) and apply(table.SAVED_TENSORS, _patch)


# As early as possible, since whatever is on the GPU by then has to stay there.
is_on()


def _steps_aside() -> bool:
    return (
        torch.compiler.is_compiling()
        or not torch.cuda.is_initialized()
        or not torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        or torch.cuda.is_current_stream_capturing()
        or _library.offload_mode() == "off"
    )


def _has_saved_tensor_hooks() -> bool:
    """PyTorch refuses to disable them while there are any. Old releases tell no other way."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@contextmanager
def _offloading(pack: "functools.partial[Saved]", first: Iterable[object] = ()) -> Iterator[None]:
    unit = owner.load()
    inputs = [each for each in first if unit and isinstance(each, torch.Tensor)]
    if unit:
        unit.pageweave_offload_begin()
    else:
        evict_idle()
    started = (c_void_p * len(inputs))()
    # A block that was never left ends at exit, when the names of modules may be gone.
    is_finalizing = sys.is_finalizing
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, Saved.unpack)
    hooks.__enter__()
    identity.reasons.append(hooks)
    try:
        for index, each in enumerate(inputs):
            assert unit
            place = byref(started, index * sizeof(c_void_p))
            _adapter.check(unit.pageweave_offload_start(each._cdata, place))
        inputs.clear()
        yield
    finally:
        if not is_finalizing():
            hooks.__exit__()
            identity.reasons.remove(hooks)
            if unit:
                _adapter.check(unit.pageweave_offload_finish(started, len(started)))
            else:
                evict_idle()


@contextmanager
def checkpoint_inputs(inputs: Iterable[object] = ()) -> Iterator[None]:
    """Surrounds one checkpointed call.

    Reentrant checkpoints save only once the layer has run. Naming the inputs starts the copies of
    the last layer's before this one, which then hides them.
    """
    global checkpoints_seen
    if not torch.is_grad_enabled() or _steps_aside():
        yield
        return
    checkpoints_seen += 1
    # A script counts on its hooks, such as save_on_cpu's, to get a checkpoint's inputs.
    offloads = is_on() and not _has_saved_tensor_hooks()
    with _offloading(owner.CHECKPOINT, inputs) if offloads else nullcontext():
        yield


@contextmanager
def offload_activations() -> Iterator[None]:
    """Moves what autograd saves inside the block to the host, and brings it back for backward.

    Nothing is recomputed. Parameters, and whatever else the script still refers to, stay.
    """
    if torch.compiler.is_compiling() or _library.offload_mode() == "off" or not is_on():
        yield
        return
    with _offloading(owner.ACTIVATIONS):
        yield


@functools.cache
def offload_when_needed() -> None:
    """Turns on offload:auto."""
    if is_on() and (unit := owner.load()):
        unit.pageweave_offload_when_needed()
        identity.reasons.append("auto")
        expect_by_first_step(
            unit.pageweave_offload_saves_seen,
            "a training step passed and offload:auto saw no saved tensor, so it could free nothing",
        )
