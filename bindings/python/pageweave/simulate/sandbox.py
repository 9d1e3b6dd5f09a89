"""Running a command so that it leaves every file as it was, and leaves no new one.

What a simulated run computes is meaningless, and a real run could resume from it.
"""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import caches, overlay

_PREFIX = "pageweave-simulate-"
_LONGEST_MESSAGE = 1 << 20


class NoProtectionError(Exception):
    """The system cannot keep a command from changing files. The command was not started."""


def _remove(folder: Path) -> None:
    """The overlay, and perhaps the script, leave folders that their owner may not enter."""
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            with contextlib.suppress(OSError):
                if not child.is_symlink():
                    child.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises if the folder is in use. The lock ends with this process, however that ends."""
    with (folder / "lock").open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """For one run. Checkpoints are large and /tmp is often in RAM, so /var/tmp is preferred."""
    is_default = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    parent = Path("/var/tmp" if is_default else tempfile.gettempdir()).resolve()
    # A run that was killed could not remove its own.
    for old in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(old):
            if (
                (old / "in use").exists()
                and not old.is_symlink()
                and old.stat().st_uid == os.getuid()
            ):
                _remove(old)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        (folder / "lock").touch()
        with _locked(folder):
            (folder / "in use").touch()
            yield folder
    finally:
        _remove(folder)


def wait(process: "subprocess.Popen[bytes]") -> int:
    """The command's exit status. If this process is interrupted, the command ends too."""
    try:
        return process.wait()
    finally:
        process.kill()
        process.wait()


def run(command: Sequence[str], scratch: Path, writable: Path, **options: Any) -> int:
    """Returns the exit status. Only downloads, and what is written in `writable`, outlast it."""
    # If the working folder is gone, that is not for lack of protection.
    Path.cwd()
    ours, childs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def enter_the_view() -> None:
        try:
            view = overlay.View(scratch, command)
            # The layers may lie in the child's own mount, which this keeps alive and in reach.
            layers = os.open(view.layers, os.O_PATH)
            view.enter(writable)
        except OSError as error:
            childs.send(os.fsencode(error.strerror or str(error)))
            raise
        socket.send_fds(childs, [json.dumps(view.changes).encode()], [layers])

    with ours, contextlib.ExitStack() as stack:
        try:
            with childs:
                process = subprocess.Popen(command, preexec_fn=enter_the_view, **options)
        except subprocess.SubprocessError:
            raise NoProtectionError(os.fsdecode(ours.recv(_LONGEST_MESSAGE))) from None
        message, [layers], _, _ = socket.recv_fds(ours, _LONGEST_MESSAGE, 1)
        stack.callback(os.close, layers)
        status = wait(process)
        for folder, layer in json.loads(message).items():
            caches.keep(Path(folder), Path(f"/proc/self/fd/{layers}", layer))
        return status
