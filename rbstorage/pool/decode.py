"""From stored rows to their values. Live stores and snapshots both read through here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rbstorage.format.manifest import Column
from rbstorage.format.planes import Layout
from rbstorage.format.schema import CARRIERS, show_keys
from rbstorage.pool.reader import PlaneReader
from rbstorage.system import memory
from rbstorage.units import format_size

# A large read goes in pieces, so that decoding takes little memory beside the result.
_PIECE_BYTES = 2**27
_UNCHECKED_BYTES = 2**26


class _Image(NamedTuple):
    """The ids of an image key's rows, and the array that their planes go into."""

    layout: Layout
    ids: np.ndarray
    out: np.ndarray


def check_memory(columns: Sequence[Column], row_count: int, growth: float = 1) -> None:
    """`growth` is how many times the decoded size the caller is about to need."""
    size = row_count * sum(column.field.row_bytes for column in columns)
    if size * growth <= _UNCHECKED_BYTES:
        return
    available = memory.probe_memory().available_bytes
    if size * growth > 0.9 * available:
        largest = max(column.field.row_bytes for column in columns)
        keys = show_keys(c.field.key for c in columns if c.field.row_bytes == largest)
        then = f", and {format_size(size * growth)} once transformed" if growth > 1 else ""
        raise MemoryError(
            f"Decoding {row_count:,} rows of {keys} takes {format_size(size)}{then}, but "
            f"{format_size(available)} of memory is available. Read fewer rows at a time, or read "
            "another key without decoding any frame with rb.storage[:][key]."
        )


def read_rows(
    columns: Sequence[Column], stored: Sequence[np.ndarray], reader: PlaneReader
) -> list[np.ndarray]:
    """For each column, `(rows, *shape)` values from its `stored` rows, which are values or ids."""
    results, images = list(stored), dict[int, list[_Image]]()
    for position, column in enumerate(columns):
        if column.kind is None:
            continue
        ids, field = stored[position], column.field
        if column.layout is None:
            results[position] = reader.texts(column.kind, ids.reshape(-1))
            continue
        data = reader.recycler.empty(len(ids) * field.row_bytes)
        results[position] = data.view(CARRIERS[field.dtype]).reshape(len(ids), *field.shape)
        images.setdefault(column.kind, []).append(_Image(column.layout, ids, results[position]))
    # Keys of one kind are read together, so that a plane which they share is decoded once.
    for kind, keys in images.items():
        rows = len(keys[0].ids)
        step = math.ceil(_PIECE_BYTES / max(sum(key.out[:1].nbytes for key in keys), 1))
        for piece in (slice(start, start + step) for start in range(0, rows, step)):
            _gather(reader, kind, [_Image(k.layout, k.ids[piece], k.out[piece]) for k in keys])
    return results


def _gather(reader: PlaneReader, kind: int, keys: list[_Image]) -> None:
    outs = [key.layout.arrange(key.out, key.out.ndim - 1) for key in keys]
    reader.gather(kind, np.concatenate([key.ids.reshape(-1) for key in keys]), outs)
