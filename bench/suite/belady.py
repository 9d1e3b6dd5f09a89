"""The least that any pager could fetch for a job, and what LRU would, from a record of its uses."""

import collections
import heapq
from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from simgpu.numerics import has_wrappers, tensors_in, touches_no_element

# For each operator, its storages' numbers and sizes.
Accesses = list[dict[int, int]]


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.accesses: Accesses = []
        # While one of these lasts, no other storage gets its number.
        self._seen: dict[int, StorageWeakRef] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if has_wrappers(types):
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        if touches_no_element(operator):
            return result
        used = {}
        # A lookup needs only some rows of its table.
        needed = args[1:] if operator is torch.ops.aten.embedding.default else args
        for tensor in tensors_in((needed, kwargs, result)):
            if tensor.is_cuda and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                used[storage._cdata] = storage.nbytes()
                if storage._cdata not in self._seen:
                    self._seen[storage._cdata] = StorageWeakRef(storage)
        self.accesses.append(used)
        return result


def peak_live(accesses: Accesses) -> int:
    """A storage counts from its first use to its last."""
    last = {key: time for time, used in enumerate(accesses) for key in used}
    live: dict[int, int] = {}
    peak = total = 0
    for time, used in enumerate(accesses):
        total += sum(size - live.get(key, 0) for key, size in used.items())
        live.update(used)
        peak = max(peak, total)
        total -= sum(live.pop(key) for key in used if last[key] == time)
    return peak


def lru_fetched(accesses: Accesses, capacity: int) -> list[int]:
    """Bytes for each operator, with a cache that starts empty and evicts whole storages, the least
    recently used first. It evicts none that the operator needs."""
    resident: collections.OrderedDict[int, int] = collections.OrderedDict()
    fetched, total = [], 0
    for used in accesses:
        fetched.append(sum(size for key, size in used.items() if key not in resident))
        total += fetched[-1]
        for key, size in used.items():
            resident[key] = size
            resident.move_to_end(key)
        while total > capacity and len(resident) > len(used):
            total -= resident.popitem(last=False)[1]
    return fetched


def least_fetched(accesses: Accesses, capacity: int) -> list[int]:
    """Bytes for each operator, by Belady's rule: evict what is needed last.

    It may evict part of a storage, which makes the rule optimal for unequal sizes. Data is dropped
    after its last use, and costs nothing at its first.
    """
    upcoming: dict[int, int] = {}
    next_uses = []
    for time in reversed(range(len(accesses))):
        next_uses.append({storage: upcoming.get(storage) for storage in accesses[time]})
        upcoming.update(dict.fromkeys(accesses[time], time))

    resident: dict[int, int] = {}
    farthest: list[tuple[int, int]] = []
    fetched, total = [], 0
    for time, (used, later) in enumerate(zip(accesses, reversed(next_uses), strict=True)):
        fetched.append(sum(max(0, size - resident.get(key, size)) for key, size in used.items()))
        total += sum(size - resident.get(key, 0) for key, size in used.items())
        resident.update(used)
        while total > capacity and farthest and -farthest[0][0] > time:
            victim = farthest[0][1]
            part = min(resident[victim], total - capacity)
            resident[victim] -= part
            total -= part
            if not resident[victim]:
                heapq.heappop(farthest)
        for key, when in later.items():
            if when is None:
                total -= resident.pop(key)
            else:
                heapq.heappush(farthest, (-when, key))
    return fetched
