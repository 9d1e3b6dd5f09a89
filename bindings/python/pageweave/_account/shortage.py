"""The library's facts about a request that failed."""

import ctypes
import enum
from ctypes import c_char, c_char_p, c_int, c_size_t

from .._library import check, library
from . import KINDS, Account

# The value of a size option that is `auto`.
AUTO = c_size_t(-1).value


# pageweave_refusal.
class Refusal(enum.IntEnum):
    NOT_REFUSED = 0
    TURNED_OFF = 1
    UNSUPPORTED = 2
    OVER_BUDGET = 3
    OVER_PINNED_LIMIT = 4
    PIN_REFUSED = 5
    THREADS_BUSY = 6
    DISK_FULL = 7


class Shortage(ctypes.Structure):
    """pageweave_shortage. pageweave.h describes the fields."""

    _fields_ = (
        *((name, c_int) for name in ("device", "is_capturing", "offload", "host_was_full")),
        *((name, c_int) for name in ("remapping", "overflow", "host_pages", "knows_own_share")),
        *((name, c_size_t * len(KINDS)) for name in ("gpu", "host")),
        *((name, c_size_t) for name in ("size", "capacity", "limit", "usable", "reserved")),
        *((name, c_size_t) for name in ("allocated", "reserved_elsewhere", "largest_block")),
        *((name, c_size_t) for name in ("slab_size", "replacements", "grown_size", "ram", "ranks")),
        *((name, c_size_t) for name in ("labelled_on_host", "host_limit", "pinned_limit")),
        *((f"{name}_option", c_size_t) for name in ("host_limit", "pinned_limit", "overflow")),
        *((name, c_size_t) for name in ("overflowed", "all_overflowed", "escaped")),
        ("takers", c_char_p * 3),
        ("taken", c_size_t * 3),
        ("other_processes", c_char * 512),
        ("free_on", c_size_t * 64),
        ("disk_refusal", c_int),
        ("disk", c_size_t * len(KINDS)),
        *((name, c_size_t) for name in ("disk_limit", "disk_limit_option")),
        ("disk_folder", c_char_p),
    )

    @classmethod
    def of_this_thread(cls) -> "Shortage":
        facts = cls()
        check(library().pageweave_get_shortage(ctypes.byref(facts), ctypes.sizeof(facts)))
        return facts

    @property
    def on_gpu(self) -> Account:
        return dict(zip(KINDS, self.gpu, strict=True))

    @property
    def on_host(self) -> Account:
        return dict(zip(KINDS, self.host, strict=True))

    @property
    def on_disk(self) -> Account:
        return dict(zip(KINDS, self.disk, strict=True))

    @property
    def used_on_disk(self) -> int:
        return int(self.disk_limit - self.on_disk["free"])

    @property
    def keeps_growing(self) -> bool:
        """Whether one tensor does, to a size that nobody knows."""
        enough = 2 if self.size > self.grown_size else 4
        return bool(self.grown_size > self.limit // 10 and self.replacements >= enough)
