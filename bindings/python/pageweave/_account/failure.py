"""What the library asks of Python when memory runs out. It is called from inside an operator."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._imports import after_import
from .._library import check, library
from . import job

# In the order of pageweave_cause.
_TRAINER_CURES = (
    b"Trainer does this when it concatenates the logits of an evaluation on the card; set "
    b"eval_accumulation_steps=1.",
    b"In Trainer, that is per_device_train_batch_size or per_device_eval_batch_size.",
)

listeners: list[Callable[[str], None]] = []
# Keeps the texts of each thread's last description.
_last = threading.local()
# And every callback that the adapter has been given.
_callbacks: list[Any] = []


def _survey(_device: int, size: int, answer: int) -> None:
    _last.job = job.describe(size)
    ctypes.memmove(answer, ctypes.addressof(_last.job), ctypes.sizeof(_last.job))


def _report(error: bytes) -> None:
    for listener in listeners:
        listener(error.decode(errors="replace"))


def _hand_over(adapter: ctypes.CDLL) -> None:
    """The operator may belong to a function that torch.compile is watching."""
    uncompiled = getattr(sys.modules.get("torch._dynamo"), "disable", lambda function: function)
    survey = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)(
        uncompiled(_survey)
    )
    report = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(uncompiled(_report))
    _callbacks.extend((survey, report))
    adapter.pageweave_adapter_set_survey(survey)
    adapter.pageweave_adapter_set_report(report)


def _offer_cures() -> None:
    for cause, text in enumerate(_TRAINER_CURES):
        check(library().pageweave_set_cure(cause, text))


def answer(adapter: ctypes.CDLL) -> None:
    _hand_over(adapter)
    after_import("torch._dynamo", functools.partial(_hand_over, adapter))
    after_import("transformers.trainer", _offer_cures)
