"""The short forms of the reports that the docs show. The terminal shows them in full."""

from __future__ import annotations

from collections import defaultdict

from benchmarks.contenders import CPPRB, DEFAULT, LIST, SB3, STOCK, TENSOR
from benchmarks.report import ABSENT, SINGLE_CASE, Report, Table, Target, number
from benchmarks.suites.speed import COPY, EXTEND_1, EXTEND_250, ONE_THREAD, SAMPLE_32, SAMPLE_256
from rbstorage.units import format_size

_MILLION = "million-"
_CALLS = (EXTEND_1, EXTEND_250, SAMPLE_32, SAMPLE_256)
_BUFFERS = (DEFAULT, "raw", "zstd", STOCK, TENSOR, LIST, CPPRB, SB3)

_Measures = dict[tuple[str, str], list[str]]  # the results by the measure's name and goal


def sections(reports: dict[str, Report]) -> dict[str, str]:
    """Markdown by the name of its section. A section that has no report is left out."""
    summarizers = {"speed": _speed, "memory": _memory, "size": _first_table, "readers": _notes}
    summarizers |= {"sharded": _first_table, "arrays": lambda each: each.tables[0].compact(2)}
    summarizers["windows"] = _first_table
    summarizers["depth"] = summarizers["arrays"]
    found = {"machine": _machine(reports), "targets": _targets(reports)}
    found |= {name: short(reports[name]) for name, short in summarizers.items() if name in reports}
    if runs := {name: report for name, report in reports.items() if name.startswith(_MILLION)}:
        found["million"] = _million(runs)
    return {name: text.replace(STOCK, "stock") for name, text in found.items()}


def _machine(reports: dict[str, Report]) -> str:
    suites = defaultdict(list)
    for name, report in reports.items():
        suites[report.machine].append(name)
    if len(suites) == 1:
        return f"Measured on {next(iter(suites))}."
    return " ".join(f"Measured on {each}: {', '.join(names)}." for each, names in suites.items())


def _targets(reports: dict[str, Report]) -> str:
    """One row for each measure and goal, which lists all its cases."""
    groups: dict[str, _Measures] = defaultdict(lambda: defaultdict(list))
    # The long runs come last, as they do on the page.
    for name in sorted(reports, key=lambda name: name.startswith(_MILLION)):
        suite, _, source = name.partition("-")
        for target in reports[name].targets:
            groups[suite][target.name, target.goal].append(_result(target, source or target.case))
    rows = [
        ["" if position else suite, *measure, "; ".join(results)]
        for suite, measures in groups.items()
        for position, (measure, results) in enumerate(_like_with_like(measures))
    ]
    return Table("", ["Suite", "Measure", "Target", "Measured"], rows).compact(text_columns=4)


def _like_with_like(measures: _Measures) -> list[tuple[tuple[str, str], list[str]]]:
    """Bring together the rows of a measure whose goal differs by scene."""
    names = [name for name, _ in measures]
    return sorted(measures.items(), key=lambda row: names.index(row[0][0]))


def _result(target: Target, case: str) -> str:
    figure = number(target.measured) if target.met else f"**{number(target.measured)}**"
    return figure if case == SINGLE_CASE else f"{case} {figure}"


def _speed(report: Report) -> str:
    names = [*_BUFFERS, COPY]
    rows = [
        ["" if position else scene, call, *(_milliseconds(seconds[call], name) for name in names)]
        for scene, seconds in report.figures.items()
        for position, call in enumerate(_CALLS)
    ]
    alone = {scene: seconds[SAMPLE_256 + ONE_THREAD] for scene, seconds in report.figures.items()}
    shares = (f"{scene} {number(each[COPY] / each[DEFAULT])}" for scene, each in alone.items())
    table = Table("", ["Scene", "Milliseconds", *names], rows).compact(text_columns=2)
    return (
        f"{table}\n\nWith `torch.set_num_threads(1)`, the speed of the default's {SAMPLE_256} over "
        f"{COPY} is: {', '.join(shares)}."
    )


def _milliseconds(seconds: dict[str, float], name: str) -> str:
    return number(1000 * seconds[name]) if name in seconds else ABSENT


def _memory(report: Report) -> str:
    rows = [
        [
            scene,
            *(format_size(usage[name]["peak"]) if name in usage else ABSENT for name in _BUFFERS),
        ]
        for scene, usage in report.figures.items()
    ]
    return Table("", ["Peak", *_BUFFERS], rows).compact()


def _first_table(report: Report) -> str:
    return "\n\n".join([report.tables[0].compact(), *report.notes])


def _notes(report: Report) -> str:
    return " ".join(report.notes)


def _million(runs: dict[str, Report]) -> str:
    header = ["At the end", *next(iter(runs.values())).figures]
    rows = [[name.removeprefix(_MILLION), *run.figures.values()] for name, run in runs.items()]
    return Table("", header, rows).compact()
