"""Encoding planes. It makes the same choices as native/encoder.c, which explains them."""

from typing import Any

import numpy as np

from rbstorage.kernel import ENCODING_SHIFT, ENTRY, StoredPlanes
from tests.reference.bodies import (
    BLOCK_BYTES,
    Damaged,
    encode_packed,
    encode_sparse,
    encode_wide,
    padded,
)
from tests.reference.decoder import (
    ALONE,
    AS_IT_IS,
    COLOUR,
    DELTA,
    HEAD_BYTES,
    MOST_LINKS,
    PACKED,
    PATCHES,
    RAW,
    SPARSE,
    WIDE,
    WIDE_ALONE,
    Decoder,
    Link,
)
from tests.reference.levels import to_levels

_MOST_PATCHES, _MOST_COLOUR_LINKS = 15, 2


def _links(decoder: Decoder, slot: int) -> list[tuple[int, Link]]:
    """By slot, from a plane to one that has no base."""
    links = [(slot, decoder.link(slot))]
    while links[-1][1].base != slot:
        if len(links) == MOST_LINKS:
            raise Damaged
        slot = links[-1][1].base
        links.append((slot, decoder.link(slot)))
    return links


def _root_if_full(decoder: Decoder, slot: int) -> int | None:
    """The root of a chain that should not grow past `slot`."""
    links = _links(decoder, slot)
    size = decoder.shape.coded(links[0][1].levels).plane_bytes
    count = next(at for at, (_, link) in enumerate(links) if link.form not in PATCHES)
    weight = sum(
        {SPARSE: 2 * len(link.body), PACKED: len(link.body) + size // 8, WIDE: 2 * size}[link.form]
        for _, link in links[:count]
    )
    return links[count][0] if count >= _MOST_PATCHES or weight >= size + size // 4 else None


class _Choice:
    """The best way found so far to store the plane `data` in `slot`."""

    def __init__(self, decoder: Decoder, slot: int, data: bytes) -> None:
        levels, data = to_levels(data, decoder.shape.item_bytes)
        self._decoder, self._slot, self._shape = decoder, slot, decoder.shape.coded(levels)
        self._plane, self._size = padded(data, BLOCK_BYTES), len(data)
        self.best = Link(AS_IT_IS, slot, data, levels)

    def may_follow(self, slot: int) -> bool:
        return bool(_links(self._decoder, slot)[0][1].levels) == bool(self.best.levels)

    def _consider(self, form: int, base: int, body: bytes | None, to_beat: int) -> bool:
        if body is None or len(body) >= to_beat or len(body) + HEAD_BYTES >= self._size:
            return False
        self.best = Link(form, base, body, self.best.levels)
        return True

    def _by_rows(self, plane: np.ndarray) -> bytes:
        plane = self._shape.in_groups(plane)
        return encode_packed(plane, np.pad(plane, (self._shape.row_bytes, 0))[: len(plane)])

    def _wide(self, base: np.ndarray) -> bytes:
        return encode_wide(self._plane, base, self._shape.row_bytes, self._shape.item_bytes)

    def try_patches(self, slot: int) -> None:
        base = self._decoder.coded(slot)
        groups = self._shape.in_groups(self._plane), self._shape.in_groups(base)
        self._consider(SPARSE, slot, encode_sparse(*groups), self._size // 4)
        if (best := len(self.best.body)) <= self._size // 16:
            return
        if self._shape.may_be_wide:
            self._consider(WIDE, slot, self._wide(base), best + best // 8)
        else:
            self._consider(PACKED, slot, encode_packed(*groups), best + best // 8)

    def try_roots(self, starts_chain: bool, has_colours: bool) -> None:
        best, decoder, slot = len(self.best.body), self._decoder, self._slot
        to_beat = best + best // 4
        if self.best.form != WIDE:
            if best <= (self._size // 16 if starts_chain else self._size * 3 // 8):
                return
            to_beat = best * (3 if self.best.form == SPARSE else 2) if starts_chain else to_beat
        if self._shape.may_be_wide:
            self._consider(WIDE_ALONE, slot, self._wide(np.zeros_like(self._plane)), to_beat)
            return
        if self._consider(ALONE, slot, self._by_rows(self._plane), to_beat):
            to_beat = len(self.best.body) - len(self.best.body) // 8
        if slot and has_colours and self.may_follow(slot - 1):
            colour_links = sum(link.form == COLOUR for _, link in _links(decoder, slot - 1))
            if colour_links < _MOST_COLOUR_LINKS:
                body = self._by_rows(self._plane - decoder.coded(slot - 1))
                self._consider(COLOUR, slot - 1, body, to_beat)


def _link_for(decoder: Decoder, slot: int, data: bytes, base: int, frame_planes: int) -> Link:
    choice, root = _Choice(decoder, slot, data), None
    base = base if 0 <= base < slot else slot - frame_planes
    if base >= 0 and choice.may_follow(base):
        root = _root_if_full(decoder, base)
        choice.try_patches(base if root is None else root)
    choice.try_roots(starts_chain=root is not None, has_colours=frame_planes > 1)
    return choice.best


def encode(
    source: StoredPlanes,
    shape: tuple[int, int, int],
    frame_planes: int,
    new: tuple[Any, ...],
    offset: int,
    out: np.ndarray,
    entries: np.ndarray,
) -> tuple[int, int]:
    """Fill `out` and `entries` while planes fit. Returns how many did or -1, and their bytes."""
    planes, digests, likes, positions, ids = new
    decoder, table, used = Decoder(source, shape), entries.view(ENTRY), 0
    table["digest"] = np.frombuffer(digests, "<u8").reshape(-1, 2)[positions]
    for at, position in enumerate(positions.tolist()):
        base = int(ids[likes[position]]) if 0 <= likes[position] < len(ids) else -1
        slot, data = source.planes + at, planes[position].tobytes()
        try:
            link = _link_for(decoder, slot, data, base - source.first_id, frame_planes)
        except Damaged:
            return -1, used
        stored, encoding = link.body, RAW
        if link.form != AS_IT_IS or link.levels:
            head = (link.form | link.levels << 4 | (slot - link.base) << 8).to_bytes(
                HEAD_BYTES, "little"
            )
            stored, encoding = head + link.body, DELTA
        if used + len(stored) > len(out):
            return at, used
        out[used : used + len(stored)] = np.frombuffer(stored, np.uint8)
        table["offset"][at] = offset + used
        table["size"][at] = len(stored) | encoding << ENCODING_SHIFT
        ids[position] = source.first_id + slot
        used += len(stored)
        decoder.added.append(link)
    return len(positions), used
