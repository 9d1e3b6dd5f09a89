"""Asks the driver what its documents leave open, and compares the simulator with it.

Each probe runs in a process of its own, since a driver error can be for life. Wrong data
fails the run, as does the lack of something that pageweave depends on. A feature that the driver
cleanly refuses is only recorded.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import contract
import driver
import measurements

import simgpu

PROBES = {probe.__name__: probe for probe in contract.PROBES + measurements.PROBES}
SECONDS_EACH = 40


def run_here(name):
    driver.start()
    try:
        answer = PROBES[name]()
    except driver.DriverError as error:
        if error.result != driver.NOT_SUPPORTED:
            raise
        answer = {"refused": str(error)}
    # A fault lasts, so this tells it from a clean refusal among the codes that were recorded.
    driver.call("cuCtxSynchronize")
    return answer


def ask(name, environment=None):
    command = [sys.executable, __file__, "--one", name]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=SECONDS_EACH
        )
    except subprocess.TimeoutExpired:
        return {"failed": f"no answer in {SECONDS_EACH} s"}
    if done.returncode:
        return {"failed": f"status {done.returncode}: {done.stderr.strip().splitlines()[-1:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def too_lenient(on_card, simulated):
    """The simulator may refuse more than a card, never less."""
    return [
        f"{question}: the card gives {answer}, the simulator accepts it"
        for question, answer in on_card.items()
        if answer and simulated.get(question) == 0
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", choices=PROBES, help="run this probe here, and print its answer")
    parser.add_argument("--only", nargs="+", choices=PROBES, default=list(PROBES))
    parser.add_argument("--report", type=Path, help="where to write all answers, as JSON")
    options = parser.parse_args()
    if options.one:
        print(json.dumps(run_here(options.one)))
        return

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
