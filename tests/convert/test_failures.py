import contextlib
import errno
import json
import os
import sys

import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack
from torchrl.data import FlatStorageCheckpointer, LazyMemmapStorage, ReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage
from rbstorage.cli import output
from rbstorage.convert import source
from rbstorage.system import libc, process
from tests import oracle, volumes
from tests.cli.conftest import flip
from tests.convert.formats import (
    FORMATS,
    assert_fails,
    checkpoint,
    convert,
    loaded,
    memmap,
    stock,
    texts,
)


@pytest.fixture
def rows():
    return oracle.steps(0, 8).set("task", texts("abcdefgh"))


def while_converting(monkeypatch, action):
    @contextlib.contextmanager
    def progress(title):
        yield lambda share: title == "Converting" and action()

    monkeypatch.setattr(output, "progress", progress)


@pytest.mark.parametrize("make", [memmap, lambda path, rows: stock(path, rows, max_size=9)])
@pytest.mark.parametrize("name", ["pixels.memmap", "next/meta.json", "task/meta.json"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_a_file_that_is_short_or_missing(cli, tmp_path, rows, make, name, is_removed):
    path = make(tmp_path / "a", rows)
    file = next(path.rglob(name))
    file.unlink() if is_removed else os.truncate(file, file.stat().st_size - 9)
    assert_fails(cli, path, file, status=1)


@pytest.mark.parametrize("shape", [[7], [8, 0.5], None])
def test_metadata_that_disagrees(cli, tmp_path, rows, shape):
    file = memmap(tmp_path / "a", rows) / "meta.json"
    metadata = json.loads(file.read_text())
    metadata["step"]["shape"] = shape
    file.write_text(json.dumps(metadata))
    assert_fails(cli, tmp_path / "a", file, '"step"')


def test_a_damaged_checkpoint(cli, tmp_path, rows):
    file = next(checkpoint(tmp_path / "a", rows).rglob("*_step.column"))
    flip(file, 3)
    assert_fails(cli, tmp_path / "a", file, status=1)


def test_a_checkpoint_that_is_saved_again_meanwhile(cli, tmp_path, rows, monkeypatch):
    path = checkpoint(tmp_path / "a", rows)
    while_converting(monkeypatch, lambda: checkpoint(path, rows[:3]))
    monkeypatch.setattr(source, "_BATCH_BYTES", 1)
    convert(cli, path, tmp_path / "b")
    oracle.assert_same(loaded(tmp_path / "b").exclude("task"), rows.exclude("task"))
    checkpoint(path, rows)
    monkeypatch.setattr(process, "spare_descriptors", lambda: 4)
    assert_fails(cli, path, path, "written again", status=2)


@pytest.mark.parametrize("make", [memmap, lambda path, rows: stock(path, rows, max_size=8)])
def test_a_foreign_source_that_is_written_meanwhile(cli, tmp_path, rows, monkeypatch, make):
    file = next(make(tmp_path / "a", rows).rglob("step.memmap"))
    while_converting(monkeypatch, lambda: flip(file, 0))
    assert_fails(cli, tmp_path / "a", tmp_path / "a", "written again", status=2)


def test_a_flat_stock_checkpoint(cli, tmp_path):
    rb = ReplayBuffer(storage=LazyMemmapStorage(9), checkpointer=FlatStorageCheckpointer())
    rb.extend(oracle.steps(0, 8))
    rb.dumps(path := tmp_path / "a")
    assert_fails(cli, path, "FlatStorageCheckpointer", status=2)
    with SafeMemmapStorage(9) as storage, pytest.raises(ValueError, match="FlatStorage"):
        ReplayBuffer(storage=storage).loads(path)
    assert "8 rows" in convert(cli, memmap(tmp_path / "b", rb[:]), tmp_path / "c").out
    cli("verify", path).assert_refused("stock storage")
    cli("convert", tmp_path / "b", tmp_path / "d.zarr").assert_refused("--to zarr")


def test_a_checkpoint_that_a_killed_save_set_aside(cli, tmp_path, rows):
    checkpoint(tmp_path / "a", rows).rename(tmp_path / ".a.rbstorage-old")
    assert "8 rows" in convert(cli, tmp_path / "a", tmp_path / "b").out


def test_a_run_that_resumes_meanwhile(cli, tmp_path, monkeypatch):
    def run(rows, resumes):
        with SafeMemmapStorage(8, scratch_dir=tmp_path / "a") as storage:
            rb = ReplayBuffer(storage=storage)
            if resumes:
                rbstorage.resume(rb)
            rb.extend(rows)

    run(oracle.steps(0, 8), resumes=False)
    monkeypatch.setattr(source, "_BATCH_BYTES", 1)
    while_converting(monkeypatch, lambda: run(oracle.steps(50, 58), resumes=True))
    convert(cli, tmp_path / "a", tmp_path / "b")
    oracle.assert_same(loaded(tmp_path / "b"), oracle.steps(0, 8))


def test_foreign_sources(cli, tmp_path):
    path = tmp_path / "a"
    assert_fails(cli, path, path, status=2)
    path.mkdir()
    assert_fails(cli, path, path, status=2)
    for text in ("{}", "[]", '{"_type": "photos"}', "\xff"):
        (path / "meta.json").write_text(text)
        assert_fails(cli, path, path / "meta.json")
    assert_fails(cli, path / "meta.json", path / "meta.json", status=2)


def test_tensordicts_that_cannot_be_read(cli, tmp_path, rows):
    pickled = rows.clone().set("odd", NonTensorData(range(3), batch_size=[8]))
    assert_fails(cli, memmap(tmp_path / "a", pickled), "odd", "pickle", status=2)
    assert_fails(cli, memmap(tmp_path / "b", TensorDict(a=torch.ones(3))), "batch size")
    assert_fails(cli, memmap(tmp_path / "c", lazy_stack(list(rows.select("step")))), "contiguous")
    assert_fails(cli, memmap(tmp_path / "d", rows.select("step")[:0]), "no rows")


def test_a_stock_storage_that_does_not_show_its_ndim(cli, tmp_path):
    path = stock(tmp_path / "a", torch.ones(4, 2), max_size=9)
    (path / "writer" / "metadata.json").unlink()
    assert_fails(cli, path, "ndim", status=2)


@pytest.mark.parametrize("key", ["shape", ("meta.json", "a")])
def test_keys_that_tensordict_would_lose(cli, tmp_path, key):
    path = checkpoint(tmp_path / "a", TensorDict({key: torch.ones(2)}, [2]))
    assert_fails(cli, path, "cannot hold the key", to="memmap")


def test_without_zarr_python(cli, tmp_path, rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert_fails(cli, path := memmap(tmp_path / "a", rows), "Python 3.11", to="zarr")
    (path / "meta.json").rename(path / ".zgroup")
    assert_fails(cli, path, "Python 3.11")


def test_paths_as_people_type_them(cli, tmp_path, rows, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    memmap(tmp_path / "a", rows)
    assert "8 rows" in convert(cli, "~/a/", "~/new/b/").out
    cli("convert", "~/a", "~/new/b").assert_refused("already exists")
    (tmp_path / "link").symlink_to(tmp_path / "a")
    cli("convert", "~/a", "~/link/b").assert_refused("inside the source")
    cli("convert", "", "~/c").assert_refused("empty")


@pytest.mark.parametrize("has_renameat2", [True, False])
def test_a_target_that_appears_meanwhile(cli, tmp_path, rows, monkeypatch, has_renameat2):
    def unsupported(*arguments):
        raise OSError(errno.EINVAL, "Invalid argument")

    if not has_renameat2:
        monkeypatch.setattr(libc, "renameat2", unsupported)
    convert(cli, memmap(tmp_path / "a", rows), tmp_path / "b")
    while_converting(monkeypatch, (tmp_path / "c").mkdir)
    cli("convert", tmp_path / "a", tmp_path / "c").assert_refused("already exists")
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c"] and not os.listdir(tmp_path / "c")


@pytest.mark.parametrize("name", FORMATS)
def test_ctrl_c(cli, tmp_path, rows, monkeypatch, name):
    def interrupt():
        raise KeyboardInterrupt

    while_converting(monkeypatch, interrupt)
    assert cli("convert", memmap(tmp_path / "a", rows), tmp_path / "b", "--to", name).status == 130
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fills_later", [False, True])
def test_a_full_disk(cli, tmp_path, monkeypatch, name, fills_later):
    rows = TensorDict(state=torch.rand(3000, 1000), task=texts("abc" * 1000), batch_size=[3000])
    path = memmap(tmp_path / "a", rows)
    with volumes.volume(size=(40 if fills_later else 2) * volumes.MB) as root:
        while_converting(monkeypatch, lambda: volumes.fill(root))
        run = cli("convert", path, root / "b", "--to", name)
        assert (run.status, run.err.count("\n")) == (1, 1), run
        assert ("does not fit" if fills_later else "needs at least") in run.err
        assert set(os.listdir(root)) <= {"filler"}


def test_frames_that_do_not_fit_never_go_to_ram(cli, tmp_path):
    path = memmap(tmp_path / "a", oracle.steps(0, 1500, (64, 64), stack=1, noise=True))
    with volumes.volume(size=3 * volumes.MB) as root:
        run = cli("convert", path, root / "b")
        assert (run.status, os.listdir(root)) == (1, []), run
