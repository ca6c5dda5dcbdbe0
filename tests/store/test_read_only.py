"""What `rbstorage.open` makes of runs that are killed or damaged, and of later ones."""

import os
import resource
import shutil

import pytest
import torch

import rbstorage
from rbstorage import CorruptStoreError, StorageFullError, StorageWarning
from rbstorage.snapshot import finished
from rbstorage.store.read_only import files
from rbstorage.system import locks
from tests.buffers import (
    ON_DISK,
    SNAPSHOT,
    assert_holds,
    buffer,
    contents,
    exit_code,
    fork,
    killed_after,
    ring,
    rows_of,
    shard_files,
    write,
)
from tests.oracle import assert_same, steps
from tests.store.lifecycle.histories import resume_for_slices
from tests.volumes import overlay, volume


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("config", ON_DISK)
def test_a_resumed_run_turns_its_ring_under_a_reader(tmp_path, config, is_killed):
    def first_run():
        return write(buffer(config=config, scratch_dir=tmp_path), 0, 100)

    killed_after(first_run) if is_killed else first_run().storage.close()
    opened = rbstorage.open(tmp_path)
    for start in (100, 400):
        rbstorage.resume(rb := buffer(config=config, scratch_dir=tmp_path))
        assert_holds(rb, ring(start))
        assert_holds(write(rb, start, start + 300), ring(start + 300))
        rb.storage.close()
    write(buffer(config=config, scratch_dir=tmp_path, existsok=True), 0, 9).storage.cleanup()
    assert_holds(opened, ring(100))


@pytest.mark.parametrize("why", ["descriptors are short", "locks do not work"])
def test_a_reader_is_safe_without_descriptors_or_locks(tmp_path, monkeypatch, why):
    write(buffer(scratch_dir=tmp_path), 0, 100).storage.close()
    if why == "locks do not work":
        monkeypatch.setattr(locks, "try_flock", lambda fd, shared=False: None)

    def read_while_resumed():
        if why == "descriptors are short":
            in_use = [int(fd) for fd in os.listdir("/dev/fd")]
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(in_use) + 8, limits[1]))
            opened = rbstorage.open(tmp_path)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        else:
            opened = rbstorage.open(tmp_path)
        rbstorage.resume(rb := buffer(scratch_dir=tmp_path))
        write(rb, 100, 400)
        assert_holds(opened, ring(100))

    assert exit_code(fork(read_while_resumed)) == 0


def test_a_view_outlasts_its_buffer_and_a_resume_even_on_overlayfs():
    """There, unlike elsewhere, a mapping does not keep its file's lock."""
    with volume() as root:
        (root / "lower").mkdir()
        with overlay(root) as merged:
            write(buffer(scratch_dir=merged), 0, 100).storage.close()
            with rbstorage.open(merged).storage as storage:
                view = storage[:]["step"]
            with (rb := buffer(scratch_dir=merged)).storage:
                rbstorage.resume(rb)
                write(rb, 100, 200)
            assert view.tolist() == ring(100)


def test_without_a_reader_resume_copies_no_column(tmp_path):
    def inodes():
        return {path: path.stat().st_ino for path in tmp_path.rglob("*.column")}

    write(buffer(scratch_dir=tmp_path), 0, 100).storage.close()
    rbstorage.open(tmp_path).storage.close()
    before = inodes()
    rbstorage.resume(buffer(scratch_dir=tmp_path))
    assert inodes() == before != {}


def test_resume_refuses_where_it_has_no_room_to_spare_a_reader(tmp_path):
    write(buffer(scratch_dir=tmp_path), 0, 100).storage.close()
    opened = rbstorage.open(tmp_path)
    with pytest.raises(StorageFullError, match="Close the readers"):
        rbstorage.resume(buffer(scratch_dir=tmp_path, disk_budget=0))
    assert_holds(opened, ring(100))
    assert rbstorage.resume(buffer(scratch_dir=tmp_path)) == 64


@pytest.mark.parametrize("nth_file", [0, 3, 8])
def test_a_save_in_the_midst_of_opening_gives_one_checkpoint(tmp_path, monkeypatch, nth_file):
    rb, opened_files, open_file = write(buffer(), 0, 100), [], files.MappedFiles._open
    rbstorage.save(rb, tmp_path / "saved")

    def saving_first(self, name):
        opened_files.append(name)
        if len(opened_files) == nth_file + 1:
            rbstorage.save(write(rb, 100, 300), tmp_path / "saved")
        return open_file(self, name)

    monkeypatch.setattr(files.MappedFiles, "_open", saving_first)
    assert_holds(rbstorage.open(tmp_path / "saved"), ring(300))


def test_a_save_while_the_store_is_looked_for_is_no_damage(tmp_path, monkeypatch):
    rb = write(buffer(), 0, 100)
    rbstorage.save(rb, tmp_path / "saved")

    def finding_nothing_once(root):
        monkeypatch.undo()
        rbstorage.save(write(rb, 100, 300), tmp_path / "saved")
        return False

    monkeypatch.setattr(finished, "has_store_files", finding_nothing_once)
    assert_holds(rbstorage.open(tmp_path / "saved"), ring(300))


def test_a_checkpoint_that_a_killed_save_set_aside_is_read_where_it_is(tmp_path):
    rbstorage.save(write(buffer(), 0, 20), tmp_path / "saved")
    (tmp_path / "saved").rename(tmp_path / ".saved.rbstorage-old")
    assert_holds(rbstorage.open(tmp_path / "saved"), range(20))
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("lost_shard", [0, 1, -1])
def test_a_run_that_lost_rows_gives_what_resume_does(tmp_path, lost_shard):
    killed_after(lambda: write(buffer(scratch_dir=tmp_path / "run"), 0, 100, noise=True))
    copied = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    sorted(shard_files(copied), key=lambda path: int(path.stem))[lost_shard].unlink()
    before = contents(copied)
    with pytest.warns(StorageWarning, match="left out"):
        opened = rbstorage.open(copied)
    assert contents(copied) == before
    with pytest.warns(StorageWarning, match="dropped"):
        resume_for_slices(rb := buffer(scratch_dir=copied))
    assert 0 < len(rb) < 64
    expected = rows_of(rb)
    write(rb, 100, 300)
    assert_same(rows_of(opened), expected)
    assert torch.equal(expected["pixels"], steps(0, 100, noise=True)["pixels"][expected["step"]])


@pytest.mark.parametrize("config", ON_DISK)
def test_a_file_that_is_missing_or_short_is_named_at_once(tmp_path, config):
    rbstorage.save(write(buffer(config=config), 0, 100), tmp_path / "saved")
    for path in (tmp_path / "saved" / SNAPSHOT).rglob("*"):
        if path.is_file() and path.name != "zarr.json":
            data = path.read_bytes()
            for cut in (lambda: path.write_bytes(data[:20]), path.unlink):  # noqa: B023
                cut()
                with pytest.raises(CorruptStoreError, match=path.name):
                    rbstorage.open(tmp_path / "saved")
            path.write_bytes(data)
