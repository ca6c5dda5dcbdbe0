"""Whatever pages of an open store are lost or old, `resume` gives right rows or a named error."""

import collections
import random

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from rbstorage import CorruptStoreError
from rbstorage.snapshot import Snapshot, verify
from tests.buffers import ON_DISK, buffer, contents, rows_of, write
from tests.oracle import assert_same
from tests.runs import THOROUGH
from tests.store.lifecycle.histories import between, checked_steps, resume_for_slices

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning"),
]
TRIALS = 400 if THOROUGH else 25
MAX_SIZE = 300


def past_states(rb, root, rng, source, moments=14):
    """The files of a store, after each of some writes."""
    states, written = [], 0
    for _ in range(moments):
        count = rng.choice([1, 5, 40, 90])
        rb.extend(source(written, written + count))
        written += count
        if rng.random() < 0.3:
            rb.storage.sync()
        states.append(contents(root))
    return states


def damaged(states, rng):
    """One of the states, with pages that are zero or of another, and files cut short or gone."""
    now, page_bytes = rng.randrange(len(states)), rng.choice([512, 4096])
    rate, near = rng.choice([0.002, 0.02, 0.3]), states[max(now - 4, 0) : now + 2]
    for name in sorted({name for state in near for name in state}):
        versions = [state[name] for state in near if name in state]
        if name not in states[now] and rng.random() < 0.7:
            continue
        data, fault = bytearray(states[now].get(name, versions[-1])), rng.random()
        if fault < rate / 8:
            continue
        if fault < rate / 4:
            del data[rng.randrange(len(data) + 1) // page_bytes * page_bytes :]
        for at in range(0, len(data), page_bytes):
            if rng.random() < rate:
                size, other = len(data[at : at + page_bytes]), rng.choice([b"", *versions])
                data[at : at + size] = other[at : at + size].ljust(size, b"\0")
        yield name, data


def outcomes_of(states, root, rng, make_buffer, check, truncate=True):
    outcomes = collections.Counter()
    for trial in range(TRIALS):
        copy = root / str(trial)
        for name, data in damaged(states, rng):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(data)
        rb = make_buffer(copy)
        try:
            rows = resume_for_slices(rb, truncate)
        except CorruptStoreError as error:
            assert str(copy) in str(error)
            outcomes["refused"] += 1
        else:
            check(rb)
            rb.storage.close()
            if rows:
                verify(Snapshot.open(copy))
            outcomes["rows" if rows else "empty"] += 1
        rb.storage.cleanup()
    return outcomes


@pytest.mark.parametrize("config", ON_DISK)
def test_frames_and_dense_keys(config, tmp_path):
    def make_buffer(root):
        return buffer(MAX_SIZE, config, scratch_dir=root, sync_every=None)

    def check(rb):
        held = [*checked_steps(rb), *range(5000, 5030)]
        assert checked_steps(write(rb, 5000, 5030, between)) == held[-MAX_SIZE:]

    rng = random.Random(config)
    states = past_states(make_buffer(tmp_path / "run"), tmp_path / "run", rng, between)
    assert outcomes_of(states, tmp_path, rng, make_buffer, check)["rows"] > TRIALS / 2


def two_cameras(numbers):
    """Their planes have the same size, so a shard's header cannot tell them apart."""
    ramp = (numbers[..., None] + torch.arange(512) * (numbers[..., None] % 7)).byte()
    texts = [f"task {number // 30}" for number in numbers.reshape(-1).tolist()]
    rows = TensorDict(
        {
            "step": numbers,
            "wide": ramp.unflatten(-1, (16, 32)),
            "tall": (~ramp).unflatten(-1, (32, 16)),
        },
        numbers.shape,
    ).reshape(-1)
    return rows.set("task", NonTensorStack(*texts)).reshape(numbers.shape)


def test_time_steps_of_several_environments_stay_whole(tmp_path):
    envs = 3

    def source(start, stop):
        return two_cameras(torch.arange(start * envs, (stop + 1) * envs).view(-1, envs).T)

    def make_buffer(root):
        return buffer(MAX_SIZE, "delta", scratch_dir=root, ndim=2, sync_every=None)

    def check(rb):
        if len(rb):
            rows = rows_of(rb).exclude("index")
            expected = two_cameras(rows["step"])
            assert rows.pop("task").tolist() == expected.pop("task").tolist()
            assert_same(rows, expected)
            assert (rows["step"].diff() == 1).all()

    rng = random.Random(0)
    states = past_states(make_buffer(tmp_path / "run"), tmp_path / "run", rng, source)
    assert outcomes_of(states, tmp_path, rng, make_buffer, check, False)["rows"] > TRIALS / 2
