"""What runs inside the simulated script: it notes the peak, and a failure, and writes them down."""

import atexit
import ctypes
import json
import os
import resource
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import pageweave
import simgpu
from pageweave import _advice, _library
from simgpu.numerics import has_wrappers, tensors_in
from simgpu.small_values import SmallValues, calling_line

from . import saving

_LABELLED, _LISTED = 1 << 20, 8
_LIVE = 1


class _Extent(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("requested", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("state", ctypes.c_int),
        ("small", ctypes.c_int),
    )


class Stop(BaseException):
    """Ends the script early, past its `except Exception`."""


def _kind(shape: Sequence[int]) -> str | None:
    if len(shape) == 4 and shape[2] == shape[3] >= 512 and shape[1] > 1:
        return "attention"
    return "logits" if len(shape) in (2, 3) and shape[-1] >= 32000 and shape[-2] >= 512 else None


class Watch(SmallValues):
    def __init__(self) -> None:
        super().__init__()
        self.report: dict[str, Any] = {"steps": 0, "largest": [], "failure": None, "stopped": None}
        self._labels: dict[int, dict[str, Any]] = {}
        self._listed_at = 0
        self._extents = (_Extent * 4096)()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if has_wrappers(types):
            return NotImplemented
        try:
            result = super().__torch_dispatch__(operator, types, args, kwargs)
        except torch.cuda.OutOfMemoryError as error:
            self.report["failure"] = {"error": str(error), "line": calling_line()}
            self._list_largest(torch.cuda.current_device())
            raise
        for tensor in self.new_tensors(result, tensors_in((args, kwargs))):
            self._label(tensor, operator)
        return result

    def _label(self, tensor: torch.Tensor, operator: Any) -> None:
        storage = tensor.untyped_storage()
        if storage.nbytes() < _LABELLED:
            return
        self._labels[storage.data_ptr()] = {
            "bytes": storage.nbytes(),
            "what": f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}",
            "operator": operator.overloadpacket.__name__,
            "line": calling_line(),
            "kind": _kind(tensor.shape),
        }
        allocated = (
            pageweave.stats()["devices"].get(tensor.device.index, {}).get("allocated_bytes", 0)
        )
        if allocated > 1.002 * self._listed_at and not self.report["failure"]:
            self._listed_at = allocated
            self._list_largest(tensor.device.index)

    def _list_largest(self, device: int) -> None:
        list_extents = _library.library().pageweave_list_extents
        while (count := list_extents(device, self._extents, len(self._extents))) > len(
            self._extents
        ):
            self._extents = (_Extent * (2 * count))()
        live = [each for each in self._extents[:count] if each.state == _LIVE]
        live.sort(key=lambda each: -each.requested)
        self.report["largest"] = [self._describe(each) for each in live[:_LISTED]]

    def _describe(self, extent: _Extent) -> dict[str, Any]:
        label = self._labels.get(extent.address)
        if label and label["bytes"] == extent.requested:
            return label
        return {
            "bytes": extent.requested,
            "what": "a block",
            "operator": "",
            "line": "",
            "kind": None,
        }

    def after_step(self, *_: object) -> None:
        self.report["steps"] += 1
        if self.report["steps"] == int(os.environ["PAGEWEAVE_SIMULATE_STEPS"]):
            raise Stop(f"after {self.report['steps']} optimizer steps")

    def on_exception(self, kind: Any, error: BaseException, trace: Any) -> None:
        if isinstance(error, Stop | saving.WouldOverwrite):
            self.report["stopped"] = str(error)
            self.write()
            sys.stdout.flush()
            os._exit(0)
        frames = traceback.extract_tb(trace)
        own = [each for each in frames if "-packages/" not in each.filename and each.line]
        own = [each for each in own if not each.filename.startswith(str(Path(__file__).parents[1]))]
        last = next(reversed(own or frames), None)
        self.report["ended_by"] = {
            "error": f"{kind.__name__}: {error}",
            "out_of_memory": "out of memory" in str(error),
            "line": last and f"{last.filename}:{last.lineno}: {last.line}",
        }
        sys.__excepthook__(kind, error, trace)

    def write(self) -> None:
        if not torch.cuda.is_initialized() and not simgpu.counter("pinned_peak"):
            return
        stats = pageweave.stats()
        self.report |= {
            "devices": {
                ordinal: {
                    "peak_held": simgpu.counter("held_peak", ordinal),
                    "peak_allocated": stats["devices"].get(ordinal, {}).get("peak_allocated_bytes"),
                }
                for ordinal in range(torch.cuda.device_count())
                if simgpu.counter("held_peak", ordinal)
            },
            "card_bytes": torch.cuda.get_device_properties(0).total_memory,
            "peak_pinned": simgpu.counter("pinned_peak"),
            "peak_pageable": stats["host"]["peak_pageable_bytes"],
            "peak_process": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
            "unknown_reads": [[*key, count] for key, count in self.unknown_reads.items()],
            "junk_files": saving.written,
            "cures": _advice.CURES,
        }
        path = Path(os.environ["PAGEWEAVE_SIMULATE_REPORTS"], f"{os.getpid()}.json")
        path.write_text(json.dumps(self.report))


def start() -> None:
    # A mode imports this on its first operator, which may come in the middle of another import.
    import torch._dynamo  # noqa: F401

    watch = Watch()
    watch.__enter__()
    register_optimizer_step_post_hook(watch.after_step)
    saving.protect_existing_weights()
    sys.excepthook = watch.on_exception
    atexit.register(watch.write)
