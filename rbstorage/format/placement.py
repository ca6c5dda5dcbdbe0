"""Where a shard or column lives: in a file, or in the *arena*, one nameless file in RAM."""

import enum
from collections.abc import Iterable
from typing import Protocol

from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.units import round_up


class Tier(enum.IntEnum):
    DISK = 0
    RAM = 1

    @property
    def other(self) -> "Tier":
        return Tier(1 - self)


DISK, RAM = Tier.DISK, Tier.RAM


class Placed(Protocol):
    """A shard or a column."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def ram_offset(self) -> int | None: ...


def arena_extents(items: Iterable[Placed]) -> list[tuple[int, int]]:
    """The start and end of each item that is in RAM, in order."""
    return sorted(
        (item.ram_offset, item.ram_offset + round_up(item.size, PAGE_BYTES))
        for item in items
        if item.ram_offset is not None
    )


def free_arena_offset(size: int, items: Iterable[Placed], floor: int) -> int:
    """The first gap in the arena, from `floor` on, that takes `size` bytes beside `items`."""
    offset, size = floor, round_up(size, PAGE_BYTES)
    for start, stop in arena_extents(items):
        if start - offset >= size:
            break
        offset = max(offset, stop)
    return offset
