"""Runs an unchanged Python script on the simulated GPU."""

import argparse
import json
import os
import runpy
import sys
from pathlib import Path

from . import (
    ROUTINGS,
    counter,
    environment,
    hazard,
    is_active,
    numerics_if,
    small_values_if_simulated,
)

_REPORTED = (
    *("held_peak", "pinned_peak", "cuMemMap", "cuMemUnmap", "cuMemHostAlloc"),
    *("launches_checked", "launches_unread"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m simgpu", description=__doc__)
    parser.add_argument("--set", default="", metavar="SETTINGS", help="such as card:p40,pinned:1G")
    values = parser.add_mutually_exclusive_group()
    values.add_argument("--numerics", action="store_true", help="compute real values, on the CPU")
    values.add_argument("--routing", choices=ROUTINGS, help="compute small tensors; seed routers")
    parser.add_argument("--counters", type=Path, metavar="FILE", help="write counters as JSON")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    if not is_active():
        defaults = "data:real" if options.numerics else "data:sparse,launches:checked"
        command = [sys.executable, "-m", "simgpu", *sys.argv[1:]]
        os.execve(sys.executable, command, environment(f"{defaults},{options.set}"))

    sys.argv = [str(options.script), *options.arguments]
    sys.path[0] = str(options.script.resolve().parent)
    try:
        with (
            small_values_if_simulated(options.routing)
            if options.routing
            else numerics_if(options.numerics)
        ):
            runpy.run_path(str(options.script), run_name="__main__")
    finally:
        if options.counters:
            options.counters.write_text(json.dumps({name: counter(name) for name in _REPORTED}))
    if hazard():
        sys.exit(f"simgpu: {hazard()}")


main()
