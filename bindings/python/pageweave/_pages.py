"""HTML pages that are one file, with no script and nothing to fetch. All text is escaped here."""

import io
from collections.abc import Iterable, Sequence
from html import escape

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 60rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 .2rem; font-size: 1.2rem }
p { margin: .2rem 0 .6rem; color: #556070 }
pre { white-space: pre-wrap; background: #fbf1f0; border-left: 3px solid #d1495b;
  padding: .6rem .8rem }
div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #dde2e8;
  overflow-wrap: normal }
th:first-child, td:first-child, td[colspan] { text-align: left }
td[colspan] { color: #556070 }
svg { width: 100%; min-width: 36rem; height: auto; margin-top: .8rem }
"""


def heading(title: str, caption: str) -> str:
    return f"<h2>{escape(title)}</h2><p>{escape(caption)}</p>"


def verbatim(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The last cell of a short row takes the rest of it."""

    def row(cells: Sequence[str]) -> str:
        span = f' colspan="{len(header) - 1}"' if len(cells) < len(header) else ""
        rest = "".join(f"<td{span}>{escape(cell)}</td>" for cell in cells[1:])
        return f"<tr><td>{escape(cells[0])}</td>{rest}</tr>"

    first = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    return f"<div><table><tr>{first}</tr>{''.join(map(row, rows))}</table></div>"


def new_axes(height: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def svg(figure: Figure, reverse_legend: bool = False) -> str:
    legend = figure.legend(loc="outside right upper", frameon=False, reverse=reverse_legend)
    for label in legend.get_texts():
        label.set_parse_math(False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pageweave"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def page(title: str, summary: str, parts: Iterable[str]) -> str:
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(title)}</title><style>{_STYLE}</style>",
            f"<h1>{escape(title)}</h1><p>{escape(summary)}</p>",
            *(f"<div>{part}</div>" if part.startswith("<svg") else part for part in parts),
            "</html>\n",
        ]
    )
