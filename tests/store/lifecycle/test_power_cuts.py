"""Power cuts on real file systems. For more than a handful: RBSTORAGE_CUTS=100 pytest -s this file.

A cut is a copy of the image of a mounted loop volume, which lacks whatever is still in the page
cache. Just before it, random pages are written back and the journal is committed, as the kernel
may do at any time. The next run resumes on that copy, so cuts also strike while it moves rows.
"""

import collections
import contextlib
import ctypes
import functools
import mmap
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import rbstorage
from rbstorage.store.capacity import maintenance
from rbstorage.store.lifecycle import resume
from rbstorage.system import libc, process
from tests.buffers import ON_DISK, buffer, exit_code, fork
from tests.store.lifecycle.histories import between, checked_steps, recording, resume_for_slices
from tests.volumes import MB, make_image, mounted

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning"),
]

CUTS = int(os.environ.get("RBSTORAGE_CUTS", "10"))
KINDS = ("ext4", "xfs")
MAX_SIZE, MOST_STEPS = 600, 2**20
AIMS = ("write", "compaction", "sync", "resume", "save", "compaction")
PHASES = ("other", *dict.fromkeys(AIMS))
WRITE_AND_WAIT = 7


class Log(ctypes.Structure):
    """What a victim has begun and finished, in memory that outlives it."""

    _fields_ = (
        ("phase", ctypes.c_int64),
        ("next_step", ctypes.c_int64),
        ("has_saved", ctypes.c_bool),
        ("seconds", ctypes.c_double * len(PHASES)),
        # By step: it was in the ring at a sync that has returned, and is not being replaced.
        ("synced", ctypes.c_bool * MOST_STEPS),
    )


def run(root, config, log, aim, rng, ready_fd):
    """Write, sync and save for ever, and say when the phase to be hit begins."""
    calls_to_skip, synced = 0 if aim == "resume" else rng.randrange(8), np.asarray(log.synced)

    def in_phase(phase, action, *arguments, **options):
        nonlocal calls_to_skip
        outer, log.phase, started = log.phase, PHASES.index(phase), time.monotonic()
        if phase == aim and (calls_to_skip := calls_to_skip - 1) == -1:
            os.write(ready_fd, b"!")
        action(*arguments, **options)
        log.seconds[log.phase], log.phase = time.monotonic() - started, outer

    maintenance.compact = functools.partial(in_phase, "compaction", maintenance.compact)
    resume._MOST_BATCH_BYTES = 10_000
    rb = buffer(MAX_SIZE, config, scratch_dir=root / "run", sync_every=rng.choice([None, 0.05]))
    in_phase("resume", rbstorage.resume, rb, truncate=True)
    held = collections.deque(checked_steps(rb), MAX_SIZE)
    while True:
        new = range(log.next_step, log.next_step + rng.choice([1, 3, 7, 7, 60]))
        log.next_step = new.stop
        synced[list(held)[: max(len(held) + len(new) - MAX_SIZE, 0)]] = False
        in_phase("write", rb.extend, between(new.start, new.stop))
        held.extend(new)
        if rng.random() < 0.06:
            in_phase("sync", rb.storage.sync)
            synced[list(held)] = True
        if rng.random() < 0.02:
            in_phase("save", rbstorage.save, rb, root / "saved")
            log.has_saved = True


def write_back_at_random(root, rng):
    share = rng.choice([0, 0.3, 0.9])
    for path in (path for path in root.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            for offset in range(0, path.stat().st_size, mmap.PAGESIZE):
                if rng.random() < share:
                    libc.sync_file_range(file.fileno(), offset, mmap.PAGESIZE, WRITE_AND_WAIT)
    if rng.random() < 0.8:
        with open(root / "commit", "wb", buffering=0) as file:
            file.write(b"!")
            os.fsync(file.fileno())


def copy_between_writes(image, root, target):
    """A copy during which the kernel wrote to the image would be of no single moment."""
    device = root.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    while True:
        before = counters.read_text().split()
        subprocess.run(["cp", "--sparse=always", image, target], check=True)
        # The writes that have completed, and the requests in flight.
        after = counters.read_text().split()
        if (before[4], before[8], after[8]) == (after[4], "0", "0"):
            return


def cut_once(image, config, log, aim, rng):
    """Replace `image` by what a power cut leaves of it."""
    read_fd, ready_fd = os.pipe()
    log.phase = 0
    with mounted(image) as root:
        pid = fork(lambda: run(root, config, log, aim, rng, ready_fd))
        os.close(ready_fd)
        try:
            os.read(read_fd, 1)
            time.sleep(rng.random() * max(log.seconds[PHASES.index(aim)], 0.003))
        finally:
            os.kill(pid, signal.SIGKILL)
            os.close(read_fd)
        assert exit_code(pid) == -signal.SIGKILL
        write_back_at_random(root, rng)
        copy_between_writes(image, root, image.with_name("cut"))
    image.with_name("cut").replace(image)


def check_what_is_left(image, config, log):
    """On a copy, so that the next victim meets the store as the cut left it."""
    subprocess.run(["cp", "--sparse=always", image, image.with_name("check")], check=True)
    with mounted(image.with_name("check")) as root:
        with contextlib.closing((rb := buffer(MAX_SIZE, config, scratch_dir=root / "run")).storage):
            resume_for_slices(rb)
            held = checked_steps(rb)
        assert set(np.flatnonzero(log.synced).tolist()) <= set(held)
        if log.has_saved or (root / "saved").exists():
            with contextlib.closing((rb := buffer(MAX_SIZE, config)).storage):
                rb.loads(root / "saved")
                assert checked_steps(rb)
    return held


@pytest.mark.timeout(300 + 3 * CUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_no_wrong_row_and_no_synced_row_lost(kind, tmp_path, monkeypatch):
    count, outcomes, checked = CUTS // len(KINDS), collections.Counter(), 0
    recording()
    for number in range(KINDS.index(kind) * count, (KINDS.index(kind) + 1) * count):
        if not outcomes or number % 10 == 0:
            config = ON_DISK[::-1][(number // 10 + 2 * KINDS.index(kind)) % len(ON_DISK)]
            log = Log.from_buffer(mmap.mmap(-1, ctypes.sizeof(Log)))
            image = make_image(kind, tmp_path / "image", 32 * MB)
        monkeypatch.setattr(process, "boot_id", lambda number=number: f"boot {number}")
        cut_once(image, config, log, AIMS[number % len(AIMS)], random.Random(number))
        monkeypatch.setattr(process, "boot_id", lambda: "the next boot")
        held = check_what_is_left(image, config, log)
        is_whole = len(held) >= min(log.next_step, MAX_SIZE)
        outcomes[f"cut in {PHASES[log.phase]}, {'no' if is_whole else 'some'} rows dropped"] += 1
        checked += int(np.count_nonzero(log.synced))
    print("", *(f"{kind}: {n} {what}" for what, n in sorted(outcomes.items())), sep="\n")
    print(f"{kind}: {checked:,} synced rows were all there")
    assert checked
    shutil.rmtree(tmp_path)
