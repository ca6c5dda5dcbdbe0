"""Writes reports and the chart into docs/internals/benchmarks.md, at `<!-- name -->` markers."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import summaries
from benchmarks.contenders import DEFAULT, OURS, STOCK
from benchmarks.report import Report, number
from benchmarks.suites.speed import EXTEND_250, SAMPLE_256
from rbstorage.units import format_size

PAGE = Path(__file__).parents[1] / "docs" / "internals" / "benchmarks.md"
_CHARTED_RECORDINGS = ("pong", "cartpole")
_OUR_COLOUR, _PEER_COLOUR = "#1f6feb", "#9aa4af"


def write(reports: dict[str, Report], page: Path) -> None:
    """Sections that have no report stay as they are."""
    sections = summaries.sections(reports)
    if reports.keys() >= {"speed", "memory", "size"}:
        chart = page.with_suffix(".svg")
        _draw(reports, chart)
        sections["chart"] = f"![Size and speed against the peers]({chart.name})"
    text = page.read_text()
    for name, section in sections.items():
        old = re.search(f"(?<=<!-- {name} -->).*(?=<!-- /{name} -->)", text, re.DOTALL)
        if old is None:
            raise ValueError(f"{page} has no <!-- {name} --> ... <!-- /{name} --> section.")
        text = f"{text[: old.start()]}\n{section}\n{text[old.end() :]}"
    page.write_text(text)


def _draw(reports: dict[str, Report], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    speed, memory, size = (reports[suite] for suite in ("speed", "memory", "size"))
    names = [name for name in _CHARTED_RECORDINGS if name in speed.figures]
    figure = Figure(figsize=(12, 2.9 * len(names)), layout="constrained")
    for name, (left, *others) in zip(
        names, figure.subplots(len(names), 3, squeeze=False), strict=True
    ):
        in_ram = {peer: usage["ram"] for peer, usage in memory.figures[name].items()}
        sizes = dict(sorted((in_ram | size.figures[name]).items(), key=lambda item: item[1]))
        _bars(left, f"{name}: bytes a step (less is better)", sizes, format_size)
        for axes, measure in zip(others, (SAMPLE_256, EXTEND_250), strict=True):
            seconds = speed.figures[name][measure]
            order = sorted(seconds, key=seconds.get)
            speeds = {contender: seconds[STOCK] / seconds[contender] for contender in order}
            title = f"{name}: speed of {measure.replace('`', '')} (more is better)"
            _bars(axes, title, speeds, lambda ratio: f"{number(ratio)}x")
    # A fixed salt and no date keep the file the same for the same figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rbstorage"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _bars(axes: Any, title: str, values: dict[str, float], label: Callable[[float], str]) -> None:
    values = {name: value for name, value in values.items() if name == DEFAULT or name not in OURS}
    bars = axes.barh(
        ["rbstorage" if name == DEFAULT else name for name in values],
        list(values.values()),
        color=[_OUR_COLOUR if name == DEFAULT else _PEER_COLOUR for name in values],
    )
    axes.bar_label(bars, [label(value) for value in values.values()], padding=3, fontsize=9)
    axes.set_title(title, fontsize=10, fontweight="bold", loc="right")
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set_xticks([])
    axes.tick_params(left=False, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
