"""From a profile and a machine, this one or another, to a plan, by the live storage's forecast."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rbstorage.format import files
from rbstorage.format.manifest import Column
from rbstorage.format.shards.record import ENTRY
from rbstorage.options import Options, parse_options
from rbstorage.planner.profile import KindProfile, Profile, trial_codec
from rbstorage.planner.result import KeyPlan, Plan
from rbstorage.space.forecast import Evidence, Need, Rate, forecast
from rbstorage.space.room import Room
from rbstorage.space.sharing import WORTHWHILE_SHARE
from rbstorage.space.verdict import ADDRESS_LIMIT, Machine, round_steps
from rbstorage.system import disk, io, memory, mmap, paths
from rbstorage.system.directory import Directory
from rbstorage.system.disk import Disk
from rbstorage.system.memory import Memory
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.system.ranks import current_rank
from rbstorage.units import format_size

_USUAL_BATCH_ROWS = 1000
_FEWEST_BATCHES_PER_LAP = 4
# A live store measures slightly more than the planes' own bytes. Without this allowance, it would
# warn of a `max_steps` whose frames do not compress.
_LIVE_EXCESS = 1.005
# A volume that states no size is probed as larger than any real one.
_LARGEST_REAL_DISK_BYTES = 10**18
_FITS = {"disk": "fits on disk", "ram": "fits only with the RAM fallback", "no": "does not fit"}
# The directory, which is None for another machine's disk, and that machine.
Place = tuple[str | None, Machine]


@dataclass(frozen=True)
class _Sizer:
    profile: Profile
    options: Options
    frames_per_batch: int | None

    @property
    def compresses(self) -> bool:
        return self.options.compresses and any(k.ratio is not None for k in self.profile.kinds)

    def _likeliest_plane(self, kind: KindProfile, compressed: bool) -> Rate:
        """One plane of the first lap. Where its bytes are still rising, one from the middle."""
        doublings = math.log2(self.profile.manifest.max_rows / 2 / max(self.profile.rows, 1))
        return _plane(kind, compressed).compressed_worse(kind.growth ** max(doublings, 0))

    def likeliest_bytes(self, *, compressed: bool) -> int:
        """With the ring just full."""
        rate = Rate()
        for kind in self.profile.kinds:
            planes = sum(kind.new_planes.values()) * kind.distinct_share
            rate = rate.plus(self._likeliest_plane(kind, compressed).times(planes))
        return forecast(
            self.profile.manifest, self._evidence(rate, compressed)
        ).expected.stored_bytes

    def cautious(self, rows: int | None = None) -> Need:
        """For a ring of `rows`, by default the planned one."""
        manifest, rate = self.profile.manifest, Rate()
        if rows is not None:
            manifest = replace(manifest, shape=(rows // manifest.width, *manifest.shape[1:]))
        for kind in self.profile.kinds:
            rate = rate.plus(_plane(kind, self.compresses).times(sum(kind.new_planes.values())))
        evidence = self._evidence(rate.times(_LIVE_EXCESS), self.compresses, manifest.max_rows)
        return forecast(manifest, evidence).cautious

    def _evidence(self, rate: Rate, compressed: bool, max_rows: int = 0) -> Evidence:
        profile, max_rows = self.profile, max_rows or self.profile.manifest.max_rows
        usual = min(_USUAL_BATCH_ROWS, max_rows // _FEWEST_BATCHES_PER_LAP)
        batch_rows = self.frames_per_batch or max(usual, profile.width)
        first_bytes = sum(
            k.first_planes * _plane(k, compressed).stored_bytes for k in profile.kinds
        )
        frame_bytes = math.ceil(profile.rows * rate.stored_bytes + first_bytes)
        growth = max((kind.growth for kind in profile.kinds), default=1)
        return Evidence(rate, rate, batch_rows, profile.rows, frame_bytes, growth=growth)

    def max_steps(self, machine: Machine, *, on_disk: bool) -> int:
        return machine.max_steps(self.cautious, on_disk=on_disk, width=self.profile.manifest.width)

    def key_plan(self, column: Column) -> KeyPlan:
        field, rows = column.field, self.profile.manifest.max_rows
        row_bytes = float(column.row_bytes)
        if column.kind is not None:
            kind = self.profile.kinds[column.kind]
            plane_bytes = self._likeliest_plane(kind, self.compresses).stored_bytes
            row_bytes += kind.new_planes[column.number] * kind.distinct_share * plane_bytes
        stored_bytes = round(rows * row_bytes)
        return KeyPlan(field.key, field.dtype, field.shape, rows * field.row_bytes, stored_bytes)


def _plane(kind: KindProfile, compressed: bool) -> Rate:
    ratio = kind.ratio if compressed and kind.ratio is not None else 1
    return Rate(1, kind.plane_bytes + ENTRY.itemsize, ratio * kind.plane_bytes + ENTRY.itemsize)


def _full_at_step(need: Need, machine: Machine, room_bytes: int) -> int | None:
    if not machine.can_start(need):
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
    given = options.arguments()
    usual = parse_options(options.max_size).arguments()
    usual["auto_cleanup"] = options.scratch_dir is None
    if options.stacks:
        given["frames"] = dict(zip(given["frames"], options.stacks.values(), strict=True))
    changed = {name: value for name, value in given.items() if value != usual[name]}
    named = [f"{name}={_source_code(value)}" for name, value in {**changed, **others}.items()]
    return f"SafeMemmapStorage({', '.join([_source_code(max_size), *named])})"


def _is_compression_unknown(sizer: _Sizer) -> bool:
    kinds = zip(sizer.profile.kinds, sizer.profile.manifest.kinds, strict=True)
    is_unknown = any(planes.plane_bytes and kind.ratio is None for kind, planes in kinds)
    return is_unknown and sizer.options.compression != "none"


def _notes(sizer: _Sizer, need: Need, place: Place) -> tuple[list[str], list[str]]:
    profile, (directory, machine) = sizer.profile, place
    measured, assumed = list(profile.measured), list(profile.assumed)
    ratios = [f"{1 / kind.ratio:.1f}x" for kind in profile.kinds if kind.ratio is not None]
    if ratios and sizer.options.may_compress:
        measured.append(
            f"{trial_codec(sizer.options)} made their frames {' and '.join(ratios)} smaller"
        )
    if _is_compression_unknown(sizer):
        assumed.append("no compression: only an environment or real frames can show it")
    if sizer.frames_per_batch is None and any(k.plane_bytes for k in profile.manifest.kinds):
        assumed.append(f"each write has at most {need.batch_steps:,} rows")
    free_bytes, available_bytes = machine.disk.free_bytes, machine.memory.available_bytes
    in_ram = ", which is RAM" if machine.disk_is_ram else ""
    if directory is None:
        assumed.append(f"a disk with {format_size(free_bytes)} free")
    elif free_bytes > _LARGEST_REAL_DISK_BYTES:
        assumed.append(f"no limit in {directory}{in_ram}: its volume states no size")
    else:
        measured.append(f"{format_size(free_bytes)} free in {directory}{in_ram}")
    is_given = available_bytes == machine.memory.limit_bytes
    (assumed if is_given else measured).append(f"{format_size(available_bytes)} of RAM available")
    if machine.spare_addresses is not None:
        measured.append(f"{ADDRESS_LIMIT} leaves {format_size(machine.spare_addresses)} to map")
    return measured, assumed


def _advice(sizer: _Sizer, machine: Machine, stored_bytes: int) -> Iterator[str]:
    """What is printed beside the verdict."""
    for condition, profile, is_always_shown in sizer.profile.alternatives:
        other = replace(sizer, profile=profile)
        size = other.likeliest_bytes(compressed=other.compresses)
        if is_always_shown or size <= WORTHWHILE_SHARE * stored_bytes:
            fits = _FITS[machine.judge(other.cautious())]
            yield f"{condition}, it takes {format_size(size)} and {fits}."
    yield from sizer.profile.advice
    if _is_compression_unknown(sizer):
        yield (
            "Compression will shrink the frames, unless they are noise. To measure by how much, "
            "plan from the environment: --env NAME, or rbstorage.plan(env, ...)."
        )


def make_plan(
    profile: Profile,
    options: Options,
    place: Place,
    frames_per_batch: int | None = None,
    **others: Any,
) -> Plan:
    """`others` are arguments of the storage that take no space, and only go into the call."""
    sizer, manifest = _Sizer(profile, options, frames_per_batch), profile.manifest
    (directory, machine), need = place, sizer.cautious()
    room, verdict = machine.room(need), machine.judge(need)
    raw_bytes, compressed_bytes = (sizer.likeliest_bytes(compressed=each) for each in (False, True))
    stored_bytes = compressed_bytes if sizer.compresses else raw_bytes
    keys = tuple(sizer.key_plan(c) for c in manifest.columns if not c.field.is_empty_container)
    max_steps = sizer.max_steps(machine, on_disk=False)
    size = options.max_size if verdict != "no" else round_steps(max_steps)
    measured, assumed = _notes(sizer, need, place)
    was_tried = any(kind.ratio is not None for kind in profile.kinds)
    return Plan(
        max_size=manifest.max_rows,
        stock_bytes=sum(key.stock_bytes for key in keys),
        deduplicated_bytes=raw_bytes,
        compressed_bytes=compressed_bytes if was_tried and options.may_compress else None,
        stored_bytes=stored_bytes,
        peak_bytes=need.peak_bytes,
        compressed=sizer.compresses,
        index_bytes=need.index_bytes,
        directory=directory,
        runs=machine.limits.runs,
        disk_room_bytes=room.disk_bytes,
        ram_room_bytes=room.ram_bytes,
        fits=verdict != "no",
        verdict=verdict,
        disk_full_at_step=_full_at_step(need, machine, room.disk_bytes),
        ram_full_at_step=_full_at_step(need, machine, room.total_bytes),
        max_steps=max_steps,
        max_steps_on_disk=sizer.max_steps(machine, on_disk=True),
        max_steps_compressed=sizer.compresses,
        keys=keys,
        measured=tuple(measured),
        assumed=tuple(assumed),
        call=_call(size, options, others) if size else None,
        advice=tuple(_advice(sizer, machine, stored_bytes)),
    )


def find_place(
    options: Options, runs: int | None, disk_bytes: int | None, ram_bytes: int | None
) -> Place:
    """Sizes that are given stand for an empty disk and idle memory."""
    rank = current_rank()
    limits = replace(options.limits, runs=runs or (rank.on_node if rank else 1))
    if ram_bytes is None and not io.HAS_MEMFD:
        limits = replace(limits, ram_budget=0)
    ram = memory.probe_memory() if ram_bytes is None else Memory(ram_bytes, ram_bytes)
    if disk_bytes is not None:
        return None, Machine(limits, Disk(disk_bytes, disk_bytes, None, PAGE_BYTES, None), ram)

    directory, held_bytes = options.scratch_dir or disk.temporary_root(), 0
    nearest = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    if not os.path.isdir(nearest):
        raise NotADirectoryError(f"{nearest} is a file, so {directory} cannot hold a store.")
    if not paths.can_write_in(nearest):
        raise PermissionError(f"{nearest} cannot be written. Choose another directory.")
    if options.scratch_dir is not None:
        own = rank.directory_in(directory) if rank else directory
        held_bytes = files.occupied_bytes(Directory(own))
    in_ram = disk.file_system(directory).in_ram
    # An earlier run's store counts as ours, because the new one resumes or replaces it.
    machine = Machine(limits, disk.probe_disk(directory), ram, in_ram, Room(held_bytes))
    return str(directory), replace(machine, spare_addresses=mmap.spare_addresses())
