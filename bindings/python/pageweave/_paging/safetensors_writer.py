"""safetensors' `save_file` a piece at a time. Left alone, it copies every tensor to the CPU first.

The library still checks the tensors, and writes a file in which each has no elements. That settles
their order, the metadata and the file's permissions. The sizes and the data are filled in here.

`save_file` itself stays, since other modules may have imported it already. The two functions that
it calls are replaced.
"""

import contextlib
import functools
import json
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import torch

from .._patches.applying import Patcher
from .giving_back import Transfer

_MODULE = "safetensors.torch"
_PIECE = 8 << 20
_METADATA = "__metadata__"
# The header follows its length, which has this many bytes. Spaces pad it to a multiple of them.
_WORD = 8


class _Postponed(NamedTuple):
    tensors: dict[str, torch.Tensor]
    stand_ins: Any


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _size_on_gpus(tensors: dict[str, Any]) -> int:
    return sum(
        _size(each) for each in tensors.values() if isinstance(each, torch.Tensor) and each.is_cuda
    )


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """It keeps the dimensions, because the header counts those of packed types differently."""
    shape = (0, *tensor.shape) if tensor.dim() else ()
    return torch.empty(shape, dtype=tensor.dtype, device="cpu")


def _postponing(flatten: Callable[..., Any]) -> Callable[..., Any]:
    library = sys.modules[_MODULE]

    @functools.wraps(flatten)
    def postpone(tensors: Any, keep_alive_buffer: list[Any]) -> Any:
        caller = sys._getframe(1)
        if (
            (caller.f_globals.get("__name__"), caller.f_code.co_name) != (_MODULE, "save_file")
            or not isinstance(tensors, dict)
            or _METADATA in tensors
            or _size_on_gpus(tensors) <= _PIECE
        ):
            return flatten(tensors, keep_alive_buffer)
        library._evaluate_tensors_for_save(tensors)
        # The library refuses a tensor that is not contiguous when it comes to it.
        stand_ins = {
            name: _stand_in(each) if each.is_contiguous() else each
            for name, each in tensors.items()
        }
        return _Postponed(dict(tensors), flatten(stand_ins, keep_alive_buffer))

    return postpone


def _pieces(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    # A subclass may change its data on the way to the CPU.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return [tensor]
    return tensor.detach().view(-1).split(_PIECE // tensor.element_size())  # type: ignore[no-any-return]


def _fill_in(file: BinaryIO, tensors: dict[str, torch.Tensor], transfer: Transfer) -> None:
    header = json.loads(file.read(int.from_bytes(file.read(_WORD), "little")))
    names, offset = [name for name in header if name != _METADATA], 0
    for name in names:
        end = offset + _size(tensors[name])
        header[name].update(shape=header[name]["shape"][1:], data_offsets=[offset, end])
        offset = end
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    file.seek(0)
    file.write(len(text).to_bytes(_WORD, "little") + text)
    for name in names:
        start = file.tell()
        for piece in _pieces(tensors[name]):
            data, owner = sys.modules[_MODULE]._to_ndarray(piece)
            file.write(data)
            del data, owner
            transfer.count(_size(piece))
        if file.tell() - start != _size(tensors[name]):
            raise ValueError(f"`{name}` has another size on the CPU than its shape gives")
    file.truncate()


@contextlib.contextmanager
def _open_to_change(path: str) -> Iterator[BinaryIO]:
    """A umask may have made the new file read-only even to its owner."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    needed = stat.S_IRUSR | stat.S_IWUSR
    is_locked = mode & needed != needed
    # Some file systems refuse every chmod, so it is called only where it is needed.
    if is_locked:
        os.chmod(path, mode | needed)
    with open(path, "r+b") as file:
        if is_locked:
            os.chmod(path, mode)
        yield file


def _streaming(serialize_file: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(serialize_file)
    def stream(tensor_dict: Any, filename: Any, metadata: Any = None) -> None:
        if not isinstance(tensor_dict, _Postponed):
            return serialize_file(tensor_dict, filename, metadata=metadata)
        # As in the library, a file that is there already is replaced only by a complete one.
        temporary = os.path.join(os.path.dirname(filename), f".tmp{os.urandom(8).hex()}")
        transfer = Transfer()
        try:
            serialize_file(tensor_dict.stand_ins, temporary, metadata=metadata)
            with _open_to_change(temporary) as file:
                _fill_in(file, tensor_dict.tensors, transfer)
            os.replace(temporary, filename)
        except OSError as error:
            raise sys.modules["safetensors"].SafetensorError(
                f"Error while serializing: I/O error: {error.strerror} (os error {error.errno})"
            ) from None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        return transfer.finish()

    return stream


def write_in_pieces(patcher: Patcher) -> None:
    patcher.replace("_flatten_as_ptr", _postponing)
    patcher.replace("serialize_file", _streaming)
