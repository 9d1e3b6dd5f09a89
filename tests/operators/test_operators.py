"""PyTorch's real CUDA code for each entry of its OpInfo database, on evicted inputs.

A sample by default, and all of it if PAGEWEAVE_ALL_OPERATORS is set. `make upstream` fetches a
module that the database needs.
"""

import collections
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from samples import LIMIT

from harness import CHECKOUT, OURS, environment

FETCHED = CHECKOUT / "build" / "upstream"
EVERYTHING = "PAGEWEAVE_ALL_OPERATORS" in os.environ
SAMPLE = ["--sample", "60", "--seed", os.environ.get("OPERATORS_SEED", "0")]
# This driver cannot put host pages behind an address, where an escaped result could hide.
CARD = "card:a100,driver:11040"
WAYS = ("forward", "backward", "in_place", "with_out", "with_empty_out")


def read(report):
    lines = report.read_text().splitlines(keepends=True) if report.exists() else []
    return {entry["name"]: entry for entry in map(json.loads, lines)}


def run_sweep(folder, *arguments, conf=f"{OURS},offload:all,device_limit:{LIMIT}", card=CARD):
    """Starts the sweep again after each entry that ends its process."""
    assert (FETCHED / "expecttest").exists(), "run `make upstream` where there is a network"
    variables = environment(conf, card)
    variables["PYTHONPATH"] += os.pathsep + str(FETCHED)
    report, endings, begun = folder / "report.jsonl", {}, 0
    command = [sys.executable, Path(__file__).with_name("sweep.py"), report, *arguments]
    while True:
        done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True)
        entries = read(report)
        if not done.returncode:
            return {name: each | {"ending": endings.get(name)} for name, each in entries.items()}
        assert len(entries) > begun, done.stderr[-5000:]
        begun, last = len(entries), list(entries)[-1]
        if not entries[last]["finished"]:
            # A hazard can abort the process before the entry's outcome is saved.
            _, _, hazard = done.stderr.partition("simgpu: hazard: ")
            with report.open("a") as file:
                print(json.dumps(entries[last] | {"hazard": hazard.split("\n")[0]}), file=file)
            hung = done.returncode == -signal.SIGALRM
            endings[last] = "hung" if hung else f"crashed with status {done.returncode}"


def reason_not_run(entry):
    if entry["ending"] or entry["counts"].get("forward"):
        return entry["ending"]
    return next(iter(entry["errors"].values()), "it has no samples")


def summary(entries):
    totals, reasons = collections.Counter(), collections.defaultdict(list)
    for name, entry in entries.items():
        totals.update(entry["counts"])
        if reason := reason_not_run(entry):
            reasons[reason].append(name)
    yield f"{len(entries)} entries, of which {sum(map(len, reasons.values()))} could not run"
    for count in (*WAYS, "large_results", "launches_checked", "launches_unread"):
        having = sum(count in entry["counts"] for entry in entries.values())
        yield f"  {count}: {totals[count]}, in {having} entries"
    for reason, names in sorted(reasons.items()):
        yield f"  {len(names)} not run, {reason}: {', '.join(names)}"


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    began = time.monotonic()
    found = run_sweep(tmp_path_factory.mktemp("sweep"), *([] if EVERYTHING else SAMPLE))
    print("", *summary(found), f"  {time.monotonic() - began:.0f} s", sep="\n")
    return found


def test_most_entries_run_and_have_their_launches_checked(entries):
    def share(count):
        return sum(count in each["counts"] for each in entries.values()) / len(entries)

    assert share("forward") > 0.9
    assert share("backward") > 0.5
    assert share("launches_checked") > 0.75
    assert share("large_results") > 0.75


def test_no_launch_is_a_hazard(entries):
    assert not {name: each["hazard"] for name, each in entries.items() if each["hazard"]}


def test_every_large_result_can_be_paged(entries):
    assert not {name: each["unpaged"] for name, each in entries.items() if each["unpaged"]}


ENDINGS = {"crash": "crashed with status -11", "hang": "hung"}


@pytest.mark.parametrize(("defect", "ending"), ENDINGS.items())
def test_the_sweep_goes_on_after_an_entry_that_ends_its_process(defect, ending, tmp_path):
    # Only the first is compiled at run time.
    card = f"{CARD},{defect}:cuModuleLoadData"
    found = run_sweep(tmp_path, "special.i1e", "T", "--seconds", "20", card=card)
    assert found["special.i1e"]["ending"] == ending
    assert found["T"]["counts"]["forward"]


def test_the_sweep_sees_results_that_stay_on_the_gpu(tmp_path):
    found = run_sweep(tmp_path, "neg", conf=f"{OURS},device_limit:{LIMIT}")
    assert set(found["neg"]["unpaged"]) == set(WAYS)
