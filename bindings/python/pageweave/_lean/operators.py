"""PyTorch's operators on rows, for those that treat each row alone.

A loss and its gradient are made of such operators, so neither ever exists whole. Each rule here
only saves memory: where none applies, the operator runs on real values.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .rows import Rows, numbered, pick

aten = torch.ops.aten
_MOST_STEPS = 256
_NO_REDUCTION, _MEAN = 0, 1


class Operand(NamedTuple):
    """A tensor of this shape, whose last dimension runs along the rows."""

    rows: Rows
    shape: tuple[int, ...]


Arguments = dict[str, Any]
Result = Operand | torch.Tensor | tuple[torch.Tensor, ...] | None

_COPIES = {aten.clone.default, aten._to_copy.default}
_ALONG_A_ROW = {
    aten._log_softmax.default,
    aten._log_softmax_backward_data.default,
    aten._softmax.default,
    aten._softmax_backward_data.default,
}
_REDUCTIONS = {
    aten.all.dim,
    aten.amax.default,
    aten.any.dim,
    aten.argmax.default,
    aten.gather.default,
    aten.logsumexp.default,
    aten.mean.dim,
    aten.sum.dim_IntList,
}


def _names_the_last(dim: Any, rank: int) -> bool:
    return (list(dim) if isinstance(dim, Sequence) else [dim]) in ([-1], [rank - 1])


def _combine(
    function: Callable[..., torch.Tensor], arguments: Arguments, by_row: Arguments
) -> Rows | None:
    """`by_row` are plain tensors with an entry for each row. The rest go to each call whole."""
    deferred = {name: each.rows for name, each in arguments.items() if isinstance(each, Operand)}
    steps = 1 + sum(each.steps for each in deferred.values())
    if steps > _MOST_STEPS:
        return None
    # Copies, since their owners may write to them before the rows are computed.
    by_row = {name: each.clone() for name, each in by_row.items()}
    fixed = {
        name: each.clone() if isinstance(each, torch.Tensor) else each
        for name, each in arguments.items()
        if name not in deferred and name not in by_row
    }

    def take(numbers: torch.Tensor) -> torch.Tensor:
        taken = {
            name: each.take(numbers) if len(numbers) else each.like
            for name, each in deferred.items()
        }
        return function(**fixed, **taken, **{n: pick(each, numbers) for n, each in by_row.items()})

    inputs = list(deferred.values())
    sources = tuple(dict.fromkeys(source for each in inputs for source in each.sources))
    widest = max(each.widest for each in inputs)
    return Rows(inputs[0].count, take(numbered(0, 0)), take, sources, widest, steps)


def _by_name(operator: Any) -> Callable[..., torch.Tensor]:
    """Some parameters, such as `self`, cannot be passed to an operator as keywords."""
    positional = [each.name for each in operator._schema.arguments if not each.kwarg_only]

    def call(**named: Any) -> torch.Tensor:
        leading = [named.pop(name) for name in positional if name in named]
        result: torch.Tensor = operator(*leading, **named)
        return result

    return call


def _row_by_row(operator: Any, arguments: Arguments, shape: tuple[int, ...]) -> Rows | None:
    arguments, by_row = dict(arguments), {}
    if "dim" in arguments:
        if not _names_the_last(arguments["dim"], len(shape)):
            return None
        arguments["dim"] = [-1] if isinstance(arguments["dim"], Sequence) else -1
    elif operator in _REDUCTIONS:
        return None
    for name, each in arguments.items():
        if not isinstance(each, torch.Tensor) or not each.dim():
            continue
        if each.dim() > len(shape):
            return None
        if operator is aten.gather.default:
            if each.shape[:-1] != shape[:-1]:
                return None
            by_row[name] = each.reshape(math.prod(shape[:-1]), each.shape[-1])
        elif each.shape[-1] == 1 or each.stride(-1) == 0:
            if torch.broadcast_shapes(each.shape, shape) != shape:
                return None
            by_row[name] = each[..., :1].expand(*shape[:-1], 1).reshape(-1, 1)
        elif each.numel() == each.shape[-1] == shape[-1]:
            arguments[name] = each.flatten()
        else:
            return None
    return _combine(_by_name(operator), arguments, by_row)


def _is_a_plain_loss(arguments: Arguments) -> bool:
    scores, target = arguments["self"], arguments["target"]
    return (
        [name for name, each in arguments.items() if isinstance(each, Operand)] == ["self"]
        and len(scores.shape) == 2
        and target.shape == scores.shape[:1]
        and arguments["weight"] is None
    )


def _loss(operator: Any, arguments: Arguments) -> Result:
    target, reduction = arguments["target"], arguments["reduction"]
    unreduced = _by_name(operator)

    def each_rows(**named: Any) -> torch.Tensor:
        return unreduced(**named | {"reduction": _NO_REDUCTION})[0]

    rows = _combine(each_rows, arguments, {"target": target})
    if rows is None:
        return None
    losses = rows.compute()
    for source in rows.sources:
        source.is_in_a_loss = True
    if reduction == _NO_REDUCTION:
        return losses, losses.new_zeros(())
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    count = (target != arguments["ignore_index"]).sum()
    return (total / count if reduction == _MEAN else total).to(losses.dtype), count.to(losses.dtype)


def _gradient_of_the_loss(operator: Any, arguments: Arguments) -> Result:
    scores: Operand = arguments["self"]
    names = ["target", "grad_output"] if arguments["reduction"] == _NO_REDUCTION else ["target"]
    like = scores.rows.like
    # The operator reads only the shape of the scores.
    unread = scores.rows.changed(
        scores.rows.count, like, lambda numbers: like.new_empty(len(numbers), like.shape[1])
    )
    rows = _combine(
        _by_name(operator),
        arguments | {"self": Operand(unread, scores.shape)},
        {name: arguments[name] for name in names},
    )
    return Operand(rows, scores.shape) if rows else None


def _gradient_of_a_slice(operator: Any, arguments: Arguments) -> Result:
    gradient, sizes, dim, *rest = arguments.values()
    rows: Rows = gradient.rows
    if _names_the_last(dim, len(sizes)):
        if operator is aten.select_backward.default:
            return None
        widened = rows.mapped(lambda each: operator(each, [len(each), sizes[-1]], 1, *rest))
        return Operand(widened, tuple(sizes))
    ranks = numbered(1, rows.count + 1).view(gradient.shape[:-1])
    origins = operator(ranks, sizes[:-1], dim % len(sizes), *rest).flatten() - 1

    def take(numbers: torch.Tensor) -> torch.Tensor:
        wanted = origins[numbers]
        present = (wanted >= 0).nonzero().flatten()
        if len(present) == len(numbers):
            return rows.take(wanted)
        result = rows.like.new_zeros(len(numbers), rows.width)
        if len(present):
            result[present.to(result.device)] = rows.take(wanted[present])
        return result

    return Operand(rows.changed(len(origins), rows.like, take), tuple(sizes))


def _is_elementwise(operator: Any) -> bool:
    return (
        (torch.Tag.pointwise in operator.tags or operator is aten.masked_fill.Scalar)
        and torch.Tag.nondeterministic_seeded not in operator.tags
        and len(operator._schema.returns) == 1
    )


def apply(operator: Any, arguments: Arguments, may_defer: bool) -> Result:
    """None if the values are needed. Without `may_defer` only copies stay deferred."""
    shapes = {each.shape for each in arguments.values() if isinstance(each, Operand)}
    if len(shapes) != 1 or operator._schema.is_mutable:
        return None
    shape = shapes.pop()
    if operator.name().startswith("aten::new_"):
        return _by_name(operator)(**arguments | {"self": arguments["self"].rows.like})
    if operator in _REDUCTIONS:
        if not isinstance(arguments["self"], Operand):
            return None
        reduced = _row_by_row(operator, arguments, shape)
        return reduced.compute().view(shape[:-1] + reduced.like.shape[1:]) if reduced else None
    if operator is aten.nll_loss_forward.default and _is_a_plain_loss(arguments):
        return _loss(operator, arguments)
    if operator in _COPIES:
        original: Rows = arguments["self"].rows
        keeps_order = (None, torch.contiguous_format, torch.preserve_format)
        if arguments.get("memory_format") not in keeps_order:
            return None
        copy = _row_by_row(operator, arguments, shape)
        if not copy or copy.like.device.type != original.like.device.type:
            return None
        return Operand(original if operator is aten.clone.default else copy, shape)
    if not may_defer:
        return None
    if operator is aten.nll_loss_backward.default and _is_a_plain_loss(arguments):
        return _gradient_of_the_loss(operator, arguments)
    if operator in (aten.slice_backward.default, aten.select_backward.default):
        return _gradient_of_a_slice(operator, arguments)
    if operator in _ALONG_A_ROW or _is_elementwise(operator):
        rows = _row_by_row(operator, arguments, shape)
        return Operand(rows, shape) if rows else None
    return None
