"""Planes of 16-bit and 32-bit values, and floats with levels, in every version of the kernel."""

import numpy as np
import pytest
import torch

from rbstorage import kernel
from tests.format.plain_reader import read_delta
from tests.kernel.coding import all_alike, decoded, encoded, film, heads, source_of, with_each

# Rows and the values in each: too narrow for a block, one block, and blocks that span two rows.
SHAPES = [(1, 1), (9, 7), (1, 70), (16, 16), (17, 19), (24, 84)]
SCALES = {
    "0 to 255": lambda image: image,
    "over 255": lambda image: image / 255,
    "times 1/255": lambda image: image * (1 / 255),
}


def as_bytes(planes):
    return np.ascontiguousarray(planes).reshape(len(planes), -1).view(np.uint8)


def stored(planes, pieces=1, colours=1):
    bases = np.arange(len(planes)) - colours
    row_bytes = planes[0, 0].nbytes
    return encoded(as_bytes(planes), row_bytes, bases, pieces, colours, item_bytes=planes.itemsize)


def read(source, planes, slots):
    shape = (planes.shape[1], planes[0, 0].nbytes)
    return decoded(source, shape, slots, item_bytes=planes.itemsize).tobytes()


def there_and_back(planes, pieces=1, colours=1):
    data, table = all_alike(with_each(lambda: stored(planes, pieces, colours)))
    slots = np.random.default_rng(0).permutation(len(planes))
    found = all_alike(with_each(lambda: read(source_of(data, table), planes, slots)))
    assert found == planes[slots].tobytes()
    assert len(data) <= planes.nbytes
    return data, table


def surfaces(rng, dtype, shape, count):
    """Slopes that wrap round, with noise of every width, of which all, part or none changes."""
    bits, planes = 8 * np.dtype(dtype).itemsize, [np.zeros(shape, dtype)]
    for change in rng.choice(4, count):
        down, across, start = rng.integers(0, 2 ** rng.integers(1, bits + 1, 3))
        new = start + down * np.arange(shape[0])[:, None] + across * np.arange(shape[1])
        new += rng.integers(0, 2 ** rng.integers(0, bits + 1, (shape[0], 1)), shape) * (change > 0)
        share = (1, 1, 0.4, 0.01)[change]
        is_new = np.arange(new.size).reshape(shape) <= share * new.size
        planes.append(np.where(is_new, new.astype(dtype), planes[-1]))
    return np.stack(planes[1:])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("pieces", [1, 7])
def test_every_bit_pattern_comes_back(pieces, dtype, shape):
    there_and_back(surfaces(np.random.default_rng(pieces), dtype, shape, 40), pieces)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_every_form_predictor_and_width(dtype):
    rng, bits = np.random.default_rng(1), 8 * np.dtype(dtype).itemsize
    # Noise around 0, with a row for each width. It stands alone, since it comes first.
    limits = 2 ** np.arange(bits)[:, None]
    noise = rng.integers(-limits, limits, (1, bits, 48)).astype(dtype)
    planes = np.concatenate([noise, surfaces(rng, dtype, (bits, 48), 20), noise, noise])
    planes[-1, : bits // 2] += 1
    data, table = there_and_back(planes)
    forms = [form for form, _ in heads(data, table)]
    starts, blocks = np.frombuffer(table, kernel.ENTRY)["offset"] + 4, planes[0].nbytes // 32
    wide = (data[at:][:blocks] for at, form in zip(starts, forms, strict=True) if form in (4, 5))
    seen = set(b"".join(wide))
    assert {0, 4, 5} <= {*forms}
    assert {head >> 6 for head in seen} == {0, 1, 2, 3}
    assert {head & 63 for head in seen} == set(range(8 * planes.itemsize + 1))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_value_that_only_resembles_a_level_is_not_rounded(dtype):
    image = np.arange(256, dtype=dtype).reshape(16, 16)
    odd = [-0.0, np.nan, -np.nan, np.inf, -np.inf, 256, -1, 0.5, np.finfo(dtype).smallest_subnormal]
    planes = np.stack([plane for plane in (image, image / 255) for _ in range(len(odd) + 3)])
    for half in np.split(planes, 2):
        half[1:-2, 5, 5] = odd
        half.view(f"u{half.itemsize}")[-2:, 9, 9] += np.array([1, 2], np.uint8)
    data, table = there_and_back(planes)
    assert sum(form != "raw" and form >= 16 for form, _ in heads(data, table)) == 2


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_levels_cost_what_their_bytes_would(dtype, scale):
    images = film(np.random.default_rng(0), (24, 40), 20).reshape(20, 1, 24, 40)
    images = (images + np.array([0, 90, 170], np.uint8)[:, None, None]).reshape(60, 24, 40)
    planes = SCALES[scale](torch.from_numpy(images).to(dtype)).numpy()
    data, _ = there_and_back(planes, pieces=3, colours=3)
    narrow, table = stored(images, pieces=3, colours=3)
    raw_planes = sum(form == "raw" for form, _ in heads(narrow, table))
    assert len(data) == len(narrow) + 4 * raw_planes


def mixed(rng, dtype, shape, count):
    """Neighbours may be on different scales, or have no levels."""
    images = film(rng, shape, count).reshape(count, *shape).astype(dtype)
    divisors = rng.choice(np.array([1, 1, 255, 255, 7], dtype), (count, 1, 1))
    return images / divisors


@pytest.mark.parametrize("shape", [(2, 2), (3, 5), (17, 19)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("colours", [1, 3])
def test_planes_with_and_without_levels_may_take_turns(colours, dtype, shape):
    there_and_back(mixed(np.random.default_rng(colours), dtype, shape, 60), 9, colours)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_specification_is_enough_to_read_them(dtype):
    rng = np.random.default_rng(3)
    patterns = surfaces(rng, "uint16" if dtype == "float16" else "uint32", (17, 38), 12)
    shape = patterns.view(dtype).shape[1:]
    reciprocal = (np.arange(17 * shape[1]) % 256).reshape(1, *shape) * (1 / 255)
    noise = rng.integers(0, 256, (1, *shape))
    parts = [
        mixed(rng, dtype, shape, 20),
        patterns.view(dtype),
        reciprocal.astype(dtype),
        noise.astype(dtype),
    ]
    planes, coded = np.concatenate(parts), []
    data, table = stored(planes, colours=3)
    for plane, (_, at, size) in zip(
        planes, np.frombuffer(table, kernel.ENTRY).tolist(), strict=True
    ):
        found = as_base = data[at : at + size % 2**30]
        if size >> 30:
            found, as_base = read_delta(found, coded, plane.nbytes, plane[0].nbytes, plane.itemsize)
        coded.append(as_base)
        assert found == plane.tobytes()


@pytest.mark.parametrize("kind", ["uint16", "uint32", "levels"])
def test_damaged_bytes_are_refused_or_decoded_alike(kind):
    rng = np.random.default_rng(2)
    planes = (
        mixed(rng, "float32", (5, 19), 9) if kind == "levels" else surfaces(rng, kind, (5, 19), 9)
    )
    data, table = stored(planes)
    starts = np.frombuffer(table, kernel.ENTRY)["offset"]

    def attempt():
        try:
            return read(source_of(damaged, table), planes, np.arange(9))
        except kernel.DamageError:
            return None

    outcomes = set()
    for _ in range(150):
        damaged = bytearray(data)
        damaged[(rng.choice(starts) + rng.geometric(0.15) - 1) % len(data)] ^= 1 << rng.integers(8)
        outcomes.add(all_alike(with_each(attempt)) is None)
    assert outcomes == {True, False}
