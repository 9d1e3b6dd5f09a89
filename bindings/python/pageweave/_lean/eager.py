"""transformers' eager attention, by blocks of queries. It is the model's own function that runs,
so soft caps and sinks are kept."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import modules, notices, proof, room, scope, tiles
from .deferred import Deferred, computed

NAME = "eager_attention_forward"
_BYTES_PER_SCORE = 16

# Whether a forward pass whose layers may yet be recomputed was asked for attention weights.
weights_are_wanted = False


@torch.compiler.disable
def _in_blocks(
    stock: Callable[..., Any], module: Any, inputs: list[Any], mask: Any, options: dict[str, Any]
) -> torch.Tensor | None:
    query, key, _ = inputs
    is_training = module.training

    def attend(queries: Any, keys: Any, values: Any, rows: Any) -> Any:
        if module.training != is_training:
            modules.refuse(f"the mode of a {type(module).__name__}", "call backward")
        arguments = (module, queries, keys, values, rows)
        return scope.within("is_in_a_tile", stock, *arguments, **options)[0]

    def rows_of(tile: slice) -> Any:
        return mask if mask is None or mask.shape[2] == 1 else computed(mask[:, :, tile])

    shapes = [each.shape for each in (*inputs[1:], *module.parameters(recurse=False))]
    count = proof.sample_size([query.shape[:2], *shapes, () if mask is None else mask.shape[3:]])
    if count > query.shape[2]:
        return None
    conditions = tiles.Conditions(query.device)
    with torch.inference_mode(False), conditions.restored(0):
        samples = [each.detach() for each in (query[:, :, :count], *inputs[1:])]
        axes = [2, None, None, None if mask is None or mask.shape[2] == 1 else 2]
        findings = proof.prove(attend, [*samples, rows_of(slice(count))], axes, count)
    if not findings:
        notices.left_alone(notices.ATTENTION, modules.UNPROVEN)
        return None
    plan = tiles.Plan(
        lambda tile, queries, keys, values: attend(queries, keys, values, rows_of(tile)),
        [2, None, None],
        findings.axis,
        query.shape[2],
        room.rows_per_tile(findings.bytes_per_token, key.device),
        conditions,
        findings.is_random,
        findings.trained,
    )
    return tiles.run(plan, *inputs)


def _is_large(query: Any, key: Any, value: Any, mask: Any) -> bool:
    if not all(modules.is_plain(each) and each.dim() == 4 for each in (query, key, value)):
        return False
    is_a_mask = modules.is_plain(mask) or isinstance(mask, Deferred)
    if mask is not None and not (is_a_mask and mask.dim() == 4 and not mask.requires_grad):
        return False
    scores = query.shape[:3].numel() * key.shape[2]
    return room.is_exceeded(4 * _BYTES_PER_SCORE * scores, query.device)


def _lean(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def attend(*args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not scope.is_lean():
            return stock(*args, **options)
        rest = dict(options)
        given = [*args, rest.pop("attention_mask")] if "attention_mask" in rest else list(args)
        if len(given) != 5 or not _is_large(*given[1:]):
            return stock(*args, **options)
        module, *inputs, mask = given
        configured = getattr(getattr(module, "config", None), "output_attentions", False)
        if weights_are_wanted or configured or modules.has_foreign_hooks(module):
            notices.left_alone(notices.ATTENTION, "its weights are asked for")
        elif (output := _in_blocks(stock, module, inputs, mask, rest)) is not None:
            return output, None
        return stock(*args, **options)

    vars(attend)["is_lean"] = True
    return attend


def patch(kind: type) -> None:
    """For a class of module that a lean model has."""
    home = sys.modules.get(kind.__module__)
    stock = vars(home).get(NAME) if home else None
    if stock and not hasattr(stock, "is_lean"):
        setattr(home, NAME, _lean(stock))
