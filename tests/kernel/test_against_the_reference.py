"""The compiled kernel, with and without vectors, gives the bytes that the numpy reference does."""

import platform
import sys
from pathlib import Path

import numpy as np
import pytest

from rbstorage import kernel
from rbstorage.kernel import ENTRY, NewPlanes, StoredPlanes, library
from tests.kernel.coding import (
    FIRST_ID,
    all_alike,
    coloured,
    decoded,
    encoded,
    film,
    heads,
    source_of,
    with_each,
)

# Rows and the bytes in each. Some planes are smaller than a group, and few are whole groups.
SHAPES = [(1, 1), (1, 7), (1, 40), (3, 5), (16, 16), (17, 19), (84, 84), (33, 256), (3, 4500)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_encoding_is_the_same_and_lossless(seed, colours, shape):
    rng = np.random.default_rng(seed)
    planes = film(rng, shape, 90) if colours == 1 else coloured(film(rng, shape, 40))
    bases = np.arange(len(planes)) - colours
    bases[rng.integers(0, 90, 4 * seed)] = rng.integers(-5, 130, 4 * seed)
    data, table = all_alike(
        with_each(lambda: encoded(planes, shape[1], bases, 1 + 3 * seed, colours))
    )
    assert len(data) <= planes.size
    assert np.frombuffer(table, ENTRY)["digest"].tobytes() == kernel.digests_of(planes)
    for slots in (rng.integers(0, len(planes), 200), rng.integers(0, len(planes), 5)):
        for out in with_each(lambda slots=slots: decoded(source_of(data, table), shape, slots)):
            assert np.array_equal(out, planes[slots])


def test_every_form_is_used_and_chains_are_cut():
    planes = film(np.random.default_rng(0), (84, 84), 300)
    planes[200:] = planes[200] + (np.arange(planes.shape[1]) == np.arange(100)[:, None])
    found = heads(*encoded(coloured(planes), 84, np.arange(-3, 897), colours=3))
    assert {form for form, _ in found} == {0, 1, 2, 3, "raw"}
    assert sum(distance > 3 for _, distance in found[600:]) >= 15


def test_noisy_colours_that_move_together_take_about_one_plane():
    planes = coloured(np.random.default_rng(0).integers(0, 256, (30, 7056), np.uint8))
    data, _ = encoded(planes, 84, np.arange(-3, 87), colours=3)
    assert len(data) < 0.4 * planes.size


def test_a_patch_with_too_many_records_is_not_sparse():
    planes = np.zeros((3, 2**21), np.uint8)
    planes[1:, : 16 * 65535 : 16], planes[2, : 16 * 65536 : 16] = 1, 2
    data, table = all_alike(with_each(lambda: encoded(planes, 1024, np.arange(-1, 2))))
    assert np.array_equal(decoded(source_of(data, table), (2048, 1024), np.arange(3)), planes)


def test_encoding_stops_where_the_room_ends():
    planes, bases = film(np.random.default_rng(1), (17, 19), 40), np.arange(-1, 39)
    data, table = encoded(planes, 19, bases)
    *_, end, room = np.frombuffer(table, ENTRY)["offset"][:26].tolist()
    found = all_alike(with_each(lambda: encoded(planes, 19, bases, room=room - 1)))
    assert found == (data[:end], table[: 24 * ENTRY.itemsize])


@pytest.mark.parametrize("shape", [(3, 5), (17, 19), (40, 84)], ids=str)
def test_damaged_bytes_are_refused_or_decoded_alike(shape):
    rng = np.random.default_rng(2)
    stored = encoded(coloured(film(rng, shape, 6)), shape[1], np.arange(-3, 15), colours=3)

    def attempt():
        try:
            return decoded(source_of(*damaged), shape, np.arange(18)).tobytes()
        except kernel.DamageError:
            return None

    outcomes = set()
    for _ in range(200):
        damaged = [bytearray(each) for each in stored]
        target = damaged[rng.integers(2)]
        target[rng.integers(len(target))] ^= 1 << rng.integers(8)
        outcomes.add(all_alike(with_each(attempt)) is None)
    assert outcomes == {True, False}


def test_ids_outside_a_source_are_refused():
    def attempt(source, slot):
        with pytest.raises(kernel.DamageError) as caught:
            decoded(source, (4, 4), np.array([0, slot]))
        assert caught.value.id == FIRST_ID + slot

    delta = source_of(*encoded(np.ones((2, 16), np.uint8), 4, np.array([-1, 0])))
    for source in (delta, StoredPlanes(FIRST_ID, 3, bytes(40), None, False)):
        for slot in (-(2**62), -1, 2, 2**59):
            with_each(lambda source=source, slot=slot: attempt(source, slot))


def test_arguments_of_the_wrong_size_are_refused():
    arrays, out = (np.zeros((3, 4, 4), np.uint8),), np.zeros((3, 16), np.uint8)
    one, two, three = (np.zeros(count, np.int64) for count in (1, 2, 3))
    native, shards = library.functions, kernel.shard_table([])
    for call in (
        lambda: native.find_distinct(arrays, 2, 16, one, two, three),
        lambda: native.find_distinct(arrays, 2, 15, one, three, three),
        lambda: native.find_distinct(arrays, 2, 16, two, three, three),
        lambda: native.find_distinct(arrays, 2, 16, one, three, two),
        lambda: native.gather(shards, (16, 4, 1), three, one + 3, arrays, 2, 1),
        lambda: native.gather(shards, (16, 4, 1), two, one, arrays, 2, 1),
        lambda: native.gather(shards, (16, 4, 3), three, one, arrays, 2, 1),
        lambda: native.gather(shards, (16, 4, 0), three, one, arrays, 2, 1),
        lambda: kernel.check_planes(shards, one[:0], out, two, arrays, (2, 16)),
        lambda: kernel.check_planes(shards, one, out, three, arrays, (2, 16)),
        lambda: kernel.shard_table([StoredPlanes(0, 2, b"", bytes(24), True)]),
        lambda: kernel.encode(
            source_of(b"", b""),
            (16, 4, 1),
            1,
            NewPlanes(out, bytes(48), three, one + 3, three),
            0,
            9,
        ),
        lambda: kernel.look_up((bytearray(300), -1, 0), 0, shards, 0, 9, bytes(16)),
        lambda: kernel.file_entries((bytearray(512), -1, 0), 0, bytes(25), 1),
    ):
        with pytest.raises(ValueError, match="do not agree"):
            call()


VIEWS = {
    "contiguous": lambda array: array,
    "channels last": lambda array: np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1),
    "padded rows": lambda array: np.concatenate([array, array], axis=-1)[..., : array.shape[-1]],
    "backwards": lambda array: array[::-1, :, ::-1].copy()[::-1, :, ::-1],
}


def there_and_back(arrays):
    rows, plane = len(arrays[0]), arrays[0][0, 0]
    lags = np.full(sum(array.shape[1] for array in arrays), arrays[0].shape[1])
    distinct = kernel.find_distinct(arrays, rows, (2, plane.nbytes), lags)
    data = bytes(plane.nbytes) + distinct.planes.tobytes()
    shards = kernel.shard_table([StoredPlanes(0, len(distinct.planes) + 1, data, None, False)])
    ids = np.concatenate(np.hsplit(distinct.which + 1, len(arrays)), axis=None)
    for order in (None, ids.argsort()):
        outs = [np.ones_like(array) if array.strides[0] > 0 else array * 0 for array in arrays]
        kernel.gather(shards, (plane.nbytes, plane[0].nbytes, plane.itemsize), ids, order, outs, 2)
        assert all(map(np.array_equal, outs, arrays))
    return distinct.which.tolist(), distinct.likes.tolist()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex128"])
@pytest.mark.parametrize("different", [9, 5000])
def test_distinct_planes_go_back_to_their_places(different, dtype, view):
    rng = np.random.default_rng(3)
    pool = rng.integers(0, 3, (different, 21, 40)).astype(dtype)
    pool[0] = 0
    picks = rng.integers(0, different, (2, 40 if dtype == "uint8" else 20, 3))
    arrays = [VIEWS[view](pool[each]) for each in picks]
    _, likes = all_alike(with_each(lambda: there_and_back(arrays)))
    assert len(likes) == len({*picks.flat} - {0})


@pytest.mark.parametrize("channels", [2, 3, 4, 5, 9, 12, 16, 17])
@pytest.mark.parametrize("shape", [(1, 1), (4, 8), (7, 7), (70, 67)], ids=str)
def test_any_number_of_interleaved_channels(channels, shape):
    pixels = np.random.default_rng(5).integers(0, 256, (6, *shape, channels), np.uint8)
    arrays = [np.moveaxis(part, -1, 1) for part in (pixels[:-1], pixels[1:])]
    all_alike(with_each(lambda: there_and_back(arrays)))


@pytest.mark.parametrize("colours", [1, 3])
def test_interleaved_patches_are_right_whether_or_not_they_are_colours(colours):
    """In a grey stack each channel is a patch on the one before, and takes over its buffer."""
    rng = np.random.default_rng(6)
    planes = film(rng, (90, 90), 150) if colours == 1 else coloured(film(rng, (90, 90), 50))
    source = source_of(*encoded(planes, 90, np.arange(150) - colours, colours=colours))

    def read():
        out, ids = np.zeros((50, 90, 90, 3), np.uint8), FIRST_ID + np.arange(150)
        outs = [np.moveaxis(out, -1, 1)]
        kernel.gather(kernel.shard_table([source]), (8100, 90, 1), ids, None, outs, 2)
        return outs[0].tobytes()

    assert all_alike(with_each(read)) == planes.tobytes()


@pytest.mark.parametrize("view", [(9,), (3, 3)], ids=str)
def test_interleaved_stacks_that_overlap_are_right_on_several_threads(view):
    planes = coloured(film(np.random.default_rng(7), (90, 90), 50))
    source = source_of(*encoded(planes, 90, np.arange(150) - 3, colours=3))
    slots = 3 * np.random.default_rng(8).integers(0, 48, (100, 1)) + np.arange(9)

    def read():
        out = np.zeros((100, 90, 90, *view), np.uint8)
        outs, ids = [np.moveaxis(out, (1, 2), (-2, -1))], FIRST_ID + slots.ravel()
        kernel.gather(kernel.shard_table([source]), (8100, 90, 1), ids, None, outs, 2, threads=3)
        return outs[0].tobytes()

    assert all_alike(with_each(read)) == planes[slots].tobytes()


def test_take_copies_rows_only_if_all_are_written():
    columns = [np.arange(300).reshape(100, 3), np.zeros((100, 0)), np.arange(100) % 3 == 0]
    rows = np.random.default_rng(9).integers(0, 90, 200, np.int32)[::2]
    assert all(map(np.array_equal, kernel.take(columns, rows, 90), [c[rows] for c in columns]))
    assert kernel.take(columns, np.array([3, 90]), 90) is None
    assert kernel.take(columns, np.array([-1]), 90) is None
    with pytest.raises(ValueError, match="do not agree"):
        kernel.take(columns, rows, 101)


def test_a_plane_is_like_the_one_in_its_place_a_step_earlier():
    """Two environments, a row each: the step before is in the row itself, not in the row above."""
    frames = np.arange(1, 7, dtype=np.uint8).reshape(2, 3, 1, 1)
    arrays, lags = [frames[:, :2], frames[:, 1:]], np.array([4, 4, 2, 2])
    for distinct in with_each(lambda: kernel.find_distinct(arrays, 2, (2, 1), lags)):
        assert distinct.likes.tolist() == [-1, 0, 1, 0, 3, 4]


def test_a_large_batch_at_any_alignment():
    """It is streamed past the cache."""
    planes, lags = np.random.default_rng(4).integers(0, 256, (700, 7001), np.uint8), np.array([1])
    for distinct in with_each(lambda: kernel.find_distinct([planes], 700, (1, 7001), lags)):
        assert np.array_equal(distinct.planes, planes)
    source, slots = (
        StoredPlanes(FIRST_ID, 700, planes.reshape(-1), None, False),
        np.arange(699, -1, -1),
    )
    for out in with_each(lambda: decoded(source, (1, 7001), slots)):
        assert np.array_equal(out, planes[::-1])


@pytest.mark.parametrize("threads", [2, 3, 64])
def test_threads_fill_a_large_batch_and_report_its_first_damage(threads):
    rng = np.random.default_rng(8)
    planes = coloured(film(rng, (84, 84), 100))
    data, table = encoded(planes, 84, np.arange(-3, 297), colours=3)
    slots = rng.integers(0, 300, 1500)
    assert np.array_equal(decoded(source_of(data, table), (84, 84), slots, threads), planes[slots])
    shorter = source_of(data[: np.frombuffer(table, ENTRY)["offset"][200]], table)
    with pytest.raises(kernel.DamageError) as caught:
        decoded(shorter, (84, 84), slots, threads)
    assert caught.value.id == FIRST_ID + slots[slots >= 200].min()


@pytest.mark.parametrize("view", VIEWS)
def test_planes_are_held_to_their_digests_until_they_have_matched(view):
    planes = np.random.default_rng(0).integers(0, 256, (6, 5, 7), np.uint8)
    table = np.zeros(6, ENTRY)
    table["digest"] = np.frombuffer(kernel.digests_of(planes), "<u8").reshape(6, 2)
    sources = [
        StoredPlanes(0, 1, b"", None, False),
        StoredPlanes(FIRST_ID, 6, b"", table.tobytes(), False),
    ]
    slots = np.array([4, 1, 4, 0, 0, 2, 1, 5, 2])

    def checked(altered=(), last_id=FIRST_ID + 2):
        ids, flags = np.append(FIRST_ID + slots[:-1], last_id), np.zeros(7, bool)
        batch = planes[slots]
        batch[list(altered), 4, 6] ^= 1
        arrays = [VIEWS[view](part) for part in np.split(batch.reshape(3, 3, 5, 7), [1])]
        shards = kernel.shard_table(sources)
        failed = kernel.check_planes(shards, np.arange(2), flags, ids, arrays, (2, 35))
        return failed, flags[1:].nonzero()[0].tolist()

    everything = [0, 1, 2, 4, 5]
    assert all_alike(with_each(checked)) == (-1, everything)
    assert all_alike(with_each(lambda: checked([2, 6]))) == (-1, everything)
    assert all_alike(with_each(lambda: checked([5, 7]))) == (5, [0, 1, 4])
    assert all_alike(with_each(lambda: checked(last_id=0))) == (-1, everything)
    assert all_alike(with_each(lambda: checked(last_id=FIRST_ID + 6))) == (8, everything)


def test_only_ids_in_a_range_are_marked():
    ids = np.array([0, 5, 9, 10, 12, 13, -1, 40, 2**62, 41, 5])
    ranges = np.array([[5, 2, 0], [10, 3, 2], [20, 0, 5], [40, 1, 5]])

    def marked(count):
        marks = np.zeros(6, bool)
        kernel.mark(ids, ranges[:count], marks)
        return marks.nonzero()[0].tolist()

    assert all_alike(with_each(lambda: marked(4))) == [0, 2, 4, 5]
    assert all_alike(with_each(lambda: marked(0))) == []


def checksums_of(columns, rows, first_number=1):
    records = np.zeros((len(columns[0][0]), 2), np.uint64)
    summands = tuple(
        kernel.Summand(values, seed, sources and kernel.shard_table(sources))
        for values, seed, sources in columns
    )
    kernel.checksum_rows(summands, rows, records, first_number)
    return records


@pytest.mark.parametrize("row_bytes", [1, 2, 4, 7, 8, 12, 24, 33, 48, 192, 4096, 4097, 9001])
def test_checksums_of_rows(row_bytes):
    rng = np.random.default_rng(row_bytes)
    table = rng.integers(0, 256, 50 * ENTRY.itemsize, np.uint8)
    sources = [StoredPlanes(FIRST_ID, 50, b"", table, False)]
    ids = rng.choice([0, 7, *range(FIRST_ID, FIRST_ID + 60)], (700, row_bytes // 8 + 1))
    values = rng.integers(0, 256, (700, row_bytes), np.uint8)
    columns = [(values, 2**64 - 1, None), (ids, 5, sources)]
    for rows in (np.arange(700), rng.permutation(700)[:90], np.r_[650:700, 0:3], np.arange(0)):
        first, *others = with_each(lambda rows=rows: checksums_of(columns, rows, 9))
        assert first[rows, 0].tolist() == list(range(9, 9 + len(rows)))
        assert np.count_nonzero(first[:, 1]) == len(rows)
        assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("row_bytes", [1, 3, 4, 8, 16, 23, 48, 192, 4100])
def test_rows_are_copied_on_the_way_to_their_checksums(row_bytes):
    rng = np.random.default_rng(row_bytes)
    rows = np.r_[400:700, 0:3, 9, 7]
    source = rng.integers(0, 256, (len(rows), row_bytes), np.uint8)
    expected = np.full((700, row_bytes), 5, np.uint8)
    expected[rows] = source

    def copied():
        values, records = np.full_like(expected, 5), np.zeros((700, 2), np.uint64)
        kernel.checksum_rows((kernel.Summand(values, 1, None, source),), rows, records, 1)
        return values, records

    for values, records in with_each(copied):
        assert np.array_equal(values, expected)
        assert np.array_equal(records, checksums_of([(expected, 1, None)], rows))


def test_a_checksum_tells_every_bit_and_place_apart_and_ignores_zeros():
    bits, one_hot = np.arange(0, 8 * 4200, 7), np.zeros((4800, 4200), np.uint8)
    one_hot[np.arange(len(bits)), bits // 8] = 1 << bits % 8
    rows, zeros = np.arange(len(one_hot)), (np.zeros((len(one_hot), 5), np.uint8), 2, None)
    records = checksums_of([(one_hot, 1, None)], rows, first_number=0)
    assert len(np.unique(records[:, 1])) == len(rows)
    assert np.array_equal(checksums_of([(one_hot, 1, None), zeros], rows, 0), records)
    assert not (checksums_of([(one_hot, 3, None)], rows, 0)[:, 1] == records[:, 1]).any()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/cpuinfo")
def test_the_quickest_loops_that_the_processor_has_are_used():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    wide = {"avx512bw", "avx512cd", "avx512vl", "avx512vbmi", "avx512_vbmi2", "gfni"}
    on_x86 = "avx512" if wide <= flags else "avx2" if "avx2" in flags else "portable"
    assert kernel.INSTRUCTION_SETS[0] == ("neon" if platform.machine() == "aarch64" else on_x86)
