"""Letting PyTorch's worker threads finish before Python shuts down.

Autograd's thread drops its last task only after backward has returned, and gloo's threads do the
same after a collective. The task may hold Python objects, such as the simulator's dispatch modes.
A thread that asks for the GIL during shutdown aborts the process, on PyTorch's own allocator too.
So on a busy machine a script that had finished would seem to have crashed.
"""

import contextlib
import threading
import time
from pathlib import Path

# A script may leave a daemon thread that never rests.
_PATIENCE_SECONDS = 5
# Running, and waiting for the disk, as /proc names them.
_BUSY_STATES = (b"R", b"D")


def _another_thread_is_busy() -> bool:
    for task in Path("/proc/self/task").iterdir():
        # Other threads may end meanwhile.
        with contextlib.suppress(OSError):
            state = (task / "stat").read_bytes().rpartition(b") ")[2]
            if state.startswith(_BUSY_STATES) and int(task.name) != threading.get_native_id():
                return True
    return False


def wait_for_workers() -> None:
    deadline, quiet_looks = time.monotonic() + _PATIENCE_SECONDS, 0
    # A thread that waits for the GIL also sleeps, so one look is not enough.
    while quiet_looks < 3 and time.monotonic() < deadline:
        time.sleep(0.001)
        quiet_looks = 0 if _another_thread_is_busy() else quiet_looks + 1
