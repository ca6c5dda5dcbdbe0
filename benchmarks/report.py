"""What a suite found: tables and targets, as Markdown and as JSON."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

ABSENT = "-"
SINGLE_CASE = "Measured"


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        widths = [max(3, *map(len, cells)) for cells in zip(self.header, *self.rows, strict=True)]
        rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
        lines = []
        for label, *cells in (self.header, rule, *self.rows):
            padded = [label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
            lines.append(f"| {' | '.join(padded)} |")
        return "\n".join([f"**{self.title}**", "", *lines])

    def compact(self, text_columns: int = 1) -> str:
        """Markdown with no title and no padding, for a page that is read when rendered."""
        rule = ["---" if column < text_columns else "--:" for column in range(len(self.header))]
        return "\n".join(f"| {' | '.join(row)} |" for row in (self.header, rule, *self.rows))


@dataclasses.dataclass(frozen=True)
class Target:
    """Targets of one name share a row of the table, with a column for each `case`."""

    name: str
    measured: float
    relation: Literal["at least", "at most"]
    bound: float
    case: str = SINGLE_CASE
    aim: float | None = None

    @property
    def goal(self) -> str:
        return f"{self.relation} {self.bound:.3g}" + (f", aim {self.aim:g}" if self.aim else "")

    @property
    def met(self) -> bool:
        if self.relation == "at least":
            return self.measured >= self.bound
        return self.measured <= self.bound


@dataclasses.dataclass
class Report:
    tables: list[Table] = dataclasses.field(default_factory=list)
    targets: list[Target] = dataclasses.field(default_factory=list)
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    machine: str = ""

    def markdown(self) -> str:
        tables = [self._target_table(), *self.tables] if self.targets else self.tables
        return "\n\n".join([*(table.markdown() for table in tables), *self.notes])

    def _target_table(self) -> Table:
        cases = list(dict.fromkeys(target.case for target in self.targets))
        rows: dict[tuple[str, str], dict[str, str]] = {}
        for target in self.targets:
            cells = rows.setdefault((target.name, target.goal), {})
            cells[target.case] = f"{number(target.measured)} {'met' if target.met else 'missed'}"
        return Table(
            "Targets",
            ["Measure", "Target", *cases],
            [[*key, *(cells.get(case, ABSENT) for case in cases)] for key, cells in rows.items()],
        )

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def read(cls, path: Path) -> Report:
        fields = json.loads(path.read_text())
        fields["tables"] = [Table(**table) for table in fields["tables"]]
        fields["targets"] = [Target(**target) for target in fields["targets"]]
        return cls(**fields)


def number(value: float) -> str:
    """Three significant digits, or the whole part where that is longer."""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 99.95 else f"{value:#.3g}"
