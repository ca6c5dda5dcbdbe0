"""Permission to take space.

Whatever makes the store larger first calls `claim`. So it stays within the user's budgets, and
leaves `min_free` of the disk and a margin of memory to others. What the store holds is worked out
from the manifest, as an upper bound. What the machine has is probed.

Part of each tier is a *reserve*, as large as its largest shard. Ordinary writes may not use it, so
compaction always has room to copy a shard before freeing it, and a full ring can go on turning.

A probe costs more than a small write. So a probe grants a *credit*, an eighth of what is spare,
which later claims and the kernel draw on for a tenth of a second. Others may fill the disk
meanwhile: the write then fails with an error, which callers treat like a refused claim.
"""

import errno
import math
import time
from dataclasses import replace

import numpy as np

from rbstorage import kernel
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.shards.record import MAX_SHARD_BYTES, ShardRecord
from rbstorage.pool import NoRoom
from rbstorage.space.footprint import Footprint
from rbstorage.space.room import (
    Limits,
    Room,
    lacks_inodes,
    min_free_of,
    ram_cap,
    room_for,
    spare_memory,
)
from rbstorage.space.verdict import ADDRESS_LIMIT, KEPT_ADDRESS_BYTES, Machine
from rbstorage.store.capacity.reservation import Reservation
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import Header
from rbstorage.system import disk, io, memory, mmap
from rbstorage.system.held_directory import HeldDirectory
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.units import format_size

_MOST_CREDIT_BYTES = 2**25
_CREDIT_SECONDS = 0.1
_SHARDS_PER_ROOM = 32


class Budget:
    """Callers hold the lock."""

    def __init__(
        self, header: Header, catalog: Catalog, directory: HeldDirectory, limits: Limits
    ) -> None:
        self._own, self._journal, self._catalog = header.budget, header.journal, catalog
        self.directory = directory
        self.limits = limits if io.HAS_MEMFD else replace(limits, ram_budget=0)
        self._probed = (-math.inf, Room())
        self._measured: Footprint | None = None
        self._freed_soon_bytes = 0
        self._file_system = directory.file_system()
        self.rewrites_in_place = self._file_system.rewrites_in_place
        # Network file systems report blocks of a megabyte, but allocate far less.
        self.block_bytes = min(directory.probe().block_bytes, 2**16)
        self.reservation = Reservation(
            header.reservation,
            directory,
            self.block_bytes,
            self._file_system.copy_on_write,
            lambda: self._in_use().disk_bytes,
        )

    def share(self, runs: int, runs_on_disk: int) -> None:
        self.limits = replace(self.limits, runs=runs, runs_on_disk=runs_on_disk)
        self._probed = (-math.inf, Room())

    def _footprint(self) -> Footprint:
        manifest = self._catalog.manifest
        if self._measured is None or self._measured.manifest is not manifest:
            self._measured = Footprint(manifest, self.block_bytes)
        return self._measured

    def _open_shards(self) -> list[ShardRecord]:
        return list(map(self._catalog.as_sealed, self._footprint().open_shards))

    def _in_use(self) -> Room:
        sizes = list(self._footprint().fixed_bytes)
        sizes[DISK] += self._journal.file_bytes
        for each in self._open_shards():
            sizes[each.tier] += each.occupied_bytes(PAGE_BYTES if each.in_ram else self.block_bytes)
        return Room(*sizes)

    def held(self) -> Room:
        """An upper bound on what the store occupies."""
        return self._in_use().plus(DISK, self.reservation.size)

    def room(self, held: Room | None = None) -> Room:
        """The most that the store may occupy now."""
        machine = self.directory.probe(), memory.probe_memory()
        in_ram = self._file_system.in_ram
        room = room_for(self.limits, *machine, disk_is_ram=in_ram, held=held or self.held())
        # What was preallocated stays ours when others go on to fill the volume.
        room = Room(max(room.disk_bytes, self.reservation.planned_bytes), room.ram_bytes)
        self._probed = (time.monotonic(), room)
        return room

    def room_for_another_store(self, freed_bytes: int) -> tuple[Room, Room]:
        """Its room beside the present one, and once that has freed so much of the disk."""
        machine, in_ram = memory.probe_memory(), self._file_system.in_ram
        beside, instead = (
            room_for(self.limits, self._volume_with(size), machine, disk_is_ram=in_ram)
            for size in (0, freed_bytes)
        )
        return beside, instead

    def expect_freed(self, size: int) -> None:
        """Have forecasts count on the disk that a store which is set aside will give back."""
        self._freed_soon_bytes = size

    def _volume_with(self, freed_bytes: int) -> disk.Disk:
        volume = self.directory.probe()
        return replace(volume, free_bytes=volume.free_bytes + freed_bytes)

    def machine(self, index_bytes: int) -> Machine:
        """For a forecast. `index_bytes` is the present size of the digest index."""
        return Machine(
            self.limits,
            self._volume_with(self._freed_soon_bytes),
            memory.probe_memory(),
            self._file_system.in_ram,
            self.held(),
            index_bytes,
            self.reservation.planned_bytes,
            mmap.spare_addresses(),
        )

    def reserve_bytes(self, tier: Tier) -> int:
        """What compacting any one shard of a tier may take."""
        shards = (record for record in self._open_shards() if record.tier is tier)
        sizes = [record.occupied_bytes(self.block_bytes) for record in shards]
        return max([*sizes, self._footprint().largest_shard_bytes[tier]])

    def spare(self, tier: Tier, unlisted_bytes: int = 0) -> int:
        """What a tier can still take, its reserve included."""
        held = self.held().plus(tier, unlisted_bytes)
        spare = self.room(held).of(tier) - held.of(tier)
        return max(spare + (self.reservation.size if tier is DISK else 0), 0)

    def claim(
        self, tier: Tier, size: int, *, use_reserve: bool = False, unlisted_bytes: int = 0
    ) -> None:
        """Raise NoRoom unless `size` more bytes fit. `unlisted_bytes` are in no manifest yet."""
        own, now = self._own, time.monotonic()
        if now > own.credits_expire:
            own.credits[:], own.credits_expire = (0, 0), now + _CREDIT_SECONDS
        if size <= own.credits[tier]:
            own.credits[tier] -= size
        else:
            spare, reserve = self.spare(tier, unlisted_bytes), self.reserve_bytes(tier)
            own.credits[tier] = min(max(spare - reserve - size, 0) // 8, _MOST_CREDIT_BYTES)
            if size > (spare if use_reserve else spare - reserve):
                raise NoRoom(tier, size, self.reason(tier))
        if tier is DISK:
            self.reservation.make_room(size + unlisted_bytes)

    def claim_addresses(self, tier: Tier, size: int, *, use_reserve: bool = False) -> None:
        """Under `ulimit -v` every mapping counts, and sampling needs some addresses to go on."""
        spare = mmap.spare_addresses()
        kept = KEPT_ADDRESS_BYTES // 2 if use_reserve else KEPT_ADDRESS_BYTES
        if spare is not None and size > spare - kept:
            raise NoRoom(tier, size, f"{ADDRESS_LIMIT} leaves {format_size(spare)} to map")

    def shard_bytes(self, tier: Tier) -> int:
        """The most that a new shard should hold, so that the reserve stays a small share."""
        probed_at, room = self._probed
        # Where room was ample, the last probe will do: each append is claimed by itself.
        is_ample = room.of(tier) >= _SHARDS_PER_ROOM * MAX_SHARD_BYTES
        if not is_ample or time.monotonic() > probed_at + _CREDIT_SECONDS:
            room = self.room()
        most = max(room.of(tier) // _SHARDS_PER_ROOM, 16 * PAGE_BYTES)
        limit = disk.max_file_bytes()
        return most if limit is None else min(most, limit // 4)

    def before_writing(self, part: np.ndarray) -> None:
        """Rewriting blocks that are shared, or copied on write, takes new space."""
        if not self.rewrites_in_place and not kernel.can_write(part):
            reason = f"{self._file_system.name} has no room to rewrite a column"
            raise NoRoom(DISK, part.nbytes, reason)

    def _option_for(self, tier: Tier) -> int | None:
        return self.limits.ram_budget if tier is RAM else self.limits.disk_budget

    def is_limited_by_option(self, tier: Tier) -> bool:
        """Whether it is the user's budget that limits a tier, and not the machine."""
        budget = self._option_for(tier)
        return budget is not None and budget - self.held().of(tier) <= self.spare(tier)

    def reason(self, tier: Tier) -> str:
        """What limits a tier, in words."""
        spare, held = self.spare(tier), self.held().of(tier)
        if self.is_limited_by_option(tier):
            return f"{tier.name.lower()}_budget is {format_size(self._option_for(tier) or 0)}"
        volume, machine = self.directory.probe(), memory.probe_memory()
        available = f"{format_size(machine.available_bytes)} of memory is available"
        if tier is RAM:
            cap = ram_cap(self.limits, volume, machine)
            if cap - held > spare:
                return available
            if cap == volume.max_file_bytes:
                return f"ulimit -f allows files of {format_size(cap)}"
            return f"the default ram_budget is {format_size(cap)}"
        if lacks_inodes(volume):
            return f"the volume has {volume.free_inodes} free inodes"
        min_free = min_free_of(self.limits, volume)
        if self._file_system.in_ram and spare_memory(machine) < volume.free_bytes - min_free:
            return f"the volume is in RAM, and {available}"
        kept = f", and min_free is {format_size(min_free)}" if min_free else ""
        return f"the volume has {format_size(volume.free_bytes)} free{kept}"

    def explain(self, shortage: NoRoom) -> str:
        """The kernel says "No space left" for inodes too, and "File too large" for a ulimit."""
        volume, cause = self.directory.probe(), getattr(shortage.__cause__, "errno", None)
        if cause == errno.EFBIG and volume.max_file_bytes is not None:
            return f"ulimit -f allows files of {format_size(volume.max_file_bytes)}"
        if cause == errno.ENOSPC and shortage.tier is DISK and lacks_inodes(volume):
            return self.reason(DISK)
        return shortage.reason
