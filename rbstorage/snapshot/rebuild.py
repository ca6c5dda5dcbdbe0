"""A snapshot of a store whose state and manifest cannot be trusted, from its other files.

The schema gives the columns. The shards are whichever the directory has, each as far as it is
sound. The rows are all that have a write number. Which of them are right is still to be checked.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rbstorage.errors import CorruptStoreError
from rbstorage.format import files
from rbstorage.format.durability.checksums import NUMBER
from rbstorage.format.durability.redo import Change
from rbstorage.format.ids import serial_of
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.paths import serial_in
from rbstorage.format.shards.record import HEADER_BYTES, ShardRecord
from rbstorage.format.shards.salvage import sound_part
from rbstorage.format.shards.shard import read_header
from rbstorage.format.state import MAGIC, State, Tally
from rbstorage.format.versions.validation import check_shard
from rbstorage.snapshot.damage import Progress, check_size, column_pieces
from rbstorage.snapshot.metadata import known_digests
from rbstorage.snapshot.snapshot import Snapshot, pending_change
from rbstorage.snapshot.sources import Folder, whole_file
from rbstorage.units import round_up


def bytes_to_rebuild(source: Folder) -> int:
    return sum(source.size(name) or 0 for name in files.shard_files(source.directory))


def rebuild(source: Folder, schema: Manifest, state: State | None, progress: Progress) -> Snapshot:
    """`state` is of any age. It only tells of rows that are lost, and of a redo record."""
    redo = None
    if state is not None:
        with contextlib.suppress(CorruptStoreError):
            redo = pending_change(source, state, schema)
        state = redo.state if redo else state
    whole = _snapshot(source, schema, redo, schema.max_rows, state)
    for column in schema.all_columns:
        if column.size:
            check_size(whole, column)
    length = max(_rows_in_use(whole), min(state.tally.length, schema.max_rows) if state else 0)
    length = round_up(length, schema.width)
    shards = _sound_shards(source, _snapshot(source, schema, redo, length, state), progress)
    # A lost shard's serial may be used again: every row that has one of its ids is dropped.
    next_serial = max((record.serial for record in shards), default=0) + 1
    manifest = replace(schema, shards=shards, next_serial=next_serial)
    return _snapshot(source, manifest, redo, length, state)


def _snapshot(
    source: Folder, manifest: Manifest, redo: Change | None, length: int, old: State | None
) -> Snapshot:
    rows_written, commits = (old.tally.rows_written, old.tally.commits) if old else (0, 0)
    tally = Tally(len(manifest.columns), length, length, -1, rows_written, commits)
    return Snapshot(source, State(MAGIC, manifest.version, tally=tally), manifest, redo)


def _rows_in_use(whole: Snapshot) -> int:
    length, column = 0, whole.manifest.checksums
    for start, records in column_pieces(whole, column) if column else ():
        if len(used := np.flatnonzero(records[:, NUMBER])):
            length = start + int(used[-1]) + 1
    return length


def _sound_shards(source: Folder, rows: Snapshot, progress: Progress) -> tuple[ShardRecord, ...]:
    found: dict[int, ShardRecord] = {}
    known, kinds = known_digests(source), rows.manifest.kinds
    serials_used = functools.cache(functools.partial(_serials_used, rows))
    # A Zarr shard comes first. A file of the same serial is what it was made from.
    for name in sorted(files.shard_files(source.directory)):
        size = source.size(name) or 0
        if serial_in(name) not in found:
            record = _as_in_header(source, name, size, rows.manifest, serials_used)
            if record is not None:
                kind = kinds[record.kind]
                if record := sound_part(record, kind, whole_file(source, record), known):
                    with contextlib.suppress(ValueError):
                        check_shard(record, kind)
                        found[record.serial] = record
        progress(size)
    return tuple(found[serial] for serial in sorted(found))


def _as_in_header(
    source: Folder,
    name: str,
    size: int,
    schema: Manifest,
    serials_used: Callable[[int], set[int]],
) -> ShardRecord | None:
    """A header gives the size of a plane. Where several kinds have it, the rows' ids tell which."""
    described = read_header(source.read(name, 0, HEADER_BYTES), size)
    if described is None:
        return None
    record, plane_bytes = described
    kinds = [number for number, kind in enumerate(schema.kinds) if kind.plane_bytes == plane_bytes]
    if len(kinds) > 1:
        kinds = [number for number in kinds if record.serial in serials_used(number)]
    records = (replace(record, kind=number) for number in kinds)
    return next((each for each in records if each.name == name), None)


def _serials_used(rows: Snapshot, kind: int) -> set[int]:
    columns: list[Column] = [each for each in rows.manifest.columns if each.kind == kind]
    pieces = (ids for column in columns for _, ids in column_pieces(rows, column))
    return {serial for ids in pieces for serial in np.unique(serial_of(ids)).tolist()}
