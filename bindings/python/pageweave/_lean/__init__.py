"""`pageweave.lean` and `lean:on`: models whose memory grows slowly with the length of the input."""

import functools
import sys
from typing import TypeVar

import torch

from .._patches import table
from .._patches.applying import Patcher, apply, apply_on_import

Model = TypeVar("Model", bound=torch.nn.Module)


def _intercept(patcher: Patcher) -> None:
    # Not at the top, since it imports private names that a release of PyTorch may lack.
    from . import calls

    calls.intercept(patcher)


def lean(model: Model) -> Model:
    """Changes the model in place, before or after PEFT wraps it. Results change by rounding."""
    if not isinstance(model, torch.nn.Module):
        raise ValueError(
            f"pageweave.lean cannot be used on {type(model).__name__}: it is no module"
        )
    if not apply(table.LEAN, _intercept):
        return model
    from . import calls

    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for each in [each for each in model.modules() if isinstance(each, kind)] or [model]:
        vars(each)["_is_lean"] = True
    calls.mark(model)
    return model


def _patch_models(patcher: Patcher) -> None:
    if not apply(table.LEAN, _intercept):
        return
    from . import calls

    patcher.replace("PreTrainedModel.post_init", calls.marking)
    calls.lean_classes = (sys.modules["transformers.modeling_utils"].PreTrainedModel,)


@functools.cache
def apply_to_every_model() -> None:
    apply_on_import(table.EVERY_MODEL, _patch_models)
