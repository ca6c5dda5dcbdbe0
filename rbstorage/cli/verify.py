"""`rbstorage verify`."""

from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from rbstorage.cli import output, values
from rbstorage.cli.output import BAD_NEWS, FINE, UsageError
from rbstorage.errors import CorruptStoreError, fault_of
from rbstorage.snapshot import (
    Finding,
    bytes_to_check,
    damaged_buffer_files,
    findings,
    has_checksums,
    is_held,
    open_live,
    rows_in_ram,
    status_of,
)
from rbstorage.system import paths
from rbstorage.terminal import progress_bar
from rbstorage.units import format_size

_MOST_RANGES_SHOWN = 8
_ATTEMPTS = 5


def _ranges(rows: np.ndarray) -> list[tuple[int, int]]:
    """The first and last row of each run of sorted `rows`."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [(int(run[0]), int(run[-1])) for run in runs if len(run)]


def _entry(finding: Finding) -> dict[str, Any]:
    rows = finding.rows
    return {
        "file": finding.file,
        "error": finding.error,
        "row_count": None if rows is None else len(rows),
        "row_ranges": None if rows is None else _ranges(rows),
    }


def check(root: Path) -> dict[str, Any]:
    """A save to the same path looks like damage, so a check that one overtook is made again."""
    for _ in range(_ATTEMPTS):
        before = paths.identity(root)
        result = _check_once(root)
        if result["ok"] or paths.identity(root) == before or is_held(root):
            return result
    raise UsageError(f"{root} was written again during each of {_ATTEMPTS} checks. Verify a copy.")


def _check_once(root: Path) -> dict[str, Any]:
    rows = checked_bytes = unchecked_rows = 0
    checks_values = True
    found: list[Finding] = []
    try:
        was_held = is_held(root)
        snapshot = open_live(root)
        status = status_of(root, snapshot)
        for checkpoint in root.parents[1:2] if root.parent.name == "storage" else ():
            damaged = damaged_buffer_files(checkpoint)
            found += (
                Finding(name, fault_of(error), np.zeros(0, np.int64)) for name, error in damaged
            )
        if snapshot is not None:
            rows, checked_bytes = snapshot.length, bytes_to_check(snapshot)
            checks_values = snapshot.is_clean or has_checksums(snapshot)
            unchecked_rows = len(rows_in_ram(snapshot)) if was_held else 0
            title, console = (
                f"Checking {format_size(checked_bytes)}",
                output.make_console(stderr=True),
            )
            with progress_bar(title, checked_bytes, console) as advance:
                found.extend(findings(root, snapshot, was_held, advance))
    except CorruptStoreError as error:
        status = "damaged"
        found.append(Finding(None, fault_of(error), None))
    return {
        "path": str(root),
        "status": status,
        "ok": not found,
        "rows": rows,
        "checked_bytes": checked_bytes,
        "unchecked_rows": unchecked_rows,
        "checks_values": checks_values,
        "damage": list(map(_entry, found)),
    }


def _rows_touched(entry: dict[str, Any]) -> str:
    count, ranges = entry["row_count"], entry["row_ranges"]
    if not count:
        return "It may touch any row." if count is None else "No row uses it."
    shown = [f"{a}-{b}" if a < b else str(a) for a, b in ranges[:_MOST_RANGES_SHOWN]]
    more = ", ..." if len(ranges) > len(shown) else "."
    return f"It touches {count:,} row{'s' * (count > 1)}: {', '.join(shown)}{more}"


def _show(store: dict[str, Any], console: Console) -> None:
    if store["ok"]:
        checked = f"{store['rows']:,} rows, {format_size(store['checked_bytes'])} checked"
        console.print(f"{store['path']} is intact: {checked}.", style="green", soft_wrap=True)
    else:
        console.print(f"{store['path']} is damaged.", style="bold red", soft_wrap=True)
    for entry in store["damage"]:
        console.print(
            f"  {entry['error']}", f"    {_rows_touched(entry)}", sep="\n", soft_wrap=True
        )
    if store["unchecked_rows"]:
        console.print(f"  {store['unchecked_rows']:,} rows are in the run's RAM, and not checked.")
    if store["rows"] and not store["checks_values"]:
        console.print(
            "  It is not closed and has no row checksums, so only its frames are checked."
        )


def run(directory: str, as_json: bool) -> int:
    checked = [check(root) for root in values.stores(directory)]
    is_ok = all(store["ok"] for store in checked)
    if as_json:
        output.print_json({"ok": is_ok, "stores": checked})
    else:
        console = output.make_console()
        for store in checked:
            _show(store, console)
    return FINE if is_ok else BAD_NEWS
