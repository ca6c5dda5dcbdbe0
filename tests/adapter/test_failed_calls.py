"""A call that fails leaves nothing, and no failure goes unheard or waits for ever."""

import contextlib
import gc
import itertools
import os
import sys
import time
import warnings

import numpy as np
import pytest
import torch
from torchrl import data

import rbstorage
from rbstorage import CorruptStoreError, SafeMemmapStorage, SchemaError, StorageWarning
from rbstorage.adapter.compat import locks
from rbstorage.format import files
from tests.buffers import assert_holds, buffer, die, exit_code, fork, ring, rows_of, write
from tests.injection import when_column_is_written
from tests.oracle import assert_same, assert_same_rows, reference, skip_on_torchrl_0_13, steps
from tests.runs import THOROUGH

pytestmark = pytest.mark.usefixtures("cleaned_up")
NEW = skip_on_torchrl_0_13("lacks it")


class FailsOnce:
    """It listens to a storage's writes, as a buffer does, and raises at the first."""

    has_failed = False

    def mark_update(self, index):
        if not self.has_failed:
            self.has_failed = True
            raise LookupError


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)


PARTS = [
    pytest.param(dict, id="uniform"),
    pytest.param(lambda: {"sampler": data.PrioritizedSampler(64, 1, 1)}, id="prioritized"),
    pytest.param(lambda: {"sampler": data.ConsumingSampler()}, id="consuming", marks=NEW),
    pytest.param(
        lambda: {"sampler": data.StreamingSliceSampler(slice_len=4)}, id="streaming", marks=NEW
    ),
    pytest.param(lambda: {"writer": data.TensorDictMaxValueWriter("step")}, id="max-value"),
    pytest.param(
        lambda: {"writer": data.TensorDictRoundRobinWriter(track_generations=True)},
        id="generations",
        marks=NEW,
    ),
]


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("written", [0, 30, 100])
@pytest.mark.filterwarnings("ignore:.*first appeared")
def test_a_write_that_raises_after_the_storage_has_it_leaves_nothing(parts, written, tmp_path):
    def goes_on(rb):
        seed(0)
        return [write(rb, written, written + 10).sample(8) for _ in range(2)]

    rb, dense = buffer(scratch_dir=tmp_path, **parts()), reference(64, **parts())
    for each in (rb, dense) if written else ():
        seed(1)
        index = write(each, 0, written).sample(8)["index"]
        if isinstance(each.sampler, data.PrioritizedSampler):
            each.update_priority(index.flatten(), torch.rand(8))
    rb.storage.attach(FailsOnce())
    with pytest.raises(LookupError):
        rb.extend(steps(500, 540).set("new", torch.ones(40)))
    assert (len(rb), rb.write_count) == (len(dense), dense.write_count)
    for got, expected in zip(goes_on(rb), goes_on(dense), strict=True):
        assert_same(got, expected)
    assert_same_rows(rb, dense)


@pytest.mark.parametrize(
    "bad",
    [
        lambda: steps(0, 2),
        lambda: steps(0, 3).set("td_error", torch.ones(3, 2)),
        lambda: steps(0, 3).set("step", torch.ones(3, 2)),
    ],
    ids=["before set", "after set", "in set"],
)
@pytest.mark.filterwarnings("ignore:.*first appeared")
def test_a_refused_write_is_undone_under_any_depth_of_wrappers(bad):
    class RefusesPairs(SafeMemmapStorage):
        def set(self, cursor, rows, **options):
            if len(rows) == 2:
                raise RuntimeError
            super().set(cursor, rows, **options)

    kind = RefusesPairs
    for _ in range(30):
        kind = type("Wrapped", (kind,), {"set": lambda *a, inner=kind.set, **k: inner(*a, **k)})
    rb = data.TensorDictReplayBuffer(storage=kind(64), sampler=data.PrioritizedSampler(64, 1, 1))
    write(rb, 0, 100)
    with pytest.raises((RuntimeError, SchemaError)):
        rb.extend(bad())
    assert_holds(write(rb, 100, 110), ring(110))


def test_one_step_of_several_environments_that_torchrl_refuses_leaves_nothing():
    rb = buffer(ndim=2)
    rb.extend(steps(0, 6).view(2, 3))
    with contextlib.suppress(RuntimeError):
        rb.extend(steps(6, 8).view(2, 1))
        pytest.skip("this torchrl takes it")
    assert (len(rb), rb.writer._cursor, rb.write_count) == (6, 3, 3)


def test_a_prioritized_sampler_that_is_too_small_is_refused_before_it_is_overrun():
    rb = write(buffer(sampler=data.PrioritizedSampler(10, 1, 1)), 0, 10)
    with pytest.raises(ValueError, match="max_capacity=10, but it must cover 12"):
        write(rb, 10, 12)
    assert_holds(rb, range(10))


def test_a_writer_that_is_not_the_one_we_know_is_an_error_at_the_first_write(monkeypatch):
    unknown = data.TensorDictRoundRobinWriter.extend.__wrapped__
    monkeypatch.setattr(data.TensorDictRoundRobinWriter, "extend", unknown)
    with pytest.raises(RuntimeError, match=r"TensorDictRoundRobinWriter\.extend.*Nothing was"):
        write(buffer(), 0, 5)


def at_call(number, handler, action):
    """Run `action`, and `handler` as a signal's would at its Nth call. False if it makes fewer."""
    calls = itertools.count(1)
    has_run = []

    def trace(frame, event, argument):
        if next(calls) == number:
            sys.settrace(None)
            has_run.append(True)
            handler()

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return bool(has_run)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("outer", ["extend", "sample", "set_"])
def test_a_call_inside_another_is_whole_or_refused(outer, shared, tmp_path):
    storage = SafeMemmapStorage(16, preflight="off")
    rb = data.TensorDictReplayBuffer(storage=storage, shared=shared)
    source, refusals, written = steps(0, 200), [], []

    def extend():
        rows = source[len(written) % 190 :][:3].clone()
        index = rb.extend(rows)
        written.extend(index.tolist())

    def assert_right(rows):
        assert_same(rows.exclude("index"), source[rows["step"]])

    def handler():
        for call in (extend, lambda: assert_right(rb.sample(4))):
            try:
                call()
            except RuntimeError as error:
                refusals.append("from inside one of its own calls" in str(error))

    action = {
        "extend": extend,
        "sample": lambda: assert_right(rb.sample(4)),
        "set_": lambda: rb[:]["next", "reward"].mul_(1),
    }[outer]
    while len(written) < 16:
        extend()
    for number in itertools.count(1, 1 if THOROUGH else 7):
        if not at_call(number, handler, action):
            break
        assert_right(rows_of(rb))
    assert refusals and all(refusals)
    assert rb.write_count == len(written) and rb.writer._cursor == len(written) % 16


def interrupt():
    raise KeyboardInterrupt


def open_descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("config", ["delta", "ram-delta"])
@pytest.mark.filterwarnings("ignore")
def test_an_interrupted_load_leaves_the_old_buffer_or_the_new(config, tmp_path):
    def state(rb):
        rows = rows_of(rb)
        assert_same(rows.exclude("index"), source[rows["step"]])
        priorities = rb.sampler._sum_tree[torch.arange(len(rb))].tolist()
        return rows["step"].tolist(), rb.writer._cursor, rb.write_count, priorities

    source = steps(0, 30)
    rb = buffer(16, config, scratch_dir=tmp_path / "run", sampler=data.PrioritizedSampler(16, 1, 1))
    rbstorage.save(write(rb, 0, 10), tmp_path / "new")
    new = state(rb)
    write(rb, 10, 30).update_priority(torch.arange(16), torch.rand(16))
    rbstorage.save(rb, tmp_path / "old")
    old, descriptors = state(rb), open_descriptors()
    for number in itertools.count(1, 13 if THOROUGH else 131):
        with contextlib.suppress(KeyboardInterrupt):
            if not at_call(number, interrupt, lambda: rb.loads(tmp_path / "new")):
                break
        now = state(rb)
        assert now in (old, new)
        if now == new:
            rb.loads(tmp_path / "old")
    assert number > 1000 and open_descriptors() <= descriptors


@pytest.mark.parametrize("call", ["save", "sample", "extend"])
def test_a_worker_that_dies_holding_the_lock_is_an_error(call, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.01)
    rb = write(data.TensorDictReplayBuffer(storage=SafeMemmapStorage(64), shared=True), 0, 20)

    def die_in_a_write():
        when_column_is_written(rb, 0, die)
        write(rb, 20, 25)

    worker = fork(die_in_a_write)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    with pytest.raises(RuntimeError, match=f"Process {worker} died while it held"):
        {
            "save": lambda: rbstorage.save(rb, tmp_path / "saved"),
            "sample": lambda: rb.sample(4),
            "extend": lambda: write(rb, 20, 25),
        }[call]()
    assert exit_code(worker) < 0
    rb.storage.dumps(tmp_path / "rows")
    assert_holds(rbstorage.open(tmp_path / "rows"), range(20))


@NEW
@pytest.mark.timeout(30)
def test_a_worker_that_dies_waiting_for_rows_stops_nobody():
    rb = write(data.TensorDictReplayBuffer(storage=SafeMemmapStorage(64), shared=True), 0, 2)
    rb.empty()

    def die_waiting():
        time.sleep = lambda seconds: die()
        rb.wait_until_sampleable(10)

    assert exit_code(fork(die_waiting)) < 0
    waiter = fork(lambda: rb.wait_until_sampleable(10))
    assert_holds(write(rb, 0, 10), range(10))
    assert exit_code(waiter) == 0


def test_a_thread_does_not_wait_for_its_own_hold_on_a_shared_buffer(monkeypatch):
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.01)
    rb = write(data.TensorDictReplayBuffer(storage=SafeMemmapStorage(64), shared=True), 0, 2)
    with rb._write_lock, pytest.raises(RuntimeError, match="inside one of its own calls"):
        rb.sample(1)


@NEW
def test_a_write_that_one_member_of_an_ensemble_refuses_leaves_nothing():
    first, second = write(buffer(), 0, 2), buffer()
    second.extend(steps(0, 2).set("step", torch.ones(2, 3)))
    both = data.ReplayBufferEnsemble(first, second, routing_key="action")
    with pytest.raises(SchemaError):
        both.extend(steps(2, 6).set("action", torch.tensor([0, 0, 1, 1])))
    assert_holds(write(first, 2, 4), range(4))


def test_an_edit_inside_another_is_refused_or_kept():
    rb = write(buffer(), 0, 4)
    rewards, counts, landed = rb[:]["next", "reward"].zero_(), rb[:]["step"].zero_(), []

    def handler():
        with contextlib.suppress(RuntimeError):
            landed.append(counts.add_(1))

    for number in itertools.count(1, 3):
        if not at_call(number, handler, lambda: rewards.add_(1)):
            break
    assert 0 < len(landed) == counts[0] < rewards[0] == number // 3 + 1


@pytest.mark.parametrize(
    ("met", "raised"),
    [(CorruptStoreError, CorruptStoreError), (ValueError, ValueError), (OSError, StorageWarning)],
)
@pytest.mark.parametrize("call", ["write", "close"])
def test_the_next_call_raises_what_a_background_sync_met(call, met, raised, tmp_path, monkeypatch):
    syncs = []

    def fail_once(directory):
        syncs.append(directory)
        if len(syncs) == 1:
            raise met("the disk")

    rb = write(buffer(scratch_dir=tmp_path, sync_every=0.01), 0, 5)
    view = rb[:]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        monkeypatch.setattr(files, "sync_store", fail_once)
        while len(syncs) < 2:
            time.sleep(0.01)
    with pytest.raises(raised, match="the disk"):
        write(rb, 5, 10) if call == "write" else rb.storage.close()
    if call == "write":
        assert_holds(write(rb, 5, 10), range(10))
    assert len(view) == 5


def test_a_dumps_that_is_cut_off_over_a_checkpoint_is_not_loaded_as_whole(tmp_path, monkeypatch):
    (rb := write(buffer(), 0, 10)).dumps(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rb.sampler, "dumps", lambda path: interrupt())
        write(rb, 10, 20).dumps(tmp_path)
    with pytest.raises(CorruptStoreError, match="dumps was cut off"):
        buffer().loads(tmp_path)
    rb.dumps(tmp_path)
    (loaded := buffer()).loads(tmp_path)
    assert_holds(write(loaded, 20, 25), range(25))


def test_an_interrupted_emptying_leaves_the_old_buffer_or_an_empty_one():
    rb = write(buffer(), 0, 20)
    for number in itertools.count(1, 5):
        with contextlib.suppress(KeyboardInterrupt):
            if not at_call(number, interrupt, rb.empty):
                break
        assert len(rb) == rb.write_count == rb.writer._cursor in (0, 20)
        write(rb, len(rb), 20)
