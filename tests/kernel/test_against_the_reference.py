"""The compiled kernel, with and without vectors, gives the bytes that the numpy reference does."""

import numpy as np
import pytest

from rbstorage import kernel
from rbstorage.kernel import selection

pytestmark = pytest.mark.skipif(not kernel.is_compiled(), reason="the kernel is not built")
IMPLEMENTATIONS = ("avx2", "portable", "reference")
# Rows and the bytes in each. Some planes are smaller than a group, and few are whole groups.
SHAPES = [(1, 1), (1, 7), (1, 40), (3, 5), (16, 16), (17, 19), (84, 84), (33, 256)]
SIZE_MASK = 2**30 - 1


@pytest.fixture(autouse=True)
def restored():
    name = kernel.selected()
    yield
    kernel.select(name)


def with_each(action):
    results = []
    for name in IMPLEMENTATIONS:
        kernel.select(name)
        results.append(action())
    return results


def film(rng, shape, count):
    """Planes that change in every way: a few bytes, all a little, a new scene, noise."""
    planes = [np.zeros(shape, np.uint8)]
    for change in rng.choice(5, count, p=[0.7, 0.1, 0.1, 0.05, 0.05]):
        plane = planes[-1].copy()
        if change <= 1:
            places = rng.integers(0, plane.size, 3 if change == 0 else plane.size // 9)
            plane.flat[places] = rng.integers(0, 256, len(places))
        elif change == 2:
            most = 2 ** rng.integers(1, 7)
            plane += rng.integers(-most, most, shape).astype(np.uint8)
        elif change == 3:
            plane[...] = rng.integers(0, 256, shape[1]) + np.arange(shape[0])[:, None]
        else:
            plane[...] = rng.integers(0, 256, shape)
        planes.append(plane)
    return np.stack(planes[1:]).reshape(count, -1)


def encoded(planes, row_bytes, bases, pieces):
    """A shard's data and places, encoded in several calls."""
    data, places = b"", []
    for part in np.array_split(np.arange(len(planes)), pieces):
        source, shape = (data, np.array(places, np.uint64)), (planes.shape[1], row_bytes)
        added, sizes = kernel.encode(source, shape, list(planes[part]), bases[part], 2**30)
        start = len(data)
        for size in sizes:
            places.append(size << 32 | start)
            start += size & SIZE_MASK
        data += added[: start - len(data)]
    return data, np.array(places, np.uint64)


def decoded(source, shape, slots):
    out = np.empty((len(slots), shape[0] * shape[1]), np.uint8)
    planes, byte_shape = (np.zeros_like(slots), slots), (out.shape[1], shape[1])
    kernel.gather((source,), byte_shape, planes, slots.argsort(), [out], 1)
    return out


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_encoding_is_the_same_and_lossless(seed, shape):
    rng = np.random.default_rng(seed)
    planes, bases = film(rng, shape, 90), np.arange(-1, 89)
    bases[rng.integers(0, 90, 4 * seed)] = rng.integers(-5, 100, 4 * seed)
    results = with_each(lambda: encoded(planes, shape[1], bases, 1 + 3 * seed))
    data, places = results[0]
    assert [(each[0], each[1].tolist()) for each in results] == [(data, places.tolist())] * 3
    assert len(data) <= planes.size
    slots = rng.integers(0, 90, 200)
    for out in with_each(lambda: decoded((data, places), shape, slots)):
        assert np.array_equal(out, planes[slots])


def test_every_form_is_used_and_chains_are_cut():
    planes = film(np.random.default_rng(0), (84, 84), 300)
    planes[200:] = planes[200] + (np.arange(planes.shape[1]) == np.arange(100)[:, None])
    data, places = encoded(planes, 84, np.arange(-1, 299), 1)
    heads = [(place >> 62, data[place % 2**32 :][:4]) for place in places.tolist()]
    assert {head[0] if encoding else "raw" for encoding, head in heads} == {0, 1, 2, "raw"}
    assert sum(head[1] > 1 for _, head in heads[200:]) >= 5


def test_encoding_stops_where_the_room_ends():
    planes, nothing = film(np.random.default_rng(1), (17, 19), 40), (b"", np.zeros(0, np.uint64))
    _, sizes = kernel.encode(nothing, (323, 19), list(planes), range(-1, 39), 2**20)
    room = sum(size & SIZE_MASK for size in sizes[:25]) - 1
    found = with_each(lambda: kernel.encode(nothing, (323, 19), list(planes), range(-1, 39), room))
    assert [each[1] for each in found] == [sizes[:24]] * 3


@pytest.mark.parametrize("shape", [(3, 5), (17, 19), (40, 84)], ids=str)
def test_damaged_bytes_are_refused_or_decoded_alike(shape):
    rng = np.random.default_rng(2)
    data, places = encoded(film(rng, shape, 12), shape[1], np.arange(-1, 11), 1)

    def attempt():
        try:
            return decoded(source, shape, np.arange(12)).tobytes()
        except kernel.DamageError:
            return None

    outcomes = set()
    for _ in range(150):
        source = (np.frombuffer(data, np.uint8).copy(), places.copy())
        target = source[rng.integers(2)].view(np.uint8)
        target[rng.integers(len(target))] ^= 1 << rng.integers(8)
        first, *others = with_each(attempt)
        assert others == [first, first]
        outcomes.add(first is None)
    assert outcomes == {True, False}


def test_slots_outside_a_source_are_refused():
    def attempt(source, slot):
        with pytest.raises(kernel.DamageError):
            decoded(source, (4, 4), np.array([slot]))

    delta = encoded(np.ones((2, 16), np.uint8), 4, np.array([-1, 0]), 1)
    for source in (delta, (bytes(40), None)):
        for slot in (-1, 2, 2**59):
            with_each(lambda source=source, slot=slot: attempt(source, slot))


def test_arguments_of_the_wrong_size_are_refused():
    kernel.select("avx2")
    arrays, out = (np.zeros((3, 4, 4), np.uint8),), np.zeros((3, 16), np.uint8)
    for plane_bytes, which in ((16, np.zeros(2, np.int64)), (15, np.zeros(3, np.int64))):
        with pytest.raises(ValueError, match="do not agree"):
            selection.functions.find_distinct(arrays, 2, plane_bytes, out, which)


VIEWS = {
    "contiguous": lambda array: array,
    "channels last": lambda array: np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1),
    "padded rows": lambda array: np.concatenate([array, array], axis=-1)[..., : array.shape[-1]],
    "backwards": lambda array: array[::-1, :, ::-1].copy()[::-1, :, ::-1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex128"])
@pytest.mark.parametrize("different", [9, 5000])
def test_distinct_planes_go_back_to_their_places(different, dtype, view):
    rng = np.random.default_rng(3)
    pool = rng.integers(0, 3, (different, 21, 40)).astype(dtype)
    pool[0] = 0
    picks = rng.integers(0, different, (2, 40 if dtype == "uint8" else 20, 3))
    arrays, size = [VIEWS[view](pool[each]) for each in picks], pool[0].nbytes

    def there_and_back():
        distinct = kernel.find_distinct(arrays, 2, size)
        assert len(distinct.planes) == len({*picks.flat} - {0})
        source = (bytes(size) + b"".join(distinct.planes), None)
        outs, slots = [VIEWS[view](np.ones_like(pool[each])) for each in picks], distinct.which + 1
        kernel.gather((source,), (size, size // 21), (slots * 0, slots), slots.argsort(), outs, 2)
        assert all(map(np.array_equal, outs, arrays))
        return distinct.which.tolist()

    first, *others = with_each(there_and_back)
    assert others == [first, first]


def test_a_large_batch_at_any_alignment():
    """It is streamed past the cache, and its planes are too many for the first guess."""
    planes = np.random.default_rng(4).integers(0, 256, (700, 7001), np.uint8)
    for distinct in with_each(lambda: kernel.find_distinct([planes], 1, 7001)):
        assert np.array_equal(distinct.planes, planes)
    slots = np.arange(700)[::-1].copy()
    for out in with_each(lambda: decoded((planes.reshape(-1), None), (1, 7001), slots)):
        assert np.array_equal(out, planes[::-1])
