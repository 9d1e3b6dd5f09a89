"""Asks the driver what its documents leave open, and compares the simulator with it.

Each probe of `driver_probes` runs in a process of its own. Wrong data fails the run, as does the
lack of something that pageweave depends on. A feature that the driver cleanly refuses is only
recorded.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from driver_probes import PROBES, contract, full_name

import simgpu
from pageweave.selftest import processes
from pageweave.selftest.machine import PROBE_SECONDS


def ask(name, environment=os.environ):
    # The process starts in another folder, and has to find the probes.
    folders = [str(Path(__file__).resolve().parent), environment.get("PYTHONPATH")]
    variables = {**environment, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    reply = processes.run("probes:run", {"name": full_name(name)}, variables, PROBE_SECONDS)
    if reply.problem:
        print(reply.output, file=sys.stderr)
    return {"failed": reply.problem} if reply.problem else reply.answer


def too_lenient(on_gpu, simulated):
    """The simulator may refuse more than a GPU, never less."""
    return [
        f"{question}: the GPU gives {answer}, the simulator accepts it"
        for question, answer in on_gpu.items()
        if answer and simulated.get(question) == 0
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROBES, default=list(PROBES))
    parser.add_argument("--report", type=Path, help="where to write all answers, as JSON")
    options = parser.parse_args()

    report, problems = {}, []
    for name in options.only:
        answer = report[name] = ask(name)
        print(f"{name}: {json.dumps(answer)}", flush=True)
        if "failed" in answer:
            problems.append(f"{name}: {answer['failed']}")
        elif PROBES[name] in contract.PROBES:
            simulated = report[f"{name}, simulated"] = ask(name, simgpu.environment("data:real"))
            if simulated != answer:
                print(f"  simulated: {json.dumps(simulated)}")
            if "failed" in simulated:
                problems.append(f"{name}, simulated: {simulated['failed']}")
            problems += too_lenient(answer, simulated)
    if options.report:
        options.report.write_text(json.dumps(report, indent=1))
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
