"""Runs entries of PyTorch's OpInfo database on evicted inputs, and adds their outcomes to a report.

Each line of the report is JSON, and replaces earlier lines of the same name. This process ends at a
hazard, which fails every later call, and some entries crash it. Started again with the same
arguments, it goes on with the next entry.
"""

import argparse
import collections
import contextlib
import ctypes
import gc
import json
import random
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
from samples import LIMIT, PAGED, dtypes_of, enlargements, on_gpu, padded, samples_of, tensors_in
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

import simgpu

ENTRIES = {f"{each.name}.{each.variant_test_name}".rstrip("."): each for each in op_db}


class Extent(ctypes.Structure):
    """As `pageweave_extent` in pageweave.h."""

    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("address", "size", "requested", "stream")),
        *((name, ctypes.c_int) for name in ("state", "small")),
    )


def evict_all():
    """Returns the bytes that are left on the GPU in blocks that are large enough to be paged."""
    if torch.cuda.get_allocator_backend() != "pageweave":
        return 0
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        torch.empty(LIMIT + 1, dtype=torch.uint8, device="cuda")
    list_extents = ctypes.CDLL("libpageweave.so").pageweave_list_extents
    extents = (Extent * list_extents(0, None, ctypes.c_size_t(0)))()
    list_extents(0, extents, ctypes.c_size_t(len(extents)))
    return sum(each.size for each in extents if each.state == 1 and each.requested >= PAGED)


def is_large(tensor):
    return (
        tensor.is_cuda
        and tensor.layout == torch.strided
        and tensor.untyped_storage().nbytes() >= PAGED
    )


def forward(entry, first, args, kwargs):
    evict_all()
    return entry(first, *args, **kwargs)


def backward(entry, first, args, kwargs):
    results = [each for each in tensors_in(entry(first, *args, **kwargs)) if each.requires_grad]
    leaves = [each for each in tensors_in((first, args, kwargs)) if each.requires_grad]
    if not results or not leaves:
        return None
    gradients = [padded(torch.ones(each.shape, dtype=each.dtype)) for each in results]
    evict_all()
    return torch.autograd.grad(results, leaves, gradients, allow_unused=True)


@torch.no_grad()
def in_place(entry, first, args, kwargs):
    if not entry.inplace_variant:
        return None
    evict_all()
    return entry.inplace_variant(first, *args, **kwargs)


@torch.no_grad()
def with_out(entry, first, args, kwargs, resized=False):
    if not entry.supports_out:
        return None

    def like(result):
        shape = [0] if resized else result.shape
        if resized or not result.is_cuda:
            return torch.empty(shape, dtype=result.dtype, device=result.device)
        return padded(torch.empty(shape, dtype=result.dtype))

    out = entry(first, *args, **kwargs)
    out = tree_map_only(torch.Tensor, like, tuple(out) if isinstance(out, tuple) else out)
    evict_all()
    entry(first, *args, **kwargs, out=out)
    return out


def with_empty_out(*arguments):
    return with_out(*arguments, resized=True)


WAYS = (forward, backward, in_place, with_out, with_empty_out)


def count_launches():
    names = ("launches_checked", "launches_unread")
    return collections.Counter({name: simgpu.counter(name) for name in names})


class Outcome:
    def __init__(self, name, report):
        self.name, self.report = name, report
        self.counts, self.launches_before = collections.Counter(), count_launches()
        self.errors, self.unpaged, self.began = {}, set(), time.monotonic()

    def save(self, finished=False):
        """After each call, so that a crash loses only the rest."""
        found = {
            "name": self.name,
            "finished": finished,
            "counts": self.counts + (count_launches() - self.launches_before),
            "seconds": round(time.monotonic() - self.began, 1),
            "errors": self.errors,
            "unpaged": sorted(self.unpaged),
            "hazard": simgpu.hazard(),
        }
        print(json.dumps(found), file=self.report, flush=True)

    def note_error(self, step, error):
        self.errors.setdefault(step, f"{type(error).__name__}: {error}".splitlines()[0][:100])

    def run(self, way, entry, sample):
        try:
            inputs = on_gpu(sample)
            results = tensors_in(way(entry, *inputs))
        except Exception as error:
            self.note_error(way.__name__, error)
            return
        if not results:
            self.counts[way.__name__] += way is forward
            return
        self.counts[way.__name__] += 1
        old = {each.untyped_storage()._cdata for each in filter(is_large, tensors_in(inputs))}
        new = {each.untyped_storage()._cdata for each in filter(is_large, results)} - old
        self.counts["large_results"] += len(new)
        # What stays even without them is not theirs: cuBLAS's workspace, for one.
        held = evict_all()
        del inputs, results
        if held and held > evict_all():
            self.unpaged.add(way.__name__)


def result_sizes(entry, sample):
    first, args, kwargs = on_gpu(sample)
    return [each.nbytes for each in tensors_in(entry(first, *args, **kwargs)) if each.numel()]


def enlarged(entry, sample):
    """A sample like this one in which all results are large, or else one is, or else the first
    input and so its gradient. None if the entry refuses every guess."""

    def first_input(_):
        return tensors_in(sample)[0].nbytes

    for measure in (min, max, first_input):
        with contextlib.suppress(Exception):
            for guess in enlargements(sample, measure(result_sizes(entry, sample))):
                with contextlib.suppress(Exception):
                    sizes = result_sizes(entry, guess)
                    if measure is first_input or measure(sizes) >= PAGED:
                        return guess
    return None


def sweep(entry, outcome):
    for dtype in dtypes_of(entry):
        try:
            samples = samples_of(entry, dtype)
        except Exception as error:
            outcome.note_error("samples", error)
            continue
        for sample in samples:
            for variant in filter(None, (sample, enlarged(entry, sample))):
                for way in WAYS:
                    outcome.run(way, entry, variant)
                    outcome.save()
                    if simgpu.hazard():
                        return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("names", nargs="*", help="entries to run, in place of all")
    parser.add_argument("--sample", type=int, help="run so many, drawn from the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=int, default=120, help="after which an entry has hung")
    options = parser.parse_args()
    names = options.names or list(ENTRIES)
    if options.sample:
        names = random.Random(options.seed).sample(names, options.sample)
    warnings.simplefilter("ignore")
    gc.freeze()
    with options.report.open("a+") as report:
        report.seek(0)
        begun = {json.loads(line)["name"] for line in report}
        for name in (each for each in names if each not in begun):
            signal.alarm(options.seconds)
            outcome = Outcome(name, report)
            outcome.save()
            sweep(ENTRIES[name], outcome)
            outcome.save(finished=True)
            if simgpu.hazard():
                sys.exit(1)
            gc.collect()


if __name__ == "__main__":
    main()
