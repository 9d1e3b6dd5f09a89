"""Allocation traces: building one, and reading pageweave's files and PyTorch's snapshots."""

import contextlib
import gzip
import io
import pickle
import re
import resource
import zlib
from array import array
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

ALLOCATE, FREE, STEP = range(3)
MOST_STREAMS = 32
LARGEST_FILE = 1 << 30
_LARGEST_BLOCK = 1 << 44
_FIELD_SEPARATOR = re.compile(r"\s*[,;\t]\s*")


class TraceError(ValueError):
    """A file that cannot be used as a trace. The message says why."""


class Trace:
    """Operations as the replayer takes them: kind, slot, size and stream."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.operations = array("q")
        self.slots = self.steps = self.live = self.peak_live = self.peak_blocks = 0
        self.largest = (0, "")
        self._blocks: dict[Hashable, tuple[int, int]] = {}
        self._free_slots: list[int] = []
        self._streams: dict[Hashable, int] = {0: 0}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._blocks

    def allocate(self, key: Hashable, size: int, stream: Hashable = 0, where: str = "") -> None:
        if key in self._blocks:
            raise TraceError(f"block {key} is allocated twice")
        if not 0 <= size <= _LARGEST_BLOCK:
            raise TraceError(f"{size} bytes is not the size of a block")
        size = max(size, 1)
        slot = self._free_slots.pop() if self._free_slots else len(self._blocks)
        number = self._streams.setdefault(stream, len(self._streams)) % MOST_STREAMS
        self._blocks[key] = slot, size
        self.operations.extend((ALLOCATE, slot, size, number))
        self.live += size
        self.slots = self.peak_blocks = max(self.slots, len(self._blocks))
        self.peak_live = max(self.peak_live, self.live)
        self.largest = max(self.largest, (size, where))

    def free(self, key: Hashable) -> None:
        if key not in self._blocks:
            raise TraceError(f"block {key} is freed, but was not allocated")
        slot, size = self._blocks.pop(key)
        self._free_slots.append(slot)
        self.operations.extend((FREE, slot, size, 0))
        self.live -= size

    def step(self) -> None:
        self.steps += 1
        self.operations.extend((STEP, 0, 0, 0))

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return zip(*[iter(self.operations)] * 4, strict=True)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            pieces, size = [], 0
            while size <= LARGEST_FILE and (piece := stream.read(1 << 24)):
                pieces.append(piece)
                size += len(piece)
    except EOFError:
        raise TraceError("it is cut off: the compressed data ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"its compressed data is damaged ({error})") from None
    except OSError as error:
        raise TraceError(error.strerror or str(error)) from None
    if size > LARGEST_FILE:
        raise TraceError(f"it is too large: over {LARGEST_FILE >> 20:,} MiB. Record fewer steps")
    return b"".join(pieces)


def _rows(data: bytes) -> Iterator[tuple[int, list[str]]]:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise TraceError("it is neither a pageweave trace nor a PyTorch memory snapshot") from None
    version = re.match(r"# pageweave trace (\d+)", text)
    if version and version[1] != "1":
        raise TraceError(f"it has format {version[1]}, which needs a newer pageweave")
    lines = text.splitlines()
    # pageweave ends every line that it writes.
    unfinished = lines and lines[-1][:1] in ("a", "f") and lines[-1].count(",") < 4
    if version and unfinished and not text.endswith(("\n", "\r")):
        raise TraceError(f"it is cut off in line {len(lines)}; delete that line to use the rest")
    for number, line in enumerate(lines, 1):
        fields = _FIELD_SEPARATOR.split(line.replace('"', "").strip(" \t,;"))
        if fields[0] and fields[0][0] != "#" and fields[0].lower() not in ("op", "operation"):
            yield number, fields


def _read_lines(data: bytes, name: str, device: int | None) -> Trace:
    by_device: dict[int, Trace] = {}
    for number, (kind, *fields) in _rows(data):
        kind = kind.lower()
        if kind == "s":
            for trace in by_device.values():
                trace.step()
            continue
        try:
            if kind not in ("a", "f") or len(fields) not in (3, 4):
                raise ValueError
            key, size, stream, owner = (*map(int, fields), 0)[:4]
        except ValueError:
            cause = "is cut off or damaged" if by_device else "is not a trace or a memory snapshot"
            raise TraceError(
                f"it {cause}: line {number} should be a, f or s, then id, bytes and stream"
            ) from None
        trace = by_device[owner] if owner in by_device else by_device.setdefault(owner, Trace(name))
        try:
            trace.allocate(key, size, stream) if kind == "a" else trace.free(key)
        except TraceError as error:
            raise TraceError(f"line {number}: {error}") from None
    return _choose(by_device, device)


def _choose(by_device: dict[int, Trace], device: int | None) -> Trace:
    used = {ordinal: trace for ordinal, trace in by_device.items() if trace.peak_live}
    if not used:
        raise TraceError("it holds no allocation")
    if device is None:
        return max(used.values(), key=lambda trace: trace.peak_live)
    if device not in used:
        raise TraceError(f"it has nothing for device {device}, only for {sorted(used)}")
    return used[device]


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise TraceError(f"it would run code ({module}.{name}), which a memory snapshot never does")


@contextlib.contextmanager
def _growth_limited(by: int) -> Iterator[None]:
    """A few bytes of pickle can ask for any amount of memory."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + by
    resource.setrlimit(resource.RLIMIT_AS, (limit if soft < 0 else min(soft, limit), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _unpickle(data: bytes) -> Any:
    try:
        with _growth_limited(40 * len(data) + (1 << 28)):
            return _DataOnly(io.BytesIO(data)).load()
    except TraceError:
        raise
    except MemoryError:
        raise TraceError("it is damaged: it asks for far more memory than it could fill") from None
    except Exception as error:
        cut_off = isinstance(error, EOFError) or "truncated" in str(error)
        raise TraceError("it is cut off" if cut_off else f"it is damaged ({error})") from None


def _place(entry: dict[str, Any]) -> str:
    frames = [each for each in entry.get("frames") or [] if str(each["filename"]).endswith(".py")]
    return "{name} ({filename}:{line})".format_map(frames[0]) if frames else ""


def _read_history(entries: list[Any], segments: list[Any], name: str) -> Trace:
    actions = {entry["action"] for entry in entries}
    freeing = "free_completed" if "free_completed" in actions else "free_requested"
    events = [entry for entry in entries if entry["action"] in ("alloc", freeing)]
    trace = Trace(name)

    # What was allocated before the history begins: freed in it, or still there at its end.
    first = {entry["addr"]: entry for entry in reversed(events)}
    for address, entry in first.items():
        if entry["action"] == freeing:
            trace.allocate(address, int(entry["size"]), entry.get("stream", 0))
    for segment in segments if events else []:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated" and address not in first:
                size = int(block.get("requested_size") or block["size"])
                trace.allocate(address, size, segment.get("stream", 0))
            address += block["size"]

    for entry in events:
        if entry["addr"] in trace:
            trace.free(entry["addr"])
        if entry["action"] == "alloc":
            size = int(entry["size"])
            where = _place(entry) if size > trace.largest[0] else ""
            trace.allocate(entry["addr"], size, entry.get("stream", 0), where)
    return trace


def _read_snapshot(data: bytes, name: str, device: int | None) -> Trace:
    snapshot = _unpickle(data)
    if not isinstance(snapshot, dict) or "device_traces" not in snapshot:
        raise TraceError("it is a pickle, but not a memory snapshot with history")
    try:
        by_device = {
            ordinal: _read_history(
                entries,
                [each for each in snapshot.get("segments", []) if each.get("device", 0) == ordinal],
                name,
            )
            for ordinal, entries in enumerate(snapshot["device_traces"])
        }
    except TraceError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise TraceError(f"it is a damaged memory snapshot ({error!r})") from None
    if not any(trace.peak_live for trace in by_device.values()):
        raise TraceError("it has no history; call torch.cuda.memory._record_memory_history() first")
    return _choose(by_device, device)


def read(path: Path, device: int | None = None) -> Trace:
    """Without a device, takes the one that has the most live at its peak."""
    try:
        data = _read_bytes(path)
        if data.startswith(b"PK"):
            raise TraceError("it is a zip archive, as torch.save writes, and not a memory snapshot")
        reader = _read_snapshot if data.startswith(b"\x80") else _read_lines
        return reader(data, path.name, device)
    except TraceError as error:
        raise TraceError(f"{path} cannot be used: {error}") from None
