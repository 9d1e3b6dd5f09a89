"""Moving a storage on the CPU from the process's own memory into a file that has no name.

The storage stays what it was to the script. But the kernel can now take its pages back, and so can
the C++ part once they have been copied. Mapping the checkpoint itself would save writing the
file, but then the tensor would change, or kill the process, when the checkpoint is overwritten.
"""

import ctypes
import os
import tempfile

import torch

from .._file_systems import is_on_a_local_disk

_SHARE_LEFT_FREE = 1 / 10
# A quarter of what Linux allows a process by default.
_MOST_MAPPINGS = 16384


class ScratchFiles:
    """Both methods raise OSError with the reason if no file can be had."""

    def __init__(self) -> None:
        # Many systems keep /tmp in RAM.
        folders = [tempfile.gettempdir(), *["/var/tmp"] * ("TMPDIR" not in os.environ)]
        # A file in RAM would save nothing, and a network can lose data that `write` has accepted.
        self._folder = next(filter(is_on_a_local_disk, folders), "")
        if not self._folder:
            raise OSError(f"{folders[0]} is not on a local disk")
        with open("/proc/self/maps", "rb") as mappings:
            self._mappings = sum(1 for _ in mappings)

    def copy_of(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        size, disk = storage.nbytes(), os.statvfs(self._folder)
        if disk.f_bavail - size / disk.f_frsize < _SHARE_LEFT_FREE * disk.f_blocks:
            raise OSError(f"less than a tenth of the disk of {self._folder} would stay free")
        self._mappings += 1
        if self._mappings > _MOST_MAPPINGS:
            raise OSError("the process has too many mappings")
        # A file for each storage, so that each gives its space back as it dies.
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.write((ctypes.c_char * size).from_address(storage.data_ptr()))
            file.flush()
            try:
                whole = torch.UntypedStorage.from_file(
                    f"/proc/self/fd/{file.fileno()}", False, size
                )
            except RuntimeError as error:
                raise OSError(str(error)) from None
        # PyTorch would take the mapping itself for shared memory, but not a slice of it.
        return whole[:size]  # type: ignore[no-any-return]
