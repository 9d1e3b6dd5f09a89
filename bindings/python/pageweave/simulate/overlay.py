"""A private view of the whole file system, in which nothing that is written reaches the real one.

The kernel enforces this, so it holds for native code and for child processes. The view starts
empty, and each real folder appears in it either under an overlay or read-only. So whatever cannot
be set up is missing or read-only, and never exposed.
"""

import contextlib
import ctypes
import heapq
import itertools
import os
import re
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

_NEW_MOUNT_NAMESPACE, _NEW_USER_NAMESPACE = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
# A user namespace may not clear these. mount(2) numbers them as statvfs(3) does.
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
_KERNEL_INTERFACES = (Path("/proc"), Path("/sys"))
_DEVICES, _SHARED_MEMORY = Path("/dev"), Path("/dev/shm")
_LARGEST_COPY = 1 << 20
_MOST_FOLDERS_SEARCHED = 2000
# Where a folder is covered an entry at a time, each entry takes a mount. An overlay takes
# milliseconds, so each folder gets few. Linux allows 100,000 mounts, so all share the second limit.
_MOST_WRITABLE_ENTRIES, _MOST_ENTRIES = 300, 50_000
_EVERY_USER = ["0", "0", str(2**32 - 1)]
_SET_PARENT_DEATH_SIGNAL = 1

_libc = ctypes.CDLL(None, use_errno=True)


class CrowdedError(OSError):
    """The view would need too many mounts."""


def _check(result: int, action: str) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, f"{action}: {os.strerror(number)}")


def _mount(source: Path | str, target: Path, flags: int, kind: str = "", options: str = "") -> None:
    source_name, target_name, kind_name = map(os.fsencode, (source, target, kind))
    result = _libc.mount(
        source_name, target_name, kind_name, ctypes.c_ulong(flags), options.encode()
    )
    _check(result, f"cannot mount {kind or source}")


def _make_read_only(target: Path) -> None:
    locked = os.statvfs(target).f_flag & _LOCKED_FLAGS
    _mount(target, target, _REMOUNT | _BIND | _READ_ONLY | locked)


def _unshare() -> bool:
    """Gives this process its own mounts. Returns whether it is in a user namespace, as it also is
    in a rootless container."""
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_MOUNT_NAMESPACE):
        result = _libc.unshare(_NEW_USER_NAMESPACE | _NEW_MOUNT_NAMESPACE)
        _check(result, "cannot create a mount namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("/", Path("/"), _RECURSIVE | _PRIVATE)
    return Path("/proc/self/uid_map").read_text().split() != _EVERY_USER


def _end_with(parent: int) -> None:
    """If the parent is killed, nobody would stop the command or read its answer."""
    _libc.prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        signal.raise_signal(signal.SIGKILL)


def _named_paths(command: Sequence[str]) -> Iterator[Path]:
    """Whatever may be a path in the command or the environment."""
    words = [*command, *os.environ.values()]
    yield from map(Path, re.findall(r"(?<![^=\s])/[^\s:]+", " ".join(words)))
    yield from (Path(word) for word in words if word.startswith("/"))
    for word in command:
        yield from (Path.cwd() / each for each in (word, word.partition("=")[2]))


def _mount_points() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().split(b"\n")
    escaped = (line.split(b" ")[4] for line in lines if line)
    names = (re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), each) for each in escaped)
    # One that this user cannot reach needs no protection.
    return {Path(os.fsdecode(name)) for name in names if os.path.exists(name)}


def _writable_folders(top: Path) -> Iterator[Path]:
    """Those among other users' folders, such as /data/me, as far as a short search finds them."""
    folders = [] if os.statvfs(top).f_flag & os.ST_RDONLY else [top]
    for folder in itertools.islice(folders, _MOST_FOLDERS_SEARCHED):
        with contextlib.suppress(OSError):
            if os.access(folder, os.W_OK):
                yield folder
            status = folder.stat()
            if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                with os.scandir(folder) as entries:
                    first = itertools.islice(entries, _MOST_FOLDERS_SEARCHED)
                    folders += (Path(each) for each in first if each.is_dir(follow_symlinks=False))


def _last_changed(path: Path) -> float:
    try:
        return path.lstat().st_mtime
    except OSError:
        return 0


@contextlib.contextmanager
def _plain_name(folder: Path) -> Iterator[str]:
    """A name for it with no comma or colon, which the overlay's options would misread."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


class View:
    """Built in the process that is about to become the command."""

    def __init__(self, scratch: Path, command: Sequence[str], parent: int) -> None:
        self._is_unprivileged = _unshare()
        # A new user namespace would cancel this, so it comes second.
        _end_with(parent)
        self._entries_left = _MOST_ENTRIES
        self._mounts = _mount_points()
        self._root, self.layers = scratch / "root", scratch / "layers"
        # For each real folder under an overlay, the name of the layer that gets its changes.
        self.changes: dict[str, str] = {}
        homes = map(os.path.expanduser, ("~", "~/.cache"))
        usual = map(Path, (os.getcwd(), *homes, tempfile.gettempdir(), "/var/tmp"))
        places = {each for path in _named_paths(command) for each in (path, *path.parents[:-1])}
        self._named = {each.resolve() for each in places if os.access(each, os.W_OK)}
        self._usual_folders = {
            each.resolve() for each in (*usual, *self._named) if os.path.isdir(each)
        }
        self._root.mkdir()
        self.layers.mkdir()
        trial = self._new_layer()
        try:
            self._overlay(trial, trial)
        except OSError:
            # NFS and a container's own overlay cannot hold the changes, so RAM does.
            _mount("tmpfs", self.layers, 0, "tmpfs", "mode=700")
            trial = self._new_layer()
            self._overlay(trial, trial)
        self._cover(Path("/"))

    def enter(self, writable: Path) -> None:
        """Only what is written in that folder will be real."""
        folder, writable = Path.cwd(), writable.resolve()
        _mount(writable, self._seen(writable), _BIND)
        os.chroot(self._root)
        os.chdir(folder)

    def _seen(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _new_layer(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.layers))

    def _mounts_under(self, folder: Path) -> set[Path]:
        return {each for each in self._mounts if folder in each.parents}

    def _cover(self, path: Path) -> None:
        """Shows a real file or folder in the view, with all that is mounted under it."""
        seen, inner = self._seen(path), self._mounts_under(path)
        if path in _KERNEL_INTERFACES:
            _mount(path, seen, _BIND | _RECURSIVE)
        elif path == _DEVICES:
            # Devices can be written to on a read-only mount, and files cannot.
            _mount(path, seen, _BIND | _RECURSIVE)
            for each in (path, *inner):
                _make_read_only(self._seen(each))
            if _SHARED_MEMORY.resolve().parent == path:
                self._cover(_SHARED_MEMORY)
        elif self._try_overlay(path):
            for each in inner:
                if inner.isdisjoint(each.parents):
                    self._cover(each)
        elif inner:
            self._cover_each_entry(path)
        else:
            self._show_read_only(path)

    def _show_read_only(self, path: Path) -> None:
        _mount(path, self._seen(path), _BIND)
        _make_read_only(self._seen(path))

    def _try_overlay(self, folder: Path) -> bool:
        """The kernel refuses a file and some file systems. It also refuses an unprivileged user a
        folder that has mounts under it, since the overlay would show what they hide."""
        try:
            self.changes[str(folder)] = self._overlay(folder, self._seen(folder)).name
        except OSError:
            return False
        return True

    def _overlay(self, folder: Path, target: Path) -> Path:
        changes, work = self._new_layer(), self._new_layer()
        # An unprivileged overlay cannot copy a folder of another user's, such as /home, in order to
        # change something in it. So the folders on the way to this user's own are made for it.
        if self._is_unprivileged:
            for place in (*self._usual_folders, *_writable_folders(folder)):
                if place.is_relative_to(folder):
                    (changes / place.relative_to(folder)).mkdir(parents=True, exist_ok=True)
        changes.chmod(folder.stat().st_mode | 0o700)
        with _plain_name(folder) as lower, _plain_name(changes) as upper, _plain_name(work) as own:
            mode = "userxattr" if self._is_unprivileged else "redirect_dir=on"
            options = f"lowerdir={lower},upperdir={upper},workdir={own},{mode}"
            _mount("overlay", target, 0, "overlay", options)
        if os.statvfs(target).f_flag & os.ST_RDONLY:
            raise OSError("the overlay cannot be written to")
        return changes

    def _cover_each_entry(self, folder: Path) -> None:
        """In a crowded folder, only the entries that a script is likely to change are writable."""
        _mount(self._new_layer(), self._seen(folder), _BIND)
        # A folder that cannot be listed may still be on the way to the working folder.
        usual = self._entries_towards(folder, self._usual_folders)
        entries = set(usual)
        with contextlib.suppress(PermissionError):
            entries.update(itertools.islice(folder.iterdir(), _MOST_ENTRIES + 1))
        self._entries_left -= len(entries)
        if self._entries_left < 0:
            raise CrowdedError(
                f"the folders that have a mount under them, such as {folder}, "
                f"hold more than {_MOST_ENTRIES:,} entries"
            )
        writable = usual | self._entries_towards(folder, self._mounts | self._named)
        # Among entries of the same age the name decides, so that each run chooses the same ones.
        writable.update(heapq.nlargest(_MOST_WRITABLE_ENTRIES, sorted(entries), key=_last_changed))
        for entry in entries:
            try:
                self._show_entry(entry, entry in writable)
            except FileNotFoundError:
                self._forget(entry)

    @staticmethod
    def _entries_towards(folder: Path, places: set[Path]) -> set[Path]:
        ways = (each for place in places for each in (place, *place.parents[:-1]))
        return {each for each in ways if folder in each.parents[:1]}

    def _show_entry(self, entry: Path, is_writable: bool) -> None:
        seen = self._seen(entry)
        if os.path.islink(entry):
            seen.symlink_to(entry.readlink())
        elif os.path.isdir(entry):
            seen.mkdir()
            (self._cover if is_writable else self._show_read_only)(entry)
        elif os.path.isfile(entry):
            # A single file can have no overlay. A small one is copied, so that it can be changed.
            is_small = entry.stat().st_size <= _LARGEST_COPY
            if is_writable and is_small and os.access(entry, os.R_OK | os.W_OK):
                shutil.copy2(entry, seen)
            else:
                seen.touch()
                self._show_read_only(entry)

    def _forget(self, entry: Path) -> None:
        """Another process has just deleted it. The kernel refuses this if it is already mounted."""
        seen = self._seen(entry)
        if seen.is_dir():
            seen.rmdir()
        else:
            seen.unlink(missing_ok=True)
