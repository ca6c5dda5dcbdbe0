"""Decoding a shard's planes. native/delta.h defines the terms."""

from typing import NamedTuple

import numpy as np

from rbstorage.kernel import ENCODING_SHIFT, ENTRY, SIZE_MASK, StoredPlanes
from tests.reference.bodies import Damaged, decode_packed, decode_sparse, padded

RAW, DELTA = 0, 3
# The forms. Those from ALONE on are roots.
SPARSE, PACKED, ALONE, COLOUR, AS_IT_IS = range(5)
HEAD_BYTES, MOST_LINKS = 4, 64
_MOST_DECODED = 32


class Link(NamedTuple):
    """One stored plane. If it has no base, `base` is its own slot."""

    form: int
    base: int
    body: bytes


class Decoder:
    """`added` are planes that are being encoded to follow those of the source."""

    def __init__(self, source: StoredPlanes, plane_bytes: int, row_bytes: int) -> None:
        self._source, self._data = source, memoryview(source.data)
        self._table = np.frombuffer(source.table, ENTRY) if source.has_patches else None
        self.plane_bytes, self.row_bytes = plane_bytes, row_bytes
        self.added: list[Link] = []
        self._decoded: dict[int, np.ndarray] = {}

    def link(self, slot: int) -> Link:
        if slot >= self._source.planes:
            return self.added[slot - self._source.planes]
        offset, size, encoding = slot * self.plane_bytes, self.plane_bytes, RAW
        if self._table is not None:
            _, offset, size = self._table[slot].item()
            size, encoding = size & SIZE_MASK, size >> ENCODING_SHIFT
        if offset > len(self._data) - size:
            raise Damaged
        stored = bytes(self._data[offset : offset + size])
        if encoding == RAW and size == self.plane_bytes:
            return Link(AS_IT_IS, slot, stored)
        if encoding != DELTA or size < HEAD_BYTES:
            raise Damaged
        form, distance = stored[0], int.from_bytes(stored[1:HEAD_BYTES], "little")
        if form > COLOUR or distance > slot or (distance == 0) != (form == ALONE):
            raise Damaged
        return Link(form, slot - distance, stored[HEAD_BYTES:])

    def plane(self, slot: int, depth: int = 0) -> np.ndarray:
        """Padded to whole groups."""
        if slot not in self._decoded:
            if depth == MOST_LINKS:
                raise Damaged
            self._decoded[slot] = self._decode(self.link(slot), depth)
            if len(self._decoded) > _MOST_DECODED:
                del self._decoded[next(iter(self._decoded))]
        return self._decoded[slot]

    def _decode(self, link: Link, depth: int) -> np.ndarray:
        if link.form == AS_IT_IS:
            return padded(link.body)
        if link.form < ALONE:
            plane = self.plane(link.base, depth + 1).copy()
            (decode_sparse if link.form == SPARSE else decode_packed)(link.body, plane)
            return plane
        plane = padded(bytes(self.plane_bytes))
        decode_packed(link.body, plane)
        rows = padded(plane, self.row_bytes).reshape(-1, self.row_bytes)
        plane = rows.cumsum(axis=0, dtype=np.uint8).reshape(-1)[: len(plane)]
        return plane if link.form == ALONE else plane + self.plane(link.base, depth + 1)
