"""Windows, against a plain reference, and in a `DataLoader`."""

import itertools
import pickle
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.utils._pytree import tree_map_only
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate, random_split

from rbstorage import Episodes
from rbstorage.episodes import sending
from tests import runs
from tests.episodes.sets import plain, steps_of, write

OFFSETS = {("obs", "pixels"): range(-1, 1), "action": range(-1, 3), "task": [0, 1], "step": 0}
OFFSET_LISTS = st.lists(st.integers(-7, 7), min_size=1, max_size=4)


def reference_window(episode, place, offsets):
    """`episode` is a list of steps."""
    window = {"is_pad": {}}
    for key, own in offsets.items():
        steps = [episode[min(max(place + offset, 0), len(episode) - 1)] for offset in own]
        values = [step[key] for step in steps]
        window[key] = values if key == "task" else torch.stack(values)
        window["is_pad"][key] = torch.tensor([not 0 <= place + at < len(episode) for at in own])
    return plain(window)


@settings(max_examples=500 if runs.THOROUGH else 15)
@given(
    envs=st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=5), min_size=1, max_size=3),
    lost_share=st.sampled_from([0, 0.3, 0.6]),
    # How many steps of one environment lie together in a flat ring. 0 gives each its own axis.
    chunk=st.integers(0, 3),
    sign=st.sampled_from(["episode", "next"]),
    offsets=st.fixed_dictionaries(dict.fromkeys(["pixels", "action", "task"], OFFSET_LISTS)),
)
def test_windows_equal_a_plain_reference(envs, lost_share, chunk, sign, offsets):
    count = max(map(sum, envs))
    lanes = [steps_of([*lengths, count], 100 * env)[:count] for env, lengths in enumerate(envs)]
    for env, lane in enumerate(lanes):
        lane.rename_key_(("obs", "pixels"), "pixels")["episode"] += 10 * env
    order = sorted(
        itertools.product(range(count), range(len(envs))),
        key=lambda at: (at[0] // (chunk or 1), at[1]),
    )
    steps = [lanes[env][time] for time, env in order]
    kept = steps[int(lost_share * count) * len(envs) :]
    episodes = {}
    for step in kept:
        episodes.setdefault(int(step["episode"]), []).append(step)
    expected = [
        reference_window(episode, place, offsets)
        for episode in episodes.values()
        for place in range(len(episode))
    ]

    written = torch.stack(steps) if chunk else torch.stack(lanes).exclude(sign)
    with (
        tempfile.TemporaryDirectory() as directory,
        Episodes(write(Path(directory, "set"), written, size=len(kept))) as found,
    ):
        windows = found.windows(offsets)
        assert list(map(plain, windows)) == expected
        indices = list(range(len(windows)))[::-2]
        assert list(map(plain, windows.__getitems__(indices))) == expected[::-2]


def test_a_window_and_a_batch(demos, decoded):
    windows = demos.windows(OFFSETS)
    window, batch = windows[-2], windows[torch.tensor([0, 9, 3])]
    assert decoded == [2, 6]
    assert window["obs"]["pixels"].shape == (2, 32, 32, 3) and window["step"].shape == ()
    assert window["is_pad"]["action"].tolist() == [True, False, False, True]
    assert batch["task"] == [["task 0"] * 2, ["task 3"] * 2, ["task 1"] * 2]
    assert plain(batch) == plain(default_collate([windows[0], window, windows[3]]))
    assert windows[[]]["action"].shape == (0, 4, 2)
    assert demos.windows({"task": 0})[:4]["task"] == ["task 0"] * 3 + ["task 1"]


@pytest.mark.parametrize("key", ["obs/pixels", "obs.pixels", "obs"])
@pytest.mark.parametrize("offsets", [(-1, 0), np.array([-1, 0]), torch.tensor([-1, 0])])
def test_keys_and_offsets_as_users_type_them(demos, key, offsets):
    expected = demos.windows(OFFSETS)[5]["obs"]["pixels"]
    assert torch.equal(demos.windows({key: offsets})[5]["obs"]["pixels"], expected)


def test_bad_requests(demos):
    for offsets in ({}, ["action"], {"action": []}, {"action": [0.1]}, {"action": [2**62]}):
        with pytest.raises(ValueError, match="offsets"):
            demos.windows(offsets)
    with pytest.raises(ValueError, match="twice"):
        demos.windows({"obs": 0, "obs.state": 1})
    with pytest.raises(KeyError, match='"action"'):
        demos.windows({"actions": 0})
    with pytest.raises(IndexError, match="11 windows"):
        demos.windows(OFFSETS)[11]


def test_a_loaders_batch_is_one_read_and_no_copy(demos, decoded, monkeypatch):
    monkeypatch.setattr(torch, "stack", None)
    windows = demos.windows(OFFSETS)
    for dataset in (windows, Subset(windows, range(11))):
        decoded.clear()
        batches = list(DataLoader(dataset, batch_size=8))
        assert decoded == [16, 6] and type(batches[0]) is dict
        assert list(map(plain, batches)) == [plain(windows[:8]), plain(windows[8:])]


def replace_a_value(samples):
    samples[-1]["obs"]["pixels"] = samples[-1]["obs"]["pixels"].flip(0)
    return samples


def replace_in_the_first(samples):
    samples[0]["action"] = -samples[0]["action"]
    return samples


def add_a_key(samples):
    for place, sample in enumerate(samples):
        sample["weight"] = place
    return samples


def change_in_place(samples):
    samples[1]["action"].mul_(2)
    return samples


def reshape_in_place(samples):
    for sample in samples:
        sample["action"].t_()
    return samples


@pytest.mark.parametrize(
    "change",
    [
        replace_a_value,
        replace_in_the_first,
        add_a_key,
        change_in_place,
        reshape_in_place,
        lambda samples: samples[:-1],
        lambda samples: samples[:1] + samples[:0:-1],
        lambda samples: samples[::-1],
        lambda samples: [tree_map_only(torch.Tensor, torch.Tensor.float, s) for s in samples],
        lambda samples: tree_map_only(torch.Tensor, torch.Tensor.float, samples),
        lambda samples: pickle.loads(pickle.dumps(samples)),
    ],
)
def test_a_users_own_collate_function(demos, change):
    windows = demos.windows(OFFSETS)
    (batch,) = DataLoader(windows, batch_size=11, collate_fn=lambda s: default_collate(change(s)))
    assert plain(batch) == plain(default_collate(change(list(windows))))


def test_torchs_own_ways_to_combine_data_sets(demos):
    windows = demos.windows(OFFSETS)
    (batch,) = DataLoader(ConcatDataset([windows, demos[1:2].windows(OFFSETS)]), batch_size=12)
    assert plain(batch) == plain(windows[[*range(11), 3]])
    part, _ = random_split(windows, [0.7, 0.3])
    (batch,) = DataLoader(part, batch_size=11)
    assert plain(batch) == plain(windows[part.indices])


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers(demos, method):
    windows = demos[[3, 0, 2]].windows(OFFSETS | {"obs.state": 0, ("obs", "pixels"): range(-2, 2)})
    loader = DataLoader(windows, batch_size=8, num_workers=1, multiprocessing_context=method)
    batches = list(loader)
    assert type(batches[0]) is dict
    assert list(map(plain, batches)) == [plain(windows[:8]), plain(windows[8:])]
    batches[0]["obs"]["pixels"].zero_()


def test_a_worker_sends_what_a_collate_function_has_made_of_the_batch(demos):
    def collate(samples):
        batch = default_collate(samples)
        batch["obs"]["pixels"] += 1
        batch.update(turned=batch["action"].mT, count=len(samples), none=torch.zeros(0))
        batch.update(later=batch["obs"]["pixels"][1:], floats=batch["obs"]["pixels"].float())
        return batch

    windows = demos.windows(OFFSETS)
    (batch,) = DataLoader(
        windows, batch_size=11, num_workers=1, multiprocessing_context="fork", collate_fn=collate
    )
    assert plain(batch) == plain(collate(list(windows)))


@pytest.mark.parametrize("keeper", ["worker", "main process"])
def test_a_worker_reuses_only_the_memory_of_batches_that_were_dropped(demos, monkeypatch, keeper):
    windows, kept, files = demos.windows({"obs.pixels": range(30)}), [], set()
    monkeypatch.setattr("rbstorage.episodes.windows.get_worker_info", object)
    monkeypatch.setattr(sending.SHARED_FILES, "_files", [])
    for index in range(10):
        batch = sending.WorkersBatch(default_collate(windows.__getitems__([index])))
        files.add(sending.SHARED_FILES.holding(batch["obs"]["pixels"]))
        if keeper != "worker":
            batch = pickle.loads(ForkingPickler.dumps(batch))
        kept += [batch["obs"]["pixels"][0, 1:].numpy()] * (index < 2)
    assert 2 < len(files) < 9
    for index, frames in enumerate(kept):
        assert np.array_equal(frames, windows[index]["obs"]["pixels"][1:])


def test_a_million_windows_are_sent_in_kilobytes(tmp_path):
    step = torch.arange(1_000_000, dtype=torch.int32)
    path = write(tmp_path / "a", TensorDict({"step": step, "episode": step // 10}, [len(step)]))
    with Episodes(path) as episodes:
        windows = episodes.split(0.9)[0].windows({"step": [0, 1]})
        sent = ForkingPickler.dumps(windows)
        assert len(sent) < 20_000
        assert plain(pickle.loads(sent)[::1001]) == plain(windows[::1001])
