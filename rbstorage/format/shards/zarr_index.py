"""The index of chunks that ends a Zarr v3 shard. With it, a file of ours is also such a shard."""

import numpy as np

from rbstorage.format.planes import PlaneKind
from rbstorage.format.shards.record import SIZE_MASK

INDEX_ENTRY_BYTES = 16
_NO_CHUNK = 2**64 - 1
_COLUMN_CHUNK_BYTES = 2**16


def _index(offsets: np.ndarray, sizes: np.ndarray | int, chunks: int) -> bytes:
    index = np.full((chunks, 2), _NO_CHUNK, "<u8")
    index[: len(offsets), 0], index[: len(offsets), 1] = offsets, sizes
    return index.tobytes()


def shard_index(table: np.ndarray, kind: PlaneKind) -> bytes:
    """The index that goes with a shard's table of entries."""
    firsts = table[:: kind.chunk_planes]
    return _index(firsts["offset"], firsts["size"] & SIZE_MASK, kind.slots // kind.chunk_planes)


def column_chunks(rows: int, row_bytes: int) -> tuple[int, int]:
    """Rows in a chunk, and chunks, for a column: that is one shard of uncompressed chunks."""
    chunks = -(-rows // max(_COLUMN_CHUNK_BYTES // row_bytes, 1)) or 1
    return -(-rows // chunks) or 1, chunks


def column_index(rows: int, row_bytes: int) -> tuple[int, bytes]:
    """Where the index of a column starts, and its bytes."""
    chunk_rows, chunks = column_chunks(rows, row_bytes)
    chunk_bytes = chunk_rows * row_bytes
    return chunks * chunk_bytes, _index(np.arange(chunks) * chunk_bytes, chunk_bytes, chunks)
