"""What `plan` returns, and how it prints."""

import html
import io
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from rbstorage.format.schema import Key, show_key
from rbstorage.space.verdict import Verdict, round_steps
from rbstorage.terminal import print_trimmed, table
from rbstorage.units import format_size

_TEXT_WIDTH = 88
_BAR_WIDTH = 40
_MOST_KEYS = 8
# Keys smaller than this share of the stock storage are summed up in one line.
_LEAST_SHARE_SHOWN = 0.001
_VERDICTS = {
    "disk": ("Fits on disk.", "bold green"),
    "ram": ("Fits only with the RAM fallback.", "bold yellow"),
    "no": ("Does not fit.", "bold red"),
}


@dataclass(frozen=True)
class KeyPlan:
    key: Key
    dtype: str
    shape: tuple[int, ...]
    stock_bytes: int
    stored_bytes: int


@dataclass(frozen=True, repr=False)
class Plan:
    """The bytes of one storage, and the room that it has. It prints as a table.

    Attributes:
        max_size: the capacity in rows, rounded up to whole time steps.
        stock_bytes: the size of the full buffer in `LazyMemmapStorage`.
        deduplicated_bytes: its size when it has just filled, with each frame once, uncompressed.
        compressed_bytes: the same with the storage's codec, or with zstd if that is "none". None
            if compression was not measured.
        stored_bytes: the size to expect: `compressed_bytes` if `compressed`, and otherwise
            `deduplicated_bytes`.
        peak_bytes: the most that it takes while new rows replace old ones.
        compressed: whether the storage compresses, and the planner measured how well.
        index_bytes: the RAM of the table that finds repeated frames, outside `ram_budget`.
        directory: the directory that the plan is for. None if `disk` was given.
        runs: the number of storages that share the machine.
        disk_room_bytes: the disk that one of them may use.
        ram_room_bytes: the RAM that it may fall back on.
        fits: True unless the verdict is "no".
        verdict: "disk" if `peak_bytes` fits there, "ram" if it needs the RAM fallback, or "no".
        disk_full_at_step: the step at which the disk runs out. None if it never does.
        ram_full_at_step: the same for the RAM fallback.
        max_steps: the largest `max_size` that fits.
        max_steps_on_disk: the same without the RAM fallback.
        max_steps_compressed: whether `max_steps` relies on compression.
        keys: each `key`, with its `dtype`, `shape`, `stock_bytes` and `stored_bytes`.
        measured: lines that say what the planner measured.
        assumed: lines that say what it assumed.
        call: the code for a storage that fits, with a smaller `max_size` if need be, or None.
        advice: sentences on other readings of a shape, and on what would shrink the buffer.
    """

    max_size: int
    stock_bytes: int
    deduplicated_bytes: int
    compressed_bytes: int | None
    stored_bytes: int
    peak_bytes: int
    compressed: bool
    index_bytes: int
    directory: str | None
    runs: int
    disk_room_bytes: int
    ram_room_bytes: int
    fits: bool
    verdict: Verdict
    disk_full_at_step: int | None
    ram_full_at_step: int | None
    max_steps: int
    max_steps_on_disk: int
    max_steps_compressed: bool
    keys: tuple[KeyPlan, ...]
    measured: tuple[str, ...]
    assumed: tuple[str, ...]
    call: str | None
    advice: tuple[str, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as a dict, as `rbstorage plan --json` prints them."""
        return asdict(self)

    def __repr__(self) -> str:
        text = io.StringIO()
        show(self, Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False))
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return f'<pre style="line-height: 1.25">{html.escape(repr(self))}</pre>'


def _keys(plan: Plan) -> Table:
    keys = sorted(plan.keys, key=lambda key: -key.stock_bytes)
    least_bytes = _LEAST_SHARE_SHOWN * plan.stock_bytes
    shown = [key for key in keys if max(key.stock_bytes, key.stored_bytes) >= least_bytes]
    shown = keys if len(shown) == len(keys) - 1 else shown[:_MOST_KEYS]
    rest = [key for key in keys if key not in shown]
    rows = table("Key", "Each row", "Stock", "Stored", left=2)
    for key in shown:
        sizes = map(format_size, (key.stock_bytes, key.stored_bytes))
        rows.add_row(Text(show_key(key.key)), f"{key.dtype} {key.shape}", *sizes)
    if rest:
        totals = sum(key.stock_bytes for key in rest), sum(key.stored_bytes for key in rest)
        rows.add_row(f"{len(rest)} other keys", "", *map(format_size, totals))
    return rows


def _bars(plan: Plan, ascii_only: bool) -> Table:
    needs = {
        "LazyMemmapStorage": plan.stock_bytes,
        "Each frame once": plan.deduplicated_bytes,
        "Compressed": plan.compressed_bytes,
        f"Peak, {'compressed' if plan.compressed else 'raw frames'}": plan.peak_bytes,
    }
    disk_bytes, ram_bytes = plan.disk_room_bytes, plan.ram_room_bytes
    longest = max(plan.stock_bytes, plan.peak_bytes, plan.deduplicated_bytes, disk_bytes, ram_bytes)
    rows = table("", "")
    rows.add_column(no_wrap=True, overflow="crop")

    def add(label: str, size: int, mark: str, style: str) -> None:
        length = max(round(_BAR_WIDTH * size / longest), size > 0)
        rows.add_row(label, format_size(size), Text(mark * length, style))

    need_mark, room_mark = "#=" if ascii_only else "\N{FULL BLOCK}\N{LIGHT SHADE}"
    for label, size in needs.items():
        if size is not None:
            style = "yellow" if size <= disk_bytes + ram_bytes else "red"
            add(label, size, need_mark, "green" if size <= disk_bytes else style)
    add("Disk to spare", disk_bytes, room_mark, "blue")
    add("RAM fallback", ram_bytes, room_mark, "blue")
    return rows


def _when(step: int, plan: Plan) -> str:
    if step >= plan.max_size:
        return "once the buffer starts to overwrite its oldest rows"
    return f"at about step {round_steps(step):,}" if step else "at the first write"


def _verdict(plan: Plan) -> Text:
    sentences = []
    if plan.disk_full_at_step is not None:
        then = ""
        if plan.ram_full_at_step is not None and plan.ram_room_bytes:
            then = f", and RAM {_when(plan.ram_full_at_step, plan)}"
        sentences.append(f"The disk runs out {_when(plan.disk_full_at_step, plan)}{then}.")
    if plan.index_bytes:
        is_the_cause = not plan.fits and plan.ram_full_at_step is None
        too_much = ", which is more than there is" if is_the_cause else ""
        sentences.append(f"The frame index takes {format_size(plan.index_bytes)} of RAM{too_much}.")
    if plan.verdict != "disk" and not plan.compressed and plan.compressed_bytes is not None:
        sentences.append(f'With compression="zstd" it takes {format_size(plan.compressed_bytes)}.')
    return Text.assemble(_VERDICTS[plan.verdict], *(f" {sentence}" for sentence in sentences))


def _largest(plan: Plan) -> str:
    on_disk, in_all = round_steps(plan.max_steps_on_disk), round_steps(plan.max_steps)
    with_ram = f", {in_all:,} with the RAM fallback" if in_all > on_disk else ""
    how = ", compressed" if plan.max_steps_compressed else ""
    return f"Largest max_size{how}: {on_disk:,} on disk{with_ram}."


def _notes(plan: Plan) -> Table:
    rows = table("", "", left=2)
    for heading, notes in (("Measured", plan.measured), ("Assumed", plan.assumed)):
        for place, note in enumerate(notes):
            rows.add_row("" if place else heading, Text(note))
    return rows


def _parts(plan: Plan, ascii_only: bool) -> Iterator[RenderableType]:
    each = f", for each of {plan.runs:,} runs" if plan.runs > 1 else ""
    yield Text(f"{plan.max_size:,} steps{each}", "bold")
    for part in (_keys(plan), _bars(plan, ascii_only), _notes(plan), _verdict(plan)):
        yield from (" ", part)
    yield Text(_largest(plan))
    yield from map(Text, plan.advice)


def show(plan: Plan, console: Console) -> None:
    for part in _parts(plan, console.options.ascii_only):
        print_trimmed(console, part)
    if plan.call is not None:
        remark = "" if plan.fits else "  # smaller, to fit"
        console.print(Text(f"\n{plan.call}{remark}"), soft_wrap=True)
