"""kill -9 at random moments. For more than a handful: RBSTORAGE_KILLS=200 pytest -s this file."""

import collections
import ctypes
import functools
import mmap
import os
import random
import shutil
import signal
import time

import pytest
from tensordict import TensorDict

import rbstorage
from rbstorage.snapshot import Snapshot
from rbstorage.store.capacity import maintenance
from tests.buffers import ON_DISK, SNAPSHOT, buffer, exit_code, fork, ring, rows_of
from tests.oracle import CONFIGS, assert_same
from tests.store.lifecycle.histories import recording, transitions

pytestmark = pytest.mark.usefixtures("cleaned_up")

KILLS = int(os.environ.get("RBSTORAGE_KILLS", "16"))
MAX_SIZE = 400
PHASES = ("other", "write", "compaction", "save", "resume", "close")
AIMS = ("write", "compaction", "save", "write", "compaction", "save", "resume", "close")


class Log(ctypes.Structure):
    """What a victim has begun and finished, in memory that outlives it."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("phase", "writing", "written", "saving", "saved")),
        ("seconds", ctypes.c_double * len(PHASES)),
    )


class OnArrays(rbstorage.ArrayBuffer):
    """An `ArrayBuffer`, with the few calls of torchrl's buffer that this test makes."""

    ndim = 1
    storage = writer = property(lambda self: self)
    write_count = property(lambda self: self._store.rows_written)
    _cursor = property(lambda self: (self._store.last_step + 1) % self.max_size)

    def __init__(self, max_size, config, **options):
        super().__init__(max_size, **CONFIGS[config], **options)

    def extend(self, rows):
        return self.add(rows[0].numpy()) if len(rows) == 1 else super().extend(rows.numpy())

    def __getitem__(self, index):
        return TensorDict(super().__getitem__(index), [len(index)])

    def loads(self, path):
        self._store.load(Snapshot.open(path / SNAPSHOT))


def assert_exact(rb):
    assert len(rb) == min(rb.write_count, MAX_SIZE)
    assert rb.writer._cursor == rb.write_count % MAX_SIZE
    if len(rb):
        assert_same(rows_of(rb).exclude("index"), transitions(ring(rb.write_count, MAX_SIZE)))


def run(root, make, log, aim, rng, ready_fd):
    """Write and save for ever, and say when the phase to be hit begins."""
    calls_to_skip = rng.randrange(4) if aim in ("write", "compaction", "save") else 0

    def in_phase(phase, action, *arguments):
        nonlocal calls_to_skip
        outer, log.phase, started = log.phase, PHASES.index(phase), time.monotonic()
        if phase == aim and (calls_to_skip := calls_to_skip - 1) == -1:
            os.write(ready_fd, b"!")
        action(*arguments)
        log.seconds[log.phase], log.phase = time.monotonic() - started, outer

    maintenance.compact = functools.partial(in_phase, "compaction", maintenance.compact)
    while True:
        rb = make(MAX_SIZE, scratch_dir=root / "run")
        in_phase("resume", rbstorage.resume, rb)
        for _ in range(3 if aim == "close" else 10**6):
            log.writing = log.written + rng.choice([1, 7, 60, 150])
            in_phase("write", rb.extend, transitions(range(log.written, log.writing)))
            log.written = log.writing
            if rng.random() < 0.2:
                log.saving = log.written
                in_phase("save", rbstorage.save, rb, root / "saved")
                log.saved = log.saving
        in_phase("close", rb.storage.close)


def kill_once(root, make, log, aim, rng):
    read_fd, ready_fd = os.pipe()
    log.phase = 0
    pid = fork(lambda: run(root, make, log, aim, rng, ready_fd))
    os.close(ready_fd)
    try:
        os.read(read_fd, 1)
        time.sleep(rng.random() * (log.seconds[PHASES.index(aim)] or 0.003))
    finally:
        os.kill(pid, signal.SIGKILL)
        os.close(read_fd)
    assert exit_code(pid) == -signal.SIGKILL


def check_what_is_left(root, make, log):
    """On a copy, so that the next victim meets the store as the last one left it."""
    outcome = f"killed in {PHASES[log.phase]}"
    shutil.copytree(root / "run", root / "copy")
    rb = make(MAX_SIZE, scratch_dir=root / "copy", auto_cleanup=True)
    rbstorage.resume(rb)
    assert rb.write_count in (log.written, log.writing)
    assert_exact(rb)
    if log.writing > log.written:
        outcome += ", the write " + ("landed" if rb.write_count > log.written else "is absent")
    log.written = log.writing = rb.write_count
    if log.saved or (root / "saved").exists():
        rb.loads(root / "saved")
        assert rb.write_count in (log.saved, log.saving)
        assert_exact(rb)
    saved = rb.write_count if (root / "saved").exists() else 0
    if log.saving > log.saved:
        outcome += f", the {'new' if saved > log.saved else 'old'} checkpoint stands"
    log.saved = log.saving = saved
    rb.storage.close()
    shutil.rmtree(root / "copy")
    return outcome


@pytest.mark.timeout(300 + KILLS)
@pytest.mark.parametrize("config", ON_DISK)
@pytest.mark.parametrize("front_end", [buffer, OnArrays])
def test_no_wrong_row_no_lost_write_and_no_broken_checkpoint(front_end, config, tmp_path):
    make = functools.partial(front_end, config=config)
    log = Log.from_buffer(mmap.mmap(-1, ctypes.sizeof(Log)))
    outcomes, first = collections.Counter(), ON_DISK.index(config) * KILLS // len(ON_DISK)
    recording()
    for number in range(first, first + KILLS // len(ON_DISK)):
        kill_once(tmp_path, make, log, AIMS[number % len(AIMS)], random.Random(number))
        outcomes[check_what_is_left(tmp_path, make, log)] += 1
    print("", *(f"{config}: {count} {what}" for what, count in sorted(outcomes.items())), sep="\n")
    assert len(list(tmp_path.glob(".saved*"))) <= 1
