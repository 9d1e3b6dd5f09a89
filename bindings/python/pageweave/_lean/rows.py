"""Matrices that exist only as a way to compute any of their rows.

Rows are named by tensors of numbers on the host, so that choosing among them never waits for a GPU.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from . import room


class Source:
    """What rows are in the end computed from."""

    # While it is, arithmetic on the rows is deferred too. Afterwards users expect plain results.
    is_open = True
    is_in_a_loss = False

    def require_unchanged(self) -> None:
        """Raises if its rows would no longer be what they first were."""


@dataclass(frozen=True)
class Rows:
    count: int
    like: torch.Tensor  # with no rows, and the shape, dtype and device of one
    take: Callable[[torch.Tensor], torch.Tensor]  # its result may be a view, and is only read
    sources: tuple[Source, ...]
    widest: int  # bytes of a row, among these and those on the way to them
    steps: int = 1  # operators that one `take` runs

    @property
    def width(self) -> int:
        return self.like.shape[-1]

    def chosen(self, numbers: torch.Tensor) -> "Rows":
        return self.changed(len(numbers), self.like, lambda wanted: self.take(numbers[wanted]))

    def mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Rows":
        return self.changed(self.count, function(self.like), lambda n: function(self.take(n)))

    def changed(
        self, count: int, like: torch.Tensor, take: Callable[[torch.Tensor], torch.Tensor]
    ) -> "Rows":
        widest = max(self.widest, like.shape[1:].numel() * like.element_size())
        return Rows(count, like, take, self.sources, widest, self.steps + 1)

    def compute(self) -> torch.Tensor:
        for source in self.sources:
            source.require_unchanged()
        with as_recorded():
            result = self.like.new_empty(self.count, *self.like.shape[1:])
            size = room.rows_per_chunk(self.widest, self.like.device)
            for start in range(0, self.count, size):
                stop = min(start + size, self.count)
                result[start:stop] = self.take(numbered(start, stop))
        return result


@contextlib.contextmanager
def as_recorded() -> Iterator[None]:
    """The operators were recorded below autograd and autocast, and must not meet them again."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


def numbered(start: int, stop: int) -> torch.Tensor:
    return torch.arange(start, stop, device="cpu")


def pick(matrix: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """A view where it can be, since sending numbers to a GPU waits for it."""
    first = int(numbers[0]) if len(numbers) else 0
    if torch.equal(numbers, numbered(first, first + len(numbers))):
        return matrix[first : first + len(numbers)]
    return matrix[numbers.to(matrix.device)]


def by_blocks(
    numbers: torch.Tensor, size: int, take: Callable[[int, torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """For rows that come in blocks. `take` gets a block's number and positions within it."""
    blocks, counts = torch.unique_consecutive(numbers // size, return_counts=True)
    runs = zip(blocks.tolist(), (numbers % size).split(counts.tolist()), strict=True)
    pieces = [take(*run) for run in runs]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
