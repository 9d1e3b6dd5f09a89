"""Making lean take its paths for long sequences on small models."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from simgpu.numerics import has_wrappers, tensors_in


class Largest(TorchDispatchMode):
    """The most rows of this width that any operator made, and how many came from products."""

    rows = multiplied = 0

    def __init__(self, width):
        super().__init__()
        self._width = width
        self.has_seen_a_square = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if has_wrappers(types):
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        for each in [] if operator.is_view else tensors_in(result):
            if not each.is_meta and each.dim() > 1 and each.shape[-1] == self._width:
                self.rows = max(self.rows, each.numel() // self._width)
                self.has_seen_a_square |= each.shape[-2] == self._width
                self.multiplied += len(each) if operator is torch.ops.aten.mm.default else 0
        return result


@contextlib.contextmanager
def little_room(size=1 << 18, rows_per_chunk=13):
    from pageweave._lean import room

    rows_per_tile = room.rows_per_tile
    changes = {
        "rows_per_tile": lambda *asked: max(11, rows_per_tile(*asked)),
        "_LEAST": 0,
        "_measure": lambda _: size,
        "_rooms": {},
        "rows_per_chunk": lambda *_: rows_per_chunk,
    }
    with mock.patch.multiple(room, **changes):
        yield


@contextlib.contextmanager
def fresh_notices():
    """Gives the lines that are said, as in a new process."""
    from pageweave._lean import notices

    said = []
    with mock.patch.multiple(notices, say=said.append, _said={}, _examined=set()):
        yield said
