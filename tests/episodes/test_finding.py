"""Which rows make an episode."""

import contextlib
import shutil

import numpy as np
import pytest
import torch

import rbstorage
from rbstorage import ArrayBuffer, StorageWarning
from rbstorage.boundaries import UnknownEpisodesError, find_episodes
from rbstorage.store import ReadOnlyStore
from tests.buffers import killed_after
from tests.store.lifecycle.test_resume import spoil_steps


def episodes_in(path, **keys):
    """Return the values of "step" in each episode."""
    with contextlib.closing(ReadOnlyStore.open(path, lambda columns: None)) as store:
        found = find_episodes(store, **keys)
        (steps,) = store.read(found.rows, [store.schema.by_key["step",]])
    return [each.tolist() for each in np.split(steps, found.edges[1:-1])]


@pytest.fixture
def found(tmp_path):
    def write_and_find(rows, size=100, n_envs=None, **keys):
        first = next(iter(rows.values()))
        shape = np.shape(next(iter(first.values())) if isinstance(first, dict) else first)
        shape = shape[: 2 if n_envs else 1]
        with ArrayBuffer(size, n_envs) as buffer:
            buffer.extend({**rows, "step": np.arange(np.prod(shape)).reshape(shape)})
            rbstorage.save(buffer, tmp_path / "rows")
        return episodes_in(tmp_path / "rows", **keys)

    return write_and_find


def flags(text):
    return np.array([each == "x" for each in text])


def test_a_counter_alone_shows_an_episode_of_one_step(found):
    assert found({"step_count": np.array([0, 1, 0, 0, 1])}) == [[0, 1], [2], [3, 4]]


@pytest.mark.parametrize("shape", [(3,), (16, 16)], ids=["vectors", "frames"])
@pytest.mark.parametrize(("ahead", "lengths"), [(1, [5, 4, 3]), (2, [9, 3])])
def test_a_reset_that_set_no_flag(found, shape, ahead, lengths):
    states = np.random.default_rng(0).integers(0, 256, (20, *shape), np.uint8)
    places = np.r_[0:5, 6:10, 12:15]
    rows = {
        "obs": states[places],
        "next_obs": states[places + ahead],
        "done": flags("........x..."),
    }
    assert list(map(len, found(rows))) == lengths


@pytest.mark.parametrize("ahead", [2, 3])
def test_a_key_that_seldom_changes_and_looks_ahead_shows_no_reset(found, ahead):
    states = (np.arange(70) // 25)[:, None].repeat(2, 1)
    rows = {"obs": states[:60], "next_obs": states[ahead:][:60], "done": np.zeros(60, bool)}
    assert len(found(rows)) == 1


@pytest.mark.parametrize(
    "rows",
    [
        {"done": flags(".xx..")},
        {"dones": flags(".xx..").astype(np.float32)},
        {"terminated": flags(".x..."), "truncated": flags("..x..")},
        {"is_first": flags("x.xx.")},
        {"episode": [7, 7, 3, 5, 5]},
        {"step_count": [0, 1, 0, 0, 1], "done": flags("..x..")},
        {"episode": [0, 0, 0, 0, 0], "done": flags(".xx..")},
        {"next": {"done": flags(".xx..")}, "dones": flags("xxxxx"), "done": flags("x..x.")},
        {"next": {"terminated": flags(".xx..")}, "terminated": flags("..xx.")},
        {"done": flags(".xx.."), "agents": {"done": flags("xxxxx")}},
    ],
)
def test_the_usual_keys(found, rows):
    assert found(rows) == [[0, 1], [2], [3, 4]]


def test_a_turned_ring_of_two_environments(found):
    done = np.stack([flags("...x.."), flags("..x..x")], axis=1)
    assert found({"done": done}, size=8, n_envs=2) == [[4, 6], [5], [7, 9, 11], [8, 10]]


@pytest.mark.parametrize("key", ["traj_ids", "env_id"])
def test_environments_that_take_turns_in_a_flat_ring(found, key):
    ids = [0, 0, 1, 1, 0, 2, 1, 1] if key == "traj_ids" else [0, 0, 1, 1, 0, 0, 1, 1]
    assert found({key: ids, "done": flags("....x...")}) == [[0, 1, 4], [2, 3, 6, 7], [5]]


def test_a_second_run_that_uses_the_same_ids(found):
    rows = {"episode": [0, 1, 0, 1, 0, 1, 0, 1], "done": flags("..x...x.")}
    assert found(rows) == [[0, 2], [1, 3], [4, 6], [5, 7]]


def test_an_id_that_comes_back_without_flags(found):
    rows = {"episode": [0, 0, 1, 0]}
    with pytest.warns(StorageWarning, match=r"end_key=\[\]"):
        assert found(rows) == [[0, 1], [2], [3]]
    assert found(rows, end_key=[]) == [[0, 1, 3], [2]]


def test_a_collectors_padding_is_left_out(found):
    assert found({"collector": {"traj_ids": [0, 0, -1, 1, -1]}}) == [[0, 1], [3]]
    rows = {"collector": {"traj_ids": [0, 0, 1, 0], "mask": flags("xxx.")}}
    assert found(rows) == [[0, 1], [2]]


@pytest.mark.parametrize("rows", [{"done": flags("..")}, {"episode": [0, 0]}])
@pytest.mark.parametrize("truncate", [None, False])
def test_a_restart_ends_an_episode(tmp_path, rows, truncate):
    for steps in ([0, 1], [2, 3]):
        with ArrayBuffer(10, scratch_dir=tmp_path) as buffer:
            rbstorage.resume(buffer, truncate=truncate)
            buffer.extend({**rows, "step": steps})
    assert episodes_in(tmp_path) == ([[0, 1], [2, 3]] if truncate is None else [[0, 1, 2, 3]])


@pytest.mark.parametrize("key", [("info", "over"), "info.over", "info/over", [("info", "over")]])
def test_named_keys(found, key):
    assert found({"info": {"over": flags(".x.")}}, end_key=key) == [[0, 1], [2]]
    assert found({"info": {"over": [[1, 2], [1, 2], [1, 3]]}}, id_key=key) == [[0, 1], [2]]


def test_lost_steps_end_an_episode(tmp_path):
    def run():
        buffer = ArrayBuffer(8, scratch_dir=tmp_path / "left")
        buffer.extend({"step": np.arange(1, 12), "episode": np.ones(11, int)})
        return buffer

    killed_after(run)
    spoil_steps(shutil.copytree(tmp_path / "left", tmp_path / "run"), [6])
    with pytest.warns(StorageWarning, match="left out"):
        assert episodes_in(tmp_path / "run") == [[4, 5, 6], [8, 9, 10, 11]]


def test_steps_that_replaced_others_out_of_turn(tmp_path):
    with rbstorage.SafeMemmapStorage(6, scratch_dir=tmp_path) as storage:
        for rows, first in ((torch.arange(6), 0), (torch.tensor([3, 1]), 6)):
            storage.set(rows, {"step": first + torch.arange(len(rows)), "done": rows < 0})
    with pytest.warns(StorageWarning, match="order"):
        assert sorted(episodes_in(tmp_path)) == [[0], [2], [4, 5], [6], [7]]


def test_rows_that_do_not_show_their_episodes(found):
    rows = {"reward": [0.0, 1.0], "pixels": np.zeros((2, 3, 64, 64), np.uint8)}
    with pytest.raises(UnknownEpisodesError, match=r'"reward".*id_key= or end_key='):
        found(rows)
    with pytest.raises(ValueError, match=r"id_key is 'demo', but the rows have.*\"reward\""):
        found(rows, id_key="demo")
    with pytest.raises(ValueError, match="frames"):
        found(rows, end_key="pixels")
    assert found(rows, end_key=[]) == [[0, 1]]


@pytest.mark.parametrize(
    "rows",
    [
        {"episode": [7, 7, 7, 3, 3, 3]},
        {"episode": [0, 0, 0, 1, 1, 1], "done": flags(".....x")},
        {"env_id": [0, 0, 0, 1, 1, 1], "done": flags("......")},
        {"step_count": [4, 5, 6, 0, 1, 2]},
        {"is_first": flags("...x..")},
        *(
            {name: flags("..x..."), "truncated": flags("......")}
            for name in ("game_done", "real_done", "has_terminated", "done_bool", "is_last_step")
        ),
        {"terminated": flags("......"), "extras": {"time_outs": flags("..x...")}},
        {"next": {"done": flags("......")}, "truncated": flags("..x...")},
        {"done": flags("......"), "was_truncated": flags("..x...")},
        {"done": flags("......"), "info": {"TimeLimit.truncated": flags("..x...")}},
        {"next": {"done": flags("..x...")}, "dones": flags("xxxxxx")},
        *(
            {"done": flags("..x..."), name: flags("xx.xxx")}
            for name in ("not_done", "subtask_done", "long_term", "not_truncated", "ik_timeout")
        ),
    ],
    ids=" ".join,
)
def test_an_array_buffers_windows_go_by_the_same_keys(found, rows):
    assert found(rows) == [[0, 1, 2], [3, 4, 5]]
    with ArrayBuffer(6, seed=0) as buffer:
        buffer.extend({**rows, "step": np.arange(6)})
        assert {*buffer.sample(99, length=2)["step"][:, 0].tolist()} == {0, 1, 3, 4}


def test_ids_that_are_named_as_a_flag(found):
    with pytest.raises(ValueError, match='"episode" holds ids'):
        found({"episode": [0, 1, 2]}, end_key="episode")
