"""The description of a store, in any version: its shape, columns, kinds of planes and shards."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import xxhash

from rbstorage.format import paths
from rbstorage.format.history import History
from rbstorage.format.ids import ID
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.planes import Layout, PlaneKind
from rbstorage.format.schema import CARRIERS, Field
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.zarr_index import INDEX_ENTRY_BYTES, column_chunks, column_index

# The version that new stores get.
FORMAT_VERSION = 3
MAX_KINDS = 32
# The number of the column of row checksums. It follows the keys' columns, so this is its index too.
CHECKSUMS = -1
_CHECKSUMS_FIELD = Field(("(row checksums)",), "uint64", (2,), ("dict",))


@dataclass(frozen=True)
class Column:
    """The file of one key: its values, or the ids of its planes if it has a `kind`."""

    number: int
    field: Field
    layout: Layout | None
    kind: int | None
    rows: int
    is_zarr: bool
    ram_offset: int | None = None
    # Of the written rows, in a store that no longer changes.
    digest: str | None = None

    @property
    def in_ram(self) -> bool:
        return self.ram_offset is not None

    @property
    def tier(self) -> Tier:
        return DISK if self.ram_offset is None else RAM

    @cached_property
    def dtype(self) -> np.dtype:
        return CARRIERS[self.field.dtype] if self.kind is None else ID

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        if self.kind is None:
            return self.field.shape
        return (self.layout.planes if self.layout else 1,)

    @cached_property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape)

    @cached_property
    def size(self) -> int:
        if not self.is_zarr or not self.row_bytes:
            return self.rows * self.row_bytes
        chunk_rows, chunks = column_chunks(self.rows, self.row_bytes)
        return chunks * (chunk_rows * self.row_bytes + INDEX_ENTRY_BYTES)

    @property
    def trailer(self) -> list[tuple[int, list[bytes]]]:
        """What follows the rows in the file."""
        if not self.is_zarr or not self.row_bytes:
            return []
        offset, index = column_index(self.rows, self.row_bytes)
        return [(offset, [index])]

    @cached_property
    def name(self) -> str:
        if self.number == CHECKSUMS:
            return paths.CHECKSUMS_FILE
        return paths.column_file(self.number, self.field.key, len(self.row_shape), self.is_zarr)


def checksums_column(rows: int, ram_offset: int | None = None, digest: str | None = None) -> Column:
    """It belongs to no key. `durability/checksums.py` says what it holds."""
    return Column(CHECKSUMS, _CHECKSUMS_FIELD, None, None, rows, False, ram_offset, digest)


def as_bytes(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1).view(np.uint8)


def column_digest(rows: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(as_bytes(rows).data)


@dataclass(frozen=True)
class Manifest:
    identity: str
    backend: str
    # "store", "temporary" or "checkpoint"; or "loading" while it holds only a part of a checkpoint.
    role: str
    boot_id: str
    # The capacity along each of the storage's `ndim` axes; rows count through it in C order.
    shape: tuple[int, ...] = (0,)
    kinds: tuple[PlaneKind, ...] = ()
    columns: tuple[Column, ...] = ()
    shards: tuple[ShardRecord, ...] = ()
    next_serial: int = 1
    version: int = FORMAT_VERSION
    # None in version 1, and while there are no keys.
    checksums: Column | None = None
    # Of the files that the run itself wrote, which tells them from a copy.
    fingerprint: str = ""
    history: History = field(default_factory=History)

    @cached_property
    def all_columns(self) -> tuple[Column, ...]:
        """Those of the keys, and then that of the checksums."""
        return (*self.columns, self.checksums) if self.checksums else self.columns

    def with_columns(self, columns: Iterable[Column]) -> "Manifest":
        """`columns` replace `all_columns`."""
        by_number = {column.number: column for column in columns}
        checksums = by_number.pop(CHECKSUMS, None)
        return replace(self, columns=tuple(by_number.values()), checksums=checksums)

    def with_first_columns(self, count: int) -> "Manifest":
        """Without the keys that a write added before it was cut off."""
        checksums = self.checksums if count else None
        return replace(self, columns=self.columns[:count], checksums=checksums)

    @cached_property
    def stored_row_bytes(self) -> int:
        """What one row takes in the columns."""
        return sum(column.row_bytes for column in self.all_columns)

    @cached_property
    def max_rows(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def width(self) -> int:
        """The rows in one time step."""
        return math.prod(self.shape[1:])

    def in_whole_steps(self, rows: int) -> int:
        """`rows`, less those of a time step that is only partly written."""
        return rows // self.width * self.width

    @property
    def placed(self) -> list[Column | ShardRecord]:
        """Everything that takes space."""
        return [*(column for column in self.all_columns if column.size), *self.shards]

    def is_final(self, record: ShardRecord) -> bool:
        """Whether a shard is a file that will never be written again."""
        is_sealed_file = record.sealed and not record.in_ram
        return is_sealed_file and record.has_final_form(self.kinds[record.kind])
