"""From a profile and a machine to a plan, by the arithmetic of the live storage."""

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rbstorage.format.manifest import Column
from rbstorage.format.schema import MAX_ROWS
from rbstorage.format.shards.record import ENTRY
from rbstorage.options import Options
from rbstorage.planner.machine import Machine
from rbstorage.planner.profile import Profile, trial_codec
from rbstorage.planner.result import KeyPlan, Plan
from rbstorage.pool import index_bytes
from rbstorage.space import forecast
from rbstorage.space.forecast import Need, Verdict, need_for, tiers_for
from rbstorage.space.room import Room
from rbstorage.units import format_size

_USUAL_BATCH_ROWS = 1000
_FEWEST_BATCHES_PER_LAP = 4
# Later frames may compress this much worse than the few that were tried.
_COMPRESSION_MARGIN = 1.25
# A volume that states no size is probed as larger than any real one.
_LARGEST_REAL_DISK_BYTES = 10**18


@dataclass(frozen=True)
class _Outcome:
    need: Need
    compressed: bool
    index_bytes: int
    room: Room
    verdict: Verdict
    starts: bool


@dataclass(frozen=True)
class _Sizer:
    profile: Profile
    options: Options
    machine: Machine
    frames_per_batch: int | None

    def batch_rows(self, rows: int) -> int:
        usual = min(_USUAL_BATCH_ROWS, rows // _FEWEST_BATCHES_PER_LAP)
        return self.frames_per_batch or max(usual, self.profile.width)

    def plane_bytes(self, compressed: bool, margin: float = 1) -> list[float]:
        return [
            kind.plane_bytes * (min((kind.ratio or 1) * margin, 1) if compressed else 1)
            for kind in self.profile.kinds
        ]

    def need(self, steps: int, *, compressed: bool, likeliest: bool = False) -> Need:
        """A cautious need, or the `likeliest`. `steps` counts along the ring's first axis."""
        manifest = self.profile.manifest
        manifest = replace(manifest, shape=(steps, *manifest.shape[1:]))
        planes = [
            sum(kind.new_planes.values()) * (kind.distinct_share if likeliest else 1)
            for kind in self.profile.kinds
        ]
        plane_bytes = self.plane_bytes(compressed, 1 if likeliest else _COMPRESSION_MARGIN)
        return need_for(manifest, planes, plane_bytes, self.batch_rows(manifest.max_rows))

    def outcome(self, steps: int) -> _Outcome:
        kinds, machine = self.profile.kinds, self.machine
        raw = self.need(steps, compressed=False)
        index = 0
        if raw.frame_bytes:
            planes = raw.steps * sum(sum(kind.new_planes.values()) for kind in kinds)
            index = index_bytes(math.ceil(planes * (1 + raw.turnover_bytes / raw.frame_bytes)))
        room, memory = machine.room(index), machine.memory_beside(index)
        compressed = self.options.compresses and any(kind.ratio is not None for kind in kinds)
        need = self.need(steps, compressed=True) if compressed else raw
        starts = need.dense_bytes <= room.disk_bytes or self._columns_fit(need.steps, room)
        is_possible = starts and memory.available_bytes >= 0
        verdict = forecast.judge(need, room) if is_possible else "no"
        return _Outcome(need, compressed, index, room, verdict, starts)

    def _columns_fit(self, rows: int, room: Room) -> bool:
        columns = [replace(column, rows=rows) for column in self.profile.manifest.all_columns]
        return tiers_for(columns, room, self.machine.disk.block_bytes) is not None

    def largest(self, is_good: Callable[[Verdict], bool]) -> int:
        width = self.profile.manifest.width
        sizes = range(1, MAX_ROWS // width + 1)
        return width * bisect.bisect(
            sizes, False, key=lambda n: not is_good(self.outcome(n).verdict)
        )

    def key_plan(self, column: Column, compressed: bool) -> KeyPlan:
        field, rows = column.field, self.profile.manifest.max_rows
        row_bytes = float(column.row_bytes)
        if column.kind is not None:
            kind = self.profile.kinds[column.kind]
            plane_bytes = self.plane_bytes(compressed)[column.kind] + ENTRY.itemsize
            row_bytes += kind.new_planes[column.number] * kind.distinct_share * plane_bytes
        stored_bytes = round(rows * row_bytes)
        return KeyPlan(field.key, field.dtype, field.shape, rows * field.row_bytes, stored_bytes)


def _full_at_step(outcome: _Outcome, room_bytes: int) -> int | None:
    need = outcome.need
    if not outcome.starts:
        return 0
    if need.peak_bytes <= room_bytes:
        return None
    step = need.full_at_step(room_bytes)
    return need.steps if step is None else step


def _source_code(value: Any) -> str:
    if isinstance(value, str) and value.isprintable() and not {'"', "\\"} & set(value):
        return f'"{value}"'
    return f"{value:_}" if type(value) is int else repr(value)


def _call(max_size: int, options: Options, others: Mapping[str, Any]) -> str:
    """The constructor call, with the arguments that differ from their defaults."""
    frames: Any = {key if len(key) > 1 else key[0]: stack for key, stack in options.stacks.items()}
    limits = options.limits
    arguments = {
        "scratch_dir": (options.scratch_dir and str(options.scratch_dir), None),
        "ndim": (options.ndim, 1),
        "existsok": (options.existsok, False),
        "auto_cleanup": (options.auto_cleanup, options.scratch_dir is None),
        "backend": (options.backend, "memmap"),
        "compression": (options.compression, "auto"),
        "frames": ((frames or "auto") if options.find_images else None, "auto"),
        "disk_budget": (limits.disk_budget, None),
        "ram_budget": (limits.ram_budget, None),
        "min_free": (limits.min_free, None),
        "preflight": (options.preflight, "raise"),
        "preallocate": (options.preallocate, False),
        "sync_every": (options.sync_every, 60),
    }
    named = [
        f"{name}={_source_code(value)}"
        for name, (value, usual) in arguments.items()
        if value != usual
    ]
    named += [f"{name}={_source_code(value)}" for name, value in others.items()]
    return f"SafeMemmapStorage({', '.join([_source_code(max_size), *named])})"


def _notes(sizer: _Sizer, outcome: _Outcome) -> tuple[list[str], list[str]]:
    profile, machine = sizer.profile, sizer.machine
    measured, assumed = list(profile.measured), list(profile.assumed)
    images = [
        kind
        for kind, planes in zip(profile.kinds, profile.manifest.kinds, strict=True)
        if planes.plane_bytes
    ]
    ratios = [f"{1 / kind.ratio:.1f}x" for kind in images if kind.ratio is not None]
    if ratios and sizer.options.may_compress:
        measured.append(
            f"{trial_codec(sizer.options)} made their frames {' and '.join(ratios)} smaller"
        )
    if len(ratios) < len(images) and sizer.options.compression != "none":
        assumed.append("no compression: only an environment or real frames can show it")
    if images and sizer.frames_per_batch is None:
        assumed.append(f"each write has at most {outcome.need.batch_steps:,} rows")
    free_bytes, available_bytes = machine.disk.free_bytes, machine.memory.available_bytes
    in_ram = ", which is RAM" if machine.disk_is_ram else ""
    if machine.directory is None:
        assumed.append(f"a disk with {format_size(free_bytes)} free")
    elif free_bytes > _LARGEST_REAL_DISK_BYTES:
        assumed.append(f"no limit in {machine.directory}{in_ram}: its volume states no size")
    else:
        measured.append(f"{format_size(free_bytes)} free in {machine.directory}{in_ram}")
    is_given = available_bytes == machine.memory.limit_bytes
    (assumed if is_given else measured).append(f"{format_size(available_bytes)} of RAM available")
    return measured, assumed


def make_plan(
    profile: Profile,
    options: Options,
    machine: Machine,
    frames_per_batch: int | None = None,
    **others: Any,
) -> Plan:
    """`others` are arguments of the storage that take no space, and only go into the call."""
    sizer, manifest = _Sizer(profile, options, machine, frames_per_batch), profile.manifest
    steps = manifest.shape[0]
    outcome = sizer.outcome(steps)
    room, fits = outcome.room, outcome.verdict != "no"
    raw_bytes, compressed_bytes = (
        sizer.need(steps, compressed=compressed, likeliest=True).stored_bytes
        for compressed in (False, True)
    )
    keys = tuple(
        sizer.key_plan(column, outcome.compressed)
        for column in manifest.columns
        if not column.field.is_empty_container
    )
    max_steps = sizer.largest(lambda verdict: verdict != "no")
    size = options.max_size if fits else forecast.round_steps(max_steps)
    measured, assumed = _notes(sizer, outcome)
    was_tried = any(kind.ratio is not None for kind in profile.kinds)
    return Plan(
        max_size=manifest.max_rows,
        stock_bytes=sum(key.stock_bytes for key in keys),
        deduplicated_bytes=raw_bytes,
        compressed_bytes=compressed_bytes if was_tried and options.may_compress else None,
        stored_bytes=compressed_bytes if outcome.compressed else raw_bytes,
        peak_bytes=outcome.need.peak_bytes,
        compressed=outcome.compressed,
        index_bytes=outcome.index_bytes,
        directory=machine.directory,
        runs=machine.limits.runs,
        disk_room_bytes=room.disk_bytes,
        ram_room_bytes=room.ram_bytes,
        fits=fits,
        verdict=outcome.verdict,
        disk_full_at_step=_full_at_step(outcome, room.disk_bytes),
        ram_full_at_step=_full_at_step(outcome, room.total_bytes),
        max_steps=max_steps,
        max_steps_on_disk=sizer.largest(lambda verdict: verdict == "disk"),
        max_steps_compressed=sizer.outcome(max(max_steps // manifest.width, 1)).compressed,
        keys=keys,
        measured=tuple(measured),
        assumed=tuple(assumed),
        call=_call(size, options, others) if size else None,
    )
