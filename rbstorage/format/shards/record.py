"""What a manifest says about a shard."""

from dataclasses import dataclass
from functools import cached_property

from rbstorage import kernel
from rbstorage.format import paths
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.planes import PlaneKind
from rbstorage.units import round_up

MAX_SHARD_BYTES = 2**30
HEADER_BYTES = 64
# The kernel reads and writes the table of a shard, so it defines an entry.
ENTRY, ENCODING_SHIFT, SIZE_MASK = kernel.ENTRY, kernel.ENCODING_SHIFT, kernel.SIZE_MASK
# The codec that stores planes as they are.
NO_CODEC = "none"


def table_offset_after(reference_bytes: int) -> int:
    return round_up(HEADER_BYTES + reference_bytes, 8)


@dataclass(frozen=True)
class ShardRecord:
    serial: int
    kind: int
    slots: int
    codec: str
    table_offset: int
    # While the shard is open `planes` is 0 and `size` is the most that it may grow to.
    planes: int
    size: int
    sealed: bool = False
    is_zarr: bool = False
    # Its place in the RAM arena, or None for a file.
    ram_offset: int | None = None

    @cached_property
    def compressed(self) -> bool:
        return self.codec != NO_CODEC

    @property
    def in_ram(self) -> bool:
        return self.ram_offset is not None

    @cached_property
    def tier(self) -> Tier:
        return DISK if self.ram_offset is None else RAM

    @cached_property
    def data_offset(self) -> int:
        return self.table_offset + self.slots * ENTRY.itemsize

    @property
    def table_end(self) -> int:
        """Where the entries that are in use end."""
        return self.table_offset + self.planes * ENTRY.itemsize

    @cached_property
    def name(self) -> str:
        return paths.shard_file(self.serial, self.kind, self.is_zarr)

    @property
    def may_have_tail(self) -> bool:
        """Whether the file may keep the unused end that it had while it was open."""
        return not self.is_zarr

    def has_final_form(self, kind: PlaneKind) -> bool:
        """A zarr store first appends to shards of our own form, and rewrites each once sealed."""
        return self.is_zarr == (kind.chunk_planes > 0)

    def occupied_bytes(self, block_bytes: int) -> int:
        """An upper bound: unused table entries are a hole, and a file may need an extent block."""
        return self.size - (self.data_offset - self.table_end) + 3 * block_bytes
