"""Whichever call fails, and for however long, the files can be resumed with the right rows."""

import contextlib
import errno
import functools
import shutil

import pytest

import rbstorage
from tests.injection import CALLS, LIBC_CALLS, FailsFromThenOn, FailsOnce, Quota, inject
from tests.oracle import assert_same_rows, reference
from tests.runs import ON_DISK, THOROUGH, Run, cases, noise

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")]
ROWS, BATCH = 8, 5
CODES = ["EMFILE", "ENOMEM", "EIO", "ENOTSUP"]


@functools.cache
def large_frames(start, stop):
    return noise(start, stop, side=96)


@functools.cache
def rows_after(written):
    expected = reference(ROWS)
    for start in range(0, written, BATCH):
        expected.extend(large_frames(start, start + BATCH).copy())
    return expected


def play(root, config, stand_in, monkeypatch):
    """Write, save, close, resume and write, up to the first error. Returns the rows written."""
    options, written = ON_DISK[config], 0
    with (
        contextlib.suppress(OSError),
        contextlib.ExitStack() as runs,
        monkeypatch.context() as patch,
    ):
        first, second = (Run(ROWS, root / "rb", large_frames, **options) for _ in range(2))
        for run in (first, second):
            runs.callback(close_as_if_killed, run, root)
        inject(patch, stand_in)
        for step in ("write", "write", "save", "write", "close", "resume", "write"):
            run = second if first.storage._store.is_closed else first
            if step == "write":
                run.rb.extend(large_frames(written, written + BATCH).copy())
                written += BATCH
            elif step == "save":
                rbstorage.save(run.rb, root / "saved")
            elif step == "close":
                run.storage.close()
            else:
                rbstorage.resume(run.rb)
    return written


def close_as_if_killed(run, root):
    """The copy is what a kill would have left."""
    if not (root / "killed").exists():
        shutil.copytree(root / "rb", root / "killed")
    run.storage.close()


def assert_resumes(root, config, counts):
    for name in ("killed", "rb"):
        with Run(ROWS, root / name, **ON_DISK[config]) as run:
            rbstorage.resume(run.rb)
            assert run.rb.write_count in counts
            assert_same_rows(run.rb, rows_after(run.rb.write_count))


def each_call(root, config, make, monkeypatch, every=1):
    """Yield the number of the call that fails, a directory, and the rows that were written."""
    counter = make(0)
    assert play(root / "0", config, counter, monkeypatch) == 4 * BATCH
    assert counter.calls > 200
    for number in range(1, counter.calls + 1, 1 if THOROUGH else every):
        yield number, root / "n", play(root / "n", config, make(number), monkeypatch)
        shutil.rmtree(root / "n")


@pytest.mark.parametrize("config", cases(["raw"], thorough=ON_DISK))
@pytest.mark.parametrize("turn", cases([0], thorough=range(len(CODES))))
def test_one_failed_call(turn, config, tmp_path, monkeypatch):
    """The errors take turns, at every 13th call. Under --thorough, each call meets each."""

    def make(number):
        return FailsOnce(number, getattr(errno, CODES[(number + turn) % len(CODES)]), Quota(""))

    for number, root, written in each_call(tmp_path, config, make, monkeypatch, every=13):
        try:
            assert_resumes(root, config, [written])
        except Exception as error:
            raise AssertionError(f"when call {number} failed") from error


LASTING = {
    "EMFILE": ("open", "dup"),
    "ENOMEM": ("mmap",),
    "EIO": (*(name for name in CALLS if name != "close"), *LIBC_CALLS),
    "ENOTSUP": ("fallocate", "posix_fallocate", "link", "renameat2", "fsync"),
}


@pytest.mark.parametrize("config", cases(["zarr-zstd"], thorough=ON_DISK))
@pytest.mark.parametrize("name", CODES)
def test_calls_that_go_on_failing(name, config, tmp_path, monkeypatch):
    def make(number):
        return FailsFromThenOn(number, getattr(errno, name), LASTING[name])

    for number, root, written in each_call(tmp_path, config, make, monkeypatch, every=43):
        # A disk that takes nothing more cannot record the write during which it failed.
        counts = [written, written - BATCH] if name == "EIO" else [written]
        try:
            assert_resumes(root, config, counts)
        except Exception as error:
            raise AssertionError(f"when calls failed from {number} on") from error
