"""`resume` takes up a closed or killed run, or says why not and changes nothing."""

import errno
import itertools
import os
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torchrl.data import (
    PrioritizedSampler,
    SliceSampler,
)

import rbstorage
from rbstorage import CorruptStoreError, StorageFullError, StorageWarning
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.lifecycle import load, resume
from rbstorage.store.rows.journal import Journal
from rbstorage.store.rows.table import Table
from rbstorage.store.writer import Writer
from rbstorage.system import process
from tests.buffers import (
    ON_DISK,
    OwnWriter,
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
    with_text,
    write,
)
from tests.injection import Intercepted, inject, real, when_column_is_written
from tests.oracle import assert_same, assert_same_rows, reference, steps
from tests.store.lifecycle.histories import between, checked_steps, resume_for_slices
from tests.volumes import MB, fill, free, volume

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning"),
]
NOISE = {"shape": (64, 64), "noise": True}


def closed_after(action):
    action().storage.close()


ENDINGS = [closed_after, killed_after]


def assert_refused(rb, root, error, match):
    before = contents(root)
    with pytest.raises(error, match=match):
        rbstorage.resume(rb)
    rb.storage.close()
    assert contents(root) == before


@pytest.mark.parametrize("config", ON_DISK)
@pytest.mark.parametrize("ended_after", ENDINGS)
def test_one_script_serves_first_start_and_restart(ended_after, config, tmp_path):
    def script(written):
        rb = buffer(config=config, scratch_dir=tmp_path / "run")
        assert rbstorage.resume(rb) == min(written, 64)
        assert rb.write_count == written
        if written:
            assert_holds(rb, ring(written), with_text)
        return write(rb, written, written + 45, with_text)

    for written in (0, 45, 90, 135):
        ended_after(lambda written=written: script(written))


def by_envs(start, stop, **options):
    return torch.stack(
        [steps(start + 1000 * env, stop + 1000 * env, **options) for env in range(3)]
    )


def test_two_dimensions(tmp_path):
    killed_after(lambda: write(buffer(59, ndim=2, scratch_dir=tmp_path), 0, 27, by_envs, 9))
    rb = buffer(59, ndim=2, scratch_dir=tmp_path, sampler=PrioritizedSampler(60, 1, 1))
    assert rbstorage.resume(rb) == 60
    assert len(rb.sample(2000)["step"].unique()) == 60
    assert_same_rows(write(rb, 27, 36, by_envs), write(reference(59, 2), 0, 36, by_envs, 9))


def test_priorities_are_seeded_again(tmp_path):
    killed_after(lambda: write(buffer(scratch_dir=tmp_path), 0, 40))
    rb = buffer(scratch_dir=tmp_path, sampler=PrioritizedSampler(64, 1, 1))
    rbstorage.resume(rb)
    batch = rb.sample(2000)
    assert batch["step"].unique().tolist() == list(range(40))
    assert (batch["priority_weight"] == 1).all()


def test_edits_in_place_survive_a_kill(tmp_path):
    def edit(rb):
        rb[3] = rb[20]
        rb.set_at_(("next", "reward"), torch.full([2, 1], 9.0), torch.tensor([5, 6]))
        return rb

    killed_after(lambda: edit(write(buffer(scratch_dir=tmp_path), 0, 40)))
    rb = buffer(scratch_dir=tmp_path)
    rbstorage.resume(rb)
    assert_same_rows(write(rb, 40, 50), write(edit(write(reference(64), 0, 40)), 40, 50))


@pytest.mark.parametrize("ended_after", ENDINGS)
def test_a_run_that_was_emptied_resumes_empty(ended_after, tmp_path):
    def script():
        rb = write(buffer(scratch_dir=tmp_path), 0, 40)
        rb.empty()
        return rb

    ended_after(script)
    rb = buffer(scratch_dir=tmp_path)
    assert rbstorage.resume(rb) == 0
    assert_holds(write(rb, 7, 12), range(7, 12))


@pytest.mark.parametrize(("written", "expected"), [(0, 0), (30, 30), (64, 74)])
@pytest.mark.parametrize("column", [0, 1, -2, -1])
def test_a_write_that_was_half_applied_is_whole_or_absent(written, expected, column, tmp_path):
    def script():
        rb = write(buffer(scratch_dir=tmp_path), 0, written)
        if not written:
            rb.storage._init(steps(0, 1).set("index", torch.zeros(1, dtype=torch.long))[0])
        when_column_is_written(rb, column, die)
        write(rb, written, written + 10)

    killed_after(script)
    rb = buffer(scratch_dir=tmp_path)
    assert rbstorage.resume(rb) == min(expected, 64)
    assert_holds(write(rb, expected, expected + 3), ring(expected + 3))


@pytest.mark.parametrize("config", ["raw", "zarr-raw"])
def test_half_of_a_loaded_checkpoint_is_not_resumed(config, tmp_path):
    rbstorage.save(write(buffer(), 0, 100), tmp_path / "saved")

    def script():
        load.BATCH_BYTES, commit = 100_000, Writer.write
        SpaceManager.take_up_shards = lambda self: die()
        Writer.write = lambda *arguments: (commit(*arguments), die())
        buffer(config=config, scratch_dir=tmp_path / "run").loads(tmp_path / "saved")

    killed_after(script)
    rb = buffer(config=config, scratch_dir=tmp_path / "run")
    assert rbstorage.resume(rb) == 0
    rb.loads(tmp_path / "saved")
    assert_holds(rb, ring(100))


def test_a_loaded_checkpoint_is_resumed(tmp_path):
    def script():
        rb = buffer(scratch_dir=tmp_path / "run")
        rb.loads(tmp_path / "saved")
        return rb

    rbstorage.save(write(buffer(), 0, 100), tmp_path / "saved")
    killed_after(script)
    rb = buffer(scratch_dir=tmp_path / "run")
    rbstorage.resume(rb)
    assert_holds(write(rb, 100, 110), ring(110))


@pytest.mark.parametrize("config", ["raw", "zarr-raw"])
@pytest.mark.parametrize("ndim", [1, 2])
def test_rows_with_frames_in_ram_are_dropped_and_the_cuts_marked(ndim, config, monkeypatch):
    source, width = (steps, 1) if ndim == 1 else (by_envs, 3)
    options = {"ndim": ndim, "config": config, "min_free": 0, "preflight": "off"}

    def script():
        rb = write(buffer(200 * width, scratch_dir=root, **options), 0, 260, source, 10, **NOISE)
        space, header = rb.storage._store._space, rb.storage._store._control.header
        plenty, space.maintain = space.budget.limits, lambda rows: None
        for start, is_short in ((260, True), (300, False), (340, True)):
            space.budget.limits = type(plenty)(disk_budget=0) if is_short else plenty
            header.budget.credits_expire = header.maintenance.spilled = 0
            header.maintenance.may_have_garbage = 0
            write(rb, start, start + 40, source, 40, **NOISE)
        return rb

    monkeypatch.setattr(resume, "_MOST_BATCH_BYTES", 10_000)
    with volume() as root:
        killed_after(script)
        rb = buffer(200 * width, scratch_dir=root, **options)
        with pytest.warns(StorageWarning, match="had frames only in RAM") as caught:
            count = resume_for_slices(rb)
        assert f"{200 * width - count} of the {200 * width} rows" in str(caught[0].message)
        rows = rows_of(rb)
        kept = rows["step"].reshape(-1, width)[:, 0]
        # Stacks reach three frames back, so three more steps go with each stretch in RAM.
        assert kept.tolist() == [*range(180, 260), *range(304, 340)]
        expected = source(180, 340, **NOISE)
        expected = (expected if ndim == 1 else expected.transpose(0, 1))[kept - 180]
        for key in ("truncated", "done"):
            expected["next", key][(kept == 259) | (kept == 339)] = True
        assert_same(rows.exclude("index"), expected)
        write(rb, 500, 510, source, **NOISE).storage.close()
        rb = buffer(200 * width, scratch_dir=root, sampler=SliceSampler(slice_len=8), **options)
        assert rbstorage.resume(rb) == count + 10 * width
        assert (rb.sample(800)["step"].view(-1, 8).diff() == 1).all()


@pytest.mark.filterwarnings("ignore:.*RAM")
def test_an_interrupted_resume_still_drops_rows_that_have_no_checksums(tmp_path, monkeypatch):
    def script():
        # As in a store of version 1, there are no checksums on disk.
        options = {"config": "raw", "disk_budget": 800_000, "preflight": "off"}
        rb = write(buffer(200, scratch_dir=tmp_path, **options), 0, 200, steps, 10, **NOISE)
        store = rb.storage._store
        store._catalog.publish(replace(store._catalog.manifest, checksums=None))
        return rb

    killed_after(script)
    with monkeypatch.context() as patch:
        patch.setattr(resume.Resumer, "_take_over", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            rbstorage.resume(buffer(200, scratch_dir=tmp_path, config="raw"))
    kept = rbstorage.resume(rb := buffer(200, scratch_dir=tmp_path, config="raw"))
    assert 0 < kept < 200
    assert_same(rows_of(rb)["pixels"], steps(0, kept, **NOISE)["pixels"])


def test_a_run_whose_disk_filled_up_resumes_on_that_disk():
    def script():
        rb = write(buffer(600, scratch_dir=root / "run"), 0, 200, **NOISE)
        fill(root)
        return write(rb, 200, 400, **NOISE)

    with volume(size=8 * MB) as root:
        killed_after(script)
        rb = buffer(600, scratch_dir=root / "run")
        with pytest.warns(StorageWarning, match="200 of the 400 rows"):
            assert rbstorage.resume(rb) == 200
        assert_same(rows_of(rb)["pixels"], steps(0, 200, **NOISE)["pixels"])
        assert len(write(rb, 200, 300, **NOISE)) == 300


def test_a_sparse_copy_of_a_store_gets_its_space_or_is_refused(tmp_path):
    write(buffer(100_000, scratch_dir=tmp_path, preflight="off"), 0, 10).storage.close()
    with volume(size=32 * MB) as root:
        subprocess.run(["cp", "-r", "--sparse=always", tmp_path, root / "run"], check=True)
        rb = buffer(100_000, scratch_dir=root / "run")
        fill(root)
        with pytest.raises(StorageFullError, match="resume again"):
            rbstorage.resume(rb)
        free(root)
        rbstorage.resume(rb)
        fill(root)
        assert_holds(write(rb, 10, 600, batch=200), range(600))


@pytest.mark.parametrize("disk_budget", [0, "300kB"])
def test_a_column_in_ram_is_refused(disk_budget, tmp_path):
    options = {"scratch_dir": tmp_path, "disk_budget": disk_budget, "frames": None}
    killed_after(lambda: write(buffer(**options), 0, 10))
    assert_refused(buffer(**options), tmp_path, CorruptStoreError, 'kept .*"pixels".* in RAM')


@pytest.mark.parametrize("config", ON_DISK)
@pytest.mark.parametrize("ended_after", ENDINGS)
def test_after_a_reboot_sound_rows_keep_their_places(ended_after, config, tmp_path, monkeypatch):
    ended_after(lambda: write(buffer(config=config, scratch_dir=tmp_path), 0, 70, with_text))
    monkeypatch.setattr(process, "boot_id", lambda: "another boot")
    rb = buffer(config=config, scratch_dir=tmp_path)
    assert rbstorage.resume(rb) == 64
    assert rb.write_count == 70
    assert_holds(write(rb, 70, 80, with_text), ring(80), with_text)


def spoil_steps(root, rows):
    (column,) = root.glob("rbstore/*_step.column")
    data = bytearray(column.read_bytes())
    for row in rows:
        data[8 * row] ^= 1
    column.write_bytes(data)


@pytest.mark.parametrize("boot", ["another boot", process.boot_id()])
def test_a_resumed_store_no_longer_counts_as_closed(boot, tmp_path, monkeypatch):
    def script():
        rb = buffer(scratch_dir=tmp_path)
        rbstorage.resume(rb)
        return write(rb, 70, 80, between)

    write(buffer(scratch_dir=tmp_path), 0, 70, between).storage.close()
    killed_after(script)
    spoil_steps(tmp_path, [2, 3, 15])
    monkeypatch.setattr(process, "boot_id", lambda: boot)
    with pytest.warns(StorageWarning, match="3 of the 64 rows .* fail their checksums"):
        resume_for_slices(rb := buffer(scratch_dir=tmp_path))
    assert checked_steps(rb) == [*range(16, 66), *range(68, 79)]
    assert rb[:]["step"][rb[:]["next", "truncated"][:, 0]].tolist() == [65, 69, 78]


def test_a_copy_that_was_put_back_is_not_taken_for_the_original(tmp_path):
    def script():
        rb = write(buffer(scratch_dir=tmp_path / "run"), 0, 40)
        return rb, rb.storage[:]

    killed_after(script)
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    spoil_steps(tmp_path / "backup", [9])
    shutil.copytree(tmp_path / "backup", tmp_path / "run", dirs_exist_ok=True)
    assert rbstorage.resume(buffer(scratch_dir=tmp_path / "run")) == 39


def test_a_kill_with_no_redo_record_on_disk_costs_only_the_rows_that_it_replaced(tmp_path):
    def no_room(journal, size):
        raise OSError(errno.ENOSPC, "No space left on device")

    def script():
        rb = write(buffer(scratch_dir=tmp_path), 0, 64, between)
        Journal._reserve, rb.storage._store._control.header.journal.file_bytes = no_room, 0
        when_column_is_written(rb, 1, die)
        write(rb, 64, 70, between)

    killed_after(script)
    rbstorage.resume(rb := buffer(scratch_dir=tmp_path))
    assert checked_steps(rb) == list(range(6, 64))


def test_a_store_whose_state_a_full_disk_has_emptied_is_resumed(tmp_path):
    killed_after(lambda: write(buffer(scratch_dir=tmp_path), 0, 70))
    os.truncate(tmp_path / "rbstore" / "state", 0)
    rbstorage.resume(rb := buffer(scratch_dir=tmp_path))
    assert_holds(write(rb, 70, 80), ring(80))


class DiesAtCall(Intercepted):
    def __init__(self, number):
        self.calls_left = number

    def count(self):
        self.calls_left -= 1
        if not self.calls_left:
            die()

    def intercept(self, name, *arguments, **options):
        if name in ("pwritev", "unlink", "rename"):
            self.count()
        return real(name)(*arguments, **options)


def test_a_kill_at_any_point_of_resume_costs_no_row(tmp_path, monkeypatch):
    killed_after(lambda: write(buffer(scratch_dir=tmp_path / "left"), 0, 100, between))
    spoil_steps(tmp_path / "left", [0, 20, 21, 50])
    monkeypatch.setattr(resume, "_MOST_BATCH_BYTES", 5000)
    apply = Table._apply

    def script(number):
        def apply_in_two_halves(self, change):
            self.arrays[-1][change.rows] = change.values[-1]
            stand_in.count()
            apply(self, change)

        inject(monkeypatch, stand_in := DiesAtCall(number))
        Table._apply = apply_in_two_halves
        resume_for_slices(buffer(scratch_dir=tmp_path / "run"))

    for number in itertools.count(1):
        shutil.copytree(tmp_path / "left", tmp_path / "run")
        code = exit_code(fork(lambda number=number: script(number)))
        assert code in (0, -signal.SIGKILL)
        resume_for_slices(rb := buffer(scratch_dir=tmp_path / "run", auto_cleanup=True))
        assert checked_steps(rb) == [n for n in range(36, 100) if n not in (50, 64, 84, 85)]
        rb.storage.close()
        shutil.rmtree(tmp_path / "run")
        if not code:
            break
    assert number > 20


@pytest.mark.parametrize("other", [{"max_size": 65}, {"ndim": 2}, {"backend": "zarr"}])
def test_other_options_are_refused(other, tmp_path):
    killed_after(lambda: write(buffer(scratch_dir=tmp_path), 0, 10))
    assert_refused(buffer(scratch_dir=tmp_path, **other), tmp_path, ValueError, next(iter(other)))


def test_a_damaged_store_is_refused(tmp_path):
    killed_after(lambda: write(buffer(scratch_dir=tmp_path), 0, 70))
    shard = shard_files(tmp_path)[0]
    os.truncate(shard, 100)
    assert_refused(buffer(scratch_dir=tmp_path), tmp_path, CorruptStoreError, re.escape(str(shard)))


def test_a_live_store_is_refused(tmp_path):
    live = write(buffer(scratch_dir=tmp_path), 0, 10)
    assert_refused(buffer(scratch_dir=tmp_path), tmp_path, RuntimeError, "held by a live storage")
    assert_holds(write(live, 10, 20), range(20))


def test_misuse_is_explained(tmp_path):
    with pytest.raises(ValueError, match="scratch_dir"):
        rbstorage.resume(buffer())
    with pytest.raises(RuntimeError, match="before the storage's first write"):
        rbstorage.resume(write(buffer(scratch_dir=tmp_path / "a"), 0, 1))
    with pytest.raises(TypeError, match=r"rbstorage\.save"):
        rbstorage.resume(buffer(scratch_dir=tmp_path, writer=OwnWriter()))


@pytest.mark.parametrize("ended_after", ENDINGS)
def test_only_a_first_write_with_existsok_replaces_a_store(ended_after, tmp_path):
    ended_after(lambda: write(buffer(scratch_dir=tmp_path / "run"), 0, 70))
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    before = contents(tmp_path)
    buffer(scratch_dir=tmp_path / "run", existsok=True).storage.cleanup()
    rb = buffer(scratch_dir=tmp_path / "run")
    with pytest.raises(RuntimeError, match=r"rbstorage\.resume.*existsok=True"):
        write(rb, 0, 5)
    assert contents(tmp_path) == before
    rbstorage.resume(rb)
    assert_holds(write(rb, 70, 80), ring(80))
    assert_holds(write(buffer(scratch_dir=tmp_path / "copy", existsok=True), 0, 5), range(5))
