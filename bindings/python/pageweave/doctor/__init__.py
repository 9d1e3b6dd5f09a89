"""`pageweave doctor`: what this machine and its packages can do, and what is in the way."""

import json
from typing import Any

from . import machine, patches, stack, traps

_GIB = 2**30


def examine(assumed_card: str | None = None) -> dict[str, Any]:
    report = {**machine.describe(), "stack": stack.describe(), "patches": patches.describe()}
    cards = {card["name"]: tuple(card["capability"]) for card in report["cards"]}
    if assumed_card:
        cards = {assumed_card.upper(): traps.CARDS[assumed_card]}
    report["problems"] = traps.of_machine(report) + traps.of_cards(cards, report["stack"])
    report["problems"] += patches.problems(report["patches"])
    if not cards:
        old = {name.upper(): traps.CARDS[name] for name in ("m40", "p40")}
        report["problems_on_old_cards"] = traps.of_cards(old, report["stack"])
    return report


def _card_line(card: dict[str, Any]) -> str:
    major, minor = card["capability"]
    link = "PCIe {generation} x{width}, {gigabytes_per_second} GB/s at most"
    link = link.format(**card["link"]) if card["link"] else "unknown"
    return (
        f"{card['name']}, sm_{major}{minor}, {card['memory_bytes'] / _GIB:.1f} GiB; virtual memory "
        f"{card['virtual_memory']}; link {link}"
    )


def _facts(report: dict[str, Any]) -> dict[str, str]:
    driver, pinning, packages = report["driver"], report["pinning"], report["stack"]
    facts = {
        "Driver": driver.get("error") or f"{driver['version'] or 'found'}, CUDA {driver['cuda']}",
        **{f"GPU {ordinal}": _card_line(card) for ordinal, card in enumerate(report["cards"])},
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
        print(f"- {problem['cause']}\n  Cure: {problem['cure']}")


def run(as_json: bool, assumed_card: str | None) -> None:
    report = examine(assumed_card)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, fact in _facts(report).items():
        print(f"{name + ':':15}{fact}")
    patches.show(report["patches"])
    _print_problems("Problems:", report["problems"])
    if "problems_on_old_cards" in report:
        _print_problems("Problems if this were an M40 or a P40:", report["problems_on_old_cards"])
