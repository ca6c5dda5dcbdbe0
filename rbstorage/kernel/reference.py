"""The kernel in numpy. It serves where the C code was not built, and is that code's oracle.

docs/format.md specifies the delta codec. The encoder makes the same choices as native/delta.c,
which explains them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_RAW, _DELTA, _ENCODING_SHIFT = 0, 3, 30
_SPARSE, _PACKED, _ALONE, _AS_IT_IS = range(4)
_HEAD_BYTES, _GROUP_BYTES, _LONGEST_CHAIN = 4, 16, 64
_MOST_PATCHES, _SPARSE_WEIGHT, _NEW_ROOT_RATIO = 15, 2, 3
_MOST_DECODED = 32


class _Damaged(Exception):
    pass


def _planes_of(arrays: Sequence[np.ndarray], plane_ndim: int) -> Iterator[np.ndarray]:
    for array in arrays:
        yield from map(array.__getitem__, np.ndindex(array.shape[:-plane_ndim]))


def find_distinct(
    arrays: Sequence[np.ndarray], plane_ndim: int, plane_bytes: int, out: Any, which: Any
) -> int:
    """Copy the distinct planes to the rows of `out`, and put each plane's row in `which`.

    The all-zero plane gets -1. Returns their number, which is more than `len(out)` if they did
    not fit.
    """
    seen = {bytes(plane_bytes): -1}
    for at, plane in enumerate(_planes_of(arrays, plane_ndim)):
        data, count = plane.tobytes(), len(seen) - 1
        which[at] = seen.setdefault(data, count)
        if which[at] == count:
            if count == len(out):
                return count + 1
            out[count] = np.frombuffer(data, np.uint8)
    return len(seen) - 1


def _padded(data: Any, unit: int) -> np.ndarray:
    array = data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
    return np.concatenate([array, np.zeros(-len(array) % unit, array.dtype)])


def _bits(flags: Any) -> bytes:
    return np.packbits(flags, bitorder="little").tobytes()


def _encode_sparse(plane: np.ndarray, base: np.ndarray) -> bytes:
    groups, differs = plane.reshape(-1, _GROUP_BYTES), (plane != base).reshape(-1, _GROUP_BYTES)
    blocks = _padded(differs.any(axis=1), 8).reshape(-1, 8)
    parts = [_bits(blocks.any(axis=1))]
    for block in np.flatnonzero(blocks.any(axis=1)):
        parts.append(_bits(blocks[block]))
        for group in 8 * block + np.flatnonzero(blocks[block]):
            parts += [_bits(differs[group]), groups[group][differs[group]].tobytes()]
    return b"".join(parts)


def _set_bits(number: int) -> list[int]:
    return [at for at in range(number.bit_length()) if number >> at & 1]


def _decode_sparse(body: bytes, plane: np.ndarray) -> None:
    data, at = bytearray(plane), 0

    def take(size: int) -> bytes:
        nonlocal at
        at += size
        if at > len(body):
            raise _Damaged
        return body[at - size : at]

    for block in _set_bits(int.from_bytes(take(-(-len(plane) // (_GROUP_BYTES * 64))), "little")):
        for start in ((8 * block + group) * _GROUP_BYTES for group in _set_bits(take(1)[0])):
            if start >= len(plane):
                raise _Damaged
            places = _set_bits(int.from_bytes(take(2), "little"))
            for place, value in zip(places, take(len(places)), strict=True):
                data[start + place] = value
    if at != len(body):
        raise _Damaged
    plane[:] = np.frombuffer(data, np.uint8)


def _transposed(halves: np.ndarray) -> np.ndarray:
    """Bit `i` of byte `j` becomes bit `j` of byte `i`, in each 8 bytes of the last axis."""
    bits = np.unpackbits(halves[..., None], axis=-1, bitorder="little")
    return np.packbits(bits.swapaxes(-1, -2), axis=-1, bitorder="little")[..., 0]


def _encode_packed(plane: np.ndarray, base: np.ndarray) -> bytes:
    difference = (plane - base).view(np.int8)
    folded = (difference << 1 ^ difference >> 7).view(np.uint8).reshape(-1, 8)
    widths = np.frexp(folded.max(axis=1))[1].astype(np.uint8)
    bits = _transposed(folded)[np.arange(8) < widths[:, None]]
    return bytes((widths[::2] | widths[1::2] << 4).tobytes() + bits.tobytes())


def _decode_packed(body: bytes, plane: np.ndarray) -> None:
    groups = len(plane) // _GROUP_BYTES
    pairs, bits = np.split(np.frombuffer(body, np.uint8), [groups])
    widths = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1)
    if len(pairs) < groups or widths.max() > 8 or len(bits) != widths.sum():
        raise _Damaged
    halves = np.zeros((2 * groups, 8), np.uint8)
    halves[np.arange(8) < widths[:, None]] = bits
    folded = _transposed(halves).reshape(-1)
    plane += folded >> 1 ^ -(folded & 1)


class _Link(NamedTuple):
    form: int
    base: int
    body: bytes


class _Shard:
    def __init__(self, source: tuple[Any, Any], plane_bytes: int, row_bytes: int) -> None:
        self._data, self._plane_bytes, self._row_bytes = (
            memoryview(source[0]),
            plane_bytes,
            row_bytes,
        )
        self.places = None if source[1] is None else np.asarray(source[1])
        self.added: list[_Link] = []
        self._decoded: dict[int, np.ndarray] = {}

    def link(self, slot: int) -> _Link:
        if self.places is None:
            place = (slot * self._plane_bytes, self._plane_bytes, _RAW)
        elif 0 <= slot < len(self.places):
            upper, offset = divmod(int(self.places[slot]), 2**32)
            place = (offset, upper % 2**_ENCODING_SHIFT, upper >> _ENCODING_SHIFT)
        elif 0 <= slot - len(self.places) < len(self.added):
            return self.added[slot - len(self.places)]
        else:
            raise _Damaged
        offset, size, encoding = place
        if not 0 <= offset <= len(self._data) - size:
            raise _Damaged
        stored = bytes(self._data[offset : offset + size])
        if encoding == _RAW and size == self._plane_bytes:
            return _Link(_AS_IT_IS, slot, stored)
        if encoding != _DELTA or size < _HEAD_BYTES:
            raise _Damaged
        form, distance = stored[0], int.from_bytes(stored[1:_HEAD_BYTES], "little")
        if form > _ALONE or distance > slot or (distance == 0) != (form == _ALONE):
            raise _Damaged
        return _Link(form, slot - distance, stored[_HEAD_BYTES:])

    def chain(self, slot: int) -> list[_Link]:
        """From the plane to its root."""
        links = [self.link(slot)]
        while links[-1].form < _ALONE:
            if len(links) == _LONGEST_CHAIN:
                raise _Damaged
            links.append(self.link(links[-1].base))
        return links

    def plane(self, slot: int, depth: int = 0) -> np.ndarray:
        """Padded to whole groups."""
        if slot not in self._decoded:
            if depth == _LONGEST_CHAIN:
                raise _Damaged
            self._decoded[slot] = self._decode(self.link(slot), depth)
            if len(self._decoded) > _MOST_DECODED:
                del self._decoded[next(iter(self._decoded))]
        return self._decoded[slot]

    def _decode(self, link: _Link, depth: int) -> np.ndarray:
        if link.form == _AS_IT_IS:
            return _padded(link.body, _GROUP_BYTES)
        if link.form == _ALONE:
            plane = _padded(bytes(self._plane_bytes), _GROUP_BYTES)
            _decode_packed(link.body, plane)
            rows = _padded(plane, self._row_bytes).reshape(-1, self._row_bytes)
            return rows.cumsum(axis=0, dtype=np.uint8).reshape(-1)[: len(plane)]
        plane = self.plane(link.base, depth + 1).copy()
        (_decode_sparse if link.form == _SPARSE else _decode_packed)(link.body, plane)
        return plane


def _choose(
    data: bytes, base: np.ndarray | None, row_bytes: int, starts_chain: bool
) -> tuple[int, bytes]:
    plane, size = _padded(data, _GROUP_BYTES), len(data)
    best = (_AS_IT_IS, data)

    def consider(form: int, body: bytes, to_beat: int) -> None:
        nonlocal best
        if len(body) < to_beat and len(body) + _HEAD_BYTES < size:
            best = (form, body)

    if base is not None:
        if np.count_nonzero(plane != base) < size // 4:
            consider(_SPARSE, _encode_sparse(plane, base), size // 4)
        if len(best[1]) > size // 16:
            consider(_PACKED, _encode_packed(plane, base), len(best[1]) + len(best[1]) // 8)
    if len(best[1]) > size // 16:
        above = np.concatenate([np.zeros(row_bytes, np.uint8), plane])[: len(plane)]
        ratio = _NEW_ROOT_RATIO if starts_chain and best[0] == _SPARSE else 1
        consider(_ALONE, _encode_packed(plane, above), len(best[1]) * ratio)
    return best


def _link_for(shard: _Shard, slot: int, data: bytes, base: int, row_bytes: int) -> _Link:
    if not 0 <= base < slot:
        form, body = _choose(data, None, row_bytes, False)
        return _Link(form, slot, body)
    *patches, root = shard.chain(base)
    weight = sum(
        len(each.body) * (_SPARSE_WEIGHT if each.form == _SPARSE else 1) for each in patches
    )
    starts_chain = len(patches) >= _MOST_PATCHES or weight >= len(data) + len(data) // 4
    base = root.base if starts_chain else base
    form, body = _choose(data, shard.plane(base), row_bytes, starts_chain)
    return _Link(form, base if form < _ALONE else slot, body)


def encode(
    source: tuple[Any, Any],
    plane_bytes: int,
    row_bytes: int,
    planes: bytes,
    bases: np.ndarray,
    out: np.ndarray,
    sizes: np.ndarray,
) -> int:
    """Fill `out` and `sizes` for as long as planes fit. Returns how many did, or -1 for damage."""
    shard, used = _Shard(source, plane_bytes, row_bytes), 0
    for position, base in enumerate(bases.tolist()):
        slot, data = len(source[1]) + position, planes[position * plane_bytes :][:plane_bytes]
        try:
            link = _link_for(shard, slot, data, base, row_bytes)
        except _Damaged:
            return -1
        stored, encoding = link.body, _RAW
        if link.form != _AS_IT_IS:
            head = (link.form | (slot - link.base) << 8).to_bytes(_HEAD_BYTES, "little")
            stored, encoding = head + link.body, _DELTA
        if used + len(stored) > len(out):
            return position
        out[used : used + len(stored)] = np.frombuffer(stored, np.uint8)
        sizes[position] = len(stored) | encoding << _ENCODING_SHIFT
        used += len(stored)
        shard.added.append(link)
    return len(bases)


def gather(
    sources: Sequence[tuple[Any, Any]],
    plane_bytes: int,
    row_bytes: int,
    numbers: np.ndarray,
    slots: np.ndarray,
    order: np.ndarray,
    outs: Sequence[np.ndarray],
    plane_ndim: int,
) -> int:
    """Returns the number of a source that is damaged, or -1."""
    edges = np.cumsum([0, *(out.nbytes // plane_bytes for out in outs)])
    owners = edges.searchsorted(order, "right") - 1
    shard, number = None, -1
    for plane, owner in zip(order.tolist(), owners.tolist(), strict=True):
        if shard is None or numbers[plane] != number:
            number = int(numbers[plane])
            shard = _Shard(sources[number], plane_bytes, row_bytes)
        try:
            data = shard.plane(int(slots[plane]))[:plane_bytes]
        except _Damaged:
            return number
        out = outs[owner]
        target = out[np.unravel_index(plane - edges[owner], out.shape[:-plane_ndim])]
        target[...] = data.view(out.dtype).reshape(target.shape)
    return -1
