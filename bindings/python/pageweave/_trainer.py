"""The account and the counters, for whatever transformers' Trainer reports to."""

import sys
import traceback
from typing import Any

import transformers
from transformers.trainer_callback import CallbackHandler, PrinterCallback, ProgressCallback

from ._account import KINDS
from ._account.snapshot import stats

_PREFIX, _GIB = "pageweave/", 2**30


def _figures() -> dict[str, float]:
    now = stats()
    places = {f"gpu{ordinal}": each for ordinal, each in now["account"]["devices"].items()}
    places |= {name: each for name, each in now["account"].items() if name != "devices"}
    found = {
        f"{place}_{kind}_gib": account[kind] / _GIB
        for place, account in places.items()
        for kind in KINDS
    }
    for ordinal, device in now["devices"].items():
        found[f"gpu{ordinal}_peak_allocated_gib"] = device["peak_allocated_bytes"] / _GIB
    offload = now["offload"]
    if "disk" in places:
        found["to_disk_gib"] = offload["bytes_to_disk"] / _GIB
        found["from_disk_gib"] = offload["bytes_from_disk"] / _GIB
    return found | {
        "to_host_gib": offload["bytes_to_host"] / _GIB,
        "to_gpu_gib": offload["bytes_to_device"] / _GIB,
        "late_fetches": offload["late_fetches"],
        "stalled_seconds": offload["stalled_seconds"],
    }


class _KeepOffTheConsole(transformers.TrainerCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        for name in [name for name in logs if name.startswith(_PREFIX)]:
            del logs[name]


class TrainerCallback(transformers.TrainerCallback):
    """Adds pageweave's figures to each of Trainer's logs. docs/memory.md lists them."""

    def _go_first(self, *_: Any, **__: Any) -> None:
        """Trainer calls its reporters before the script's callbacks, and passes no way to them."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        callers = (
            each.f_locals.get("self") for each in frames if each.f_code.co_name == "call_event"
        )
        handler = next((each for each in callers if isinstance(each, CallbackHandler)), None)
        if handler is None or handler.callbacks[0] is self:
            return
        rest = [
            each
            for each in handler.callbacks
            if each is not self and not isinstance(each, _KeepOffTheConsole)
        ]
        printers = [each for each in rest if type(each) in (PrinterCallback, ProgressCallback)]
        others = [each for each in rest if each not in printers]
        # A new list, since the handler is going through the old one.
        handler.callbacks = [self, *others, _KeepOffTheConsole(), *printers]

    on_init_end = on_train_begin = on_prediction_step = _go_first

    def on_log(self, _args: Any, state: Any, *_: Any, logs: dict[str, float], **__: Any) -> None:
        figures = {f"{_PREFIX}{name}": value for name, value in _figures().items()}
        logs.update(figures)
        for entry in state.log_history[-1:]:
            entry.update(figures)
