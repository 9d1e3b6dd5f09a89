"""The thread behind verbose's interval and the report."""

import atexit
import functools
import os
import threading
import time
from collections.abc import Callable

import torch

from .. import _adapter, _library
from . import census, failure, timeline

# A census holds Python's lock. After this many seconds of them, they get this share of the time.
_ALLOWANCE, _SHARE = 0.5, 0.02


def _repeat(action: Callable[[], object], interval: Callable[[], float]) -> None:
    stopping = threading.Event()

    def run() -> None:
        began, pause = time.monotonic(), interval()
        while not stopping.wait(pause):
            census.take(with_gradients=False)
            action()
            overdrawn = (time.thread_time() - _ALLOWANCE) / _SHARE - (time.monotonic() - began)
            pause = max(interval(), overdrawn)

    def stop() -> None:
        stopping.set()
        thread.join()

    thread = threading.Thread(target=run, name="pageweave-monitor", daemon=True)
    thread.start()
    atexit.register(stop)


def _start() -> None:
    if path := _library.report_path():
        recording = timeline.Recording(_absolute(path))
        failure.listeners.append(recording.note_failure)
        atexit.register(recording.finish)
        _repeat(recording.sample, lambda: recording.interval)
    if seconds := _library.log_interval():
        _repeat(_library.library().pageweave_log_account, lambda: seconds)


# As of the first call, since the script may change its folder.
_absolute = functools.cache(os.path.abspath)


@functools.cache
def _prepare() -> None:
    name = "pageweave_offload_label_gradients"
    try:
        getattr(_adapter.load("offload", {name: (None,)}), name)()
    except (RuntimeError, OSError) as error:
        _library.say(f"gradients will be shown as temporaries while it trains, because {error}")
    torch.cuda._lazy_call(_start)


def start_with_cuda() -> None:
    """So a launcher, which never uses the GPU, logs and writes nothing."""
    if given := _library.report_path():
        path = _absolute(given)
        folder = os.path.dirname(path)
        if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise ValueError(
                f"pageweave: the report cannot be written to {path}; "
                "name a file in a folder that exists"
            )
    _prepare()
