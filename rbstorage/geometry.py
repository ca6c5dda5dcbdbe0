"""The shape of a store for a set of keys: which are cut into planes, and how large shards are.

The live store and the planner share it, so that a plan describes the store that a run will make.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rbstorage.errors import SchemaError
from rbstorage.format.backends import BACKENDS
from rbstorage.format.ids import MAX_SLOTS
from rbstorage.format.manifest import MAX_KINDS, Column, Manifest, checksums_column
from rbstorage.format.planes import Layout, PlaneKind
from rbstorage.format.schema import JSON, Field, Key, check_fields, show_key
from rbstorage.format.shards.record import MAX_SHARD_BYTES
from rbstorage.options import FrameStack, Options
from rbstorage.space.forecast import SHARDS_PER_BUFFER
from rbstorage.units import round_up

_SHORTEST_SIDE = 16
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
    return 3 if outer and outer[-1] % 3 == 0 else 1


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


def _image_axis(shape: list[int]) -> int | None:
    """The first of two adjacent long axes: an equal pair, else the largest area, else the last."""
    pairs = [
        (shape[axis] == shape[axis + 1], shape[axis] * shape[axis + 1], axis)
        for axis in range(len(shape) - 1)
        if min(shape[axis : axis + 2]) >= _SHORTEST_SIDE
    ]
    return max(pairs)[-1] if pairs else None


def stack_for(key: Key, stacks: Mapping[Key, FrameStack]) -> FrameStack | None:
    return stacks.get(key) or (stacks.get(key[1:]) if key[:1] == ("next",) else None)


def find_layout(field: Field, stack: FrameStack | None, find_images: bool) -> Layout | None:
    """None for a key that is stored dense."""
    if not field.row_bytes or (stack is None and not find_images):
        return None
    view, axes = list(field.shape), list(range(len(field.shape)))
    if stack is not None:
        split = len(view) + stack.dim
        if split < 0 or view[split] % stack.n:
            raise SchemaError(
                f"{show_key(field.key)} has shape {field.shape}, so its axis {stack.dim} cannot "
                f"hold {stack.n} frames. Give frames= the N and dim of your CatFrames."
            )
        view[split : split + 1] = [stack.n, view[split] // stack.n]
        axes = [axis for axis in range(len(view)) if axis != split]
    first = _image_axis([view[axis] for axis in axes])
    if first is None and stack is None:
        return None
    plane = axes if first is None else axes[first : first + 2]
    others = [axis for axis in range(len(view)) if axis not in plane]
    return Layout(tuple(view), (*others, *plane), len(plane))


def with_fields(manifest: Manifest, fields: Sequence[Field], options: Options) -> Manifest:
    """`manifest` with a column for each of the new `fields`, all of them on disk."""
    check_fields([*(column.field for column in manifest.columns), *fields])
    numbers = {(kind.dtype, kind.shape): number for number, kind in enumerate(manifest.kinds)}
    backend, columns = BACKENDS[manifest.backend], list(manifest.columns)
    for field in fields:
        layout = find_layout(field, stack_for(field.key, options.stacks), options.find_images)
        kind = None
        if layout is not None or field.dtype == JSON:
            shape = layout.plane_shape if layout else ()
            kind = numbers.setdefault((field.dtype, shape), len(numbers))
        if len(numbers) > MAX_KINDS:
            raise SchemaError(
                f"{show_key(field.key)} would make {len(numbers)} different sizes or dtypes of "
                f"image, but the limit is {MAX_KINDS}. Use frames=None, or drop some keys."
            )
        columns.append(backend.new_column(len(columns), field, layout, kind, manifest.max_rows))
    kinds = list(manifest.kinds)
    for dtype, shape in list(numbers)[len(kinds) :]:
        row_planes = planes_per_row(columns, len(kinds))
        new = backend.new_kind(PlaneKind(dtype, shape, 1), row_planes, options.codec)
        kinds.append(sized(new, row_planes, manifest.max_rows))
    checksums = manifest.checksums or checksums_column(manifest.max_rows)
    return replace(manifest, kinds=tuple(kinds), columns=tuple(columns), checksums=checksums)
