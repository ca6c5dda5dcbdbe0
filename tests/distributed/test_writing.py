"""Writes and arguments of `ShardedReplayBuffer`."""

import pickle
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from tensordict import NonTensorStack, lazy_stack
from torchrl.data import PrioritizedSampler, SliceSampler

from rbstorage import SchemaError, StorageFullError, StorageWarning
from tests.distributed.fake_ray import actor_of, handle_of, held, pass_time
from tests.oracle import steps

PRIORITIZED = partial(PrioritizedSampler, 100, 1, 1)


def with_ends(rows, how):
    if how == "ids":
        return rows.exclude(("next", "done")).set(("collector", "traj_ids"), rows["step"] // 30)
    return rows.set(("next", "done"), rows["step"][:, None] % 30 == 29)


@pytest.mark.parametrize("how", ["flags", "ids"])
@pytest.mark.parametrize("batch", [1, 7, 30, 100, 360])
def test_episodes_stay_whole_and_the_shards_fill_evenly(sharded, batch, how):
    rb, rows = sharded(3, 360), with_ends(steps(0, 360, (4, 4)), how)
    if batch == 1:
        index = torch.stack([rb.add(row) for row in rows])
    else:
        index = torch.cat([rb.extend(part) for part in rows.split(batch)])
    stored = torch.tensor(held(rb))
    assert torch.equal(stored.flatten()[index], rows["step"])
    episodes = stored.view(12, 30)
    assert (episodes[:, 0] % 30 == 0).all() and (episodes.diff() == 1).all()


def test_rows_of_no_episodes_fill_the_whole_buffer_in_one_write(sharded):
    rb = sharded(4, 400)
    rb.extend(steps(0, 400, (4, 4)).exclude("next"))
    assert sorted(torch.tensor(held(rb)).flatten().tolist()) == list(range(400))


def test_an_endless_episode_is_warned_of_once_it_overwrites_itself(sharded):
    (rb := sharded()).extend(steps(0, 100, (4, 4)))
    with pytest.warns(StorageWarning, match="overwrites itself"):
        rb.extend(steps(100, 110, (4, 4)))


def test_environments_must_divide_among_the_shards(sharded):
    rb, rows = sharded(ndim=2), steps(0, 12).reshape(3, 4)
    with pytest.raises(SchemaError, match=r"3 environments.*2 shards"):
        rb.extend(rows)
    assert len(rb) == 0


@pytest.mark.parametrize("key", [("collector", "traj_ids"), "episode", "game"], ids=str)
@pytest.mark.parametrize("length", [1, 4])
def test_interleaved_episodes_each_keep_their_shard(sharded, key, length):
    options = {"sampler": partial(SliceSampler, slice_len=2, traj_key=key)} if key == "game" else {}
    rb, rows = sharded(3, 600, **options), steps(0, 200, (4, 4)).exclude("next")
    rows[key] = rows["step"] // 20
    for batch in rows.reshape(5, 40).split(length, 1):
        index = rb.extend(flat := batch.reshape(-1))
        assert [held(rb)[at // 200][at % 200] for at in index] == flat["step"].tolist()
    episodes = [{step // 20 for step in each} for each in held(rb)]
    assert sorted(map(len, episodes)) == [3, 3, 4]


def test_the_samplers_own_end_flags_end_episodes(sharded):
    rb = sharded(sampler=partial(SliceSampler, slice_len=2, end_key="over"))
    rows = steps(0, 60, (4, 4))
    rb.extend(rows.set("over", rows["step"] % 30 == 29))
    assert held(rb) == [list(range(30)), list(range(30, 60))]


def test_an_id_that_is_used_again_does_not_join_its_earlier_episode(sharded):
    rb, rows = sharded(), steps(0, 25, (4, 4))
    rows["episode"] = ((rows["step"] >= 5) & (rows["step"] < 20)).long()
    rows["next", "done"][[4, 19, 24]] = True
    rb.extend(rows)
    assert held(rb) == [list(range(5)), list(range(5, 25))]


@pytest.mark.parametrize("batch", [1, 10, 60])
def test_end_flags_within_one_id_do_not_split_it(sharded, batch):
    rb, rows = sharded(), steps(0, 60, (4, 4))
    rows["episode"], rows["next", "done"] = rows["step"] // 30, rows["step"][:, None] % 10 == 9
    for part in rows.split(batch):
        rb.extend(part)
    assert held(rb) == [list(range(30)), list(range(30, 60))]


def test_an_id_that_never_changes_is_warned_of(sharded):
    rb, rows = sharded(), with_ends(steps(0, 120, (4, 4)), "flags").set("episode", torch.zeros(120))
    rb.extend(rows[:90])
    with pytest.warns(StorageWarning, match="overwrites itself"):
        rb.extend(rows[90:])


def test_new_episodes_avoid_a_shard_that_is_away(sharded):
    rb = sharded()
    handle_of(rb, 0).is_stuck = True
    with pytest.warns(StorageWarning, match="has not answered"):
        len(rb)
    rb.extend(with_ends(steps(0, 60, (4, 4)), "flags"))
    assert held(rb) == [[], list(range(60))]


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("error", [StorageFullError, TimeoutError])
def test_a_write_that_failed_in_one_shard_repeats_nothing_when_made_again(sharded, error, ndim):
    def fail_once(*_):
        del actor_of(rb, 1).write_once
        raise StorageFullError("No room.")

    rb, rows = sharded(ndim=ndim), with_ends(steps(0, 60, (4, 4)), "flags")
    rows = rows if ndim == 1 else rows.reshape(2, 30)
    if error is TimeoutError:
        handle_of(rb, 1).late.add("write_once")
    else:
        actor_of(rb, 1).write_once = fail_once
    with pytest.raises(error):
        rb.extend(rows)
    expected = sharded(ndim=ndim, folder="other")
    for _ in range(2):  # Once it has succeeded, the same rows are a new write.
        assert torch.equal(rb.extend(rows.clone()), expected.extend(rows))
        assert held(rb) == held(expected)


@pytest.mark.parametrize("stack", [torch.stack, lazy_stack])
def test_a_failed_write_is_known_by_its_rows_however_they_are_built(sharded, stack):
    def build(keys):
        rows = with_ends(steps(0, 60, (4, 4)), "flags")
        for key in keys:
            rows[key] = NonTensorStack(*[f"{key} {row % 2}" for row in range(60)])
        return stack([row.clone() for row in rows])

    handle_of(rb := sharded(), 1).late.add("write_once")
    with pytest.raises(TimeoutError):
        rb.extend(build(["task", "hint"]))
    rb.extend(build(["hint", "task"]))
    assert held(rb) == [[*range(30)], [*range(30, 60)]]


def test_a_wrong_priority_or_a_warning_that_raises_comes_before_any_write(sharded, cluster):
    rb, rows = sharded(sampler=PRIORITIZED), with_ends(steps(0, 60, (4, 4)), "flags")
    with pytest.raises(ValueError, match="Nothing was changed"):
        rb.extend(rows.clone().set("td_error", 45.0 - rows["step"]))
    pass_time(rb), cluster.kill(handle_of(rb, 0)), pass_time(rb)
    with warnings.catch_warnings(), pytest.raises(StorageWarning, match="has died"):
        warnings.simplefilter("error", StorageWarning)
        rb.extend(rows)
    assert held(rb) == [[], []]


def test_other_rows_in_the_tensordict_of_a_failed_write_are_written(sharded):
    rb, rows = sharded(1, 100), steps(0, 5, (4, 4))
    handle_of(rb, 0).late.add("write_once")
    with pytest.raises(TimeoutError):
        rb.extend(rows)
    rb.extend(rows.update_(steps(5, 10, (4, 4))))
    assert held(rb) == [list(range(10))]


def test_a_write_that_failed_can_be_made_again(sharded):
    rb, rows = sharded(), with_ends(steps(0, 30), "flags")
    rb.extend(rows[:10])
    with pytest.raises(SchemaError):
        rb.extend(with_ends(steps(10, 30, (20, 20)), "flags"))
    rb.extend(rows[10:])
    assert held(rb) == [list(range(30)), []]


@pytest.mark.parametrize("sampler", [None, PRIORITIZED])
def test_single_time_steps_of_several_environments(sharded, sampler):
    rb, rows = sharded(ndim=2, sampler=sampler), steps(0, 12, (4, 4)).reshape(4, 3)
    rows["td_error"] = rows["step"] + 1.0
    assert rb.add(rows[:, 0]).tolist() == [[0, 0], [0, 1], [100, 0], [100, 1]]
    rb.extend(rows[:, 1:2])
    rb.extend(rows[:, 2:])
    assert held(rb) == rows["step"].view(2, 2, 3).tolist()


def test_a_shards_own_warnings_reach_the_trainer_once(sharded, warnings_of):
    rb = sharded(1, 500, disk_budget="300kB", ram_budget="9MB", compression="none")
    for start in range(0, 500, 100):
        rb.shards[0].extend(steps(start, start + 100).set("noise", torch.rand(100, 32, 32)))
    pass_time(rb)
    messages = warnings_of(rb)
    assert messages and all(each.startswith("Shard 0 on a (a): ") for each in messages)
    pass_time(rb)
    assert warnings_of(rb) == []


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"shard_count": 0}, ValueError, "shard_count"),
        ({"compresion": "zstd"}, TypeError, "ShardedReplayBuffer .* 'compresion'"),
        ({"disk_budget": "lots"}, ValueError, "disk_budget"),
        ({"sampler": partial(PrioritizedSampler, 99, 1, 1)}, ValueError, "max_capacity=100"),
        ({"sampler": "uniform"}, TypeError, "sampler"),
        ({"prefetch": 2}, ValueError, "batch_size"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": None}, ValueError, "timeout"),
    ],
)
def test_bad_arguments_are_named_before_any_actor_starts(sharded, tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        sharded(**options)
    assert not (tmp_path / "run").exists()


def test_bad_calls_are_named(sharded, tmp_path):
    rb = sharded(sampler=PRIORITIZED)
    index = rb.extend(steps(0, 5))
    for call, kind, message in (
        (lambda: rb.extend(torch.zeros(3)), ValueError, "tensordict"),
        (lambda: rb.sample(), ValueError, "batch_size"),
        (lambda: rb.update_priority(index, torch.ones(4)), ValueError, "5 indices, but 4"),
        (lambda: rb.update_priority(index, 1 / index), ValueError, "1 of 5 priorities .* inf"),
        (lambda: rb.update_priority(index, index - 1), ValueError, "1 of 5 .* negative .* -1"),
        (lambda: rb.update_priority(200, 1.0), IndexError, "shard 2"),
        (lambda: rb.save(tmp_path / "run"), ValueError, "scratch_dir"),
        (lambda: pickle.dumps(rb), TypeError, r"rb\.shards"),
    ):
        with pytest.raises(kind, match=message):
            call()


def test_the_package_loads_without_ray_and_the_class_says_what_it_needs():
    code = """
import sys
import rbstorage
rbstorage.distributed
assert not {"ray", "torch"} & sys.modules.keys()
sys.modules["ray"] = None
assert len(rbstorage.SafeMemmapStorage(1)) == 0
try:
    rbstorage.distributed.ShardedReplayBuffer
except ImportError as error:
    print(error)
"""
    assert "needs Ray" in subprocess.check_output([sys.executable, "-c", code], text=True)
