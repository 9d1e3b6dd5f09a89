"""The table of patches, as probed against the installed libraries.

That imports them, so it is done by a child process in a folder of its own. A library that crashes
or hangs leaves the remaining rows unchecked.
"""

import ctypes
import functools
import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator

from .. import _adapter
from .._patches import probes
from .._patches.table import CHECKED, FEATURES, Feature, Patch
from .stack import plain_environment
from .traps import Problem

Row = dict[str, str]

_SECONDS_TO_IMPORT = 120
_UNANSWERED = {"status": "not checked", "reason": "importing a library crashed or hung"}

# PyTorch's come first, since other libraries change it.
_ROWS = sorted(
    ((feature, patch) for feature in FEATURES for patch in feature.patches),
    key=lambda row: row[1].package not in ("os", "torch"),
)


@functools.cache
def _load(unit: str) -> ctypes.CDLL | str:
    """The unit, or why there is none. Compiling takes too long to fail twice."""
    try:
        return _adapter.load(unit)
    except _adapter.AdapterError as error:
        return str(error)


def _examine(feature: Feature, patch: Patch) -> Row:
    if not importlib.util.find_spec(patch.package):
        return {"status": "not installed"}
    signal.alarm(_SECONDS_TO_IMPORT)
    try:
        # Unsloth's other package refuses to be imported before it.
        importlib.import_module(patch.package.removesuffix("_zoo"))
        importlib.import_module(patch.module or "torch")
    except Exception as error:
        # That the module itself is gone is for the probe to judge.
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not f"{patch.module}.".startswith(f"{missing}."):
            return {"status": "not checked", "reason": f"it cannot be imported here: {error}"}
    finally:
        signal.alarm(0)
    unit = _load(feature.unit) if patch.symbol else None
    if isinstance(unit, str):
        is_needed = probes.is_expected(patch)
        return {"status": "no adapter", "reason": unit} if is_needed else {"status": "not needed"}
    try:
        return {"status": "ok" if probes.probe(patch, unit) else "not needed"}
    except probes.PatchError as error:
        return {"status": "failed", "reason": str(error)}


def describe() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/rows", "w+") as rows:
        command = [sys.executable, "-m", __name__, rows.name]
        subprocess.run(command, env=plain_environment(), capture_output=True, check=False)
        found = dict(zip(_ROWS, map(json.loads, rows), strict=False))
    return [
        {
            "feature": feature.name,
            "target": patch.target,
            "checked": " to ".join(CHECKED.get(patch.package, ())),
            "without": feature.without,
            **found.get((feature, patch), _UNANSWERED),
        }
        for feature in FEATURES
        for patch in feature.patches
    ]


def problems(rows: list[Row]) -> Iterator[Problem]:
    for row in [row for row in rows if row["status"] == "no adapter"][:1]:
        cause = f"pageweave would be off, or without offload, because {row['reason']}."
        fix = "Install a C++ compiler, and a CUDA build of a PyTorch that docs/pytorch.md lists."
        yield "adapter", cause, fix
    failed = {row["feature"]: row for row in rows if row["status"] == "failed"}
    for name, row in failed.items():
        cause = f"If you use {name}: {row['without']}, because {row['reason']}."
        yield "patch", cause, f"Install a release from {row['checked']}, or a newer pageweave."


def show(rows: list[Row]) -> None:
    targets: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        name = (
            row["target"].partition(".")[0] if row["status"] == "not installed" else row["target"]
        )
        targets.setdefault(row["feature"], {}).setdefault(row["status"], []).append(name)
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 19, break_long_words=False)
    print("\nPatches:")
    for feature, by_status in targets.items():
        print(f"- {feature}")
        for status, names in by_status.items():
            wrapper.initial_indent = f"    {status + ':':15}"
            print(wrapper.fill(", ".join(dict.fromkeys(names))))
    for reason in dict.fromkeys(row["reason"] for row in rows if row["status"] == "not checked"):
        print(f"Some were not checked, because {reason}")


if __name__ == "__main__":
    # Only now, when relative entries of PYTHONPATH have been resolved.
    os.chdir(os.path.dirname(sys.argv[1]))
    with open(sys.argv[1], "w", buffering=1) as answers:
        for each in _ROWS:
            print(json.dumps(_examine(*each)), file=answers)
