"""`pageweave.lean` and `lean:on`: models whose memory grows slowly with the length of the input."""

import functools
import sys
from typing import Any, TypeVar

import torch

from . import calls

Model = TypeVar("Model", bound=torch.nn.Module)


def lean(model: Model) -> Model:
    """Changes the model in place, before or after PEFT wraps it. Results change by rounding."""
    if not isinstance(model, torch.nn.Module):
        raise ValueError(
            f"pageweave.lean cannot be used on {type(model).__name__}: it is no module"
        )
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for each in [each for each in model.modules() if isinstance(each, kind)] or [model]:
        vars(each)["_is_lean"] = True
    calls.intercept()
    calls.mark(model)
    return model


@functools.cache
def apply_to_every_model() -> None:
    kind = sys.modules["transformers.modeling_utils"].PreTrainedModel
    calls.lean_classes = (kind,)
    calls.intercept()
    stock = kind.post_init

    @functools.wraps(stock)
    def post_init(self: Any, *args: Any, **kwargs: Any) -> None:
        """For a script that calls `forward` itself, so that the model's own call is never seen."""
        stock(self, *args, **kwargs)
        calls.mark(self)

    kind.post_init = post_init
