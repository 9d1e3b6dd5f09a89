"""Having a checkpoint's recomputation take the path that its forward pass took.

Otherwise it would draw other dropout, and the gradient would be wrong. But by then the room may be
another, hooks may have come or gone, and the model's call is over. So what lean was told in the
forward pass is written down, and it is told the same again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from .._patches.applying import Patcher
from .._patches.checkpoints import reentrant_function, replace_generator
from . import attention
from .scope import FLAGS, Answers, thread


class _Region:
    """One call of a checkpointed function."""

    def __init__(self) -> None:
        self._flags = {name: getattr(thread, name) for name in FLAGS}
        self._answers: Answers = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # After an exception, the garbage collector may end this at any time and on any thread.
        records = thread.records
        records[id(self)] = self._answers
        try:
            yield
        finally:
            del records[id(self)]

    def repeat(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        replay = {question: iter(answers) for question, answers in self._answers.items()}
        with contextlib.ExitStack() as undo:
            for name, value in (self._flags | {"records": {}, "replay": replay}).items():
                undo.callback(setattr, thread, name, getattr(thread, name))
                setattr(thread, name, value)
            if thread.is_lean:
                undo.enter_context(attention.in_place_of_pytorchs())
            return function(*args, **kwargs)


def _recording_generator(generator: Any) -> Any:
    @functools.wraps(generator)
    def recording_generator(function: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        region = _Region()
        with region.recording():
            yield from generator(functools.partial(region.repeat, function), *args, **kwargs)

    return recording_generator


def _recording_forward(forward: Any) -> Any:
    @functools.wraps(forward)
    def recording_forward(ctx: Any, *args: Any) -> Any:
        region = _Region()
        with region.recording():
            outputs = forward(ctx, *args)
        ctx.run_function = functools.partial(region.repeat, ctx.run_function)
        return outputs

    return staticmethod(recording_forward)


def patch(patcher: Patcher) -> None:
    replace_generator(patcher, _recording_generator)
    patcher.replace("CheckpointFunction.forward", _recording_forward, reentrant_function())
