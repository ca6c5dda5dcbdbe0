"""The redo record: a change of rows, written down before it is made."""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash

from rbstorage.format.ids import ID
from rbstorage.format.manifest import CHECKSUMS, Manifest
from rbstorage.format.state import State
from rbstorage.system.io import Bytes

_FRAME = struct.Struct("<8sQ")
_COUNTS = struct.Struct("<QQQ")
_STATE_BYTES = ctypes.sizeof(State)


def record_bytes(row_count: int, column_count: int, value_bytes: int) -> int:
    numbers_bytes = (row_count + column_count) * ID.itemsize
    return _FRAME.size + _STATE_BYTES + _COUNTS.size + numbers_bytes + value_bytes


@dataclass
class Change:
    """New values for distinct `rows`, by column number, and the state once they are in."""

    state: State
    rows: np.ndarray
    values: dict[int, np.ndarray]
    # How the rows count as written. It matters only to the run that made the record.
    written: int

    def packed(self) -> list[Bytes]:
        """Return the record, in parts. The kernel makes those of ordinary writes."""
        counts = _COUNTS.pack(len(self.rows), len(self.values), self.written)
        arrays = [np.fromiter(self.values, ID), self.rows, *self.values.values()]
        parts: list[Bytes] = [bytes(self.state), counts]
        parts += [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        digest = xxhash.xxh3_64()
        for part in parts:
            digest.update(part)
        return [_FRAME.pack(digest.digest(), sum(map(len, parts))), *parts]


def unpack(read: Callable[[int, int], bytes], commits: int, manifest: Manifest) -> Change | None:
    """The change that follows so many `commits`, if a whole record of it can be read."""
    head = read(0, _FRAME.size + _STATE_BYTES)
    if len(head) < _FRAME.size + _STATE_BYTES:
        return None
    after = State.from_buffer_copy(head, _FRAME.size)
    if after.tally.commits != commits + 1:
        return None
    digest, size = _FRAME.unpack_from(head)
    body = read(_FRAME.size, size)
    if xxhash.xxh3_64_digest(body) != digest:
        return None
    row_count, column_count, written = _COUNTS.unpack_from(body, _STATE_BYTES)
    offset = _STATE_BYTES + _COUNTS.size
    numbers, rows = np.split(
        np.frombuffer(body, ID, column_count + row_count, offset), [column_count]
    )
    offset += numbers.nbytes + rows.nbytes
    if len(numbers) and numbers.max() >= len(manifest.columns):
        return None  # It belongs to a write that failed, and whose new keys are gone.
    if len(numbers) and numbers.min() < (CHECKSUMS if manifest.checksums else 0):
        raise ValueError("it names an impossible column")
    values = {}
    for column in (manifest.all_columns[number] for number in numbers.tolist()):
        data = np.frombuffer(body, np.uint8, row_count * column.row_bytes, offset)
        values[column.number] = data.view(column.dtype).reshape(row_count, *column.row_shape)
        offset += len(data)
    return Change(after, rows, values, written)
