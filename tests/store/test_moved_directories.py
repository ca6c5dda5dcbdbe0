"""A launcher reuses the path of a run that is still alive."""

import contextlib
import multiprocessing
import os
import shutil

import pytest

import rbstorage
from rbstorage import CorruptStoreError, SafeMemmapStorage
from tests.buffers import contents
from tests.oracle import assert_same, assert_same_rows
from tests.runs import ON_DISK, Run, noise, states


def remove(path):
    shutil.rmtree(path.resolve())
    path.resolve().mkdir()


def remove_folders(path):
    for entry in path.iterdir():
        shutil.rmtree(entry)


def remove_files(path):
    for entry in [entry for entry in path.resolve().rglob("*") if entry.is_file()]:
        entry.unlink()


def move(path):
    path.resolve().rename(path.with_name("old"))
    path.resolve().mkdir()


def repoint(path):
    path.resolve().rename(path.with_name("old"))
    path.with_name("second").mkdir()
    path.unlink()
    path.symlink_to("second")


@pytest.fixture
def latest(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "latest").symlink_to("first")
    return tmp_path / "latest"


def other_noise(start, stop):
    return noise(start + 5000, stop + 5000)


@pytest.mark.parametrize("config", ["raw", "zarr-zstd"])
@pytest.mark.parametrize("change", [move, repoint])
def test_a_run_follows_its_directory(change, config, latest):
    with Run(100, latest, **ON_DISK[config]) as old:
        old.write(150)
        change(latest)
        with Run(100, latest, other_noise, **ON_DISK[config]) as new:
            for _ in range(3):
                new.write(100)
                old.write(100)
            old.check()
            old.storage.close()
            new.check()
        with Run(100, latest.with_name("old"), **ON_DISK[config]) as resumed:
            assert rbstorage.resume(resumed.rb) == 100
            assert_same_rows(resumed.rb, old.expected)


@pytest.mark.parametrize("source", [noise, states])
@pytest.mark.parametrize("config", ["raw", "zarr-zstd"])
@pytest.mark.parametrize("change", [remove, remove_folders, remove_files])
def test_a_run_whose_files_are_gone_touches_no_others(change, config, source, latest, tmp_path):
    old = Run(100, latest, source, **ON_DISK[config])
    old.write(250)
    change(latest)
    with Run(100, latest, other_noise, **ON_DISK[config]) as new:
        new.write(150)
        before = contents(latest.resolve())
        refusal = pytest.raises(CorruptStoreError, match="removed while the run")
        with refusal if source is noise else contextlib.nullcontext():
            old.write(200)
        old.check()
        rbstorage.save(old.rb, tmp_path / "rescued")
        with pytest.raises(CorruptStoreError, match="removed while the run"):
            old.rb.loads(tmp_path / "rescued")
        old.check()
        old.storage.cleanup()
        assert contents(latest.resolve()) == before
        new.write(100)
        new.check()
    with Run(100, None) as rescued:
        rescued.rb.loads(tmp_path / "rescued")
        assert_same_rows(rescued.rb, old.expected)


def test_a_checkpoint_cannot_replace_the_directory_under_its_new_name(latest, tmp_path):
    with Run(100, latest) as run:
        run.write(10)
        move(latest)
        with pytest.raises(ValueError, match="holds the working directory or scratch_dir"):
            rbstorage.save(run.rb, tmp_path / "old")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_may_have_to_make_the_directory_anew(tmp_path):
    with SafeMemmapStorage(50, scratch_dir=tmp_path / "run", shared_init=True) as storage:
        shutil.rmtree(tmp_path / "run")
        context = multiprocessing.get_context("fork")
        worker = context.Process(target=storage.set, args=(range(5), noise(0, 5)))
        worker.start()
        worker.join()
        with Run(50, tmp_path / "run", existsok=True) as other:
            with pytest.raises(RuntimeError, match="held by a live storage"):
                other.write(1)
            other.check()
        storage.set(range(5, 9), noise(5, 9))
        assert_same(storage[:], noise(0, 9))
    assert "state" in os.listdir(tmp_path / "run" / "rbstore")
