"""One line on what lean does for a model, and another only if more is later left alone."""

import sys
from typing import Any

import torch

from .._library import say
from . import room, scope
from .scope import thread

LOSS, ATTENTION, TILES = "chunked loss", "attention without matrices", "tiled MLPs and norms"
# On a model inside another: that one's name, and whether it has a head.
OWNER = "_lean_owner"

_said: dict[str, set[Any]] = {}
_examined: set[tuple[type, bool | None]] = set()


def left_alone(part: str, reason: str) -> None:
    if thread.is_in_a_pass:
        thread.reasons = {part: reason} | thread.reasons
    elif not room.in_backward() and part not in _said:
        _said[part] = set()
        say(f"lean. Not applied: {part} ({reason})")


def _reason_against_attention(model: torch.nn.Module) -> str | None:
    chosen = getattr(getattr(model, "config", None), "_attn_implementation", "sdpa")
    if chosen == "sdpa":
        return None
    if chosen != "eager":
        return f"it is {chosen}"
    homes = (sys.modules.get(type(each).__module__) for each in model.modules())
    if any("eager_attention_forward" in vars(home) for home in homes if home):
        return None
    return "the model has its own, or none"


def describe(model: torch.nn.Module, loss_was_chunked: bool | None) -> None:
    """`loss_was_chunked` is None after a forward pass that computed no loss."""
    if (type(model), loss_was_chunked) in _examined and not thread.reasons:
        return
    _examined.add((type(model), loss_was_chunked))
    name, has_head = vars(model).get(OWNER) or (type(model).__name__, scope.holds_a_head(model))
    reasons = {}
    if not has_head:
        reasons[LOSS] = "it has no language-model head"
    elif loss_was_chunked is False:
        reasons[LOSS] = "it is not shown to be a cross-entropy of the head's output"
    if reason := _reason_against_attention(model):
        reasons[ATTENTION] = reason
    reasons |= thread.reasons
    # A script that named the model, and got all that it asked for, needs no telling.
    is_expected = name in _said or "_is_lean" in vars(model)
    if is_expected and _said.get(name, set()) >= reasons.items():
        return
    _said.setdefault(name, set()).update(reasons.items())
    applied = ", ".join(part for part in (LOSS, ATTENTION, TILES) if part not in reasons)
    left = ", ".join(f"{part} ({reason})" for part, reason in reasons.items())
    say(f"lean on {name}. Applied: {applied or 'nothing'}. Not applied: {left or 'nothing'}")
