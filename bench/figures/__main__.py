"""Measures, and rewrites the tables of a page. Each follows a comment that names it."""

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path

from .measure import MEASUREMENTS
from .tables import TABLES


def _markdown(rows: Iterable[list[str]]) -> str:
    header, *body = rows
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, *body)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def _replace(page: str, name: str, rows: Iterable[list[str]]) -> str:
    place = re.search(rf"<!-- figures: {name} -->\n((?:\|.*\n)*)", page)
    if not place:
        raise SystemExit(f"The page has no place for the table {name}.")
    return page[: place.start(1)] + _markdown(rows) + page[place.end(1) :]


def main() -> None:
    parser = argparse.ArgumentParser("python -m figures", description=__doc__)
    parser.add_argument("names", nargs="+", choices=MEASUREMENTS)
    parser.add_argument("--page", type=Path, default=Path("docs/measurements.md"))
    parser.add_argument("--results", type=Path, default=Path("build/figures"), help="a folder")
    parser.add_argument("--reuse", action="store_true", help="the results that are there")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        saved = options.results / f"{name}.json"
        if not (options.reuse and saved.exists()):
            saved.write_text(json.dumps(MEASUREMENTS[name]()))
        page = options.page.read_text()
        for table, rows_of in TABLES[name].items():
            page = _replace(page, table, rows_of(json.loads(saved.read_text())))
        options.page.write_text(page)


main()
