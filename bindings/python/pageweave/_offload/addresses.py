"""A restored tensor has a new address, so a storage stays on the GPU once code that might keep its
address has taken it. A storage is marked by a weak reference, with which it is never idle.
"""

import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from .._patches import table
from .._patches.applying import Patcher, apply_on_import

# These take addresses to launch a kernel or to compare them. Where they keep one, they keep its
# tensor too. Any other caller is assumed to keep it.
_KEEP_NO_ADDRESS = frozenset(
    [
        "accelerate",
        "bitsandbytes",
        "huggingface_hub",
        "pageweave",
        "peft",
        "safetensors",
        "torch",
        "transformers",
        "triton",
        "unsloth",
        "unsloth_zoo",
    ]
)
# Their functions that return the address, so that it is their caller who counts.
_PASS_IT_ON = frozenset(["_data_ptr", "data_ptr", "get_ptr", "storage_ptr"])

_staying: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_staying_from_before: "list[weakref.ref[torch.UntypedStorage]]" = []


def _keep_in_place(value: Any) -> None:
    with torch._C.DisableTorchFunction():
        if issubclass(type(value), torch.Tensor):
            if not value.is_cuda or not torch._C._has_storage(value):
                return
            value = torch._C.TensorBase.untyped_storage(value)
        _staying.add(value)


def _passes_it_on(frame: FrameType) -> bool:
    """`tree_map` calls whatever function it is given."""
    is_pytree = str(frame.f_globals.get("__name__")).endswith("_pytree")
    return is_pytree or frame.f_code.co_name in _PASS_IT_ON


def _watched(function: Callable[..., Any], by_anyone: bool = False) -> Any:
    @functools.wraps(function)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        frame = None if by_anyone else sys._getframe().f_back
        while frame and _passes_it_on(frame):
            frame = frame.f_back
        package = frame and str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _KEEP_NO_ADDRESS:
            _keep_in_place(self)
        return function(self, *args, **kwargs)

    return watched


def _hide_from_the_compiler(_: Patcher) -> None:
    """It would compile these as functions of their own, and change their frames."""
    for function in (_watched(id), _keep_in_place, _passes_it_on):
        sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)


def _keep_what_exists() -> None:
    """The collector also lists objects that only C++ owns. Autograd's thread may free one at any
    time, and PyTorch then crashes if Python still refers to it. So a single call into C, in which
    no other thread gets Python's lock, marks the storages and makes Python own the tensors."""
    objects: list[Any] = []
    tensors: list[torch.Tensor] = []

    def instances(kind: type) -> Iterator[Any]:
        return itertools.compress(
            objects, map(issubclass, map(type, objects), itertools.repeat(kind))
        )

    base: Any = torch._C.TensorBase
    # One with no uses is being freed already. PyTorch 2.3 does not tell.
    living = filter(getattr(base, "_use_count", id), instances(torch.Tensor))
    steps = itertools.chain(
        map(objects.extend, itertools.starmap(gc.get_objects, [()])),
        map(_staying_from_before.extend, [map(weakref.ref, instances(torch.UntypedStorage))]),
        map(tensors.extend, [living]),
        map(base._fix_weakref, tensors),
        map(list.clear, [objects]),
    )
    list(steps)
    for each in tensors:
        _keep_in_place(each)


def watch(patcher: Patcher) -> None:
    for kind in ("Tensor", "UntypedStorage"):
        patcher.replace(f"{kind}.data_ptr", _watched)
        patcher.replace(f"{kind}.const_data_ptr", _watched)
    # These exist to hand the memory to other code.
    handing_over = functools.partial(_watched, by_anyone=True)
    for name in ("Tensor.__dlpack__", "UntypedStorage._share_cuda_", "UntypedStorage._weak_ref"):
        patcher.replace(name, handing_over)
    patcher.replace("Tensor.__cuda_array_interface__", lambda old: property(handing_over(old.fget)))
    apply_on_import(table.COMPILER, _hide_from_the_compiler)

    # The address of anything that exists already may have been taken.
    if torch.cuda.is_initialized():
        _keep_what_exists()
