"""The sparse, the packed and the wide body of a delta, which docs/internals/format.md specifies.

Planes here are padded with zeros: to whole blocks for a wide body, and else to whole groups.
"""

from typing import Any

import numpy as np

GROUP_BYTES, BLOCK_BYTES = 16, 32
_FROM_ABOVE, _FROM_LEFT = 1, 2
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


def encode_wide(plane: np.ndarray, base: np.ndarray, row_bytes: int, item_bytes: int) -> bytes:
    values, base = plane.view(f"u{item_bytes}"), base.view(f"u{item_bytes}")
    count, bits = BLOCK_BYTES // item_bytes, 8 * item_bytes
    has_above = np.arange(len(values)) // count * BLOCK_BYTES > row_bytes
    left = np.pad(values, (1, 0))[:-1]
    above, corner = (np.roll(each, row_bytes // item_bytes) * has_above for each in (values, left))
    differences = (values - np.stack([base, above, left, left + above - corner])).view(
        f"i{item_bytes}"
    )
    codes = (differences << 1 ^ differences >> bits - 1).view(values.dtype).reshape(4, -1, count)
    widths = np.frexp(codes.max(axis=2).astype(float))[1]
    predictors, blocks = widths.argmin(axis=0), np.arange(widths.shape[1])
    widths, places = widths[predictors, blocks], np.arange(bits)
    digits = codes[predictors, blocks][..., None] >> places & 1
    is_stored = np.broadcast_to(places < widths[:, None, None], digits.shape)
    heads = (widths | predictors << 6).astype(np.uint8)
    return heads.tobytes() + np.packbits(digits[is_stored], bitorder="little").tobytes()


def decode_wide(body: bytes, plane: np.ndarray, row_bytes: int, item_bytes: int) -> None:
    blocks, count = len(plane) // BLOCK_BYTES, BLOCK_BYTES // item_bytes
    heads, packed = np.split(np.frombuffer(body, np.uint8), [blocks])
    widths, places = (heads & 63).astype(int), np.arange(8 * item_bytes)
    if len(heads) < blocks or widths.max() > len(places) or 8 * len(packed) != widths.sum() * count:
        raise Damaged
    values, row = plane.view(f"u{item_bytes}"), row_bytes // item_bytes
    digits = np.zeros((blocks, count, len(places)), np.uint8)
    is_stored = np.broadcast_to(places < widths[:, None, None], digits.shape)
    digits[is_stored] = np.unpackbits(packed, bitorder="little")
    codes = np.packbits(digits, bitorder="little").view(values.dtype).reshape(blocks, count)
    for block, differences in enumerate(codes >> 1 ^ -(codes & 1)):
        start, predictor = block * count, heads[block] >> 6
        # From the value before the block to its last one.
        above = np.zeros(count + 1, values.dtype)
        if predictor & _FROM_ABOVE and start > row:
            above = values[start - row - 1 :][: count + 1]
        if predictor & _FROM_LEFT:
            differences = differences.cumsum(dtype=values.dtype)
            differences += values[start - 1 : start] - above[:1] if start else 0
        own = values[start : start + count]
        own[:] = differences + (above[1:] if predictor else own)
