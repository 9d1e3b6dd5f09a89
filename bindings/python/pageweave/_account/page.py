"""Draws the report, in a process of its own, from a recording on standard input."""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _pages
from . import KINDS, amount, name_of

_GIB = 2**30
_COLOURS = {
    "weights": "#0b6bcb",
    "gradients": "#e09f3e",
    "optimizer_state": "#8e6bbf",
    "activations": "#2a9d8f",
    "kv_cache": "#d1495b",
    "temporaries": "#8fc7e8",
    "cache": "#d5dbe3",
    "runtime": "#9aa4b1",
    "other_processes": "#5b6573",
}
Sample = dict[str, Any]


def _account(sample: Sample, place: str) -> dict[str, int]:
    return sample["devices"].get(place) or sample.get(place) or dict.fromkeys(KINDS, 0)


def _memory(record: dict[str, Any], place: str) -> str:
    is_gpu = place in record["devices"]
    figure, axes = _pages.new_axes(3.2 if is_gpu else 2.4)
    accounts = [_account(each, place) for each in record["samples"]]
    # On the host they would dwarf the job.
    left_out = {"other_processes"} if place == "host" else set()
    shown = [
        kind for kind in _COLOURS if kind not in left_out and any(each[kind] for each in accounts)
    ]
    axes.stackplot(
        [each["seconds"] for each in record["samples"]],
        [[each[kind] / _GIB for each in accounts] for kind in shown],
        labels=list(map(name_of, shown)),
        colors=[_COLOURS[kind] for kind in shown],
    )
    for number, failure in enumerate(record["failures"]):
        axes.axvline(
            failure["sample"]["seconds"],
            color="#1c2430",
            ls="--",
            lw=1,
            label=None if number else "out of memory",
        )
    capacity = sum(accounts[-1].values()) / _GIB if is_gpu else None
    axes.set(xlabel="seconds", ylabel="GiB", xlim=(0, None), ylim=(0, capacity))
    return _pages.svg(figure, reverse_legend=True)


def _rates(samples: list[Sample], unit: str, series: dict[str, tuple[str, float]]) -> str:
    figure, axes = _pages.new_axes(2)
    for (counter, (label, scale)), colour in zip(series.items(), _COLOURS.values(), strict=False):
        rates = [
            scale * (after[counter] - before[counter]) / (after["seconds"] - before["seconds"])
            for before, after in itertools.pairwise(samples)
        ]
        axes.stairs(rates, [each["seconds"] for each in samples], label=label, color=colour, lw=1.2)
    axes.set(xlabel="seconds", ylabel=unit, xlim=(0, None), ylim=(0, None))
    return _pages.svg(figure)


def _offload(samples: list[Sample]) -> Iterator[str]:
    last = samples[-1]
    if not last["bytes_to_host"]:
        yield _pages.heading(
            "Link traffic and stalls", "Nothing was offloaded, so nothing stalled."
        )
        return
    samples = [dict.fromkeys(last, 0), *samples]
    yield _pages.heading(
        "Link traffic",
        f"Offload moved {amount(last['bytes_to_host'])} to the host and "
        f"{amount(last['bytes_to_device'])} back. A copy counts from when it is queued.",
    )
    yield _rates(
        samples,
        "GiB/s",
        {"bytes_to_host": ("to the host", 1 / _GIB), "bytes_to_device": ("to the GPU", 1 / _GIB)},
    )
    yield _pages.heading(
        "Stalls",
        f"The script waited {last['stalled_seconds']:.2f} s for the copying threads. The GPU had "
        f"to wait for {last['late_fetches']:,} tensors that were not fetched ahead.",
    )
    yield _rates(samples, "% of the time", {"stalled_seconds": ("script waits", 100)})
    yield _rates(samples, "a second", {"late_fetches": ("late fetches", 1)})


def _disk(record: dict[str, Any]) -> Iterator[str]:
    samples = record["samples"]
    last = samples[-1]
    yield _pages.heading(
        "Disk",
        f"Offload wrote {amount(last['bytes_to_disk'])} to the disk and read "
        f"{amount(last['bytes_from_disk'])}. disk_limit is {amount(sum(last['disk'].values()))}.",
    )
    if any(sum(each["disk"].values()) > each["disk"]["free"] for each in samples if "disk" in each):
        yield _memory(record, "disk")
    if last["bytes_to_disk"]:
        yield _rates(
            [dict.fromkeys(last, 0), *samples],
            "GiB/s",
            {"bytes_to_disk": ("written", 1 / _GIB), "bytes_from_disk": ("read", 1 / _GIB)},
        )


def _parts(record: dict[str, Any]) -> Iterator[str]:
    failures, samples = record["failures"], record["samples"]
    places = {ordinal: f"GPU {ordinal}" for ordinal in record["devices"]} | {"host": "Host"}
    if "disk" in samples[-1]:
        places["disk"] = "Disk"
    if failures:
        count = sum(each["failures"] for each in record["devices"].values())
        earlier = f" {count:,} requests failed in all." if count > 1 else ""
        yield _pages.heading(
            "Out of memory", f"After {failures[-1]['sample']['seconds']:.1f} s.{earlier}"
        )
        yield _pages.verbatim(failures[-1]["error"])
    moment = failures[-1]["sample"] if failures else record["fullest"]
    yield _pages.heading(
        "Where the memory went",
        "At that failure."
        if failures
        else f"At the fullest sample, after {moment['seconds']:.1f} s.",
    )
    yield _pages.table(
        ["Kind", *places.values()],
        [
            [name_of(kind), *(amount(_account(moment, place)[kind]) for place in places)]
            for kind in KINDS
        ],
    )
    for ordinal, gpu in record["devices"].items():
        yield _pages.heading(
            f"GPU {ordinal}: {gpu['name']}",
            f"{len(samples)} samples, which can miss a brief peak. "
            f"At most {amount(gpu['peak_allocated_bytes'])} was allocated.",
        )
        yield _memory(record, ordinal)
    yield _pages.heading("Host", "This process alone.")
    yield _memory(record, "host")
    if "disk" in places:
        yield from _disk(record)
    yield from _offload(samples)
    if record["weights"]:
        yield _pages.heading(
            "Largest weights",
            "Each that is trained also has a gradient, and state in the optimizer.",
        )
        yield _pages.table(
            ["Name", "Type and shape", "Size"],
            [[name, what, amount(size)] for size, name, what in record["weights"]],
        )


if __name__ == "__main__":
    recorded = json.load(sys.stdin)
    text = _pages.page(
        "pageweave report", f"{recorded['command']}, with {recorded['setting']}", _parts(recorded)
    )
    Path(sys.argv[1]).write_text(text, encoding="utf-8", errors="replace")
