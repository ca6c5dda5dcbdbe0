"""Several writers on one shard."""

import pickle
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torchrl.data
from tensordict import TensorDict
from torchrl.data import PrioritizedSliceSampler, SliceSampler

from rbstorage import SchemaError
from tests.distributed.fake_ray import actor_of, held
from tests.oracle import assert_same, skip_on_torchrl_0_13

IDS, DONE, TRUNCATED = ("collector", "traj_ids"), ("next", "done"), ("next", "truncated")
TERMINATED = ("next", "terminated")
SLICES = partial(SliceSampler, slice_len=2, truncated_key=None)
FRAGMENTED = partial(SLICES, fragmented=True)
new_in_0_14 = skip_on_torchrl_0_13("lacks this sampler")


def streaming(**keys):
    return torchrl.data.StreamingSliceSampler(slice_len=2, truncated_key=None, **keys)


def rollout(worker, start, stop, dtype=torch.int64, length=10):
    """Every worker counts its ids from 0. "step" goes up by one only within one episode."""
    time = torch.arange(start, stop)
    ids, ends = time // length, (time % length == length - 1)[:, None]
    rows = TensorDict(step=10_000 * worker + time + ids, batch_size=[len(time)])
    rows["step_count"], rows[IDS], rows["game"] = time % length, ids.to(dtype), ids.to(dtype)
    for key in (DONE, TERMINATED, "done"):
        rows[key] = ends.clone()
    return rows.set("over", ends.to(torch.uint8)).set(TRUNCATED, torch.zeros_like(ends))


def pairs_of(rb):
    """Return the first steps of the sampled slices, having checked that each slice is whole."""
    torch.manual_seed(0)
    slices = rb.sample(4000)["step"].view(-1, 2)
    assert (slices.diff() == 1).all(), slices[slices.diff()[:, 0] != 1].unique(dim=0)
    return set(slices[:, 0].tolist())


def pairs_in(*writes):
    steps = [rows["step"].reshape(-1, rows.shape[-1]) for rows in writes]
    return {step for each in steps for step in each[:, :-1][each.diff() == 1].tolist()}


def stored(rb):
    return actor_of(rb, 0)[torch.arange(len(rb))].exclude("index")


# The sampler, the type of the ids, and the keys that may be stored differently.
CASES = {
    "ids": (SLICES, torch.int64, [IDS]),
    "own ids": (partial(SLICES, traj_key="game"), torch.uint8, ["game"]),
    "uint32 ids": (SLICES, torch.uint32, [IDS]),
    "float ids": (SLICES, torch.float32, [IDS]),
    "done": (partial(SLICES, end_key=DONE), torch.int64, [DONE, TRUNCATED]),
    "own flag": (partial(SLICES, end_key="over"), torch.int64, ["over"]),
    "top-level done": (partial(SLICES, end_key="done"), torch.int64, ["done"]),
    "prioritized": (
        partial(PrioritizedSliceSampler, 99, 1, 1, slice_len=2, end_key=DONE, cache_values=True),
        torch.int64,
        [DONE, TRUNCATED],
    ),
    "either flag": (
        partial(SLICES, end_keys=[TERMINATED, TRUNCATED]),
        torch.int64,
        [DONE, TRUNCATED],
    ),
    "streaming ids": (streaming, torch.int32, [IDS]),
    "streaming flags": (partial(streaming, end_key=DONE), torch.int64, [DONE, TRUNCATED]),
    "fragmented": (FRAGMENTED, torch.int64, [IDS]),
    "fragmented int8": (partial(FRAGMENTED, traj_key="game"), torch.int8, ["game"]),
}
OLDER = list(CASES)[:8]
ALL = [*OLDER, *(pytest.param(name, marks=new_in_0_14) for name in CASES if name not in OLDER)]


@pytest.mark.parametrize("name", ALL)
def test_no_slice_joins_two_workers_through_a_lap_and_a_restart(sharded, restart, name):
    sampler, dtype, marked = CASES[name]
    rb, choices = sharded(1, 50, sampler=sampler), random.Random(0)
    workers = [pickle.loads(pickle.dumps(rb.shards[0])), rb.client(), rb]
    writes, times = [], [0, 0, 0]
    for turn in range(20):
        worker, count = choices.randrange(3), choices.choice([1, 3, 3, 5])
        writes.append(rows := rollout(worker, times[worker], times[worker] + count, dtype))
        times[worker] += count
        workers[worker].add(rows[0].clone()) if count == 1 else workers[worker].extend(rows.clone())
        if turn in (5, 12):
            pairs_of(rb)
        if turn == 13:
            restart(rb, 0)
    written = torch.cat(writes)
    assert pairs_of(rb) >= pairs_in(*writes) & set(written[-50:]["step"].tolist())
    expected = written[-50:][(torch.arange(50) - len(written)) % 50]
    assert_same(stored(rb).exclude(*marked), expected.exclude(*marked))


@pytest.mark.parametrize("name", ["ids", "own ids", "done", "prioritized"])
def test_nor_with_an_axis_of_environments(sharded, name):
    def batch(worker, start, stop):
        each = [rollout(2 * worker + env, start, stop, dtype, 4 + 3 * env) for env in range(2)]
        return torch.stack(each)

    sampler, dtype, _ = CASES[name]
    rb, writes = sharded(1, 40, sampler=sampler, ndim=2), []
    workers = rb.clients(2)
    for start in range(0, 15, 5):
        for number, worker in enumerate(workers):
            writes.append(rows := batch(number, start, start + 5))
            worker.extend(rows[:, :4].clone())
            worker.add(rows[:, 4].clone())
    assert pairs_of(rb) == pairs_in(*writes[-4:])


@pytest.mark.parametrize("name", ["ids", "done", ALL[-1]])
def test_one_workers_rows_stay_as_written_wherever_its_actor_restarts(
    sharded, cluster, restart, name
):
    sampler, dtype, _ = CASES[name]
    worker, rows = (rb := sharded(1, 50, sampler=sampler)).client(), rollout(0, 0, 25, dtype)
    worker.extend(rows[:7].clone())
    worker.extend(rows[:0].clone())
    worker.extend(rows[7:14].clone())
    restart(rb, 0, lambda: setattr(cluster, "resources", {"b": {"CPU": 1}}))
    worker.extend(rows[14:].clone())
    assert_same(stored(rb), rows)


def test_where_nothing_reads_trajectories_all_rows_stay_as_written(sharded):
    rb, writes = sharded(1, 50), [rollout(worker, 0, 5) for worker in range(3)]
    for rows in writes:
        rb.client().extend(rows.clone())
    assert_same(stored(rb), torch.cat(writes))


@new_in_0_14
def test_fragmented_episodes_stay_whole_when_workers_take_turns_at_every_step(sharded):
    rb, rows = sharded(2, 100, sampler=FRAGMENTED), [rollout(n, 0, 15) for n in range(2)]
    workers = rb.shards[0].clients(2)
    rb.shards[1].add(rollout(2, 0, 1)[0])
    for time in range(15):
        for worker, each in zip(workers, rows, strict=True):
            worker.add(each[time].clone())
    assert pairs_of(rb) == pairs_in(*rows)


@new_in_0_14
def test_ids_that_have_run_out_are_refused_until_the_ring_frees_some(sharded):
    rb = sharded(1, 600, sampler=FRAGMENTED)
    first, second = rb.clients(2)
    first.extend(rollout(0, 0, 400, torch.uint8, 2))
    with pytest.raises(ValueError, match=r"uint8, which tells 256 episodes apart"):
        second.extend(rollout(1, 0, 114, torch.uint8, 2))
    assert len(rb) == 400
    second.extend(rollout(1, 0, 590, torch.uint8, 3))
    assert {step // 10_000 for step in pairs_of(rb)} == {0, 1}


@pytest.mark.parametrize("key", [TERMINATED, "absent"], ids=str)
def test_a_seam_that_no_flag_can_mark_is_refused(sharded, key):
    rb = sharded(1, 50, sampler=partial(SLICES, end_key=key))
    first, second = rb.clients(2)
    first.extend(rollout(0, 0, 5))
    with pytest.raises(ValueError, match="Nothing was written"):
        second.extend(rollout(1, 0, 5))
    first.extend(rollout(0, 5, 10))
    assert_same(stored(rb), rollout(0, 0, 10))
    if key == TERMINATED:  # After the end of an episode there is nothing to mark.
        second.extend(rollout(1, 0, 5))
        assert pairs_of(rb) == pairs_in(rollout(0, 0, 10), rollout(1, 0, 5))


@pytest.mark.parametrize("name", ["ids", "done"])
def test_a_refused_write_marks_nothing_and_no_slice_crosses_its_rows(sharded, name):
    rb = sharded(1, 50, sampler=CASES[name][0])
    rb.extend(rollout(0, 0, 3))
    for writer in (rb.client(), rb):
        with pytest.raises(SchemaError):
            writer.extend(rollout(0, 3, 6).set("step", torch.zeros(3, 2)))
    assert_same(stored(rb), rollout(0, 0, 3))
    rb.extend(rollout(0, 6, 9))
    assert pairs_of(rb) == {0, 1, 6, 7}


@pytest.mark.parametrize("name", ["ids", "done"])
def test_each_of_the_trainers_threads_is_a_writer(sharded, name):
    rb = sharded(2, 200, sampler=CASES[name][0])
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for start in range(0, 40, 4):
            for number, thread in enumerate((first, second)):
                thread.submit(rb.extend, rollout(number, start, start + 4)).result()
    assert {step // 10_000 for step in pairs_of(rb)} == {0, 1}


@pytest.mark.parametrize("batch", [5, 15])
def test_an_id_that_comes_again_without_end_flags_is_another_episode(sharded, batch):
    rb, rows = sharded(2, 100, sampler=SLICES), rollout(0, 0, 15, length=5).exclude("next")
    rows[IDS] %= 2
    for part in rows.split(batch):
        rb.extend(part)
    assert list(map(len, held(rb))) == [10, 5] and pairs_of(rb) == pairs_in(rows)


def test_the_trainer_marks_an_episode_that_only_its_id_ends(sharded):
    rb = sharded(2, 100, sampler=CASES["done"][0])
    rows = rollout(0, 0, 15, length=5).set(DONE, torch.zeros(15, 1, dtype=torch.bool))
    rb.extend(rows)
    assert pairs_of(rb) == pairs_in(rows) and not rows[DONE].any()


@pytest.mark.parametrize("loss", ["resume", "node"])
@pytest.mark.parametrize("name", ["uint32 ids", "own flag", ALL[-3], ALL[-1]])
def test_no_slice_crosses_a_resume_or_lost_rows(sharded, restart, tmp_path, name, loss):
    sampler, dtype, _ = CASES[name]
    (rb := sharded(1, 50, sampler=sampler)).extend(rollout(0, 0, 3, dtype))
    rb.save(tmp_path / "saved")
    rb.extend(rollout(0, 3, 5, dtype))
    if loss == "node":
        restart(rb, 0, partial(shutil.rmtree, tmp_path / "run" / "shard-0"))
    else:
        (rb := sharded(1, 50, "other", sampler=sampler)).resume(tmp_path / "saved")
    rb.extend(rollout(1, 3, 6, dtype))
    assert pairs_of(rb) == {0, 1, 10_003, 10_004}


@pytest.mark.parametrize("name", ["ids", "done", ALL[-1]])
def test_with_truncate_false_the_first_write_continues_the_episode(sharded, name):
    sampler, dtype, _ = CASES[name]
    with sharded(1, 50, sampler=sampler) as rb:
        rb.extend(rollout(0, 0, 3, dtype))
    (rb := sharded(1, 50, sampler=sampler)).resume(truncate=False)
    rb.extend(rollout(0, 3, 6, dtype))
    rb.client().extend(rollout(1, 6, 8, dtype))
    assert pairs_of(rb) == {0, 1, 2, 3, 4, 10_006}
