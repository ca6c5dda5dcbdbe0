"""The bytes that start a shard, or copy it. The callers write them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rbstorage.format.planes import PlaneKind
from rbstorage.format.shards import codecs
from rbstorage.format.shards.record import (
    ENCODING_SHIFT,
    ENTRY,
    HEADER_BYTES,
    ShardRecord,
    table_offset_after,
)
from rbstorage.format.shards.shard import PIECE_BYTES, Shard, header_bytes
from rbstorage.format.shards.zarr_index import shard_index
from rbstorage.system.io import Bytes, Piece


def new_record(
    serial: int, kind: int, codec: str, reference: bytes, slots: int, data_bytes: int
) -> ShardRecord:
    """An open shard on disk, with room for `slots` planes in `data_bytes`."""
    table_offset = table_offset_after(len(reference))
    size = table_offset + slots * ENTRY.itemsize + data_bytes
    return ShardRecord(serial, kind, slots, codec, table_offset, planes=0, size=size)


class Copy:
    """A shard as a new file, byte for byte. `record` describes that file once `pieces` has run."""

    def __init__(self, shard: Shard, sealed: ShardRecord) -> None:
        self._shard, self.record = shard, replace(sealed, ram_offset=None)

    def pieces(self) -> Iterator[Piece]:
        record = self.record
        # The unused entries of the table stay a hole.
        for start, stop in ((0, record.table_end), (record.data_offset, record.size)):
            for offset in range(start, stop, PIECE_BYTES):
                yield offset, [self._shard.view[offset : min(offset + PIECE_BYTES, stop)]]


class _ZarrCopy(Copy):
    """The same planes in the same slots, as a Zarr shard."""

    def __init__(self, shard: Shard, sealed: ShardRecord) -> None:
        packed = replace(sealed, slots=sealed.planes, table_offset=HEADER_BYTES)
        super().__init__(shard, replace(packed, codec=shard.kind.chunk_codec, is_zarr=True))

    def pieces(self) -> Iterator[Piece]:
        shard, kind = self._shard, self._shard.kind
        compress = codecs.chunk_compressor().compress
        encoding = codecs.ZSTD if kind.chunk_zstd else codecs.RAW
        table = np.empty(self.record.planes, ENTRY)
        table["digest"] = shard.table["digest"][: len(table)]
        end = self.record.data_offset
        for slots, planes in shard.batches(np.arange(len(table))):
            start, chunks = end, []
            for at in range(0, len(planes), kind.chunk_planes):
                chunk = _padded_chunk(planes[at : at + kind.chunk_planes], kind)
                chunks.append(compress(chunk) if kind.chunk_zstd else chunk)
                entries = table[slots[at] : slots[at] + kind.chunk_planes]
                entries["offset"] = end
                entries["size"] = len(chunks[-1]) | encoding << ENCODING_SHIFT
                end += len(chunks[-1])
            yield start, chunks
        index = shard_index(table, kind)
        self.record = replace(self.record, size=end + len(index))
        yield end, [index]
        yield 0, [header_bytes(self.record, kind, b""), table.tobytes()]


def _padded_chunk(planes: list[Bytes], kind: PlaneKind) -> bytes:
    return b"".join(planes).ljust(kind.chunk_planes * kind.plane_bytes, b"\0")


def final_copy(shard: Shard, sealed: ShardRecord) -> Copy:
    """A copy in the form that the store's backend keeps. Ids stay the same."""
    return (Copy if sealed.has_final_form(shard.kind) else _ZarrCopy)(shard, sealed)
