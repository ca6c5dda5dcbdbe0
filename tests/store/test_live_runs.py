"""`rbstorage.open` and `convert` on a run that is alive."""

import contextlib
import itertools
import os
import pickle
import signal
import tempfile
from dataclasses import replace

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchrl.data import SliceSampler, TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage, StorageWarning
from rbstorage.cli.main import main
from rbstorage.snapshot import live
from rbstorage.system import disk, memory
from tests.buffers import (
    ON_DISK,
    assert_holds,
    buffer,
    contents,
    exit_code,
    fork,
    ring,
    rows_of,
    shard_files,
    with_text,
    write,
)
from tests.cli.conftest import flip
from tests.oracle import assert_same, skip_on_torchrl_0_13, steps
from tests.runs import needs_small_pages
from tests.volumes import volume

pytestmark = pytest.mark.usefixtures("cleaned_up")

NOISE = torch.randint(256, (32, 32), generator=torch.Generator().manual_seed(0))


def numbered(numbers):
    """Rows that are quick to make. One frame in eight recurs, so old shards need compacting."""
    frames = numbers[:, None] + torch.arange(2)
    frames = torch.where(frames % 8 == 0, frames % 1000, frames)
    pixels = (NOISE * (2 * frames[..., None, None] + 1) >> 6).byte()
    state = numbers[:, None] * torch.arange(1, 40)
    return TensorDict(step=numbers, pixels=pixels, state=state, batch_size=numbers.shape)


@pytest.fixture
def alive(tmp_path):
    """A run in `tmp_path` that the garbage collector cannot end."""
    with (rb := buffer(scratch_dir=tmp_path)).storage:
        yield rb


def meanwhile(monkeypatch, name, *actions):
    """Run one of `actions` before each of the first calls of a method of the copy."""
    method, pending = getattr(live.LiveCopy, name), list(actions)

    def interrupted(*arguments):
        if pending:
            pending.pop(0)()
        return method(*arguments)

    monkeypatch.setattr(live.LiveCopy, name, interrupted)


@pytest.mark.parametrize("written", [40, 100])
@pytest.mark.parametrize("config", ON_DISK)
def test_the_rows_stay_whatever_the_run_does_next(tmp_path, config, written):
    rb = write(buffer(config=config, scratch_dir=tmp_path), 0, written, with_text)
    before = contents(tmp_path)
    opened = rbstorage.open(tmp_path)
    assert contents(tmp_path) == before
    assert opened.storage.stats().planes == rb.storage.stats().planes
    rb[:]["step"].mul_(2)
    assert_holds(write(rb, written, 300, with_text), ring(300), with_text)
    rb.empty()
    write(rb, 0, 10, with_text).storage.close()
    rbstorage.resume(rb := buffer(config=config, scratch_dir=tmp_path))
    write(rb, 10, 90, with_text).storage.cleanup()
    assert_holds(opened, ring(written), with_text)
    assert opened.write_count == written


@pytest.mark.parametrize("config", ["delta", "zarr-zstd"])
def test_a_process_that_writes_as_fast_as_it_can(tmp_path, config, request):
    started, tell = os.pipe()

    def run():
        rb = buffer(2000, config, scratch_dir=tmp_path)
        for start in itertools.count(0, 20):
            rb.extend(numbered(torch.arange(start, start + 20)))
            if start == 1000:
                os.write(tell, b".")

    pid, opened = fork(run), []
    os.close(tell)
    laps = 200 if request.config.getoption("--thorough") else 5
    try:
        assert os.read(started, 1)
        while len(opened) < 3 or opened[-1].write_count < laps * 2000:
            assert os.waitpid(pid, os.WNOHANG) == (0, 0)
            opened.append(rbstorage.open(tmp_path))
            del opened[1:-8]
    finally:
        os.close(started)
        os.kill(pid, signal.SIGKILL)
    assert exit_code(pid) == -signal.SIGKILL
    for each in opened:
        rows, written = rows_of(each).exclude("index"), each.write_count
        assert_same(rows, numbered(torch.tensor(ring(written, 2000))))


@pytest.mark.parametrize("step", ["_take", "_copy_shard", "_look"])
@pytest.mark.parametrize("rows", [10, 200])
@pytest.mark.parametrize("config", ["delta", "zarr-zstd"])
def test_the_copy_catches_up_with_writes(tmp_path, monkeypatch, config, rows, step):
    rb = write(buffer(config=config, scratch_dir=tmp_path), 0, 100)
    meanwhile(monkeypatch, step, *[lambda: write(rb, rb.write_count, rb.write_count + rows)] * 3)
    opened = rbstorage.open(tmp_path)
    assert rb.write_count > 100
    assert_holds(opened, ring(opened.write_count))


def test_an_edit_in_the_midst_of_the_copy_is_in_every_row(tmp_path, monkeypatch):
    rb = write(buffer(scratch_dir=tmp_path), 0, 100)
    monkeypatch.setattr(live, "_PIECE_BYTES", 2000)
    meanwhile(monkeypatch, "_take", int, int, lambda: rb[:]["step"].add_(1000))
    assert rbstorage.open(tmp_path)[:]["step"].tolist() == [step + 1000 for step in ring(100)]


def test_a_run_that_never_stops_editing_loses_no_row(tmp_path, monkeypatch):
    rb = write(buffer(scratch_dir=tmp_path), 0, 100)
    meanwhile(monkeypatch, "_take", *[lambda: rb[:]["next", "reward"].add_(1)] * 99)
    assert rbstorage.open(tmp_path)[:]["step"].tolist() == ring(100)


@pytest.mark.parametrize("is_temporary", [False, True])
@pytest.mark.parametrize("change", ["empty", "load", "new key", "close"])
def test_a_store_that_is_replaced_in_the_midst_of_the_copy(
    tmp_path, monkeypatch, change, is_temporary
):
    rb = write(buffer(scratch_dir=None if is_temporary else tmp_path / "run"), 0, 100)
    rbstorage.save(write(buffer(), 500, 530), tmp_path / "other")
    changes = {
        "empty": lambda: (rb.empty(), write(rb, 500, 530)),
        "load": lambda: rb.loads(tmp_path / "other"),
        "new key": lambda: rb.extend(steps(100, 101).set("new", torch.ones(1))),
        "close": rb.storage.close,
    }
    monkeypatch.setattr(live, "_PIECE_BYTES", 2000)
    meanwhile(monkeypatch, "_take", int, changes[change])
    path = rb.storage.scratch_dir
    if change == "close" and is_temporary:
        with pytest.raises(FileNotFoundError):
            rbstorage.open(path)
    elif change == "new key":
        with pytest.warns(StorageWarning):
            assert_same(rows_of(rbstorage.open(path)), rows_of(rb))
    else:
        assert_holds(rbstorage.open(path), ring(100) if change == "close" else range(500, 530))


def test_no_slice_spans_a_row_that_is_left_out(tmp_path, alive):
    write(alive, 0, 100)
    flip(next(tmp_path.glob("rbstore/*_step.column")), 8 * 3)
    sampler = SliceSampler(slice_len=4, end_key=("next", "done"))
    with pytest.warns(StorageWarning, match="1 of the 64 rows .* left out"):
        opened = rbstorage.open(tmp_path, keys="step", sampler=sampler)
    seen = opened.sample(4000)["step"].view(-1, 4)
    assert (seen.diff() == 1).all() and set(seen.flatten().tolist()) == {*range(36, 100)} - {67}


def test_several_environments(tmp_path):
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(64, ndim=2, scratch_dir=tmp_path))
    for part in torch.stack([steps(0, 40), steps(100, 140)]).split(10, dim=1):
        rb.extend(part)
    assert_same(rbstorage.open(tmp_path)[:].clone(), rb[:].clone())


@needs_small_pages
def test_what_is_in_the_runs_ram_is_left_out_or_refused(tmp_path):
    with pytest.warns(StorageWarning):
        spilled = buffer(500, scratch_dir=tmp_path / "a", disk_budget="400kB", ram_budget="9MB")
        write(spilled, 0, 500, noise=True)
        in_ram = write(buffer(config="ram-raw", scratch_dir=tmp_path / "b"), 0, 10)
    with pytest.warns(StorageWarning, match="of the 500 rows .* only in RAM"):
        opened = rbstorage.open(tmp_path / "a")
    assert 0 < len(opened) < 500
    assert torch.equal(rows_of(opened)["pixels"], rows_of(spilled)["pixels"][: len(opened)])
    with pytest.raises(RuntimeError, match=r'"step".* in its RAM.*rbstorage\.save'):
        rbstorage.open(in_ram.storage.scratch_dir)


def test_a_damaged_frame_is_found_when_it_is_read(tmp_path, alive):
    write(alive, 0, 60, noise=True)
    shard = shard_files(tmp_path)[0]
    flip(shard, shard.read_bytes().index(steps(0, 1, noise=True)["pixels"][0, 0].numpy().tobytes()))
    with pytest.raises(rbstorage.CorruptStoreError, match=shard.name):
        rows_of(rbstorage.open(tmp_path))


def test_the_copy_goes_to_memory_if_the_disk_is_short_and_is_refused_if_both_are(
    tmp_path, monkeypatch, alive
):
    write(alive, 0, 100)
    probe_disk, machine = disk.probe_disk, memory.probe_memory()
    monkeypatch.setattr(disk, "probe_disk", lambda path: replace(probe_disk(path), free_bytes=0))
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    assert_holds(rbstorage.open(tmp_path), ring(100))
    monkeypatch.setattr(memory, "probe_memory", lambda: replace(machine, available_bytes=0))
    with pytest.raises(MemoryError, match="TMPDIR"):
        rbstorage.open(tmp_path)
    assert main(["convert", str(tmp_path), f"{tmp_path}-kept"]) == 2


def test_readers_take_nothing_from_a_run_whose_disk_is_nearly_full(monkeypatch):
    with volume(size=6 * 10**6) as root, contextlib.ExitStack() as stack:
        monkeypatch.setattr(disk, "temporary_root", lambda: root)
        rows = disk.probe_disk(root).free_bytes // 2200
        rb = buffer(rows, scratch_dir=root / "run", ram_budget=0, preflight="off")
        stack.enter_context(rb.storage)
        opened = []
        for start in range(0, 4 * rows, 100):
            rb.extend(numbered(torch.arange(start, start + 100)))
            if start // 100 % (rows // 200) == 0:
                opened.append(rbstorage.open(root / "run"))
                stack.enter_context(opened[-1].storage)
        for each in opened:
            assert_same(rows_of(each).exclude("index"), numbered(each[:]["step"].clone()))


@skip_on_torchrl_0_13("has no as_dataset")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_the_chosen_keys_after_the_run_is_gone(method):
    from torchrl.data import tensordict_collate

    rb = write(buffer(config="delta"), 0, 50)
    opened = rbstorage.open(rb.storage.scratch_dir, keys=["pixels", "step"])
    write(rb, 50, 300).storage.close()
    loader = DataLoader(
        opened.storage.as_dataset(),
        batch_size=16,
        num_workers=1,
        collate_fn=tensordict_collate,
        multiprocessing_context=method,
    )
    assert_same(torch.cat(list(loader)).exclude("index"), steps(0, 50).select("pixels", "step"))
    with pytest.raises(RuntimeError, match=r"was alive.*rbstorage convert"):
        pickle.dumps(opened)


@pytest.mark.parametrize("config", ["delta", "zarr-zstd"])
def test_convert(tmp_path, monkeypatch, config):
    rb = write(buffer(config=config, scratch_dir=tmp_path / "run"), 0, 100, with_text)
    survivors = live.LiveCopy.survivors
    monkeypatch.setattr(
        live.LiveCopy,
        "survivors",
        lambda copy: (write(rb, 100, 300, with_text), survivors(copy))[1],
    )
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "kept")]) == 0
    rows = rows_of(rbstorage.open(tmp_path / "kept"))
    assert rb.write_count == 300 and rows["task"] == with_text(36, 100)["task"]
    assert_same(rows.select("step", "pixels"), steps(36, 100).select("step", "pixels"))
