"""Which modules are lean, and where each thread is: inside one, inside a tile, or elsewhere."""

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

# The attribute that marks a module of a lean model, and its values.
ROLE = "_lean_role"
MODEL, HEAD, PART = "model", "head", "part"
# The attributes of a thread that say where it is.
FLAGS = ("is_in_a_module", "is_lean", "is_in_a_tile", "has_labels")

Answer = TypeVar("Answer")
Answers = dict[Hashable, list[Any]]


def holds_a_head(module: torch.nn.Module) -> bool:
    return any(vars(each).get(ROLE) == HEAD for each in module.modules())


class _Thread(threading.local):
    is_in_a_module = False
    is_in_a_pass = False  # the call of a lean model, or of a module that holds one
    is_lean = False
    is_in_a_tile = False
    has_labels = False

    def __init__(self) -> None:
        # Of the checkpoints whose first pass it is in, and of the one that it is recomputing.
        self.records: dict[int, Answers] = {}
        self.replay: dict[Hashable, Iterator[Any]] = {}
        self.forget_the_pass()

    def forget_the_pass(self) -> None:
        self.has_run_lean_code = False
        self.sources: list[Any] = []  # each a rows.Source, of the logits that it deferred
        self.reasons: dict[str, str] = {}  # for what it left alone
        self.snapshots: Any = WeakIdKeyDictionary()  # of the masks that it was given


thread = _Thread()


def is_lean() -> bool:
    return thread.is_lean and not thread.is_in_a_tile


def as_in_forward(question: Hashable, answer: Answer) -> Answer:
    """This answer, or in a checkpoint's recomputation the one that its forward pass got.

    Every fact that chooses lean's path, and that can change before backward, goes through here."""
    if question in thread.replay:
        answer = next(thread.replay[question], answer)
    for record in list(thread.records.values()):
        record.setdefault(question, []).append(answer)
    return answer


def within(flag: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = getattr(thread, flag)
    setattr(thread, flag, True)
    try:
        return function(*args, **kwargs)
    finally:
        setattr(thread, flag, before)
