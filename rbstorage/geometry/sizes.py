"""How large a ring and its shards are, and what a row is likely to add, by shapes alone."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rbstorage.format.ids import MAX_SLOTS
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.planes import COLOURS, Layout, PlaneKind
from rbstorage.format.schema import JSON
from rbstorage.format.shards.record import ENTRY, MAX_SHARD_BYTES
from rbstorage.space.forecast import SHARDS_PER_BUFFER, Rate
from rbstorage.units import round_up

_FEWEST_SLOTS = 8
_FEWEST_JSON_SLOTS = 256
# Small planes would otherwise make files that are mostly padding.
_SMALLEST_SHARD_BYTES = 2**16
# The planes that are stored include garbage, so they are spread over more shards.
_SHARDS_WITH_GARBAGE = SHARDS_PER_BUFFER * 5 // 4


def ring_shape(max_size: int, step_shape: Sequence[int]) -> tuple[int, ...]:
    """Like torchrl, round the capacity up to whole time steps."""
    return (-(-max_size // math.prod(step_shape)), *step_shape)


def planes_per_row(columns: Iterable[Column], kind: int) -> int:
    return sum(column.row_shape[0] for column in columns if column.kind == kind)


def planes_per_frame(layout: Layout | None) -> int:
    """3 where the planes come in threes, as colours do. It is a hint for messages and the codec."""
    outer = layout.arranged[: -layout.plane_ndim] if layout else ()
    return COLOURS if outer and outer[-1] % COLOURS == 0 else 1


def likely_new_planes(row_planes: int) -> float:
    """A guess from shapes alone: stacks of four, with "next", of up to three channels."""
    return max(1, min(row_planes / 8, 3), row_planes / 32)


def sized(kind: PlaneKind, row_planes: int, max_rows: int) -> PlaneKind:
    """`kind` with the slots that give a full ring a sensible number of shards."""
    slots = math.ceil(max_rows * likely_new_planes(row_planes) / SHARDS_PER_BUFFER)
    if kind.dtype == JSON:
        return replace(kind, slots=min(max(slots, _FEWEST_JSON_SLOTS), MAX_SLOTS))
    slots = max(slots, _FEWEST_SLOTS, min(_SMALLEST_SHARD_BYTES // kind.plane_bytes, max_rows))
    slots = min(slots, MAX_SHARD_BYTES // kind.plane_bytes, MAX_SLOTS // 2)
    return replace(kind, slots=round_up(slots, kind.unit_planes))


def corrected_slots(kind: PlaneKind, planes: int, filled_share: float) -> int:
    """The slots of a new shard, given the `planes` stored for a `filled_share` of the ring.

    `sized` goes by shapes alone, and rows that share less than it guessed would make thousands of
    shards. The first rows say little, so no shard is enlarged past half of what is stored.
    """
    if kind.has_fixed_slots:
        return kind.slots
    wanted = int(planes / min(filled_share, 1) / _SHARDS_WITH_GARBAGE)
    return max(kind.slots, min(wanted, planes // 2, MAX_SLOTS // 2))


def likely_depth(column: Column) -> int:
    """The frames in a stack: the last axis outside the image, unless it holds only colours."""
    if column.layout is None:
        return 1
    before, last = [1, 1, *column.layout.arranged[: -column.layout.plane_ndim]][-2:]
    if last in (1, COLOURS):
        return before
    return last // COLOURS if last % COLOURS == 0 else last


def guessed_rate(manifest: Manifest) -> Rate:
    """What a row adds, by its shapes alone, with no compression."""
    rate = Rate()
    for number, kind in enumerate(manifest.kinds):
        size = kind.plane_bytes + ENTRY.itemsize
        planes = likely_new_planes(planes_per_row(manifest.columns, number))
        rate = rate.plus(Rate(1, size, size).times(planes))
    return rate
