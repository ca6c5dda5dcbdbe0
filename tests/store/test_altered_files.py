"""Whatever is altered in a finished store, `rbstorage.open` gives the written rows or an error."""

import contextlib
import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xxhash

import rbstorage
from rbstorage import CorruptStoreError, StorageWarning
from rbstorage.adapter.compat.buffers import index_column
from rbstorage.format.placement import DISK, RAM
from rbstorage.pool.reader import KindReader
from rbstorage.snapshot import Snapshot
from rbstorage.store import ReadOnlyStore
from rbstorage.store.read_only import column_checks
from rbstorage.store.rows import allocation
from tests.buffers import (
    ON_DISK,
    SNAPSHOT,
    assert_holds,
    buffer,
    exit_code,
    fork,
    killed_after,
    ring,
    shard_files,
    with_text,
    write,
)
from tests.oracle import steps
from tests.released.rows import FIXTURES


def opened(path):
    return contextlib.closing(ReadOnlyStore.open(path, index_column))


def closed_run(path, config="delta", source=with_text):
    write(buffer(config=config, scratch_dir=path), 0, 100, source).storage.close()
    return path


def file_of(path, key):
    return path / next(c for c in Snapshot.open(path).manifest.columns if c.field.key == key).name


@contextlib.contextmanager
def flipped(path, offset, mask=1):
    data = np.memmap(path, np.uint8, "r+")
    data[offset] ^= mask
    yield
    data[offset] ^= mask


def by_steps(store):
    """A few rows at a time, which their checksums prove."""
    parts = np.array_split(np.arange(store.schema.shape[0]), 3)
    taken = [store.take([part]).arrays for part in parts]
    return [np.concatenate(arrays) for arrays in zip(*taken, strict=True)]


def by_keys(store):
    """One key of every row, which its column's digest proves."""
    return [store.read(slice(None), [column])[0] for column in store.schema.with_values]


def outcomes_of_flips(root, count):
    """Flip bits in each file of rows. Return the files for which that was always an error."""
    with opened(root) as store:
        expected = by_keys(store)
    generator, always_refused = np.random.default_rng(0), set()
    for item in Snapshot.open(root).on_disk:
        data, refusals = np.fromfile(root / item.name, np.uint8)[: item.size], 0
        # Zeros are mostly padding, and the unused entries of a table.
        places = np.flatnonzero(data) if data.any() else np.arange(len(data))
        for turn, offset in enumerate(generator.choice(places, count)):
            with flipped(root / item.name, offset, 1 << int(generator.integers(8))):
                try:
                    with opened(root) as store:
                        found = (by_steps, by_keys)[turn % 2](store)
                except CorruptStoreError as error:
                    assert f"{root / item.name} is damaged" in str(error)
                    refusals += 1
                else:
                    np.testing.assert_equal(found, expected, err_msg=f"{item.name} at {offset}")
        if refusals == count:
            always_refused.add(item.name)
    return always_refused


@pytest.mark.parametrize("is_checkpoint", [False, True])
@pytest.mark.parametrize("config", ON_DISK)
def test_a_flipped_bit_in_any_file_is_harmless_or_names_that_file(tmp_path, config, is_checkpoint):
    """Checkpoints here have two environments, and frames with interleaved colours."""
    if is_checkpoint:
        with (rb := buffer(32, config, ndim=2)).storage:
            rb.extend(torch.stack([steps(at, at + 14, (16, 20, 3)) for at in (0, 50)]))
            rbstorage.save(rb, tmp_path / "saved")
    root = tmp_path / "saved" / SNAPSHOT if is_checkpoint else closed_run(tmp_path, config)
    refused = outcomes_of_flips(root, 4)
    assert "rbstore/checksums" not in refused
    assert refused >= {c.name for c in Snapshot.open(root).manifest.columns if not c.is_zarr}


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("backend", ["memmap", "zarr"])
def test_released_files_are_checked_too(tmp_path, version, backend):
    shutil.unpack_archive(FIXTURES / f"version-{version}-{backend}.zip", tmp_path)
    for root in (tmp_path / "store", tmp_path / "checkpoint" / "rbsnapshot"):
        refused = outcomes_of_flips(root, 2)
        assert refused >= {c.name for c in Snapshot.open(root).manifest.columns if not c.is_zarr}
        assert refused


@pytest.mark.parametrize("config", ON_DISK)
def test_an_id_of_another_stored_frame_is_refused_in_its_row_and_key_only(tmp_path, config):
    path = file_of(closed_run(tmp_path, config), ("pixels",))
    with path.open("r+b") as file:
        other = file.read(8)
        file.seek(5 * 4 * 8)
        file.write(other)
    with opened(tmp_path) as store:
        pixels, step = (store.schema.by_key[(key,)] for key in ("pixels", "step"))
        for _ in range(2):
            assert store.read(np.array([5]), [step])[0] == ring(100)[5]
            assert np.array_equal(store.read(slice(6, 7), [pixels])[0], steps(70, 71)["pixels"])
            for read in (lambda: store.take([np.array(5)]), lambda: store.read(slice(9), [pixels])):
                with pytest.raises(CorruptStoreError, match=path.name):
                    read()


def test_altered_text_is_refused(tmp_path):
    shards = shard_files(closed_run(tmp_path))
    (path,) = (each for each in shards if b'che 30"' in each.read_bytes())
    path.write_bytes(path.read_bytes().replace(b'che 30"', b'che 31"'))
    with pytest.raises(CorruptStoreError, match=path.name):
        rbstorage.open(tmp_path)[ring(100).index(90)]


@pytest.mark.parametrize("config", ["zstd", "delta"])
def test_entries_that_changed_places_are_refused_though_each_fits_its_frame(tmp_path, config):
    write(buffer(config=config, scratch_dir=tmp_path), 0, 50, noise=True).storage.close()
    record = Snapshot.open(tmp_path).manifest.shards[0]
    entries = np.memmap(tmp_path / record.name, "V24", "r+", record.table_offset, (2,))
    entries[:] = entries[::-1].copy()
    with pytest.raises(CorruptStoreError, match=record.name):
        rbstorage.open(tmp_path)[0]


def test_frames_are_checked_in_a_run_whose_rows_were_moved(tmp_path):
    killed_after(lambda: write(buffer(scratch_dir=tmp_path / "run"), 0, 100, noise=True))
    copied = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    with flipped(file_of(copied, ("step",)), 8 * 10), pytest.warns(StorageWarning, match="1 of"):
        data = rbstorage.open(copied)
    assert data[:]["step"].tolist() == [step for step in range(36, 100) if step != 74]
    for path in shard_files(copied):
        np.memmap(path, np.uint8, "r+")[-2000:] ^= 1
    with pytest.raises(CorruptStoreError, match=r"\.shard"):
        data[torch.arange(63)]


def test_every_thread_and_worker_meets_the_damage(tmp_path):
    path = file_of(closed_run(tmp_path), ("step",))
    with flipped(path, 8 * 40):
        data = rbstorage.open(tmp_path)

        def read():
            assert data[torch.arange(30)]["step"].tolist() == ring(100)[:30]
            with pytest.raises(CorruptStoreError, match=path.name):
                data.storage[torch.arange(35, 45)]

        assert exit_code(fork(read)) == 0
        with ThreadPoolExecutor(4) as pool:
            for future in [pool.submit(read) for _ in range(8)]:
                future.result()


def test_rows_that_were_saved_with_stale_checksums_are_not_refused(tmp_path):
    """A release left such files if a view was edited during the save, or the disk was full."""
    path = closed_run(tmp_path, source=steps) / "rbstore/checksums"
    np.memmap(path, np.uint64, "r+")[1::2] += np.uint64(1)
    with opened(tmp_path) as store:
        assert by_steps(store)[store.schema.by_key[("step",)].number].tolist() == ring(100)
    assert_holds(rbstorage.open(tmp_path), ring(100))


def test_a_run_that_had_its_checksums_in_ram_is_checked_by_its_digests(tmp_path, monkeypatch):
    monkeypatch.setattr(allocation, "_tiers_for", lambda new, *_: [DISK] * (len(new) - 1) + [RAM])
    monkeypatch.setattr(allocation.ColumnAllocator, "_move_to_disk", lambda *_: None)
    with pytest.warns(StorageWarning, match="RAM"):
        closed_run(tmp_path, source=steps)
    assert not (tmp_path / "rbstore/checksums").exists()
    assert_holds(rbstorage.open(tmp_path), ring(100))
    data, path = rbstorage.open(tmp_path), file_of(tmp_path, ("step",))
    with flipped(path, 0), pytest.raises(CorruptStoreError, match=path.name):
        data[0]


def test_checks_cost_what_is_read_and_only_once(tmp_path, monkeypatch):
    closed_run(tmp_path, source=steps)
    hashed, digest_of = [], xxhash.xxh3_128_digest

    def counting(function, data):
        hashed.append(data.nbytes if hasattr(data, "nbytes") else len(data))
        return function(data)

    monkeypatch.setattr(xxhash, "xxh3_128_digest", functools.partial(counting, digest_of))
    whole = functools.partial(counting, column_checks.column_digest)
    monkeypatch.setattr(column_checks, "column_digest", whole)
    with opened(tmp_path) as store:
        assert hashed == []
        for rows in ([3], [3], [3, 4]):
            store.take([np.array(rows)])
        assert hashed == [32 * 32] * 6
        hashed.clear()
        monkeypatch.setattr(KindReader, "gather", None)
        for rows in (slice(None), np.arange(64), slice(0, 64)):
            (values,) = store.read(rows, [store.schema.by_key[("step",)]])
            assert values.tolist() == ring(100)
            values[:] = 0
        assert hashed == [64 * 8]
