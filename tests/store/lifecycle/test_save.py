"""`save` is atomic, cheap, and careful with the disk and with users' files."""

import contextlib
import multiprocessing
import os
import shutil
import threading
import warnings

import pytest
import torch
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    TensorDictReplayBuffer,
)

import rbstorage
from rbstorage import StorageFullError, StorageWarning, terminal
from rbstorage.format import files
from rbstorage.store.lifecycle.save import Saver
from rbstorage.system import atomic_dir, io
from tests.buffers import (
    SNAPSHOT,
    assert_holds,
    buffer,
    contents,
    die,
    exit_code,
    fork,
    killed_after,
    ring,
    rows_of,
    shard_files,
    write,
)
from tests.oracle import steps
from tests.runs import needs_small_pages, noise, states
from tests.volumes import KINDS, MB, du, fill, free, volume

pytestmark = pytest.mark.usefixtures("cleaned_up")

NOISE = {"shape": (64, 64), "noise": True}


def loaded(path, max_size=64, **options):
    rb = buffer(max_size, **options)
    rb.loads(path)
    return rb


@pytest.mark.parametrize("config", ["raw", "zarr-zstd"])
def test_a_checkpoint_beside_the_store_adds_little(config, tmp_path):
    rb = write(buffer(1000, config, scratch_dir=tmp_path / "run"), 0, 1000, **NOISE)
    before = du(tmp_path)
    rbstorage.save(rb, tmp_path / "saved")
    assert du(tmp_path) < 1.1 * before


@pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")
@pytest.mark.parametrize("config", ["raw", "zarr-zstd", "ram-raw"])
def test_a_repeated_save_to_another_file_system_moves_only_what_is_new(config, monkeypatch):
    rb, written, write_at = write(buffer(500, config), 0, 500, **NOISE), [], io.write_at

    def counted(fd, offset, buffers):
        written.append(sum(map(len, buffers)))
        write_at(fd, offset, buffers)

    with volume() as root:
        rbstorage.save(rb, root / "saved")
        write(rb, 500, 550, **NOISE)
        monkeypatch.setattr(io, "write_at", counted)
        rbstorage.save(rb, root / "saved")
        assert 50 * 64 * 64 < sum(written) < 125 * 64 * 64
        rb.storage.cleanup()
        assert_holds(loaded(root / "saved", 500), ring(550, 500), **NOISE)


@pytest.mark.parametrize("change", ["another run", "emptied", "cut"])
def test_a_repeated_save_reuses_no_shard_that_differs(change):
    rb = write(buffer(), 0, 64)
    with volume() as root:
        rbstorage.save(rb if change != "another run" else write(buffer(), 64, 128), root / "saved")
        if change == "cut":
            os.truncate(shard_files(root)[0], 100)
        first = 200 * (change == "emptied")
        if first:
            rb.empty()
            write(rb, first, first + 64)
        rbstorage.save(rb, root / "saved")
        assert_holds(loaded(root / "saved"), range(first, first + 64))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("moment", ["before", "while copying", "after the storage"])
def test_a_full_target_leaves_the_previous_checkpoint(moment, kind, monkeypatch):
    def make():
        return buffer(300, sampler=PrioritizedSampler(300, alpha=1, beta=1))

    rb, write_rows = write(make(), 0, 100, **NOISE), Saver._write

    def write_and_fill(*arguments):
        if moment == "while copying":
            fill(root, leave=50_000)
        write_rows(*arguments)
        fill(root)

    def save_is_refused():
        if moment == "before":
            fill(root, leave=300_000)
        monkeypatch.setattr(Saver, "_write", write_and_fill)
        with pytest.raises(StorageFullError, match="Free some disk"):
            rbstorage.save(rb, root / "saved")

    with volume(kind, 8 * MB) as root:
        rbstorage.save(rb, root / "saved")
        saved = contents(root / "saved")
        write(rb, 100, 300, **NOISE)
        assert exit_code(fork(save_is_refused)) == 0
        assert contents(root / "saved") == saved
        assert not list(root.glob(".saved*"))
        free(root)
        rbstorage.save(rb, root / "saved")
        rb = make()
        rb.loads(root / "saved")
        assert_holds(rb, range(300), **NOISE)


def test_dumps_also_checks_the_room_for_priorities():
    rb = write(buffer(sampler=PrioritizedSampler(10**6, alpha=1, beta=1)), 0, 10)
    with volume(size=4 * MB) as root, pytest.raises(StorageFullError, match=r"needs 16\.\d MB"):
        rb.dumps(root / "saved")


def test_every_file_is_synced_before_the_swap(tmp_path, monkeypatch):
    rb, path = write(buffer(config="zarr-raw"), 0, 100), tmp_path / "saved"
    synced, sync = {}, io.sync

    def note(fd):
        synced[os.fstat(fd).st_ino] = path.exists()
        sync(fd)

    monkeypatch.setattr(io, "sync", note)
    rbstorage.save(rb, path)
    assert [synced[each.stat().st_ino] for each in (path, *path.rglob("*"))].count(True) == 0
    assert synced[tmp_path.stat().st_ino]


@pytest.mark.parametrize("renames", [1, 2])
def test_a_kill_between_two_renames_loses_nothing(renames, tmp_path, monkeypatch):
    """File systems such as NFS cannot exchange two directories."""
    monkeypatch.setattr(atomic_dir, "_exchange", lambda first, second: False)
    rb, path, rename, calls = write(buffer(), 0, 10), tmp_path / "saved", os.rename, []
    rbstorage.save(rb, path)
    (path / "model.pt").write_text("weights")

    def rename_and_die(source, target):
        calls.append(rename(source, target))
        if len(calls) == renames:
            die()

    def save():
        later = write(buffer(scratch_dir=tmp_path / "run"), 0, 20)
        monkeypatch.setattr(os, "rename", rename_and_die)
        rbstorage.save(later, path)

    killed_after(save)
    assert_holds(loaded(path), range(10 * renames))
    rbstorage.save(rb, path)
    assert sorted(os.listdir(tmp_path)) == ["run", "saved"]
    assert (path / "model.pt").read_text() == "weights"


def test_stats_lists_a_checkpoint_only_once(tmp_path, monkeypatch):
    rb = write(buffer(scratch_dir=tmp_path / "run"), 0, 40)
    for number in range(5):
        rbstorage.save(rb, tmp_path / f"saved-{number}")
    before, listed, shard_files = rb.storage.stats(), [], files.shard_files
    monkeypatch.setattr(
        files, "shard_files", lambda folder: listed.append(folder.path) or shard_files(folder)
    )
    assert rb.storage.stats() == before
    assert listed == [tmp_path / "run"]


def test_pinned_bytes_are_what_removing_the_checkpoint_frees():
    with volume() as root:
        rb = write(buffer(400, scratch_dir=root / "run", disk_budget="3MB"), 0, 400, **NOISE)
        rbstorage.save(rb, root / "saved")
        assert rb.storage.stats().pinned_bytes < 100_000
        stats = write(rb, 400, 1200, **NOISE).storage.stats()
        assert stats.pinned_bytes > 400 * 64 * 64
        assert stats.disk_bytes <= 3 * MB and stats.ram_bytes == 0
        (root / "saved").rename(root / "best")
        assert rb.storage.stats().pinned_bytes == stats.pinned_bytes
        before = du(root)
        shutil.rmtree(root / "best")
        assert before - du(root) == pytest.approx(stats.pinned_bytes, rel=0.1)
        assert rb.storage.stats().pinned_bytes == 0


@pytest.mark.parametrize(("size", "can_turn"), [(3 * MB, False), (6 * MB, True)])
@needs_small_pages
def test_save_warns_if_the_ring_can_no_longer_turn_on_disk(size, can_turn):
    with volume(size=size) as root:
        rb = write(buffer(400, scratch_dir=root / "run"), 0, 400, **NOISE)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StorageWarning)
            rbstorage.save(rb, root / "saved")
            assert ["The checkpoint keeps" in str(w.message) for w in caught] == [True] * (
                not can_turn
            )
            write(rb, 400, 900, **NOISE)
        assert (rb.storage.stats().ram_bytes == 0) == can_turn
        assert_holds(rb, ring(900, 400), **NOISE)
        assert_holds(loaded(root / "saved", 400), range(400), **NOISE)


def write_until(rb, stop, worker):
    step = 0
    while not stop.is_set():
        data = steps(step % 500, step % 500 + 7)
        rb.extend(data.update({"worker": torch.full([7], worker), "count": torch.arange(7) + step}))
        step += 7


@pytest.mark.parametrize("in_processes", [False, True])
def test_a_checkpoint_is_consistent_while_workers_write(in_processes, tmp_path):
    rb, context = buffer(config="zstd").share(in_processes), multiprocessing.get_context("fork")
    stop, kind = context.Event(), context.Process if in_processes else threading.Thread
    workers = [kind(target=write_until, args=(rb, stop, worker)) for worker in range(2)]
    for worker in workers:
        worker.start()
    try:
        for number in range(6):
            target = rb.write_count + 70
            while rb.write_count < target:
                assert not stop.wait(0.002) and all(worker.is_alive() for worker in workers)
            rbstorage.save(rb, tmp_path / str(number))
    finally:
        stop.set()
        for worker in workers:
            worker.join()
    for number in range(6):
        copy = loaded(tmp_path / str(number))
        rows, store = rows_of(copy), copy.storage._store
        assert (rows.exclude("worker", "count", "index") == steps(0, 507)[rows["step"]]).all()
        assert copy.write_count == store.rows_written
        assert copy.writer._cursor == (store.last_step + 1) % 64 == copy.write_count % 64
        oldest_first = rows[torch.arange(64).roll(-copy.writer._cursor)]
        for worker in range(2):
            assert (oldest_first["count"][oldest_first["worker"] == worker].diff() == 1).all()


def test_saving_a_buffer_that_prefetches(tmp_path):
    source, rb = (
        TensorDictReplayBuffer(storage=buffer().storage, batch_size=8, prefetch=2) for _ in range(2)
    )
    write(source, 0, 64).sample()
    rbstorage.save(source, tmp_path / "saved")
    rb.loads(tmp_path / "saved")
    assert_holds(rb, range(64))


@pytest.mark.parametrize("can_exchange", [True, False])
def test_files_beside_a_checkpoint_stay_even_if_written_meanwhile(
    can_exchange, tmp_path, monkeypatch
):
    rb, path, link_others = write(buffer(), 0, 10), tmp_path / "saved", atomic_dir._link_others
    (path / "logs").mkdir(parents=True)
    (path / "logs" / "early").write_text("1")
    (path / "latest").symlink_to("logs")
    path.chmod(0o750)

    def link_and_write(*arguments):
        link_others(*arguments)
        (path / "logs" / "late").write_text("2")
        (path / "model.pt").write_text("3")

    monkeypatch.setattr(atomic_dir, "_link_others", link_and_write)
    if not can_exchange:
        monkeypatch.setattr(atomic_dir, "_exchange", lambda first, second: False)
    rbstorage.save(rb, path)
    names = ("latest/early", "logs/late", "model.pt")
    assert [(path / name).read_text() for name in names] == ["1", "2", "3"]
    assert path.stat().st_mode & 0o777 == 0o750
    assert os.listdir(tmp_path) == ["saved"]


def test_paths_that_a_checkpoint_must_not_replace(tmp_path, monkeypatch):
    rb = write(buffer(scratch_dir=tmp_path / "a" / "run"), 0, 10)
    for name in ("here", "mine/storage"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path / "here")
    before = contents(tmp_path)
    for name in ("a", "a/run", "a/run/rbstore", "here", "mine", "file"):
        with pytest.raises((ValueError, FileExistsError, NotADirectoryError), match="checkpoint"):
            rbstorage.save(rb, tmp_path / name)
    assert contents(tmp_path) == before


def test_a_checkpoint_inside_scratch_dir_outlives_the_store(tmp_path):
    rb = write(buffer(scratch_dir=tmp_path), 0, 100)
    rbstorage.save(rb, tmp_path / "saved")
    rb.storage.cleanup()
    assert_holds(loaded(tmp_path / "saved"), ring(100))


def test_a_checkpoint_cannot_become_a_scratch_dir(tmp_path):
    rbstorage.save(write(buffer(), 0, 10), tmp_path / "saved")
    for use in (rbstorage.resume, lambda rb: write(rb, 0, 1)):
        rb = buffer(scratch_dir=tmp_path / "saved" / SNAPSHOT, existsok=True)
        with pytest.raises(RuntimeError, match="is a checkpoint"):
            use(rb)
        rb.storage.cleanup()
    assert_holds(loaded(tmp_path / "saved"), range(10))


def test_save_takes_only_our_buffers(tmp_path):
    for wrong in (buffer().storage, TensorDictReplayBuffer(storage=LazyTensorStorage(4))):
        with pytest.raises(TypeError, match="SafeMemmapStorage"):
            rbstorage.save(wrong, tmp_path / "saved")


def test_progress_shows_only_when_long(tmp_path, capsys, monkeypatch):
    rb = write(buffer(), 0, 10)
    for seconds, is_shown in ((3600, False), (-1, True)):
        monkeypatch.setattr(terminal, "_QUIET_SECONDS", seconds)
        rbstorage.save(rb, tmp_path / "saved")
        assert ("Saving" in capsys.readouterr().err) == is_shown


def wide_states(start, stop):
    return states(start, stop).set("step", torch.arange(start, stop))


@pytest.mark.parametrize(
    ("source", "size", "has_room_for_two"),
    [(noise, 20 * MB, True), (noise, 16 * MB, False), (wide_states, 5 * MB, False)],
)
@pytest.mark.parametrize("options", [{}, {"preallocate": True}])
@pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")
def test_a_checkpoint_on_a_tight_volume_is_replaced_or_kept(
    source, size, has_room_for_two, options
):
    """The ring takes 8.4 MB with frames, and 2.1 MB without."""
    with volume(size=size) as root:
        rb, saved_laps = buffer(2000, scratch_dir=root / "run", auto_cleanup=True, **options), []
        for lap in range(4):
            write(rb, 2000 * lap, 2000 * lap + 2000, source, 100)
            with contextlib.suppress(StorageFullError):
                rbstorage.save(rb, root / "saved")
                saved_laps.append(lap)
            first = 2000 * saved_laps[-1]
            assert_holds(loaded(root / "saved", 2000), range(first, first + 2000), source)
        assert (len(saved_laps) == 4) == has_room_for_two
