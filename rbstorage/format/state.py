"""The small record that changes with every write, and says which manifest holds."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

import xxhash

from rbstorage.format.manifest import MAX_KINDS
from rbstorage.format.shards.record import ShardRecord

MAGIC = b"RBSTATE\n"
# A store pads the file with zeros: btrfs needs new space each time that a smaller one changes.
STATE_BYTES = 4096


class Tally(ctypes.Structure):
    """The counts that a write commits, with one assignment."""

    _fields_ = (
        # Columns past this count belong to a write that has not landed.
        ("columns", ctypes.c_int64),
        # Every row below `length` is written, and none from `high` on has been touched.
        ("length", ctypes.c_int64),
        ("high", ctypes.c_int64),
        # The time step written last, or -1.
        ("last_step", ctypes.c_int64),
        ("rows_written", ctypes.c_int64),
        ("commits", ctypes.c_int64),
    )
    columns: int
    length: int
    high: int
    last_step: int
    rows_written: int
    commits: int


# For each kind, the *fill* of its open shard: the planes and data bytes that it holds.
Fills = ctypes.c_uint64 * MAX_KINDS


def pack_fill(planes: int, data_bytes: int) -> int:
    """One word, so that a fill changes in one step."""
    return planes << 32 | data_bytes


def unpack_fill(word: int) -> tuple[int, int]:
    return divmod(word, 2**32)


def as_sealed(record: ShardRecord, fills: Sequence[int]) -> ShardRecord:
    """The record that a shard would have if it were sealed now."""
    if record.sealed:
        return record
    planes, data_bytes = unpack_fill(fills[record.kind])
    return replace(record, planes=planes, size=record.data_offset + data_bytes, sealed=True)


class State(ctypes.Structure):
    _fields_ = (
        ("magic", ctypes.c_char * 8),
        ("version", ctypes.c_uint64),
        ("manifest_slot", ctypes.c_uint64),
        ("manifest_digest", ctypes.c_uint64),
        # Everything was synced, and nothing has changed since.
        ("clean", ctypes.c_uint64),
        # Rows are being changed with no redo record on disk, or moved.
        ("in_doubt", ctypes.c_uint32),
        # Rows may have been edited since they got their checksums. Only earlier releases set it.
        ("has_views", ctypes.c_uint32),
        ("tally", Tally),
        ("fills", Fills),
    )

    def packed(self) -> bytes:
        body = bytes(self)
        return body + xxhash.xxh3_64_digest(body)


def manifest_digest(text: bytes) -> int:
    return xxhash.xxh3_64_intdigest(text.rstrip(b" "))
