"""Writes the table of patches into docs/patches.md, after the comment that marks its place."""

import argparse
import itertools
from pathlib import Path

from pageweave._patches.table import CHECKED, FEATURES, NO_RELEASE, Feature, Patch

PAGE = Path(__file__).resolve().parents[1] / "docs" / "patches.md"
MARK = "<!-- The rest is written by `make docs-patches`. -->\n"


def releases(patch: Patch) -> str:
    if patch.since == NO_RELEASE:
        return " (if it is there)"
    since = f"from {patch.since} " if patch.since != "0" else ""
    until = f"up to {patch.until}" if patch.until != NO_RELEASE else ""
    return f" ({(since + until).strip()})" if since or until else ""


def row(feature: Feature) -> str:
    places = []
    groups = itertools.groupby(feature.patches, lambda patch: (patch.module, patch.is_replaced))
    for (module, is_replaced), patches in groups:
        names = ", ".join(f"`{patch.name}`{releases(patch)}" for patch in patches)
        place = f"`{module}`" if module else "C++"
        places.append(f"{'In' if is_replaced else 'Only relied on, in'} {place}: {names}")
    name = feature.name + " †" * feature.is_divisible
    return f"| {name} | {'<br>'.join(places)} | {feature.without} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--print", action="store_true", help="print the page, and leave the file")
    lines = [
        PAGE.read_text().partition(MARK)[0] + MARK,
        "| Feature | Targets | Without them |\n|---|---|---|",
        *map(row, FEATURES),
        "\n## Releases checked\n\n| Library | Oldest | Newest |\n|---|---|---|",
        *(f"| {name} | {oldest} | {newest} |" for name, (oldest, newest) in CHECKED.items()),
    ]
    if parser.parse_args().print:
        print("\n".join(lines))
    else:
        PAGE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
