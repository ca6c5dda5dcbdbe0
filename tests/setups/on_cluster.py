"""`ShardedReplayBuffer` on two nodes, with every row checked. Runs in the sandbox, and only there.

Starting an actor takes seconds, so the scenarios share a few buffers, in the order below.
"""

import contextlib
import os
import signal
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray
import torch
from torchrl.collectors.distributed import RayCollector
from torchrl.data import PrioritizedSampler

import rbstorage
from rbstorage import StorageFullError, StorageWarning
from rbstorage.distributed import ShardedReplayBuffer, sampling
from tests.oracle import ON_TORCHRL_0_13
from tests.setups import cluster
from tests.setups.world import check_rows, env_makers, transitions

VOLUME, SHARED = Path(os.environ["VOLUME"]), Path(os.environ["TMPDIR"], "checkpoint")
SHARD_ROWS = 300
SAMPLER = partial(PrioritizedSampler, SHARD_ROWS, alpha=1.0, beta=0.5)


def make_buffer(shard_count=2, **options):
    return ShardedReplayBuffer(
        shard_count, shard_count * SHARD_ROWS, VOLUME / "replay", sampler=SAMPLER, **options
    )


def rows_of(shard):
    return shard[torch.arange(len(shard))]


def steps_in(shard):
    check_rows(rows := rows_of(shard))
    return sorted(rows["step"].tolist())


def address_of(shard):
    return next(
        node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == shard.node_id
    )


def in_actor(shard, function):
    return shard._rb.__ray_call__.remote(function)


@contextlib.contextmanager
def collecting_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", StorageWarning)
        yield (messages := [])
    messages += [str(each.message) for each in caught if each.category is StorageWarning]


def sample_until(rb, condition):
    deadline = time.monotonic() + 120
    while not condition(workers := set((batch := rb.sample(64))["worker"].tolist())):
        check_rows(batch)
        assert time.monotonic() < deadline, workers
        time.sleep(0.05)


def two_collectors_feed_two_nodes_for_three_laps(rb):
    assert [address_of(shard) for shard in rb.shards] == [cluster.HEAD, cluster.OTHER]
    options = {"frames_per_batch": 100, "remote_configs": {"num_cpus": 0}, "sync": True}
    options |= {"total_frames": 3 * SHARD_ROWS, "weight_sync_schemes": {}}
    targets = rb.shards if ON_TORCHRL_0_13 else (rb, rb)
    collectors = [
        RayCollector([make_env], replay_buffer=target, **options)
        for make_env, target in zip(env_makers(2), targets, strict=True)
    ]
    for _ in zip(*collectors, strict=True):
        check_rows(batch := rb.sample())
        assert torch.equal(batch["index"] // SHARD_ROWS + 1, batch["worker"])
    for collector in collectors:
        collector.shutdown()
    assert [steps_in(shard) for shard in rb.shards] == [list(range(600, 900))] * 2
    stats = rb.stats()
    assert (len(rb), rb.write_count, stats.rows, stats.max_rows) == (600, 1800, 600, 600)
    assert [path.name for path in (VOLUME / "replay").iterdir()] == ["shard-0"]


def priorities_reach_their_shard(rb):
    rb.update_priority(torch.arange(600), 1.0)
    batch = rb.sample(200)
    batch["td_error"] = 1 + 1e6 * (batch["index"] == batch["index"].max())
    rb.update_tensordict_priority(batch)
    drawn = rb.sample(100)
    is_chosen = drawn["index"] == batch["index"].max()
    assert is_chosen.sum() > 95 and (drawn["worker"][is_chosen] == 2).all()
    torch.testing.assert_close(
        drawn["priority_weight"][is_chosen][0].item(), 1e-3, rtol=1e-3, atol=0
    )
    rb.update_priority(torch.arange(600), 1e6)


def rows_to_write(worker, start, stop, like):
    rows = transitions(worker, torch.arange(start, stop))
    return like[: len(rows)].exclude("index").apply(torch.zeros_like).update(rows)


def a_killed_actor_loses_no_write_and_repeats_none(rb):
    """It dies just after a write has landed, before it has answered."""

    def die_after_the_third_write(actor):
        extend, writes = actor.extend, []

        def extend_then_die(data):
            writes.append(extend(data))
            return writes[-1] if len(writes) < 3 else os.kill(os.getpid(), signal.SIGKILL)

        actor.extend = extend_then_die

    shard, like, indices = rb.shards[1], rows_of(rb.shards[1]), []
    ray.get(in_actor(shard, die_after_the_third_write))

    def write():
        for start in range(900, 1000, 20):
            indices.extend(shard.extend(rows_to_write(2, start, start + 20, like)).tolist())

    with collecting_warnings() as messages:
        (writer := threading.Thread(target=write)).start()
        sample_until(rb, lambda workers: workers == {1})
        sample_until(rb, lambda workers: workers == {1, 2})
        writer.join()
    assert len(messages) == 1 and "Shard 1 on" in messages[0] and cluster.OTHER in messages[0]
    assert (steps_in(shard), indices) == (list(range(700, 1000)), list(range(100)))
    assert address_of(shard) == cluster.OTHER and shard.write_count == 1000


def a_stuck_actor_holds_no_call_up(rb):
    actor = psutil.Process(ray.get(in_actor(rb.shards[0], lambda actor: os.getpid())))
    with collecting_warnings() as messages, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "PATIENCE_SECONDS", 3)
        actor.suspend()
        assert set(rb.sample(64)["worker"].tolist()) == {2}
        patch.setattr(rb.shards[0], "_address", rb.shards[0]._address._replace(timeout=0.5))
        with pytest.raises(TimeoutError, match="Shard 0"):
            rb.stats()
        actor.resume()
        sample_until(rb, lambda workers: workers == {1, 2})
    assert len(messages) == 1 and "has not answered" in messages[0]


def a_new_run_finds_each_shard_on_its_node():
    rb = make_buffer(3, compression="none", ram_budget=0, min_free="62MB")
    assert [address_of(shard) for shard in rb.shards[:2]] == [cluster.HEAD, cluster.OTHER]
    with pytest.raises(RuntimeError, match=r"rbstorage\.resume"):
        rb.shards[1].extend(transitions(2, torch.arange(5)))
    with pytest.warns(StorageWarning, match=r"Shards \[2\] start empty"):
        assert rbstorage.resume(rb, SHARED) == 600
    assert [steps_in(shard)[-1] for shard in rb.shards[:2]] == [899, 999]
    return rb


def shards_on_one_disk_divide_it_and_a_full_one_names_its_node(rb):
    limits = [ray.get(in_actor(s, lambda a: a._store._space.budget.limits)) for s in rb.shards]
    assert [(each.runs, each.runs_on_disk) for each in limits] == [(2, 2), (1, 1), (2, 2)]
    rows = transitions(3, torch.arange(SHARD_ROWS)).set("large", torch.zeros(SHARD_ROWS, 10_000))
    with pytest.raises(StorageFullError, match=rf"Shard 2 of 3 on .*{cluster.HEAD}.*shard-2"):
        rb.shards[2].extend(rows)


def a_shard_whose_node_is_gone_comes_back_from_the_checkpoint(rb, node):
    like = rows_of(rb.shards[1])
    rb.shards[1].extend(rows_to_write(2, 1000, 1010, like))
    rbstorage.save(rb, SHARED)
    rb.shards[1].extend(rows_to_write(2, 1010, 1030, like))
    with collecting_warnings() as messages:
        node.kill()
        sample_until(rb, lambda workers: workers == {1})
        sample_until(rb, lambda workers: workers == {1, 2})
    assert len(messages) == 2 and "300 rows from its checkpoint" in messages[1], messages
    rows = rows_of(rb.shards[1])
    assert address_of(rb.shards[1]) == cluster.HEAD
    check_rows(rows)
    assert sorted(rows["step"].tolist()) == list(range(710, 1010))


def run(scenario, *arguments):
    started, result = time.monotonic(), scenario(*arguments)
    print(f"passed {scenario.__name__} in {time.monotonic() - started:.0f} s", flush=True)
    return result


if __name__ == "__main__":
    # So that a node's loss is noticed in seconds.
    checks = {"health_check_period_ms": 500, "health_check_failure_threshold": 3}
    checks |= {"health_check_timeout_ms": 3000, "health_check_initial_delay_ms": 0}
    other_node = cluster.start_other_node(cluster.start_head(_system_config=checks))
    with make_buffer(batch_size=128, prefetch=2) as first:
        run(two_collectors_feed_two_nodes_for_three_laps, first)
        run(priorities_reach_their_shard, first)
        first.save(SHARED)
        run(a_killed_actor_loses_no_write_and_repeats_none, first)
        run(a_stuck_actor_holds_no_call_up, first)
    assert len(rbstorage.open(VOLUME / "replay" / "shard-0")) == SHARD_ROWS
    with run(a_new_run_finds_each_shard_on_its_node) as second:
        run(shards_on_one_disk_divide_it_and_a_full_one_names_its_node, second)
        run(a_shard_whose_node_is_gone_comes_back_from_the_checkpoint, second, other_node)
    ray.shutdown()
    print("passed all")
