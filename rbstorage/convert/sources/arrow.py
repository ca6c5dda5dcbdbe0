"""The columns of Parquet and Arrow files, a few rows at a time."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rbstorage.adapter.indexing import Shape
from rbstorage.convert.source import reading
from rbstorage.convert.sources.episode_list import Series, as_texts, decoded_images
from rbstorage.errors import CorruptStoreError
from rbstorage.format.schema import JSON, Key

_BUFFER_BYTES, _MOST_BATCH_ROWS = 2**20, 2**12


class Table:
    """One file. A column is named by its key, which leads through the structs that hold it."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise CorruptStoreError(f"{path} is missing.")
        self.path, self._is_parquet = path, path.suffix == ".parquet"
        with reading(path):
            if self._is_parquet:
                self._file = pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
                schema = self._file.schema_arrow
            else:
                # Unless it is mapped, pyarrow reads a whole batch, which may be a whole episode.
                self._file = pa.ipc.open_file(pa.memory_map(str(path)))
                groups = map(self._file.get_batch, range(self._file.num_record_batches))
                schema = self._file.schema
            self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
        self.length, self.columns = int(self._starts[-1]), dict(_leaves(schema))
        # For each column that is being read: a batch, its first row, and the batches that follow.
        self._cursors: dict[Key, tuple[Any, int, Iterator[Any]]] = {}
        self._runs: dict[Key, dict[int, range]] = {}

    def series(self, key: Key, shape: Shape = ()) -> Series:
        """Return a column whose rows have `shape`. All that is not numbers is read as text."""
        kind = self.columns[key].type
        while hasattr(kind := getattr(kind, "storage_type", kind), "value_field"):
            kind = kind.value_type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
            return Series(
                self.length, JSON, (), lambda at: as_texts(self._rows(key, at).to_pylist())
            )
        dtype = np.dtype(kind.to_pandas_dtype())
        size = dtype.itemsize * math.prod(shape)
        return Series(
            self.length, dtype.name, shape, lambda at: _numbers(self._rows(key, at, size))
        )

    def images(self, key: Key, shape: Shape) -> Series:
        """Return the pixels of a column that has an image file in each row."""

        def read(rows: range) -> np.ndarray:
            return decoded_images(self._rows(key, rows, math.prod(shape)).to_pylist())

        return Series(self.length, "uint8", shape, read)

    def where(self, key: Key, value: int) -> range:
        """Return the first run of rows at which a column of integers has `value`."""
        if key not in self._runs:
            values = _numbers(self._rows(key, range(self.length))).reshape(-1)
            bounds = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), self.length]
            runs = reversed(list(itertools.pairwise(bounds)))
            self._runs[key] = {int(values[start]): range(start, stop) for start, stop in runs}
        return self._runs[key].get(value, range(0))

    def _rows(self, key: Key, rows: range, row_bytes: int = 2**10) -> Any:
        """It goes on from the last read, since Parquet can seek only to a group of rows."""
        group = int(np.searchsorted(self._starts, rows.start, "right")) - 1
        batch, start, later = self._cursors.pop(key, ((), self.length, iter(())))
        if rows.start < start or start + len(batch) < self._starts[group]:
            batch, start, later = (), int(self._starts[group]), self._batches(key, group, row_bytes)
        pieces = []
        with reading(self.path):
            while True:
                if start + len(batch) > rows.start:
                    pieces.append(batch[max(rows.start - start, 0) : rows.stop - start])
                if start + len(batch) >= rows.stop:
                    break
                start, batch = start + len(batch), next(later)
        self._cursors[key] = batch, start, later
        return pa.concat_arrays(pieces)

    def _batches(self, key: Key, first_group: int, row_bytes: int) -> Iterator[Any]:
        groups = range(first_group, len(self._starts) - 1)
        if not self._is_parquet:
            return (_column(batch, key) for batch in map(self._file.get_batch, groups))
        count = min(_BUFFER_BYTES // max(row_bytes, 1) + 1, _MOST_BATCH_ROWS)
        batches = self._file.iter_batches(count, groups, [".".join(key)], use_threads=False)
        return (_column(batch, key) for batch in batches)


def _leaves(fields: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*key, field.name))
        else:
            yield (*key, field.name), field


def _column(batch: Any, key: Key) -> Any:
    column = batch[key[0]]
    for name in key[1:]:
        column = column.field(name)
    return column


def _numbers(array: Any) -> np.ndarray:
    """Return the numbers in lists of lists as an array, unless some are missing."""
    shape = [len(array)]
    while not (array := getattr(array, "storage", array)).null_count:
        if not hasattr(array.type, "value_field"):
            return array.to_numpy(zero_copy_only=False).reshape(shape)
        if len(lengths := array.value_lengths().unique()) > 1:
            raise ValueError(f"its lists have different lengths: {lengths.to_pylist()}")
        array, shape = array.flatten(), [*shape, lengths[0].as_py()]
    raise ValueError("some of its values are null")
