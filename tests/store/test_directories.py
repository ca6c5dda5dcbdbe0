"""Whose directory it is, and who removes what."""

import copy
import gc
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import rbstorage
from rbstorage import SafeMemmapStorage, StorageFullError
from tests.runs import Run, noise
from tests.volumes import MB, volume

backends = pytest.mark.parametrize("backend", ["memmap", "zarr"])


def names_in(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.mark.parametrize("existsok", [False, True])
def test_a_live_runs_directory_is_refused_and_left_alone(existsok, tmp_path):
    with Run(50, tmp_path) as live:
        live.write(30)
        before = names_in(tmp_path)
        with Run(50, tmp_path, existsok=existsok, auto_cleanup=True) as intruder:
            with pytest.raises(RuntimeError, match="held by a live storage"):
                intruder.write(1)
            intruder.check()
        assert names_in(tmp_path) == before
        live.write(60)
        live.check()


def test_an_earlier_runs_store_is_replaced_only_with_existsok(tmp_path):
    earlier = Run(50, tmp_path)
    earlier.write(30)
    earlier.storage.close()
    before = names_in(tmp_path)
    with Run(50, tmp_path) as run, pytest.raises(RuntimeError, match="existsok=True"):
        run.write(1)
    assert names_in(tmp_path) == before
    with Run(20, tmp_path, existsok=True) as run:
        run.write(5)
        assert not earlier.storage.cleanup()
        run.check()


def test_a_missing_directory_is_created_and_removed_again(tmp_path):
    with Run(50, tmp_path / "runs/7/buffer") as run:
        run.write(5)
    assert not (tmp_path / "runs/7/buffer").exists()


@pytest.mark.parametrize("name", ["file", "file/below", "dangling", "x" * 300])
def test_a_path_that_cannot_be_a_directory_is_named_at_construction(name, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    with pytest.raises(OSError, match=re.escape(f"scratch_dir {tmp_path / name} cannot be")):
        SafeMemmapStorage(10, scratch_dir=tmp_path / name)
    assert names_in(tmp_path) == ["dangling", "file"]


def test_a_read_only_volume_is_named_at_construction():
    with volume("tmpfs", MB, read_only=True) as root, pytest.raises(OSError, match="Read-only"):
        SafeMemmapStorage(10, scratch_dir=root)


def test_a_volume_with_no_inodes_is_named_at_construction():
    with volume("tmpfs", MB, inodes=2) as root:
        with pytest.raises(StorageFullError, match="cannot be created or written"):
            SafeMemmapStorage(10, scratch_dir=root / "rb")
        assert names_in(root) == []


def test_no_signal_handler_is_installed():
    def handlers():
        return [signal.getsignal(number) for number in signal.valid_signals()]

    before = handlers()
    with Run(50, None, auto_cleanup=True) as run:
        run.write(5)
        assert handlers() == before


@backends
def test_only_our_files_are_removed(backend, tmp_path):
    theirs = [
        "1.shard",
        "model.pt",
        "rb_2_results",
        "rb_2_results/zarr.json",
        "rbstore",
        "rbstore/notes.txt",
    ]
    for name in theirs:
        (tmp_path / name).write_text("{}") if "." in name else (tmp_path / name).mkdir()
    with Run(50, tmp_path, backend=backend) as run:
        run.write(120)
        run.storage.close()
    assert names_in(tmp_path) == theirs


def test_a_temporary_directory_goes_with_its_storage():
    storage = SafeMemmapStorage(50)
    storage.set(range(5), noise(0, 5))
    root = Path(storage.scratch_dir)
    del storage
    gc.collect()
    assert not root.exists()


def test_a_copy_removes_only_its_own_files(tmp_path):
    with Run(50, tmp_path, auto_cleanup=True) as run:
        run.write(30)
        assert copy.deepcopy(run.storage).cleanup()
        run.write(30)
        run.check()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_removes_nothing(tmp_path):
    with Run(50, tmp_path, auto_cleanup=True) as run:
        run.write(30)
        before = names_in(tmp_path)
        if (child := os.fork()) == 0:
            try:
                os._exit(int(run.storage.cleanup()))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert names_in(tmp_path) == before
        run.write(30)
        run.check()


def test_closing_gives_back_descriptors_and_mappings(tmp_path):
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    with Run(400, tmp_path, disk_budget="1MB") as run:
        run.write(400, batch=200)
        assert run.ram_bytes > 0
    assert len(os.listdir("/proc/self/fd")) == descriptors
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@backends
def test_closing_with_rows_left_in_ram_says_that_the_files_are_not_whole(backend, tmp_path):
    with Run(400, tmp_path, disk_budget="1MB", backend=backend) as run:
        run.write(400, batch=200)
        with pytest.warns(rbstorage.StorageWarning, match="not the whole buffer"):
            run.storage.close()


def test_closing_after_the_directory_has_gone(tmp_path):
    with Run(50, tmp_path / "rb") as run:
        run.write(30)
        shutil.rmtree(tmp_path / "rb")
        run.storage.close()
    assert names_in(tmp_path) == []
