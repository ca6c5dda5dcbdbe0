import inspect

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import SliceSampler, TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage
from rbstorage.boundaries import USUAL_ID_KEYS
from rbstorage.convert import source
from rbstorage.snapshot import Finished
from tests import oracle
from tests.convert.formats import (
    FORMATS,
    assert_fails,
    checkpoint,
    convert,
    grid,
    loaded,
    memmap,
    read,
    stock,
    texts,
)
from tests.oracle import assert_same

IDS = ("collector", "traj_ids")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "_BATCH_BYTES", 60_000)


def cut(rows):
    rows = rows.clone()
    rows["next", "done"][..., -1, :] = rows["next", "truncated"][..., -1, :] = True
    return rows


@pytest.mark.parametrize("name", FORMATS)
def test_ids_are_kept_apart_and_last_episodes_ended(cli, tmp_path, name):
    first, second = oracle.steps(0, 10), oracle.steps(100, 110)
    for rows in (first, second):
        rows[IDS] = torch.arange(10) // 5
        rows["episode"] = rows["next", "episode"] = (torch.arange(10) // 5).float()
    first["index"] = torch.arange(10).roll(3)
    second["next", "done"][-1] = second["next", "terminated"][-1] = True
    sources = checkpoint(tmp_path / "a", first), memmap(tmp_path / "b", second)
    convert(cli, *sources, tmp_path / "c", "--to", name)
    expected = torch.cat([cut(first).exclude("index"), second])
    expected[IDS], expected["index"] = torch.arange(20) // 5, torch.arange(20)
    expected["episode"] = expected["next", "episode"] = expected[IDS].float()
    assert_same(read(tmp_path / "c", name), expected)


@pytest.mark.parametrize("has_ids", [False, True])
def test_no_slice_joins_two_sources(cli, tmp_path, has_ids):
    for number in range(3):
        rows = oracle.steps(100 * number, 100 * number + 6)
        memmap(tmp_path / str(number), rows.set(IDS, torch.zeros(6).long()) if has_ids else rows)
    convert(cli, *(tmp_path / name for name in "012c"))
    with SafeMemmapStorage(18) as storage:
        rb = TensorDictReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=4))
        storage.loads(tmp_path / "c" / "storage")
        assert (rb.sample(400)["step"].reshape(-1, 4).diff() == 1).all()


def test_the_same_environments_follow_in_time(cli, tmp_path):
    first, second = grid(2, 5), grid(2, 4, first=50)
    sources = checkpoint(tmp_path / "a", first, ndim=2), memmap(tmp_path / "b", second)
    convert(cli, *sources, tmp_path / "c")
    assert_same(loaded(tmp_path / "c", ndim=2), torch.cat([cut(first), cut(second)], 1))


@pytest.mark.parametrize("name", FORMATS)
def test_other_environments_follow_one_another(cli, tmp_path, name):
    first, second = grid(3, 9), oracle.steps(50, 54)
    first["episode"], second["episode"] = torch.zeros(3, 9).long(), torch.tensor([0, 0, 0, -1])
    convert(cli, checkpoint(tmp_path / "a", first, ndim=2), tmp_path / "b", "--to", name)
    convert(cli, tmp_path / "b", memmap(tmp_path / "c", second), tmp_path / "d")
    expected = torch.cat([cut(first).reshape(-1), cut(second)])
    expected["episode"] = torch.tensor([0] * 9 + [1] * 9 + [2] * 9 + [3, 3, 3, -1])
    assert_same(loaded(tmp_path / "d"), expected)


def test_an_episode_ends_where_rows_were_lost(cli, tmp_path, monkeypatch):
    rows = oracle.steps(0, 12)
    monkeypatch.setattr(Finished, "before_gaps", torch.tensor([8]).numpy())
    convert(cli, checkpoint(tmp_path / "a", rows), tmp_path / "b")
    assert_same(loaded(tmp_path / "b"), torch.cat([cut(rows[:9]), rows[9:]]))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (None, "missing"),
        (torch.zeros(4), "float32 of shape ()"),
        (torch.zeros(4, 2).long(), "(2,)"),
    ],
)
def test_sources_that_differ(cli, tmp_path, value, words):
    rows = oracle.steps(0, 4)
    other = rows.exclude("step") if value is None else rows.clone().set("step", value)
    first, second = memmap(tmp_path / "a", rows), memmap(tmp_path / "b", other)
    assert_fails(cli, second, '"step"', first, second, "int64", words, status=2, others=[first])


def with_ids(path, ids, key="episode", first=0):
    rows = TensorDict(step=first + torch.arange(len(ids)), batch_size=[len(ids)])
    return memmap(path, rows.set("one", torch.ones(len(ids))).set(key, ids))


def assert_no_slice_jumps(path, **keys):
    rb = rbstorage.open(path, sampler=SliceSampler(slice_len=2, **keys))
    assert (rb.sample(400)["step"].reshape(-1, 2).diff() == 1).all()


@pytest.mark.parametrize("key", dict.fromkeys([("episode_index",), *USUAL_ID_KEYS]))
def test_the_usual_id_keys(cli, tmp_path, key):
    ids = torch.zeros(3).long()
    sources = [with_ids(tmp_path / str(n), ids, key, 100 * n) for n in range(3)]
    convert(cli, *sources, tmp_path / "c")
    assert loaded(tmp_path / "c")[key].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert_no_slice_jumps(tmp_path / "c", traj_key=key)


@pytest.mark.parametrize("typed", ["demo.number", "demo/number", '("demo", "number")', "demo"])
def test_an_id_key_that_the_user_names(cli, tmp_path, typed):
    path = with_ids(tmp_path / "a", torch.tensor([4, 4, 5]), ("demo", "number"))
    convert(cli, path, path, tmp_path / "b", "--id-key", typed)
    assert loaded(tmp_path / "b")["demo", "number"].tolist() == [4, 4, 5, 6, 6, 7]


@pytest.mark.parametrize(
    ("typed", "words"),
    [("typo", "next.done"), ("next", "Name one"), ("task", "text"), ("next.reward", "whole")],
)
def test_an_id_key_that_does_not_suit(cli, tmp_path, typed, words):
    path = memmap(tmp_path / "a", oracle.steps(0, 2).set("task", texts("ab")))
    cli("convert", path, path, tmp_path / "b", "--id-key", typed).assert_refused(words)


@pytest.mark.parametrize("dtype", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_ids_at_the_end_of_their_dtype_are_counted_anew(cli, tmp_path, dtype):
    most = np.iinfo(dtype).max
    ids = torch.from_numpy(np.array([most, 3, 3, most - 1], dtype))
    convert(cli, path := with_ids(tmp_path / "a", ids), path, tmp_path / "b")
    assert_same(loaded(tmp_path / "b")["episode"], torch.tensor([2, 0, 0, 1, 5, 3, 3, 4]).to(ids))


def test_more_episodes_than_the_dtype_has_ids(cli, tmp_path):
    path = with_ids(tmp_path / "a", torch.arange(200).byte())
    assert_fails(cli, path, '"episode"', "400", "uint8 has 256", others=[path])


@pytest.mark.parametrize(
    ("ids", "merged"),
    [([0, 0, -1], [0, 0, -1, 1, 1, -1]), ([-1, 0, -1], [-1, 0, -1, -2, 1, -2])],
)
def test_negative_ids_move_only_if_they_could_join_sources(cli, tmp_path, ids, merged):
    convert(cli, path := with_ids(tmp_path / "a", torch.tensor(ids)), path, tmp_path / "b")
    assert loaded(tmp_path / "b")["episode"].tolist() == merged


@pytest.mark.parametrize("keys", [{}, {"end_key": ("next", "done")}])
def test_no_slice_crosses_lost_rows(cli, tmp_path, monkeypatch, keys):
    rows = torch.cat([oracle.steps(0, 4), oracle.steps(10, 14), oracle.steps(20, 24)])
    rows[IDS] = torch.tensor([0] * 2 + [1] * 10)
    monkeypatch.setattr(Finished, "before_gaps", np.array([3, 7]))
    convert(cli, checkpoint(tmp_path / "a", rows), tmp_path / "b")
    monkeypatch.undo()
    assert loaded(tmp_path / "b")[IDS].tolist() == [0, 0, 1, 1] + [2] * 4 + [3] * 4
    assert_no_slice_jumps(tmp_path / "b", **keys)


def test_no_row_becomes_terminal(cli, tmp_path):
    flags = torch.zeros(3, 1, dtype=torch.bool)
    rows = TensorDict(done=flags, terminated=flags, episode=torch.ones(3).long(), batch_size=[3])
    convert(cli, path := memmap(tmp_path / "a", rows), path, tmp_path / "b")
    merged = loaded(tmp_path / "b")
    assert not merged["done"].any() and not merged["terminated"].any()
    assert merged["episode"].tolist() == [1, 1, 1, 2, 2, 2]


def test_rows_with_nothing_to_mark(cli, tmp_path):
    path = memmap(tmp_path / "a", oracle.steps(0, 2).select("step"))
    assert "nothing marks" in convert(cli, path, path, tmp_path / "b", "--to", "memmap").err
    convert(cli, path, path, tmp_path / "c")
    assert rbstorage.Episodes(tmp_path / "c", end_key=[]).lengths.tolist() == [2, 2]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("n_envs", [None, 2])
@pytest.mark.parametrize("flags", [["done"], ["terminated", "truncated"], ["dones", "timeouts"]])
def test_numpy_rows_keep_every_cut(cli, tmp_path, name, n_envs, flags):
    lead, width = (5, n_envs) if n_envs else (5,), n_envs or 1
    for ends_at in (1, 4):
        with rbstorage.ArrayBuffer(99, n_envs, scratch_dir=tmp_path / "run") as buffer:
            rbstorage.resume(buffer)
            rows = {flag: np.zeros(lead, bool) for flag in flags}
            rows[flags[0]][ends_at] = True
            buffer.extend(rows)
    for count in (1, 2):
        target, back = tmp_path / f"{count}", tmp_path / f"{count}-back"
        convert(cli, *[tmp_path / "run"] * count, target, "--to", name)
        convert(cli, target, back)
        with rbstorage.Episodes(back) as episodes:
            assert episodes.lengths.tolist() == np.repeat([2, 3, 5] * count, width).tolist()
            ends = [bool(each[flags[0]][-1]) for each in episodes]
            assert ends == np.repeat([True, False, True] * count, width).tolist()
            # A terminal step must not become a time limit.
            for each in episodes:
                assert sum(each[key][-1].item() for key in set(each.keys()) - {"index"}) <= 1


def unset(*keys):
    rows = TensorDict(step=torch.arange(4), demo=torch.zeros(4).long(), batch_size=[4])
    return rows.update({key: torch.zeros(4, 1, dtype=torch.bool) for key in keys})


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ([], {"traj_key": "demo"}),
        ([("next", "done")], {"traj_key": "demo"}),
        (["done"], {"end_key": "done", "truncated_key": None}),
        (["done", "truncated"], {"end_key": "done", "truncated_key": None}),
    ],
)
def test_no_slice_joins_two_sources_by_the_samplers_own_keys(cli, tmp_path, flags, keys, has_ids):
    rows = unset(*flags).update({"episode_id": torch.zeros(4).long()} if has_ids else {})
    convert(cli, path := memmap(tmp_path / "a", rows), path, tmp_path / "b")
    assert_no_slice_jumps(tmp_path / "b", **keys)


def test_a_sampler_does_not_make_a_cut_terminal(cli, tmp_path):
    convert(cli, path := memmap(tmp_path / "a", unset("terminal")), path, tmp_path / "b")
    with pytest.raises(rbstorage.SchemaError, match=r'only at "terminal".*Episodes\.save'):
        rbstorage.open(tmp_path / "b", sampler=SliceSampler(slice_len=2, end_key="terminal"))
    rbstorage.Episodes(tmp_path / "b").save(tmp_path / "c")
    assert_no_slice_jumps(tmp_path / "c", traj_key="episode_id")


def test_a_fragmented_sampler_leaves_the_ids_of_a_merge(cli, tmp_path):
    if "fragmented" not in inspect.signature(SliceSampler.__init__).parameters:
        pytest.skip("This torchrl has no fragmented sampler.")
    rows = unset().set("episode", torch.zeros(4).long()).set("step_count", torch.arange(4))
    convert(cli, path := memmap(tmp_path / "a", rows), path, tmp_path / "b")
    sampler = SliceSampler(slice_len=2, traj_key="episode", fragmented=True)
    ids = rbstorage.open(tmp_path / "b", sampler=sampler).storage[:]["episode"]
    assert ids.tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize(
    ("end", "time_limit", "other"),
    [
        ("dones", ("extras", "time_outs"), "sensor_timeout"),
        ("done", "truncated", ("agents", "done")),
        ("terminated", "truncated", ("subtask", "done")),
    ],
)
def test_an_export_sets_the_flag_that_is_read(cli, tmp_path, end, time_limit, other, is_terminal):
    rows = unset(end, time_limit, other)
    rows[end][-1] = is_terminal
    convert(cli, path := memmap(tmp_path / "a", rows), path, tmp_path / "b", "--to", "memmap")
    rows[time_limit][-1] = not is_terminal
    assert_same(read(tmp_path / "b", "memmap"), torch.cat([rows.clone(), rows.clone()]))
    convert(cli, tmp_path / "b", tmp_path / "c")
    assert rbstorage.Episodes(tmp_path / "c").lengths.tolist() == [4, 4]


def test_a_restart_after_the_last_step_is_kept(cli, tmp_path):
    rows = {"done": np.zeros(3, bool)}
    with rbstorage.ArrayBuffer(9, scratch_dir=tmp_path / "run") as buffer:
        buffer.extend(rows)
    with rbstorage.ArrayBuffer(9, scratch_dir=tmp_path / "run") as buffer:
        rbstorage.resume(buffer)
    convert(cli, tmp_path / "run", tmp_path / "copy")
    with rbstorage.ArrayBuffer(9) as buffer:
        rbstorage.resume(buffer, tmp_path / "copy", truncate=False)
        buffer.extend(rows)
        assert {*buffer.sample(50, length=3)["index"][:, 0].tolist()} == {0, 3}


@pytest.mark.parametrize("make", [checkpoint, stock])
def test_a_turned_ring_is_renumbered(cli, tmp_path, make):
    rows = oracle.steps(0, 7).set("index", torch.arange(7) % 5)
    convert(cli, make(tmp_path / "a", rows[:4], rows[4:], max_size=5), tmp_path / "b")
    assert_same(loaded(tmp_path / "b"), rows[2:].set("index", torch.arange(5)))


def test_named_environments_are_flattened(cli, tmp_path):
    for name, envs in (("a", 2), ("b", 3)):
        checkpoint(tmp_path / name, grid(envs, 4).refine_names("env", "time"), ndim=2)
    convert(cli, *(tmp_path / name for name in "abc"))
    assert loaded(tmp_path / "c")["step"].tolist() == [*range(8), *range(12)]
