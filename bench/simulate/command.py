"""The command line of `pageweave simulate`, and its answer."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import simgpu
from pageweave import _setting

_WSL_CAP = "1G"
_READS = {"branch": "branched on", "size": "sized a tensor by", "number": "read"}


def _size(text: str) -> str:
    if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?b?|b)?\s*", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 24G or 200M")
    return text


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "pageweave simulate", description="Will it fit? Runs a command on a simulated GPU."
    )
    parser.add_argument("--card", type=str.lower, choices=simgpu.CARDS, default="m40")
    parser.add_argument("--cards", type=int, choices=range(1, 9), default=1, metavar="N")
    parser.add_argument("--memory", type=_size, metavar="SIZE", help="instead of the card's own")
    parser.add_argument("--pinned", type=_size, metavar="SIZE", help="a cap on pinned memory")
    parser.add_argument("--wsl", action="store_true", help=f"caps it at {_WSL_CAP}, as WSL may")
    parser.add_argument(
        "--steps", type=int, default=20, metavar="N", help="stop after N optimizer steps; 0: never"
    )
    parser.add_argument("--json", action="store_true", help="the command's output goes to stderr")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: -- python train.py")
    options = parser.parse_args(arguments)
    options.command = options.command[options.command[:1] == ["--"] :]
    if not options.command:
        parser.error("name the command to run, as in: pageweave simulate -- python train.py")
    if options.command[0].endswith(".py"):
        options.command.insert(0, sys.executable)
    return options


def _run(options: argparse.Namespace) -> tuple[int, list[dict[str, Any]]]:
    settings = [f"card:{options.card},devices:{options.cards},data:sparse,schedule:eager"]
    settings += [f"memory:{options.memory}"] if options.memory else []
    settings += [f"pinned:{options.pinned or _WSL_CAP}"] if options.pinned or options.wsl else []
    variables = simgpu.environment(",".join(settings))
    theirs = [os.environ.get(name, "") for name in _setting.VARIABLES]
    if not any(map(_setting.backend_in, theirs)):
        variables[_setting.VARIABLES[0]] = _setting.merge("backend:pageweave", theirs[0])
    startup = str(Path(__file__).with_name("startup"))
    with tempfile.TemporaryDirectory() as folder:
        variables |= {
            "PYTHONPATH": os.pathsep.join([startup, variables["PYTHONPATH"]]),
            "PAGEWEAVE_SIMULATE_REPORTS": folder,
            "PAGEWEAVE_SIMULATE_STEPS": str(options.steps),
        }
        output = sys.stderr if options.json else None
        status = subprocess.call(options.command, env=variables, stdout=output)
        return status, [json.loads(each.read_text()) for each in sorted(Path(folder).iterdir())]


def _amount(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def _short(line: str) -> str:
    return line.rpartition("-packages/")[2]


def _describe(process: dict[str, Any]) -> Iterator[str]:
    if ending := process.get("ended_by"):
        yield f"{'It would fail' if ending['out_of_memory'] else 'It raised'} at {ending['line']}"
        if process["failure"] and ending["out_of_memory"]:
            yield f"  in {_short(process['failure']['line'])}"
        yield from (f"  {line}" for line in ending["error"].splitlines())
    elif process["failure"]:
        yield f"It ran out of memory at {_short(process['failure']['line'])}, and caught the error."
    for ordinal, device in process["devices"].items():
        held, card = _amount(device["peak_held"]), _amount(process["card_bytes"])
        yield f"Peak device memory, GPU {ordinal}: {held} of {card}"
    yield f"Peak pinned memory: {_amount(process['peak_pinned'])}"
    host = process["peak_pinned"] + process["peak_pageable"] + process["peak_process"]
    yield (
        f"Peak host memory: about {_amount(host)}, of which {_amount(process['peak_process'])} is "
        f"the process as it ran here and {_amount(process['peak_pageable'])} pageable offload"
    )
    yield f"Largest tensors at the {'failure' if process['failure'] else 'peak'}:"
    for each in process["largest"]:
        origin = f", from {each['operator']} at {_short(each['line'])}" if each["line"] else ""
        yield f"  {_amount(each['bytes']):>10}  {each['what']}{origin}"
    for kind, cure in process["cures"].items():
        size = sum(each["bytes"] for each in process["largest"] if each["kind"] == kind)
        if size > process["card_bytes"] / 10:
            yield f"{_amount(size)} of these look like {cure}"
    yield from _unknowns(process)


def _unknowns(process: dict[str, Any]) -> Iterator[str]:
    yield "What the simulator cannot know:"
    if process["stopped"]:
        yield f"  It stopped the script {process['stopped']}; what comes later may need more."
    reads = sorted(process["unknown_reads"], key=lambda each: list(_READS).index(each[0]))
    for kind, line, count in reads[:8]:
        yield f"  The script {_READS[kind]} data that was not computed, {count}x at {_short(line)}"
    if reads:
        yield "  Such data reads as zero, so a real run may take another branch."
    for name in process["junk_files"][:8]:
        yield f"  {name} was saved with meaningless values: delete it."
    yield "  The context's size is assumed, cuDNN has no workspaces, and no kernel is run."


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    try:
        status, processes = _run(options)
    except OSError as error:
        print(f"pageweave simulate: cannot run {options.command[0]}: {error}", file=sys.stderr)
        return 2
    ran_out = any(each.get("ended_by", {}).get("out_of_memory") for each in processes)
    fits = False if ran_out else True if processes and not status else None
    if options.json:
        answer = {"source": "the simulator's counters", "card": options.card, "fits": fits}
        print(json.dumps({"format": 1, **answer, "status": status, "processes": processes}))
    else:
        verdicts = {True: "it fits", False: "it does not fit", None: "there is no answer"}
        print(f"\nBy the counters of a simulated {options.card.upper()}, {verdicts[fits]}.")
        if not processes:
            print("The command never used the GPU through a Python that has pageweave installed.")
        for number, process in enumerate(processes, 1):
            print(
                *([f"\nProcess {number}:"] if len(processes) > 1 else []),
                *_describe(process),
                sep="\n",
            )
    return {True: 0, False: 1, None: 2}[fits]
