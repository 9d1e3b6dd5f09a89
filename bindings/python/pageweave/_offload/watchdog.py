"""Noticing that a hook which should be at work is not."""

from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._library import say


def expect_by_first_step(count: Callable[[], int], warning: str) -> None:
    """Gives the warning once if `count` has not risen by the next optimizer step."""
    before, due = count(), True

    def after_step(*_: object) -> None:
        nonlocal due
        if due and not torch.compiler.is_compiling():
            due = False
            if count() == before and torch.cuda.is_initialized():
                say(warning)

    register_optimizer_step_post_hook(after_step)
