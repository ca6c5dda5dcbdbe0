"""Decoding a shard's planes. native/delta.h defines the terms."""

from typing import NamedTuple

import numpy as np

from rbstorage.kernel import ENCODING_SHIFT, ENTRY, SIZE_MASK, StoredPlanes
from tests.reference.bodies import (
    BLOCK_BYTES,
    GROUP_BYTES,
    Damaged,
    decode_packed,
    decode_sparse,
    decode_wide,
    padded,
)
from tests.reference.levels import from_levels, may_have_levels

RAW, DELTA = 0, 3
SPARSE, PACKED, ALONE, COLOUR, WIDE, WIDE_ALONE, AS_IT_IS = range(7)
# The other forms are roots.
PATCHES = (SPARSE, PACKED, WIDE)
HEAD_BYTES, MOST_LINKS = 4, 64
_MOST_DECODED = 32


class Link(NamedTuple):
    """One stored plane. If it has no base, `base` is its own slot."""

    form: int
    base: int
    body: bytes
    # Its scale of levels, or 0.
    levels: int = 0


class Shape(NamedTuple):
    plane_bytes: int
    row_bytes: int
    item_bytes: int

    @property
    def may_be_wide(self) -> bool:
        return self.item_bytes in (2, 4) and self.row_bytes >= BLOCK_BYTES

    def coded(self, levels: int) -> "Shape":
        return Shape(*(size // self.item_bytes for size in self)) if levels else self

    def in_groups(self, plane: np.ndarray) -> np.ndarray:
        """The part of a padded plane that the sparse and the packed body cover."""
        return plane[: self.plane_bytes + -self.plane_bytes % GROUP_BYTES]


class Decoder:
    """`added` are planes that are being encoded to follow those of the source."""

    def __init__(self, source: StoredPlanes, shape: tuple[int, int, int]) -> None:
        self._source, self._data, self.shape = source, memoryview(source.data), Shape(*shape)
        self._table = np.frombuffer(source.table, ENTRY) if source.has_patches else None
        self.added: list[Link] = []
        self._decoded: dict[int, np.ndarray] = {}

    def link(self, slot: int) -> Link:
        if slot >= self._source.planes:
            return self.added[slot - self._source.planes]
        plane_bytes, _, item_bytes = self.shape
        offset, size, encoding = slot * plane_bytes, plane_bytes, RAW
        if self._table is not None:
            _, offset, size = self._table[slot].item()
            size, encoding = size & SIZE_MASK, size >> ENCODING_SHIFT
        if offset > len(self._data) - size:
            raise Damaged
        stored = bytes(self._data[offset : offset + size])
        if encoding == RAW and size == plane_bytes:
            return Link(AS_IT_IS, slot, stored)
        if encoding != DELTA or size < HEAD_BYTES:
            raise Damaged
        (levels, form), distance = (
            divmod(stored[0], 16),
            int.from_bytes(stored[1:HEAD_BYTES], "little"),
        )
        coded = self.shape.coded(levels)
        if (
            form > AS_IT_IS
            or levels > (3 if may_have_levels(plane_bytes, item_bytes) else 0)
            or distance > slot
            or (distance > 0) != (form in (*PATCHES, COLOUR))
            or (form in (WIDE, WIDE_ALONE) and not coded.may_be_wide)
            or (form == AS_IT_IS and size - HEAD_BYTES != coded.plane_bytes)
        ):
            raise Damaged
        return Link(form, slot - distance, stored[HEAD_BYTES:], levels)

    def plane(self, slot: int) -> np.ndarray:
        """The bytes that were written."""
        levels = self.link(slot).levels
        plane = self.coded(slot)[: self.shape.coded(levels).plane_bytes]
        return from_levels(plane, levels, self.shape.item_bytes) if levels else plane

    def coded(self, slot: int, depth: int = 0) -> np.ndarray:
        """Narrow if it has levels, and padded to whole blocks."""
        if slot not in self._decoded:
            if depth == MOST_LINKS:
                raise Damaged
            self._decoded[slot] = self._decode(slot, self.link(slot), depth)
            if len(self._decoded) > _MOST_DECODED:
                del self._decoded[next(iter(self._decoded))]
        return self._decoded[slot]

    def _decode(self, slot: int, link: Link, depth: int) -> np.ndarray:
        if link.form == AS_IT_IS:
            return padded(link.body, BLOCK_BYTES)
        shape = self.shape.coded(link.levels)
        plane = padded(bytes(shape.plane_bytes), BLOCK_BYTES)
        if link.base != slot:
            if bool(self.link(link.base).levels) != bool(link.levels):
                raise Damaged
            plane += self.coded(link.base, depth + 1)
        groups = shape.in_groups(plane)
        if link.form in (WIDE, WIDE_ALONE):
            decode_wide(link.body, plane, shape.row_bytes, shape.item_bytes)
        elif link.form in PATCHES:
            (decode_sparse if link.form == SPARSE else decode_packed)(link.body, groups)
        else:
            differences = np.zeros_like(groups)
            decode_packed(link.body, differences)
            rows = padded(differences, shape.row_bytes).reshape(-1, shape.row_bytes)
            groups += rows.cumsum(axis=0, dtype=np.uint8).reshape(-1)[: len(groups)]
        return plane
