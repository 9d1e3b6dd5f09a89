"""Labelling the tensors that modules, optimizers and KV caches hold.

Holders may be half built, or in use by another thread, so their dictionaries are read directly and
copied in one step. No tensor is kept, not even weakly: `swap_tensors` refuses one that is.
"""

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import _adapter
from . import KINDS, holders

# Where gpt-fast, torchtune, Meta's Llama and Unsloth keep theirs.
_CACHE_NAMES = ("k_cache", "v_cache", "cache_k", "cache_v", "kv_cache", "paged_attention")
_HOLDING_THE_LOCK = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def tensors_in(values: Iterable[Any], depth: int = 4) -> Iterator[torch.Tensor]:
    for each in list(values) if depth else ():
        kind = type(each)
        if issubclass(kind, torch.Tensor):
            yield each
        elif issubclass(kind, dict):
            yield from tensors_in(each.values(), depth - 1)
        elif issubclass(kind, list | tuple):
            yield from tensors_in(each, depth - 1)


def _with_bytes(tensors: Iterable[Any]) -> Iterator[torch.Tensor]:
    """What DTensor and the like wrap, and the scales of bitsandbytes' weights."""
    for each in tensors:
        if type(each) in (torch.nn.Parameter, torch.Tensor):
            yield each
        elif hasattr(each, "__tensor_flatten__"):
            yield from _with_bytes(tensors_in(map(vars(each).get, each.__tensor_flatten__()[0])))
        else:
            yield each
            scales = vars(each).get("quant_state")
            yield from tensors_in(getattr(scales, "__dict__", {}).values())


def parameters(found: holders.Holders) -> list[torch.Tensor]:
    owned = [vars(module).get("_parameters") for module in found.modules]
    groups = [
        each for optimizer in found.optimizers for each in vars(optimizer).get("param_groups", ())
    ]
    tensors = tensors_in([*owned, *(group["params"] for group in groups)])
    return list({id(each): each for each in tensors}.values())


def optimizer_state(found: holders.Holders) -> Iterator[torch.Tensor]:
    return tensors_in(vars(optimizer).get("state") for optimizer in found.optimizers)


def _kv_caches(found: holders.Holders) -> Iterator[torch.Tensor]:
    for cache in found.caches:
        layers = list(vars(cache).get("layers") or ())
        yield from tensors_in(getattr(each, "__dict__", None) for each in (cache, *layers))
    for module in found.modules:
        for places in (vars(module), vars(module).get("_buffers") or {}):
            if not places.keys().isdisjoint(_CACHE_NAMES):
                yield from tensors_in(map(places.get, _CACHE_NAMES))


def take(with_gradients: bool = True) -> holders.Holders:
    """Gradients may be read only while no backward pass runs beside this thread."""
    found, adapter = holders.find(), _adapter.installed
    if not adapter:
        return found
    label = _HOLDING_THE_LOCK(("pageweave_adapter_label", adapter))
    with torch._C.DisableTorchFunction():
        weights, caches = parameters(found), list(_kv_caches(found))
        buffers = tensors_in(vars(module).get("_buffers") for module in found.modules)
        cached = set(map(id, caches))
        # Of two kinds that share a storage, the later wins.
        tensors: dict[str, Iterable[torch.Tensor]] = {
            "kv_cache": caches,
            "optimizer_state": optimizer_state(found),
            "gradients": tensors_in(each.grad for each in weights if each.is_leaf),
            "weights": [*weights, *(each for each in buffers if id(each) not in cached)],
        }
        # The generator has read no gradient yet.
        if not with_gradients:
            del tensors["gradients"]
        for kind, held in tensors.items():
            kept = list(_with_bytes(held))
            handles = (ctypes.c_void_p * len(kept))(*(each._cdata for each in kept))
            label(handles, len(kept), KINDS.index(kind))
    return found
