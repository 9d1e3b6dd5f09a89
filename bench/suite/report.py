"""The HTML report: one file, with no script and nothing to fetch."""

import io
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .tables import Table, job_tables, tables_of

_GIB = 2**30
_COLOURS = {"pageweave": "#0b6bcb", "native": "#d1495b", "expandable": "#e09f3e"}
_OTHER_COLOURS = ("#2a9d8f", "#8e6bbf", "#7a5230", "#6c757d")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 60rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 .2rem; font-size: 1.2rem }
p { margin: .2rem 0 .6rem; color: #556070 }
div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #dde2e8;
  overflow-wrap: normal }
th:first-child, td:first-child, td[colspan] { text-align: left }
td[colspan] { color: #556070 }
svg { width: 100%; height: auto; margin-top: .8rem }
"""


def plot(work: dict[str, Any]) -> str:
    """Live and held memory over the trace, as SVG."""
    drawn = {name: found for name, found in work["allocators"].items() if "held_samples" in found}
    if "pageweave" in drawn:
        drawn.pop("pageweave-c", None)
    if not drawn:
        return ""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.add_subplot()
    live = next(iter(drawn.values()))["live_samples"]
    progress = [100 * index / max(1, len(live) - 1) for index in range(len(live))]
    axes.fill_between(progress, [each / _GIB for each in live], color="#d5dbe3", lw=0, label="live")
    for index, (name, found) in enumerate(drawn.items()):
        colour = _COLOURS.get(name, _OTHER_COLOURS[index % len(_OTHER_COLOURS)])
        held = [each / _GIB for each in found["held_samples"]]
        axes.plot(progress, held, color=colour, label=f"held by {name}", zorder=20 - index)
    axes.set(xlabel="% of the trace", ylabel="GiB", xlim=(0, 100), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    for label in figure.legend(loc="outside right upper", frameon=False).get_texts():
        label.set_parse_math(False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pageweave"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _section(table: Table) -> str:
    def row(cells: list[str]) -> str:
        span = f' colspan="{len(table.header) - 1}"' if len(cells) < len(table.header) else ""
        rest = "".join(f"<td{span}>{escape(cell)}</td>" for cell in cells[1:])
        return f"<tr><td>{escape(cells[0])}</td>{rest}</tr>"

    header = "".join(f"<th>{escape(cell)}</th>" for cell in table.header)
    return (
        f"<h2>{escape(table.title)}</h2><p>{escape(table.caption)}</p>"
        f"<div><table><tr>{header}</tr>{''.join(map(row, table.rows))}</table></div>"
    )


def page(results: dict[str, Any]) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>pageweave bench</title><style>{_STYLE}</style>",
        f"<h1>pageweave bench</h1><p>{escape(results['summary'])}</p>",
    ]
    for work in results["work"]:
        memory, *others = map(_section, tables_of(work, results))
        parts += [memory, plot(work), *others]
    return "\n".join([*parts, *map(_section, job_tables(results)), "</html>\n"])
