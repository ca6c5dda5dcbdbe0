"""`sync`, the syncs in the background, and the checksums of rows that are edited."""

import errno
import gc
import os
import shutil
import threading
import time

import pytest
import torch
from tensordict import TensorDict

import rbstorage
from rbstorage import SafeMemmapStorage, StorageWarning
from rbstorage.format.shards import salvage
from rbstorage.store.capacity import maintenance
from tests.buffers import assert_holds, buffer, killed_after, ring, write
from tests.injection import failure
from tests.oracle import assert_same_rows, reference
from tests.runs import noise
from tests.store.lifecycle.histories import between

pytestmark = pytest.mark.usefixtures("cleaned_up")


def wait_until(is_true):
    deadline = time.monotonic() + 20
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def our_threads():
    return {each for each in threading.enumerate() if each.name.startswith("rbstorage")}


@pytest.fixture
def synced(monkeypatch):
    """The path of each file that is synced, in order."""
    paths, fsync = [], os.fsync

    def noting(fd):
        paths.append(os.readlink(f"/proc/self/fd/{fd}"))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", noting)
    return paths


def copy_of(root, **options):
    """A buffer that has resumed from a copy, so that only checksums vouch for its rows."""
    target = root.with_name(f"copy-{len(os.listdir(root.parent))}")
    shutil.copytree(root, target)
    rbstorage.resume(rb := buffer(scratch_dir=target, **options))
    return rb


@pytest.mark.parametrize("config", ["delta", "zarr-zstd"])
def test_sync_covers_every_file_and_folder(config, tmp_path, synced):
    rb = write(buffer(config=config, scratch_dir=tmp_path, sync_every=None), 0, 100)
    synced.clear()
    rb.storage.sync()
    expected = {str(path) for path in (tmp_path, *tmp_path.rglob("*")) if path.name != "lock"}
    assert expected <= set(synced)


def test_a_temporary_directory_is_never_synced(synced):
    before = our_threads()
    rb = write(buffer(sync_every=0.001), 0, 200)
    rb.storage.sync()
    rb.empty()
    assert our_threads() <= before
    assert synced == []


def test_the_background_syncs_an_idle_store_and_ends_with_it(tmp_path, synced):
    before = our_threads()
    rb = write(buffer(scratch_dir=tmp_path, sync_every=0.01), 0, 10)
    synced.clear()
    wait_until(lambda: any(path.endswith(".shard") for path in synced))
    del rb
    gc.collect()
    wait_until(lambda: our_threads() <= before)


def test_a_slow_sync_holds_up_no_write_and_no_sample(tmp_path, monkeypatch):
    """Nor do the barriers of a round, for as long as it is not overdue."""

    def overwrite_a_row():
        index, first = torch.randint(6000, (1,)), int(torch.randint(10**6, ()))
        rb.storage[index] = expected.storage[index] = noise(first, first + 1).set("index", index)
        rb.sample()

    rb = write(buffer(6000, scratch_dir=tmp_path, sync_every=None), 0, 6000, noise, 500)
    expected = write(reference(6000), 0, 6000, noise, 500)
    rb.storage.sync()
    threads, may_end, fsync = [], threading.Event(), os.fsync

    def slow(fd):
        threads.append(threading.current_thread())
        if threading.current_thread() is not threading.main_thread():
            may_end.wait(20)
        fsync(fd)

    monkeypatch.setattr(os, "fsync", slow)
    (syncing := threading.Thread(target=rb.storage.sync)).start()
    try:
        while not any(thread.name == "rbstorage-job" for thread in threads):
            overwrite_a_row()
            assert threading.main_thread() not in threads
        overwrite_a_row()
        assert syncing.is_alive() and threading.main_thread() not in threads
    finally:
        may_end.set()
        syncing.join()
    assert_same_rows(rb, expected)


def test_compaction_needs_no_sync_once_the_synced_rows_are_gone(tmp_path, synced, monkeypatch):
    rb, compactions = write(buffer(400, scratch_dir=tmp_path, sync_every=None), 0, 900, between), []
    compact = maintenance.compact
    monkeypatch.setattr(maintenance, "compact", lambda *given: compactions.append(compact(*given)))
    rb.storage.sync()
    for start, needs_sync in ((900, True), (1400, False)):
        del synced[:], compactions[:]
        write(rb, start, start + 500, between, 50)
        assert compactions and bool(synced) == needs_sync


def test_a_sync_that_fails_raises_or_in_the_background_warns(tmp_path, monkeypatch):
    def fail(fd):
        raise failure(errno.EIO)

    with pytest.warns(StorageWarning, match="could not be synced") as caught:
        rb = write(buffer(scratch_dir=tmp_path, sync_every=0.01), 0, 10)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail)
            with pytest.raises(OSError, match="Input/output"):
                rb.storage.sync()
            wait_until(lambda: len(caught))
    assert_holds(write(rb, 10, 100), ring(100))


@pytest.mark.filterwarnings("ignore:.*to RAM")
def test_sync_says_that_rows_in_ram_do_not_survive(tmp_path):
    rb = write(buffer(scratch_dir=tmp_path, disk_budget=0), 0, 10)
    with pytest.warns(StorageWarning, match="no sync makes those rows survive"):
        rb.storage.sync()


@pytest.mark.parametrize("value", [0, -1, True, "soon", float("nan")])
def test_sync_every_is_checked(value):
    with pytest.raises(ValueError, match="sync_every must be a number of seconds"):
        SafeMemmapStorage(10, sync_every=value)


EDITS = {
    "set_": lambda rb: rb.set_("step", -torch.arange(40)),
    "set_at_": lambda rb: rb.set_at_("step", torch.tensor([-1, -2]), torch.tensor([5, -1])),
    "set_at_, by keyword": lambda rb: rb.set_at_("step", torch.tensor(-1), index=slice(3, 6)),
    "update_": lambda rb: rb.update_({"next": {"reward": torch.ones(40, 1)}}),
    "through a view": lambda rb: rb.storage[:]["step"].__setitem__(7, -1),
    "in place": lambda rb: rb[:]["next", "reward"][::3].mul_(2),
    "assignment": lambda rb: rb.__setitem__(3, rb[20]),
    "frames": lambda rb: rb.set_("pixels", torch.ones(40, 4, 32, 32, dtype=torch.uint8)),
    "late key": lambda rb: rb.extend(between(40, 41).set("new", torch.ones(1, 3))),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.filterwarnings("ignore:.*first appeared")
def test_edits_renew_their_checksums(edit, tmp_path):
    edit(rb := write(buffer(scratch_dir=tmp_path / "run", sync_every=None), 0, 40))
    assert_same_rows(copy_of(tmp_path / "run"), rb)


def test_after_a_mere_kill_an_edit_through_a_view_is_kept_and_gets_its_checksum(tmp_path):
    def script():
        rb = write(buffer(scratch_dir=tmp_path / "run"), 0, 40)
        rb.storage[:]["step"][7] = -1
        return rb

    killed_after(script)
    rb = buffer(scratch_dir=tmp_path / "run")
    assert rbstorage.resume(rb) == 40
    assert_same_rows(copy_of(tmp_path / "run"), rb)
    assert rb[7]["step"] == -1


def test_emptied_rows_never_come_back(tmp_path):
    rb = write(buffer(scratch_dir=tmp_path / "run"), 0, 40)
    rb.empty()
    write(rb, 100, 105)
    assert_holds(copy_of(tmp_path / "run"), range(100, 105))


def test_shards_that_a_sync_has_seen_are_not_decoded_again(tmp_path, monkeypatch):
    rb = write(buffer(600, "delta", scratch_dir=tmp_path / "run"), 0, 600, between)
    rb.storage.sync()
    decoded, decode = [], salvage._sound_planes
    monkeypatch.setattr(salvage, "_sound_planes", lambda each: decoded.append(each) or decode(each))
    assert_same_rows(copy_of(tmp_path / "run", max_size=600), rb)
    assert len(decoded) <= 1 < rb.storage.stats().shards


@pytest.mark.filterwarnings("ignore:.*RAM")
def test_compaction_keeps_the_frames_of_synced_rows_out_of_ram(tmp_path):
    frames = torch.randint(
        1, 255, (3600, 1, 42, 84), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    frames[:2000, :, 21:] = 0  # The first lap fits on the disk, and the second does not.
    frames[1000:2000:25] = frames[:1000:25]  # These keep a little of each old shard alive.
    rows = TensorDict(pixels=frames, step=torch.arange(3600), batch_size=[3600])
    rb = buffer(
        2000, config="delta", scratch_dir=tmp_path / "run", disk_budget="5MB", preflight="off"
    )
    for number, batch in enumerate(rows.split(20)):
        rb.extend(batch)
        if number == 99:
            assert not rb.storage.stats().ram_bytes
            rb.storage.sync()
    assert rb.storage.stats().ram_bytes
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    rbstorage.resume(copy := buffer(2000, scratch_dir=tmp_path / "copy"))
    assert set(range(1600, 2000)) <= set(copy[:]["step"].tolist())
