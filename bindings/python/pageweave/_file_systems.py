"""Which kind of file system a folder lies on, by the numbers that statfs(2) gives them."""

import ctypes
import os

# tmpfs and ramfs.
_IN_RAM = (0x01021994, 0x858458F6)
# NFS, SMB, CIFS, 9P, Ceph, Lustre and FUSE.
_REMOTE = (0x6969, 0xFE534D42, 0xFF534D42, 0x01021997, 0x00C36400, 0x0BD00BD0, 0x65735546)
# ext4, XFS, Btrfs, F2FS, ZFS and a container's overlay.
_ON_A_LOCAL_DISK = (0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x794C7630)


def _kind(folder: str) -> int:
    """Zero if the folder cannot be reached."""
    # This is larger than a struct statfs, whose first field is the kind.
    words = (ctypes.c_ulong * 32)()
    ctypes.CDLL(None).statfs(os.fsencode(folder), words)
    return int(words[0])


def is_in_ram(folder: str) -> bool:
    return _kind(folder) in _IN_RAM


def is_remote(folder: str) -> bool:
    return _kind(folder) in _REMOTE


def is_on_a_local_disk(folder: str) -> bool:
    """False for a kind that is not known to be one."""
    return _kind(folder) in _ON_A_LOCAL_DISK
