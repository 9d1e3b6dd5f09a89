"""Saved-tensor hooks that hand what autograd saves to the keeper."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from . import _keeper, _library
from ._keeper import NOW, WHEN_IDLE, Parcel

# Below this, the calls cost more than the memory is worth.
_SMALLEST = 64 * 1024
# Kernels are chosen by the address modulo this, and a restored storage starts at a multiple.
_ALIGNMENT = 256

checkpoints_seen = 0


def _is_movable(tensor: object) -> bool:
    if type(tensor) is not torch.Tensor or not tensor.is_cuda or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    if not torch._C._has_storage(tensor) or tensor.is_inference():
        return False
    # A graph keeps its leaves alive, and a module its parameters.
    base = tensor if tensor._base is None else tensor._base
    if (base.is_leaf and base.requires_grad) or isinstance(base, torch.nn.Parameter):
        return False
    storage = tensor.untyped_storage()
    return storage.nbytes() >= _SMALLEST and storage.data_ptr() % _ALIGNMENT == 0


def _is_layer_input(tensor: torch.Tensor) -> bool:
    """Not a mask or a slice, which other layers share, and whose copy would free nothing."""
    size = tensor.numel() * tensor.element_size()
    return tensor.requires_grad and 2 * size >= tensor.untyped_storage().nbytes()


class _Saved:
    """Hooks turn off autograd's check for changes in place, so this makes it instead."""

    def __init__(self, tensor: torch.Tensor, parcel: Parcel | None) -> None:
        self._parcel = parcel
        self._version = 0 if tensor.is_inference() else tensor._version
        # An output that held its own node would never be freed.
        self._alias = tensor if tensor.is_leaf and parcel is None else tensor.detach()
        self._shape = tensor.shape if parcel else None
        if parcel:
            parcel.saves += 1
            self._placement = (tensor.storage_offset(), tensor.shape, tensor.stride())
            # It goes on sharing the version counter, but not the storage.
            self._alias.data = tensor.new_empty(0)

    def unpack(self) -> torch.Tensor:
        alias = self._alias
        if not alias.is_inference() and alias._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{alias.type()} {list(self._shape or alias.shape)}] is at "
                f"version {alias._version}; expected version {self._version} instead."
            )
        if self._parcel is None:
            return alias
        restored = alias.new_empty(0).set_(self._parcel.claim(), *self._placement)
        restored.record_stream(torch.cuda.current_stream(alias.device))
        return restored


def _steps_aside() -> bool:
    return (
        torch.compiler.is_compiling()
        or not torch.cuda.is_initialized()
        or not torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        or torch.cuda.is_current_stream_capturing()
        or _library.offload_mode() == "off"
    )


@contextmanager
def _offloading(layer_inputs_now: bool, first: Iterable[object] = ()) -> Iterator[None]:
    devices = set()

    def save(tensor: torch.Tensor) -> Parcel:
        parcel = Parcel.of(tensor)
        devices.add(parcel.device)
        parcel.save(tensor, NOW if layer_inputs_now and _is_layer_input(tensor) else WHEN_IDLE)
        return parcel

    def pack(tensor: torch.Tensor) -> _Saved:
        movable = _is_movable(tensor) and not torch.cuda.is_current_stream_capturing()
        return _Saved(tensor, save(tensor) if movable else None)

    started = [
        save(each)
        for each in first
        if isinstance(each, torch.Tensor) and _is_movable(each) and _is_layer_input(each)
    ]
    # A block that was never left ends at exit, when the names of modules may be gone.
    is_finalizing = sys.is_finalizing
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack)
    hooks.__enter__()
    try:
        yield
    finally:
        if not is_finalizing():
            hooks.__exit__()
            started.clear()
            for device in devices:
                _keeper.flush(device)


@contextmanager
def checkpoint_inputs(inputs: Iterable[object] = ()) -> Iterator[None]:
    """Surrounds one checkpointed call.

    Reentrant checkpoints save only once the layer has run. Naming the inputs starts their copies
    before it, so that the layer hides them.
    """
    global checkpoints_seen
    if not torch.is_grad_enabled() or _steps_aside():
        yield
        return
    checkpoints_seen += 1
    with _offloading(True, inputs):
        yield


@contextmanager
def offload_activations() -> Iterator[None]:
    """Moves what autograd saves inside the block to the host, and brings it back for backward.

    Nothing is recomputed. Parameters, and whatever else the script still refers to, stay.
    """
    if torch.compiler.is_compiling() or _library.offload_mode() == "off":
        yield
        return
    with _offloading(False):
        yield
