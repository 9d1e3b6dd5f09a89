"""Running a command so that it leaves every file as it was, and leaves no new one.

What a simulated run computes is meaningless, and a real run could resume from it.
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._file_systems import is_in_ram
from . import caches, overlay

_PREFIX = "pageweave-simulate-"
_LONGEST_MESSAGE = 1 << 16
# Among the layers. It can be longer than a socket takes in one message.
_INDEX = "changes.json"


class NoProtectionError(Exception):
    """The system cannot keep a command from changing files. The command was not started."""

    def __init__(self, reason: str, is_crowded: bool) -> None:
        super().__init__(reason)
        self.is_crowded = is_crowded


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
def scratch_folder(needs_a_disk: bool = False) -> Iterator[Path]:
    """For one run. Checkpoints are large and /tmp is often in RAM, so /var/tmp is preferred."""
    is_unfit = needs_a_disk and is_in_ram(tempfile.gettempdir())
    is_default = ("TMPDIR" not in os.environ or is_unfit) and os.access("/var/tmp", os.W_OK)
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


def _stop(child: bytes) -> None:
    """Given its process ID, if it was started. One that is still building the view would go on
    writing in the scratch folder while that is removed."""
    with contextlib.suppress(ChildProcessError):
        if child and not os.waitpid(int(child), os.WNOHANG)[0]:
            os.kill(int(child), signal.SIGKILL)
            os.waitpid(int(child), 0)


def run(command: Sequence[str], scratch: Path, writable: Path, **options: Any) -> int:
    """Returns the exit status. Only downloads, and what is written in `writable`, outlast it."""
    # If the working folder is gone, that is not for lack of protection.
    Path.cwd()
    parent = os.getpid()
    ours, childs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def enter_the_view() -> None:
        childs.send(str(os.getpid()).encode())
        try:
            view = overlay.View(scratch, command, parent)
            # The layers may lie in the child's own mount, which this keeps alive and in reach.
            layers = os.open(view.layers, os.O_PATH)
            (view.layers / _INDEX).write_text(json.dumps(view.changes))
            view.enter(writable)
            socket.send_fds(childs, [b"entered"], [layers])
        except Exception as error:
            # subprocess tells the parent only that this function has raised.
            reason = getattr(error, "strerror", None) or str(error) or repr(error)
            childs.send(json.dumps([reason, isinstance(error, overlay.CrowdedError)]).encode())
            raise

    with ours, contextlib.ExitStack() as stack:
        try:
            with childs:
                process = subprocess.Popen(command, preexec_fn=enter_the_view, **options)
        except subprocess.SubprocessError:
            _, failure = (ours.recv(_LONGEST_MESSAGE) for _ in range(2))
            raise NoProtectionError(*json.loads(failure)) from None
        except (KeyboardInterrupt, SystemExit):
            _stop(ours.recv(_LONGEST_MESSAGE))
            raise
        ours.recv(_LONGEST_MESSAGE)
        _, [layers], _, _ = socket.recv_fds(ours, _LONGEST_MESSAGE, 1)
        stack.callback(os.close, layers)
        written = Path(f"/proc/self/fd/{layers}")
        index = json.loads((written / _INDEX).read_text())
        status = wait(process)
        for folder, layer in index.items():
            caches.keep(Path(folder), written / layer)
        return status
