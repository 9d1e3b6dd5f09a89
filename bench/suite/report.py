"""The benchmark's HTML report."""

from typing import Any

from pageweave import _pages

from .tables import Table, job_tables, tables_of

_GIB = 2**30
_COLOURS = {"pageweave": "#0b6bcb", "native": "#d1495b", "expandable": "#e09f3e"}
_OTHER_COLOURS = ("#2a9d8f", "#8e6bbf", "#7a5230", "#6c757d")


def plot(work: dict[str, Any]) -> str:
    """Live and held memory over the trace, as SVG."""
    drawn = {name: found for name, found in work["allocators"].items() if "held_samples" in found}
    if "pageweave" in drawn:
        drawn.pop("pageweave-c", None)
    if not drawn:
        return ""
    figure, axes = _pages.new_axes()
    live = next(iter(drawn.values()))["live_samples"]
    progress = [100 * index / max(1, len(live) - 1) for index in range(len(live))]
    axes.fill_between(progress, [each / _GIB for each in live], color="#d5dbe3", lw=0, label="live")
    for index, (name, found) in enumerate(drawn.items()):
        colour = _COLOURS.get(name, _OTHER_COLOURS[index % len(_OTHER_COLOURS)])
        held = [each / _GIB for each in found["held_samples"]]
        axes.plot(progress, held, color=colour, label=f"held by {name}", zorder=20 - index)
    axes.set(xlabel="% of the trace", ylabel="GiB", xlim=(0, 100), ylim=(0, None))
    return _pages.svg(figure)


def _section(table: Table) -> str:
    return _pages.heading(table.title, table.caption) + _pages.table(table.header, table.rows)


def page(results: dict[str, Any]) -> str:
    parts = []
    for work in results["work"]:
        memory, *others = map(_section, tables_of(work, results))
        parts += [memory, plot(work), *others]
    parts += map(_section, job_tables(results))
    return _pages.page("pageweave bench", results["summary"], parts)
