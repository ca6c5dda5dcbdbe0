"""Garbage is reclaimed a little with each write, whatever happens between the steps."""

import multiprocessing
from collections import Counter

import numpy as np
import pytest
import torch

import rbstorage
from rbstorage.pool import Move, Pool, Sweep, compaction
from rbstorage.store.capacity.maintenance import Maintenance
from tests.buffers import buffer, die, exit_code, fork, killed_after
from tests.runs import random_frames, stacked

pytestmark = pytest.mark.filterwarnings("ignore:.*shares few frames:rbstorage.StorageWarning")

ROWS, SIDE, BATCH = 1000, 32, 2


def transitions(first, count=BATCH):
    """Rows with five frames of their own each, so that every overwrite makes garbage."""
    frames = random_frames(torch.arange(5 * first, 5 * (first + count)), SIDE)
    return stacked(frames, 5 * first)[::5]


def fill(rb):
    rb.extend(transitions(0, ROWS))
    return rb


def overwrite(rb, turn):
    """Scattered rows. Every fourth write brings back old frames, which may be garbage by now."""
    rng = np.random.default_rng(turn)
    first = ROWS + BATCH * turn if turn % 4 else int(rng.integers(ROWS))
    rb.storage[torch.from_numpy(rng.choice(ROWS, BATCH, replace=False))] = transitions(first)


def assert_exact(rb):
    """Each row has the frames of its step. Returns the number of distinct frames."""
    rows = rb.storage[torch.arange(ROWS)]
    numbers = rows["step"][:, None] + torch.arange(5)
    frames = random_frames(numbers.ravel(), SIDE).view(ROWS, 5, SIDE, SIDE)
    assert torch.equal(rows["pixels"], frames[:, :4])
    assert torch.equal(rows["next", "pixels"], frames[:, 1:])
    return len(numbers.unique())


@pytest.fixture
def work(monkeypatch):
    """Makes the steps small, as they are for a large ring, and counts them."""
    monkeypatch.setattr(compaction, "_IDS_AT_A_TIME", 1000)
    monkeypatch.setattr(compaction, "_MOST_PLANES_IN_A_STEP", 8)
    counts = Counter()

    def count(owner, name, label, amount=lambda *arguments: 1):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            counts[label] += amount(*arguments)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(Sweep, "step", "swept pieces")
    count(compaction, "_copy", "moved planes", lambda pool, record, slots, *rest: len(slots))
    count(Pool, "retire", "retired")
    count(Maintenance, "reclaim", "at once")
    return counts


@pytest.mark.filterwarnings("ignore:.*to RAM:rbstorage.StorageWarning")
@pytest.mark.parametrize("config", ["raw", "zarr-zstd", "ram-zstd"])
def test_no_write_does_much_and_the_garbage_stays_bounded(config, work):
    rb, most, total = fill(buffer(ROWS, config)), Counter(), Counter()
    with rb.storage:
        for turn in range(300):
            work.clear()
            overwrite(rb, turn)
            most, total = most | work, total + work
            if turn % 25 == 0:
                assert rb.storage.stats().planes <= 1.2 * assert_exact(rb)
    assert total["retired"] > 20 and total["moved planes"] > 1500 and not total["at once"]
    # A whole sweep has 16 pieces, and a whole round moves hundreds of planes.
    assert most["swept pieces"] <= 8 and most["moved planes"] <= 100 and most["retired"] <= 2


def test_a_frame_that_returns_after_the_sweep_is_kept(monkeypatch, work):
    rb, choose = fill(buffer(ROWS)), Sweep.usages

    def with_every_other_plane_missed(sweep):
        usages = choose(sweep)
        for usage in usages:
            usage.live[::2] = False
        return usages

    monkeypatch.setattr(Sweep, "usages", with_every_other_plane_missed)
    with rb.storage:
        for turn in range(60):
            overwrite(rb, turn)
            assert_exact(rb)
    assert work["retired"] > 20 and not work["at once"]


def test_no_write_is_given_the_ids_of_a_shard_that_is_leaving():
    rb = fill(buffer(ROWS))
    with rb.storage:
        pool, row = rb.storage._store._pool, transitions(1, 1)
        rb.storage[torch.tensor([9])] = row
        before = rb.storage.stats().planes
        pool.catalog.set_leaving(pool.catalog.manifest.shards[0].serial)
        rb.storage[torch.tensor([9])] = row
        assert rb.storage.stats().planes == before + 5
        rb.storage[torch.tensor([9])] = row
        assert rb.storage.stats().planes == before + 5


@pytest.mark.parametrize("burst", [1, 7, 40])
def test_processes_that_write_in_turns_share_the_work(burst, work):
    rb, (here, there) = fill(buffer(ROWS)), multiprocessing.Pipe()
    for turn in range(100):
        overwrite(rb, turn)

    def serve():
        here.close()
        for turn in iter(there.recv, None):
            there.send(overwrite(rb, turn))

    with rb.storage:
        pid = fork(serve)
        there.close()
        try:
            for turn in range(100, 300):
                if turn // burst % 2:
                    here.send(turn)
                    here.recv()
                else:
                    overwrite(rb, turn)
                if turn % 20 == 0:
                    assert rb.storage.stats().planes <= 1.25 * assert_exact(rb)
            here.send(None)
        finally:
            here.close()
            code = exit_code(pid)
    assert code == 0 and work["retired"]


@pytest.mark.parametrize("steps", [3, 14, 25, 60])
def test_a_move_that_is_cut_off_spoils_no_row(steps, tmp_path, monkeypatch, work):
    step, left = Move.step, [steps]

    def write_until(failure, rb):
        def step_and_fail(*arguments):
            goes_on = step(*arguments)
            left[0] -= 1
            return failure() if left[0] == 0 else goes_on

        monkeypatch.setattr(Move, "step", step_and_fail)
        for turn in range(300):
            overwrite(rb, turn)
        raise AssertionError("the failure never came")

    def interrupt():
        raise KeyboardInterrupt

    killed_after(lambda: write_until(die, fill(buffer(ROWS, scratch_dir=tmp_path))))
    rb = buffer(ROWS, scratch_dir=tmp_path)
    with rb.storage:
        rbstorage.resume(rb)
        assert_exact(rb)
        with pytest.raises(KeyboardInterrupt):
            write_until(interrupt, rb)
        for turn in range(300, 400):
            overwrite(rb, turn)
        assert rb.storage.stats().planes <= 1.2 * assert_exact(rb)


def test_emptying_that_is_cut_off_ends_the_round(monkeypatch, work):
    rb, retire = fill(buffer(ROWS)), Pool.retire

    def retire_and_fail(pool, records):
        retire(pool, records)
        raise KeyboardInterrupt

    with rb.storage:
        turns = iter(range(300))
        while not rb.storage._store._control.header.catalog.leaving:
            overwrite(rb, next(turns))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Pool, "retire", retire_and_fail)
            rb.storage._empty()
        for first in range(0, ROWS, 100):
            rb.storage.set(torch.arange(first, first + 100), transitions(first, 100))
        assert assert_exact(rb) == 5 * ROWS
