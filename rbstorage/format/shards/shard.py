"""Reading one shard: its header, its table and its planes."""

import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from rbstorage import kernel
from rbstorage.errors import CorruptStoreError, damage_error
from rbstorage.format.ids import MAX_SLOTS, first_id
from rbstorage.format.planes import PlaneKind
from rbstorage.format.shards.codecs import (
    CODECS,
    DELTA,
    DELTA_HEAD_BYTES,
    FORM_MASK,
    MAX_REFERENCE_BYTES,
    PATCH_FORMS,
    RAW,
    Codec,
    CodecError,
)
from rbstorage.format.shards.record import (
    ENCODING_SHIFT,
    ENTRY,
    HEADER_BYTES,
    SIZE_MASK,
    ShardRecord,
    table_offset_after,
)
from rbstorage.format.shards.zarr_index import INDEX_ENTRY_BYTES, shard_index
from rbstorage.kernel import StoredPlanes
from rbstorage.system.io import Bytes

# Long jobs move this much at a time, so that memory stays small.
PIECE_BYTES = 2**23

_OFFSET_MASK, _PLACE_SHIFT = 2**32 - 1, 32 + ENCODING_SHIFT
_MAGIC = b"RBSHARD1"
_HEADER = struct.Struct("<8sQQQQQQQ")


def header_bytes(record: ShardRecord, kind: PlaneKind, reference: bytes) -> bytes:
    """Everything before the table."""
    head = _HEADER.pack(
        _MAGIC,
        record.serial,
        record.slots,
        kind.plane_bytes,
        kind.chunk_planes if record.is_zarr else 0,
        CODECS[record.codec].number,
        len(reference),
        xxhash.xxh3_64_intdigest(reference),
    )
    return (head + reference).ljust(record.table_offset, b"\0")


def read_header(head: bytes, size: int) -> tuple[ShardRecord, int] | None:
    """What a file of `size` bytes says of itself, and the bytes of its planes.

    The record has every slot in use, and the first kind: a header does not name its kind.
    """
    magic, serial, slots, plane_bytes, chunk_planes, number, reference_bytes, _ = _HEADER.unpack(
        head.ljust(HEADER_BYTES, b"\0")
    )
    codec = next((name for name, each in CODECS.items() if each.number == number), None)
    if magic != _MAGIC or codec is None or reference_bytes > MAX_REFERENCE_BYTES:
        return None
    offset = table_offset_after(reference_bytes)
    record = ShardRecord(serial, 0, slots, codec, offset, slots, size, True, chunk_planes > 0)
    return (record, plane_bytes) if slots <= MAX_SLOTS and record.data_offset <= size else None


class Shard:
    """`content` is a mapping of the shard's bytes, or anything that slices like a memoryview."""

    def __init__(self, record: ShardRecord, kind: PlaneKind, content: Bytes, label: str) -> None:
        self.record, self.kind, self.content, self.label = record, kind, content, label
        self.mapped = content if isinstance(content, np.ndarray) else None
        self.view = content if self.mapped is None else content.data
        self.first_id = first_id(record.serial)
        # The planes that are decoded together, which make a *unit*.
        self.unit_planes = kind.chunk_planes if record.is_zarr else 1

    def damaged(self, reason: str) -> CorruptStoreError:
        return damage_error(f"{self.label} is damaged: {reason}.")

    @cached_property
    def is_direct(self) -> bool:
        """Whether the kernel can read the planes by itself. Else they are first decoded or read."""
        is_known = not self.record.compressed or CODECS[self.record.codec].has_bases
        return is_known and self.mapped is not None

    @cached_property
    def source(self) -> kernel.StoredPlanes:
        """For the kernel. Unless the shard `is_direct`, that can only look its digests up."""
        record = self.record
        table = None if self.mapped is None else self.view[record.table_offset : record.data_offset]
        start = 0 if record.compressed else record.data_offset
        data = self.view[start:] if self.is_direct else b""
        has_patches = self.is_direct and record.compressed
        return kernel.StoredPlanes(
            self.first_id, record.planes or record.slots, data, table, has_patches
        )

    @cached_property
    def table(self) -> np.ndarray:
        """Only the entries of stored planes may be touched: the others can be a hole."""
        return np.frombuffer(self.view[self.record.table_offset : self.record.data_offset], ENTRY)

    def digests(self, slots: np.ndarray) -> np.ndarray:
        """Each as two 64-bit words."""
        return self.table["digest"][slots]

    def table_extents(self, slots: list[int]) -> list[tuple[int, int]]:
        """The offsets and sizes of the header, and of the entries of `slots`."""
        start, size = self.record.table_offset, ENTRY.itemsize
        return [(0, start), *((start + slot * size, size) for slot in slots)]

    def plane_extents(self, slots: list[int]) -> list[tuple[int, int]]:
        """The offsets and sizes of the stored bytes of `slots`."""
        if not self.record.compressed and (size := self.kind.plane_bytes):
            return [(self.record.data_offset + slot * size, size) for slot in slots]
        places = self._places[slots].tolist()
        if self.codec.has_bases:
            # A plane's bases are usually just before it, in about as many bytes as it has raw.
            ends = ((place & _OFFSET_MASK) + (place >> 32 & SIZE_MASK) for place in places)
            size = 2 * self.kind.plane_bytes
            return [(max(end - size, 0), min(size, end)) for end in ends]
        return [(place & _OFFSET_MASK, place >> 32 & SIZE_MASK) for place in places]

    def touch(self, slot: int) -> bytes:
        """Read a byte of a plane as it is stored, which brings its page into memory."""
        offset = self._places.item(slot) & _OFFSET_MASK
        return bytes(self.view[offset : offset + 1])

    def _read_reference(self) -> bytes:
        stored = bytes(self.view[0 : self.record.table_offset])
        reference = stored[HEADER_BYTES : HEADER_BYTES + _HEADER.unpack_from(stored)[6]]
        if stored != header_bytes(self.record, self.kind, reference):
            raise self.damaged("its header does not match the manifest")
        return reference

    @cached_property
    def codec(self) -> Codec:
        return CODECS[self.record.codec](self.kind, self._read_reference())

    @cached_property
    def _places(self) -> np.ndarray:
        """Each entry's offset and size as one integer, which is quicker to index."""
        return self.table.view("<u8")[2::3]

    def _blobs(self, places: list[int]) -> list[Bytes]:
        view = self.view
        return [
            view[(at := place & _OFFSET_MASK) : at + (place >> 32 & SIZE_MASK)] for place in places
        ]

    def decode_units(self, first_slots: np.ndarray, out: np.ndarray) -> None:
        """Decode the units that start at `first_slots` into `out`, one row of bytes a unit."""
        if not len(first_slots):
            return
        if self.codec.has_bases:
            self._decode_patches(first_slots, out)
            return
        places = self._places[first_slots].tolist()
        low, high = min(places) >> _PLACE_SHIFT, max(places) >> _PLACE_SHIFT
        try:
            if low == high:
                self.codec.decode(self._blobs(places), low, out)
                return
            for encoding in {place >> _PLACE_SHIFT for place in places}:
                chosen = [
                    at for at, place in enumerate(places) if place >> _PLACE_SHIFT == encoding
                ]
                part = np.empty((len(chosen), out.shape[1]), np.uint8)
                self.codec.decode(self._blobs([places[at] for at in chosen]), encoding, part)
                out[chosen] = part
        except CodecError as error:
            raise self.damaged(str(error)) from error

    def _decode_patches(self, slots: np.ndarray, out: np.ndarray) -> None:
        source = self.source
        if not self.is_direct:
            source = _with_bases(self.first_id, slots, self._places, self._blobs)
        shards, ids = kernel.shard_table([source]), self.first_id + slots.astype(np.int64)
        try:
            kernel.gather(shards, self.kind.byte_shape, ids, None, [out], 1)
        except kernel.DamageError as error:
            raise self.damaged(str(error)) from None

    def bases(self, slots: np.ndarray) -> np.ndarray:
        """The slot of the plane a step earlier, for each that is a patch on it; else its own."""
        if self.mapped is None or not self.codec.has_bases:
            return slots
        places = self._places[slots]
        is_delta = places >> np.uint64(_PLACE_SHIFT) == DELTA
        offsets = (places[is_delta] & np.uint64(_OFFSET_MASK)).astype(np.int64)
        heads = self.mapped.take(offsets[:, None] + np.arange(DELTA_HEAD_BYTES), mode="clip")
        bases = slots.copy()
        is_patch = np.isin(heads[:, 0] & FORM_MASK, PATCH_FORMS)
        bases[is_delta] -= (heads.view("<u4")[:, 0] >> 8) * is_patch
        return bases

    def planes(self, slots: np.ndarray) -> Any:
        """Private copies of the planes in `slots`: the rows of an array, or a list of texts."""
        if not self.kind.plane_bytes:
            return [bytes(blob) for blob in self._blobs(self._places[slots].tolist())]
        units, position = np.unique(slots // self.unit_planes, return_inverse=True)
        out = np.empty((len(units), self.unit_planes, self.kind.plane_bytes), np.uint8)
        self.decode_units(units * self.unit_planes, out.reshape(len(units), out[:1].size))
        return out[position, slots % self.unit_planes]

    def match_digests(self, slots: np.ndarray) -> np.ndarray:
        """Whether each of these planes decodes to what its entry says."""
        digests = np.frombuffer(kernel.digests_of(self.planes(slots)), "<u8").reshape(-1, 2)
        return (digests == self.digests(slots)).all(axis=1)

    @property
    def batch_planes(self) -> int:
        """How many planes make a piece of whole chunks."""
        chunk_bytes = max(self.kind.plane_bytes, 1024) * self.kind.unit_planes
        return max(PIECE_BYTES // chunk_bytes, 1) * self.kind.unit_planes

    def batches(self, slots: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        """`slots` and their planes, a piece at a time."""
        step = self.batch_planes
        for start in range(0, len(slots), step):
            yield slots[start : start + step], self.planes(slots[start : start + step])

    def check_structure(self) -> None:
        """Raise unless the header is right, and the entries lie end to end inside the file.

        A live store copies raw planes without looking at their entries, and relies on this.
        """
        self._read_reference()
        record, kind, table = self.record, self.kind, self.table[: self.record.planes]
        units = table[:: self.unit_planes]
        sizes = (units["size"] & SIZE_MASK).astype(np.int64)
        ends = record.data_offset + sizes.cumsum()
        index_bytes = kind.slots // self.unit_planes * INDEX_ENTRY_BYTES if record.is_zarr else 0
        as_units = np.repeat(units[["offset", "size"]], self.unit_planes)[: len(table)]
        raw_size = self.unit_planes * kind.plane_bytes | RAW << ENCODING_SHIFT
        if (
            (units["offset"] != ends - sizes).any()
            or ends[-1] + index_bytes != record.size
            or (table[["offset", "size"]] != as_units).any()
            or (not record.compressed and kind.plane_bytes and (units["size"] != raw_size).any())
        ):
            raise self.damaged("its table of frames is altered")
        if index_bytes and self.view[int(ends[-1]) : record.size] != shard_index(table, kind):
            raise self.damaged("its zarr index is altered")


def _with_bases(
    first_id: int, slots: np.ndarray, places: np.ndarray, read: Callable[[list[int]], list[Bytes]]
) -> StoredPlanes:
    """A source that has only `slots`, and the planes that they are patches on, in memory.

    `places` are the shard's own, and `read` gives the stored bytes of some of them.
    """
    blobs: dict[int, bytes] = {}
    wanted = sorted(set(slots.tolist()))
    while wanted:
        found = places[wanted].tolist()
        blobs.update(zip(wanted, map(bytes, read(found)), strict=True))
        bases = {
            slot - int.from_bytes(blobs[slot][1:DELTA_HEAD_BYTES], "little")
            for slot, place in zip(wanted, found, strict=True)
            if place >> 32 + ENCODING_SHIFT == DELTA
        }
        wanted = sorted(base for base in bases - blobs.keys() if base >= 0)
    kept, sizes = list(blobs), np.fromiter(map(len, blobs.values()), np.uint64, len(blobs))
    table = np.zeros(max(kept, default=-1) + 1, ENTRY)
    table["offset"][kept], table["size"][kept] = (
        sizes.cumsum() - sizes,
        places[kept] >> np.uint64(32),
    )
    return StoredPlanes(first_id, len(table), b"".join(blobs.values()), table.view(np.uint8), True)
