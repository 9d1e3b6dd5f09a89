"""PyTorch's own functions that make, share or capture storages with no operator."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._adapter import check
from .._patches.applying import Patcher
from . import native
from .launches import launching


def _wiring(function: Callable[..., Any], when: Callable[..., bool] = lambda *_: True) -> Any:
    @functools.wraps(function)
    def wired(self: Any, *args: Any, **kwargs: Any) -> Any:
        if when(*args):
            check(native.unit.pageweave_paging_wire(native.storage_of(self)))
        return function(self, *args, **kwargs)

    return wired


def _creating(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def creating(*args: Any, **kwargs: Any) -> Any:
        made = function(*args, **kwargs)
        native.unit.pageweave_paging_created(native.storage_of(made))
        return made

    return creating


def _adopting(_initialize: Any) -> Any:
    return lambda self, *_, **__: native.unit.pageweave_paging_created(self._cdata)


def _preparing(begin: Callable[..., None]) -> Any:
    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        check(native.unit.pageweave_paging_prepare_for_capture(torch.cuda.current_device()))
        begin(*args, **kwargs)

    return capture_begin


def watch(patcher: Patcher) -> None:
    patcher.replace("Tensor.__cuda_array_interface__", lambda old: property(_wiring(old.fget)))
    patcher.replace("cuda.CUDAGraph.capture_begin", _preparing)
    changes: dict[str, Callable[[Any], Any]] = {
        "__init__": _adopting,
        "_share_cuda_": _wiring,
        # A slice is another storage on the same bytes.
        "__getitem__": lambda old: _wiring(old, lambda index: isinstance(index, slice)),
        "_write_file": lambda old: launching(old, lambda self, *_: [(self, False)]),
        "_set_from_file": launching,
        "resize_": lambda old: launching(
            _creating(old), lambda self, size: [(self, False)] if size else []
        ),
    }
    for name, change in changes.items():
        patcher.replace(f"UntypedStorage.{name}", change)


def _trusting_builtins(call: Callable[..., Any]) -> Any:
    """Python that overrides one of PyTorch's operators may fall back on the original kernel, which
    keeps no pointer. Newer releases override `bmm` and others in this way themselves."""
    launch = launching(call)

    def call_boxed(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_builtin = self.op_handle.schema().name.startswith("aten::")
        return (launch if is_builtin else call)(self, *args, **kwargs)

    return call_boxed


def watch_past_the_dispatcher(patcher: Patcher) -> None:
    # What compiled code allocates with.
    patcher.replace("_dynamo.guards._empty_strided_cuda", _creating)
    patcher.replace("_SafeKernelFunction.call_boxed", _trusting_builtins)
    # Newer releases call a Python operator without the dispatcher, so its arguments would escape.
    if patcher.has(shortcut := "OpOverload._can_enable_pyobj_dispatch"):
        patcher.replace(shortcut, lambda _: lambda _: False)
        for operator in list(sys.modules["torch._library.custom_ops"].OPDEFS.values()):
            operator._opoverload._enable_pyobj_dispatch(False)
