"""PyTorch's attention, without matrices, repeated heads or a whole mask."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.backends import cuda as backends
from torch.utils.checkpoint import _get_autocast_kwargs

from . import masks, room, scope, seals, tiles
from .deferred import Deferred, notes_on
from .program import is_plain

STOCK: Any = torch._C._nn.scaled_dot_product_attention
# The math kernel holds about three matrices in fp32, and every layer may save its own.
_BYTES_PER_SCORE, _LAYERS = 12, 64
# A block of the mask, and the bias that is made of it.
_BYTES_PER_ENTRY = 3
# The backward pass of a fused kernel holds about this many times its queries.
_COPIES_IN_BACKWARD = 8


def _has_a_kernel(checks: list[Any], *operands: Any, is_grouped: bool = False) -> bool:
    """The operands are those of PyTorch's function, up to `is_causal`."""
    grouped = [is_grouped] if hasattr(backends.SDPAParams, "enable_gqa") else []
    parameters = backends.SDPAParams(*operands, *grouped)
    return any(check(parameters, False) for check in checks)


def _is_fused(query: Any, key: Any, value: Any, dropout: float, is_causal: bool) -> bool:
    """Whether attention over as many query heads as key heads builds no matrix."""
    if not query.is_cuda:
        return not dropout and key.shape[-1] == value.shape[-1] and backends.flash_sdp_enabled()
    checks = [backends.can_use_efficient_attention]
    return _has_a_kernel(checks, query[:, : key.shape[1]], key, value, None, dropout, is_causal)


def _keys_in_reach(mask: torch.Tensor) -> slice:
    """A query with no key at all gets the same result only from all of them, and `argmax` of its
    row is 0."""
    allowed = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    allowed = allowed.view(torch.uint8)
    margins = torch.stack([each.argmax(-1).min() for each in (allowed, allowed.flip(-1))])
    before, after = margins.tolist()
    keys = mask.shape[-1]
    return slice(before, keys - after) if 0 <= before < keys - after <= keys else slice(keys)


def _in_blocks(
    query: Any, key: Any, value: Any, mask: Any, size: int, is_causal: bool, **options: Any
) -> torch.Tensor:
    """By blocks of queries, each with its own rows of the mask and only the keys in its reach."""

    masking = masks.InTiles(mask)

    def block(tile: slice, queries: Any, keys: Any, values: Any, *given: Any) -> Any:
        rows, reach = masking.rows(tile, *given), slice(tile.stop if is_causal else None)
        if is_causal:
            shape = (tile.stop - tile.start, min(tile.stop, keys.shape[2]))
            rows = torch.ones(shape, dtype=torch.bool, device=keys.device).tril_(tile.start)
        elif masking.deferred is not None:
            # Every layer has the same mask, so only the first waits for the GPU.
            known = notes_on(masking.deferred)
            if (tile.start, tile.stop) not in known:
                known[tile.start, tile.stop] = _keys_in_reach(rows)
            reach = known[tile.start, tile.stop]
            rows = rows[..., reach].contiguous()
        keys, values = keys[:, :, reach], values[:, :, reach]
        return STOCK(queries, keys, values, rows, **options).transpose(1, 2)

    conditions, is_random = tiles.Conditions(query.device), options["dropout_p"] > 0
    axes = [2, None, None, *masking.axes]
    plan = tiles.Plan(block, axes, 1, query.shape[2], size, conditions, is_random)
    return tiles.run(plan, query, key, value, *masking.inputs).transpose(1, 2)


def _by_heads(attend: Callable[..., Any], query: Any, key: Any, value: Any, heads: int) -> Any:
    """Each call gets that many key heads, with one of the query heads that share each."""
    shared = query.unflatten(1, (key.shape[1], -1))
    groups = zip(*(each.split(heads, 1) for each in (shared, key, value)), strict=True)
    outputs = [
        head
        for queries, keys, values in groups
        for same_key in zip(
            *(attend(each, keys, values).unbind(1) for each in queries.unbind(2)), strict=True
        )
        for head in same_key
    ]
    # The layout that a fused kernel gives, which the output projection takes without a copy.
    return torch.stack(outputs, 2).transpose(1, 2)


def _is_usual(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, grouped: bool) -> bool:
    if not all(is_plain(each) and each.dim() == 4 for each in (query, key, value)):
        return False
    (batch, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
    if key.shape[:3] != value.shape[:3] or len(key) != batch or not key.numel():
        return False
    if heads % key_heads if grouped else heads != key_heads:
        return False
    return mask is None or (
        (is_plain(mask) or isinstance(mask, Deferred))
        and not (is_causal or mask.requires_grad)
        and mask.dim() == 4
        and mask.shape[1] == 1
        and mask.shape[2:] in ((queries, keys), (1, keys))
    )


@torch.compiler.disable
def _attend(
    query: Any, key: Any, value: Any, mask: Any, is_causal: bool, grouped: bool, **options: Any
) -> Any:
    """None where PyTorch's own call needs no help."""
    (batch, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
    device, scores = query.device, batch * heads * queries * keys
    has_large_mask = isinstance(mask, Deferred) or (
        mask is not None and room.is_exceeded(8 * _BYTES_PER_ENTRY * mask.numel(), device)
    )
    has_large_matrices = room.is_exceeded(_LAYERS * _BYTES_PER_SCORE * scores, device)
    # Also with no gradients, as in the first pass of a reentrant checkpoint, which must match.
    backward = _COPIES_IN_BACKWARD * query.nbytes
    is_tight = room.is_exceeded(8 * backward, device)
    if not (has_large_mask or has_large_matrices or is_tight):
        return None
    if device.type == "cuda" and torch.is_autocast_enabled():
        # Which kernel can run depends on the dtype that it will be given.
        dtype = _get_autocast_kwargs("cuda")[0]["dtype"]
        query, key, value = (
            each if each.dtype == torch.float64 else each.to(dtype) for each in (query, key, value)
        )

    is_fused = _is_fused(query, key, value, options["dropout_p"], is_causal)
    if is_fused and not has_large_mask and not is_tight:
        operands = (query, key, value, mask, options["dropout_p"], is_causal)
        flash = [backends.can_use_flash_attention]
        if heads == key_heads or (
            device.type == "cuda" and _has_a_kernel(flash, *operands, is_grouped=grouped)
        ):
            return None
    at_once = key_heads
    if is_tight:
        at_once = min(key_heads, max(1, room.on(device) // 8 // (backward // heads)))
        at_once = math.ceil(key_heads / math.ceil(key_heads / at_once))
    attend = functools.partial(STOCK, attn_mask=mask, is_causal=is_causal, **options)
    if has_large_mask or not is_fused:
        mask = mask if mask is None else seals.snapshot_of_mask(mask)
        entry = _BYTES_PER_ENTRY + (0 if is_fused else _BYTES_PER_SCORE * at_once)
        size = room.rows_per_tile(batch * keys * entry, device)
        attend = functools.partial(_in_blocks, mask=mask, size=size, is_causal=is_causal, **options)
    if at_once == heads:
        return attend(query, key, value)
    return _by_heads(attend, query, key, value, at_once)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **more: Any,
) -> Any:
    grouped = more.get("enable_gqa", False)
    if torch.compiler.is_compiling() and not isinstance(attn_mask, Deferred):
        # The memory-efficient kernel needs as many key heads as there are query heads.
        if grouped and query.is_cuda and torch.cuda.get_device_capability(query.device)[0] < 8:
            repeats = query.shape[-3] // key.shape[-3]
            key, value = key.repeat_interleave(repeats, -3), value.repeat_interleave(repeats, -3)
        return STOCK(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **more)
    if scope.is_lean() and _is_usual(query, key, value, attn_mask, is_causal, grouped):
        options = {"dropout_p": dropout_p, "scale": scale}
        result = _attend(query, key, value, attn_mask, is_causal, grouped, **options)
        if result is not None:
            return result
    # A subclass such as CausalBias knows the function by its public name.
    has_override = torch.overrides.has_torch_function_unary(attn_mask)
    with _stock_under_its_name() if has_override else contextlib.nullcontext():
        return STOCK(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **more)


@contextlib.contextmanager
def _stock_under_its_name() -> Iterator[None]:
    with _lock:
        before = torch.nn.functional.scaled_dot_product_attention
        torch.nn.functional.scaled_dot_product_attention = STOCK
        try:
            yield
        finally:
            torch.nn.functional.scaled_dot_product_attention = before


_lock, _users = threading.RLock(), 0


def _count_user(change: int) -> None:
    global _users
    with _lock:
        _users += change
        functional: Any = torch.nn.functional
        # One that another library has put there stays.
        if functional.scaled_dot_product_attention in (STOCK, scaled_dot_product_attention):
            functional.scaled_dot_product_attention = (
                scaled_dot_product_attention if _users else STOCK
            )


@contextlib.contextmanager
def in_place_of_pytorchs() -> Iterator[None]:
    """Only while a lean model runs, since TorchScript and others know the function by identity."""
    _count_user(1)
    try:
        yield
    finally:
        _count_user(-1)
