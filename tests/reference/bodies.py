"""The sparse and the packed body of a delta, which docs/format.md specifies.

Planes here are padded with zeros to whole groups.
"""

from typing import Any

import numpy as np

GROUP_BYTES = 16
_RECORD = np.dtype([("gap", "u1"), ("mask", "u1", 2)])
_COUNT_BYTES, _LONGEST_GAP, _MOST_RECORDS = 2, 255, 65535


class Damaged(Exception):
    pass


def padded(data: Any, unit: int = GROUP_BYTES) -> np.ndarray:
    array = np.frombuffer(data, np.uint8)
    return np.concatenate([array, np.zeros(-len(array) % unit, np.uint8)])


def encode_sparse(plane: np.ndarray, base: np.ndarray) -> bytes | None:
    """None if it would have too many records."""
    differs = plane != base
    masks = np.packbits(differs, bitorder="little").reshape(-1, 2)
    groups = np.flatnonzero(masks.any(axis=1))
    gaps = np.diff(groups, prepend=0)
    # Records with no bytes bridge the long gaps.
    bridges = np.maximum(gaps - 1, 0) // _LONGEST_GAP
    records, own = np.zeros(len(groups) + bridges.sum(), _RECORD), (bridges + 1).cumsum() - 1
    records["gap"] = _LONGEST_GAP
    records["gap"][own], records["mask"][own] = gaps - bridges * _LONGEST_GAP, masks[groups]
    if len(records) > _MOST_RECORDS:
        return None
    count = len(records).to_bytes(_COUNT_BYTES, "little")
    return b"".join([plane[differs].tobytes(), records.tobytes(), count])


def decode_sparse(body: bytes, plane: np.ndarray) -> None:
    count = int.from_bytes(body[-_COUNT_BYTES:], "little")
    size = len(body) - _COUNT_BYTES - count * _RECORD.itemsize
    if size < 0:
        raise Damaged
    records = np.frombuffer(body, _RECORD, count, size)
    starts = records["gap"].cumsum(dtype=np.int64) * GROUP_BYTES
    owners, places = np.unpackbits(records["mask"], axis=1, bitorder="little").nonzero()
    if len(places) != size or (starts >= len(plane)).any():
        raise Damaged
    plane[starts[owners] + places] = np.frombuffer(body, np.uint8, size)


def _transposed(halves: np.ndarray) -> np.ndarray:
    """Bit `i` of byte `j` becomes bit `j` of byte `i`, in each 8 bytes of the last axis."""
    bits = np.unpackbits(halves[..., None], axis=-1, bitorder="little")
    return np.packbits(bits.swapaxes(-1, -2), axis=-1, bitorder="little")[..., 0]


def encode_packed(plane: np.ndarray, base: np.ndarray) -> bytes:
    difference = (plane - base).view(np.int8)
    folded = (difference << 1 ^ difference >> 7).view(np.uint8).reshape(-1, 8)
    widths = np.frexp(folded.max(axis=1))[1].astype(np.uint8)
    bits = _transposed(folded)[np.arange(8) < widths[:, None]]
    return bytes((widths[::2] | widths[1::2] << 4).tobytes() + bits.tobytes())


def decode_packed(body: bytes, plane: np.ndarray) -> None:
    groups = len(plane) // GROUP_BYTES
    pairs, bits = np.split(np.frombuffer(body, np.uint8), [groups])
    widths = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1)
    if len(pairs) < groups or widths.max() > 8 or len(bits) != widths.sum():
        raise Damaged
    halves = np.zeros((2 * groups, 8), np.uint8)
    halves[np.arange(8) < widths[:, None]] = bits
    folded = _transposed(halves).reshape(-1)
    plane += folded >> 1 ^ -(folded & 1)
