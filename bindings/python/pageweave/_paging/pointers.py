"""PyTorch's own functions that make, share or capture storages with no operator."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._imports import after_import
from . import owner
from .launches import launching


def _wiring(function: Callable[..., Any], when: Callable[..., bool] = lambda *_: True) -> Any:
    @functools.wraps(function)
    def wired(self: Any, *args: Any, **kwargs: Any) -> Any:
        if when(*args):
            owner.check(owner.native.pageweave_paging_wire(owner.storage_of(self)))
        return function(self, *args, **kwargs)

    return wired


def _creating(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def creating(*args: Any, **kwargs: Any) -> Any:
        made = function(*args, **kwargs)
        owner.native.pageweave_paging_created(owner.storage_of(made))
        return made

    return creating


def _watch_storages() -> None:
    storage: Any = torch.UntypedStorage
    storage.__init__ = lambda self, *_, **__: owner.native.pageweave_paging_created(self._cdata)
    storage._share_cuda_ = _wiring(storage._share_cuda_)
    # A slice is another storage on the same bytes.
    storage.__getitem__ = _wiring(storage.__getitem__, lambda index: isinstance(index, slice))
    storage._write_file = launching(storage._write_file, lambda self, *_: [(self, False)])
    storage._set_from_file = launching(storage._set_from_file)
    storage.resize_ = launching(
        _creating(storage.resize_), lambda self, size: [(self, False)] if size else []
    )


def _watch_graphs() -> None:
    begin = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        owner.check(owner.native.pageweave_paging_prepare_for_capture(torch.cuda.current_device()))
        begin(*args, **kwargs)

    torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign]


def _dispatch_custom_operators() -> None:
    """Newer releases call a Python operator without the dispatcher, where it would not be seen, and
    its arguments would escape."""
    overload: Any = torch._ops.OpOverload
    if not hasattr(overload, "_can_enable_pyobj_dispatch"):
        return
    overload._can_enable_pyobj_dispatch = lambda _: False
    defined: Any = sys.modules["torch._library.custom_ops"]
    for operator in list(defined.OPDEFS.values()):
        operator._opoverload._enable_pyobj_dispatch(False)


def _trust_overridden_kernels() -> None:
    """Python that overrides one of PyTorch's operators may fall back on the original kernel, which
    keeps no pointer. Newer releases override `bmm` and others in this way themselves."""
    kernel: Any = getattr(torch._C, "_SafeKernelFunction", None)
    if kernel is None:
        return
    call = kernel.call_boxed
    launch = launching(call)

    def call_boxed(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_builtin = self.op_handle.schema().name.startswith("aten::")
        return (launch if is_builtin else call)(self, *args, **kwargs)

    kernel.call_boxed = call_boxed


def _skip_warm_up() -> None:
    """It allocates the size of the whole model, for the sake of PyTorch's own cache."""
    module: Any = sys.modules["transformers.modeling_utils"]
    if hasattr(module, "caching_allocator_warmup"):
        module.caching_allocator_warmup = lambda *_, **__: None


def watch() -> None:
    tensor: Any = torch.Tensor
    tensor.__cuda_array_interface__ = property(_wiring(tensor.__cuda_array_interface__.fget))
    # What compiled code allocates with.
    guards: Any = torch._C._dynamo.guards
    guards._empty_strided_cuda = _creating(guards._empty_strided_cuda)
    _watch_storages()
    _watch_graphs()
    _dispatch_custom_operators()
    _trust_overridden_kernels()
    after_import("transformers.modeling_utils", _skip_warm_up)
