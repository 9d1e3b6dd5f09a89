"""The start-up hook, which pageweave.pth imports. It loads no more until torch is imported."""

import os

from . import _setting
from ._imports import after_import, before_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_NAMES = {os.fsencode(name) for name in _setting.VARIABLES}


def _before_torch() -> None:
    setting = _setting.current()
    if setting:
        from . import _activation

        _activation.configure(setting)
    elif reason := _setting.reason_for_staying_off():
        from ._library import say

        say(f"off, because {reason}")


def _watched(putenv: "Callable[[bytes, bytes], None]") -> "Callable[[bytes, bytes], None]":
    """Once torch is loaded, it could read the variable at any moment."""

    def watched(name: bytes, value: bytes) -> None:
        if os.fsencode(name) in _NAMES:
            text = os.fsdecode(value)
            if _setting.is_ours(text) or _setting.current():
                from . import _activation

                value = os.fsencode(_activation.variable_changes(text))
        putenv(name, value)

    return watched


def _after_torch() -> None:
    from . import _plug_in
    from ._patches import applying, table

    setting = _setting.current()
    # Most programs that import torch have nothing to do with us, and should hear nothing.
    applying.apply(table.PLUG_IN, _plug_in.connect_record_stream, is_quiet=not setting)
    if setting:
        from . import _activation

        # Again, now that the version of PyTorch is known.
        _activation.configure(setting)
        _activation.attach()
    applying.apply(table.LATE_SETTING, lambda patcher: patcher.replace("putenv", _watched))


before_import("torch", _before_torch)
after_import("torch", _after_torch)
