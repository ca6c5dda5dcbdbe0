"""A copy of the frames of some rows that is still encoded, and so takes little memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rbstorage.format.ids import serial_of
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.shards.record import ShardRecord
from rbstorage.pool.decode import RowDecoder
from rbstorage.pool.reader import PlaneReader

_LABEL = "a copy of some frames"


class EncodedRows:
    """The rows' plane `ids`, and by serial the `contents` of the shards that hold those planes.

    Stored planes never change, so it keeps the mappings of shard files. The store must then only
    unlink those files, and never empty them.
    """

    def __init__(
        self,
        column: Column,
        ids: np.ndarray,
        manifest: Manifest,
        contents: Mapping[int, np.ndarray],
    ) -> None:
        manifest = _with_shards_of(ids, manifest)
        contents = {record.serial: contents[record.serial] for record in manifest.shards}
        self._column, self._ids, self._manifest, self._contents = column, ids, manifest, contents
        self.nbytes = ids.nbytes + sum(map(len, contents.values()))
        self._decoder = RowDecoder([column])
        self._reader = PlaneReader(
            lambda: manifest, lambda record: (contents[record.serial], _LABEL), _LABEL
        )
        self._reader.of_kind(
            column.kind or 0
        )  # Now, since threads must not race to fill its cache.

    @classmethod
    def of(
        cls, column: Column, ids: np.ndarray, manifest: Manifest, reader: PlaneReader
    ) -> "EncodedRows":
        """`manifest` has the shards of `reader`, as they would be if they were sealed now."""
        records, contents = _with_shards_of(ids, manifest).shards, {}
        for record in records:
            content = reader.shards[record.serial].content[: record.size]
            # A place in RAM can be reused at any time.
            contents[record.serial] = _copy_of(record, content) if record.in_ram else content
        shards = tuple(replace(record, ram_offset=None) for record in records)
        return cls(column, ids, replace(manifest, shards=shards), contents)

    def __reduce__(self) -> tuple[Any, ...]:
        records = self._manifest.shards
        contents = {each.serial: _copy_of(each, self._contents[each.serial]) for each in records}
        return type(self), (self._column, self._ids, self._manifest, contents)

    def read(self, rows: np.ndarray, threads: int) -> np.ndarray:
        self._decoder.check_memory(len(rows))
        return self._decoder.prepare([self._ids[rows]], self._reader, threads)()[0]

    def select(self, rows: np.ndarray) -> "EncodedRows":
        return EncodedRows(self._column, self._ids[rows], self._manifest, self._contents)


def _with_shards_of(ids: np.ndarray, manifest: Manifest) -> Manifest:
    used = set(np.unique(serial_of(ids)).tolist())
    return replace(manifest, shards=tuple(each for each in manifest.shards if each.serial in used))


def _copy_of(record: ShardRecord, content: np.ndarray) -> np.ndarray:
    """The unused end of the table may be a hole, and on a full tmpfs reading that is SIGBUS."""
    copy = np.zeros_like(content)
    for part in (slice(record.table_end), slice(record.data_offset, None)):
        copy[part] = content[part]
    return copy
