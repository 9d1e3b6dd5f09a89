"""Code that handles addresses and storages with no operator.

Whoever takes an address is trusted with nothing, and gets one that stays the tensor's. But savers
and loaders take every tensor's, only to find those that share memory. They are given a placeholder,
which is as distinct and costs no fetch.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._imports import after_import
from . import owner
from .launches import launching

# Modules, or single functions, that only compare addresses or test their alignment.
_COMPARE_ONLY = frozenset(
    [
        "accelerate.accelerator",
        "accelerate.big_modeling",
        "accelerate.hooks",
        "accelerate.utils.modeling",
        "huggingface_hub.serialization._torch",
        "peft.tuners.tuners_utils",
        "safetensors.torch",
        "torch._dynamo.utils",
        "torch._inductor.utils",
        "torch._tensor",
        "torch.autograd.graph",
        "torch.distributed.checkpoint._state_dict_stager",
        "torch.nn.modules.rnn",
        "torch.serialization",
        "transformers.modeling_utils",
        "transformers.pytorch_utils",
        "transformers.trainer",
        "unsloth.kernels.utils._fast_lora_weights",
        "unsloth.models._utils",
        "unsloth.models.granite",
        "unsloth.models.llama",
        "unsloth.save",
        "unsloth.tokenizer_utils",
        "unsloth_zoo.patching_utils",
        "unsloth_zoo.tokenizer_utils",
    ]
)


def _caller_only_compares() -> bool:
    frame = sys._getframe(1).f_back
    # A typed storage passes the call on.
    while frame and frame.f_globals.get("__name__") == "torch.storage":
        frame = frame.f_back
    if not frame:
        return False
    module = frame.f_globals.get("__name__")
    return module in _COMPARE_ONLY or f"{module}.{frame.f_code.co_name}" in _COMPARE_ONLY


def _watch_data_ptr(kind: Any, name: str) -> None:
    real = kind.data_ptr

    @functools.wraps(getattr(kind, name))
    def data_ptr(self: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _caller_only_compares():
            return real(self)
        start = owner.native.pageweave_paging_identity(owner.storage_of(self))
        if not start or kind is torch.UntypedStorage:
            return start or real(self)
        return start + self.storage_offset() * self.element_size() if self.numel() else 0

    setattr(kind, name, data_ptr)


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
        owner.check(owner.native.pageweave_paging_yield(torch.cuda.current_device()))
        begin(*args, **kwargs)

    torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign]


def _skip_warm_up() -> None:
    """It allocates the size of the whole model, for the sake of PyTorch's own cache."""
    module: Any = sys.modules["transformers.modeling_utils"]
    if hasattr(module, "caching_allocator_warmup"):
        module.caching_allocator_warmup = lambda *_, **__: None


def watch() -> None:
    for kind in (torch.Tensor, torch.UntypedStorage):
        for name in filter(functools.partial(hasattr, kind), ("const_data_ptr", "data_ptr")):
            _watch_data_ptr(kind, name)
    tensor: Any = torch.Tensor
    tensor.__cuda_array_interface__ = property(_wiring(tensor.__cuda_array_interface__.fget))
    # What compiled code allocates with.
    guards: Any = torch._C._dynamo.guards
    guards._empty_strided_cuda = _creating(guards._empty_strided_cuda)
    _watch_storages()
    _watch_graphs()
    after_import("transformers.modeling_utils", _skip_warm_up)
