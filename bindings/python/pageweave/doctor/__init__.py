"""`pageweave doctor`: what this machine and its packages can do, and what is in the way."""

import json
from collections.abc import Iterable
from itertools import chain
from typing import Any

from . import machine, patches, stack, traps

_GIB = 2**30


def _listed(*problems: Iterable[traps.Problem]) -> list[dict[str, str]]:
    return [{"id": name, "cause": cause, "cure": fix} for name, cause, fix in chain(*problems)]


def examine(assumed_gpu: str | None) -> dict[str, Any]:
    report = {**machine.describe(), "stack": stack.describe(), "patches": patches.describe()}
    gpus = {gpu["name"]: tuple(gpu["capability"]) for gpu in report["cards"]}
    if assumed_gpu:
        gpus = {assumed_gpu.upper(): traps.CARDS[assumed_gpu]}
    report["problems"] = _listed(
        traps.of_machine(report),
        *(traps.of_gpu(name, capability, report["stack"]) for name, capability in gpus.items()),
        patches.problems(report["patches"]),
    )
    if not gpus:
        old = (traps.of_gpu(n.upper(), traps.CARDS[n], report["stack"]) for n in ("m40", "p40"))
        report["problems_on_old_cards"] = _listed(*old)
    return report


def _gpu_line(gpu: dict[str, Any]) -> str:
    major, minor = gpu["capability"]
    link = "PCIe {generation} x{width}, {gigabytes_per_second} GB/s at most"
    link = link.format(**gpu["link"]) if gpu["link"] else "unknown"
    return (
        f"{gpu['name']}, sm_{major}{minor}, {gpu['memory_bytes'] / _GIB:.1f} GiB; virtual memory "
        f"{gpu['virtual_memory']}; link {link}"
    )


def _facts(report: dict[str, Any]) -> dict[str, str]:
    driver, pinning, packages = report["driver"], report["pinning"], report["stack"]
    facts = {
        "Driver": driver.get("error") or f"{driver['version'] or 'found'}, CUDA {driver['cuda']}",
        **{f"GPU {ordinal}": _gpu_line(gpu) for ordinal, gpu in enumerate(report["cards"])},
    }
    if pinning:
        facts["Pinning"] = "{} {:,} MiB; pinned_limit is {:,} MiB".format(
            "refused after" if pinning["refused"] else "works for at least",
            pinning["pinned_bytes"] >> 20,
            pinning["limit_bytes"] >> 20,
        )
    facts["WSL"] = "yes" if report["wsl"] else "no"
    facts["Start-up hook"] = "active" if report["hook_active"] else "not active"
    facts["Setting"] = report["setting"] or "none, so pageweave is off"
    facts |= {name: found or "not installed" for name, found in packages["versions"].items()}
    if packages["torch_architectures"]:
        facts["torch"] += f", built for {' '.join(packages['torch_architectures'])}"
    return facts


def _print_problems(title: str, problems: list[dict[str, str]]) -> None:
    print(f"\n{title}" + ("" if problems else " none."))
    for problem in problems:
        print(f"- {problem['cause']}\n  Fix: {problem['cure']}")


def run(as_json: bool, assumed_gpu: str | None) -> None:
    report = examine(assumed_gpu)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, fact in _facts(report).items():
        print(f"{name + ':':15}{fact}")
    patches.show(report["patches"])
    _print_problems("Problems:", report["problems"])
    if "problems_on_old_cards" in report:
        _print_problems("Problems if this were an M40 or a P40:", report["problems_on_old_cards"])
