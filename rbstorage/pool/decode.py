"""From stored rows to their values. Live stores and snapshots both read through here."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rbstorage.format.manifest import Column
from rbstorage.format.planes import Layout
from rbstorage.format.schema import CARRIERS, show_keys
from rbstorage.pool.buffers import Recycler
from rbstorage.pool.reader import KindReader, PlaneReader
from rbstorage.system import memory
from rbstorage.units import format_size

# A large read goes in pieces, so that decoding takes little memory beside the result.
_PIECE_BYTES = 2**27
_UNCHECKED_BYTES = 2**26


class _Image(NamedTuple):
    """An image key, and its position among the columns that are read."""

    position: int
    layout: Layout
    dtype: np.dtype
    shape: tuple[int, ...]
    row_bytes: int


class RowDecoder:
    """What reading some columns takes, worked out once for any number of reads."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns, self.numbers = columns, tuple(column.number for column in columns)
        self._kinds = sorted({column.kind for column in columns if column.kind is not None})
        self._row_bytes = sum(column.field.row_bytes for column in columns)
        self._piece_rows = max(_PIECE_BYTES // max(self._row_bytes, 1), 1)
        # By kind. Keys of one kind are read together, so that a plane they share is decoded once.
        self._images: dict[int, list[_Image]] = {}
        self._texts: list[tuple[int, int]] = []
        for position, column in enumerate(columns):
            field, kind, layout = column.field, column.kind, column.layout
            if kind is not None and layout is not None:
                image = _Image(
                    position, layout, CARRIERS[field.dtype], field.shape, field.row_bytes
                )
                self._images.setdefault(kind, []).append(image)
            elif kind is not None:
                self._texts.append((position, kind))

    def check_memory(self, row_count: int, growth: float = 1) -> None:
        """`growth` is how many times the decoded size the caller is about to need."""
        size = row_count * self._row_bytes
        if size * growth <= _UNCHECKED_BYTES:
            return
        available = memory.probe_memory().available_bytes
        if size * growth > 0.9 * available:
            largest = max(column.field.row_bytes for column in self.columns)
            keys = show_keys(c.field.key for c in self.columns if c.field.row_bytes == largest)
            decoded, grown = (format_size(n, beside=available) for n in (size, size * growth))
            then = f", and {grown} once transformed" if growth > 1 else ""
            raise MemoryError(
                f"Decoding {row_count:,} rows of {keys} takes {decoded}{then}, but "
                f"{format_size(available, beside=size * growth)} of memory is available. "
                "Read fewer rows at a time, or read another key without decoding any frame with "
                "rb.storage[:][key]."
            )

    def prepare(
        self, stored: Sequence[np.ndarray], reader: PlaneReader, threads: int = 1
    ) -> Callable[[], list[np.ndarray]]:
        """A call that gives each column's `(rows, *shape)` values, from its `stored` values or ids.

        It has the shards that are listed now, and no longer needs `reader`. A place in RAM can be
        reused at any time, so if some shards are there, the work is done at once.
        """
        readers, can_wait = {}, True
        for kind in self._kinds:
            readers[kind] = reader.of_kind(kind)
            can_wait &= readers[kind].has_only_files
        if can_wait:
            return functools.partial(self._decode, stored, readers, reader.recycler, threads)
        results = self._decode(stored, readers, reader.recycler, threads)
        return lambda: results

    def _decode(
        self,
        stored: Sequence[np.ndarray],
        readers: dict[int, KindReader],
        recycler: Recycler,
        threads: int,
    ) -> list[np.ndarray]:
        results = list(stored)
        for position, kind in self._texts:
            results[position] = readers[kind].texts(stored[position].reshape(-1))
        for kind, images in self._images.items():
            rows = len(stored[images[0].position])
            for position, _, dtype, shape, row_bytes in images:
                results[position] = np.ndarray(
                    (rows, *shape), dtype, recycler.empty(rows * row_bytes)
                )
            for start in range(0, rows, self._piece_rows):
                piece, ids, outs = slice(start, start + self._piece_rows), [], []
                for position, layout, _, shape, _ in images:
                    ids.append(stored[position][piece])
                    outs.append(layout.arrange(results[position][piece], len(shape)))
                readers[kind].gather(np.concatenate(ids, axis=None), outs, threads)
        return results
