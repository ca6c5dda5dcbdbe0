"""Starting, losing and restarting the actors."""

import pickle
import shutil
import threading
import time
from functools import partial

import pytest
import torch
from ray import exceptions
from tensordict import TensorDict
from torchrl.data import PrioritizedSampler, SliceSampler

from rbstorage import SchemaError, StorageFullError, StorageWarning
from rbstorage.distributed import batches
from rbstorage.distributed.placement import Node, spread
from rbstorage.distributed.streams import log
from rbstorage.distributed.streams.stream import Token
from tests.distributed.fake_ray import actor_of, handle_of, held, pass_time
from tests.oracle import steps

PRIORITIZED = partial(PrioritizedSampler, 100, 1, 1)


def write_with_token(rb, token, rows):
    arguments = (Token(token.ljust(16), 1), "extend", batches.pack(rows), {}, ())
    return rb.shards[0].submit("write_once", *arguments).result().tolist()


@pytest.mark.parametrize("restarts", [0, 1, 2])
def test_a_write_that_is_sent_again_lands_once(sharded, restart, restarts):
    rb, writes = sharded(), {b"a": steps(0, 90), b"b": steps(90, 105)}
    first = [write_with_token(rb, *write) for write in writes.items()]
    for _ in range(restarts):
        assert restart(rb, 0) == []
    assert [write_with_token(rb, *write) for write in writes.items()] == first
    assert rb.write_count == 105


def test_a_write_is_known_however_many_others_have_come_since(sharded, restart):
    rb, row = sharded(1, 2000), TensorDict(step=torch.zeros(1, dtype=torch.int64), batch_size=[1])
    write_with_token(rb, b"slow", row + 7)
    for number in range(1100):
        write_with_token(rb, b"%d" % number, row)
    restart(rb, 0)
    assert write_with_token(rb, b"slow", row + 7) == [0]
    assert write_with_token(rb, b"1099", row) == [1100] and len(rb) == 1101


def test_writers_whose_rows_are_gone_are_forgotten(sharded, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_FIRST_SLOTS", 4)
    rb, sizes = sharded(1, 6), []
    for start in range(0, 40, 2):
        rb.client().extend(steps(start, start + 2, (4, 4)))
        sizes.append((tmp_path / "run" / "shard-0" / "rbwrites").stat().st_size)
    assert len(set(sizes)) == 1


def test_a_workers_write_that_timed_out_lands_once_when_it_is_made_again(sharded):
    shard = (rb := sharded()).client()
    handle_of(rb, 0).late.add("write_once")
    with pytest.raises(TimeoutError):
        shard.extend(steps(0, 5))
    assert shard.extend(steps(0, 5)).tolist() == held(rb)[0] == [*range(5)]


def test_a_write_that_was_logged_but_did_not_land_is_made_again(sharded, restart):
    write_with_token(rb := sharded(), b"a", steps(0, 10))
    with pytest.raises(SchemaError):
        write_with_token(rb, b"b", steps(10, 20, (20, 20)))
    restart(rb, 0)
    write_with_token(rb, b"c", steps(50, 55))
    restart(rb, 0)
    write_with_token(rb, b"b", steps(10, 20))
    assert held(rb)[0] == [*range(10), *range(50, 55), *range(10, 20)]


@pytest.mark.parametrize("existsok", [False, True])
def test_a_restart_never_adopts_an_earlier_runs_rows(sharded, restart, existsok):
    with sharded() as earlier:
        earlier.shards[0].extend(steps(0, 10))
    rb = sharded(existsok=existsok)
    assert restart(rb, 0) == [] and len(rb) == 0
    with pytest.warns(StorageWarning, match=r"Shards \[1\] start empty"):
        assert rb.resume() == 10
    assert restart(rb, 0) == [] and len(rb) == 10


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_shard_whose_node_is_gone_says_where_it_came_back_from(
    sharded, cluster, restart, tmp_path, is_saved
):
    def replace_the_node():
        shutil.rmtree(tmp_path / "run" / "shard-0")
        cluster.resources = {"b": {"CPU": 1}}

    rb = sharded(sampler=PRIORITIZED)
    index = rb.shards[0].extend(steps(0, 10))
    rb.update_priority(index, 1 + 1e9 * (index == 3))
    if is_saved:
        rb.save(tmp_path / "saved")
    late = rb.shards[0].extend(steps(10, 20))
    (message,) = restart(rb, 0, replace_the_node)
    assert "on b (b) is back " + ("with 10 rows from its check" if is_saved else "empty") in message
    rb.update_priority(late, 1e30)
    if is_saved:
        assert rb.sample(9)["step"].tolist() == [3] * 9
        rb.shards[0].extend(steps(20, 25))
        assert not actor_of(rb, 0)[:]["next", "truncated"].any(), "nothing reads trajectories"


@pytest.mark.parametrize("keys", [{}, {"traj_key": "game"}, {"end_key": "over"}], ids=str)
def test_no_slice_crosses_the_rows_that_a_shard_has_lost(sharded, restart, tmp_path, keys):
    rb, rows = sharded(1, 100, sampler=partial(SliceSampler, slice_len=2, **keys)), steps(0, 30)
    if "end_key" in keys:
        rows["over"] = rows["step"][:, None] < 0
    else:
        rows[keys.get("traj_key", "episode")] = torch.full((30,), 7)
    rb.extend(rows[:10])
    rb.save(tmp_path / "saved")
    rb.extend(rows[10:20])
    restart(rb, 0, partial(shutil.rmtree, tmp_path / "run" / "shard-0"))
    rb.extend(rows[20:])
    assert (rb.sample(600)["step"].view(-1, 2).diff() == 1).all()


@pytest.mark.parametrize(
    "error",
    [
        exceptions.RuntimeEnvSetupError("No pip."),
        exceptions.ObjectStoreFullError(),
        exceptions.RaySystemError("It cannot be unpickled."),
        exceptions.RayTaskError("call", "traceback", exceptions.RayError("No pickle.")),
        exceptions.RayTaskError("call", "traceback", exceptions.RayActorError()),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_that_would_only_come_again_is_raised_at_once(sharded, warnings_of, error):
    (rb := sharded(timeout=5)).extend(steps(0, 10))
    handle_of(rb, 0).error, shard = error, rb.shards[0]
    for call in (partial(shard.extend, steps(10, 20)), rb.stats, partial(rb.sample, 4), shard.next):
        with pytest.raises((exceptions.RayError, RuntimeError)) as raised:
            call()
        assert error in (raised.value, raised.value.__cause__)
    handle_of(rb, 0).error = None
    assert warnings_of(rb) == [] and len(rb) == 10


@pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")
def test_a_timeout_keeps_the_last_error(sharded):
    (rb := sharded(1, 100, timeout=0.15)).extend(steps(0, 10))
    len(worker := pickle.loads(pickle.dumps(rb.shards[0])))
    handle_of(rb, 0).error = error = exceptions.OutOfMemoryError("The node ran low on memory.")
    for call in (partial(worker.extend, steps(10, 20)), partial(rb.sample, 4), rb.stats):
        with pytest.raises(TimeoutError, match="ran low on memory") as raised:
            call()
        assert raised.value.__cause__ is error


def test_torchrls_own_methods_of_a_shard_do_not_wait_for_ever(sharded):
    (shard := (rb := sharded()).shards[0]).extend(steps(0, 10))
    assert shard[3]["step"] == 3
    handle_of(rb, 0).is_stuck = True
    with pytest.raises(TimeoutError, match="Shard 0 has not answered"):
        shard[3]
    handle_of(rb, 0).is_stuck = False


@pytest.mark.parametrize("method", ["append_transform", "set_sampler"])
def test_a_shard_refuses_what_a_restart_would_lose(sharded, method):
    with pytest.raises(TypeError, match="when its actor restarts"):
        getattr(sharded().shards[0], method)(None)


@pytest.mark.parametrize(
    ("config", "nodes"),
    [
        ({"accelerator_type": "T4"}, "bb"),
        ({"object_store_memory": 10}, "cc"),
        ({"label_selector": {"disk": "ssd"}}, "cc"),
        ({"label_selector": {"disk": "!hdd"}}, "ac"),
        ({"label_selector": {"disk": "in(hdd, ssd)"}}, "bc"),
        ({"label_selector": {"disk": "!in(hdd,ssd)"}}, "aa"),
        ({"scheduling_strategy": "SPREAD", "max_restarts": 0, "name": None}, "ab"),
    ],
    ids=str,
)
def test_shards_start_and_restart_only_where_remote_config_allows(
    sharded, cluster, restart, config, nodes
):
    cluster.resources["b"] = {"CPU": 1, "accelerator_type:T4": 1}
    cluster.resources["c"] = {"CPU": 1, "object_store_memory": 20}
    cluster.labels = {"b": {"disk": "hdd"}, "c": {"disk": "ssd"}}
    environment = {"env_vars": {"ROLE": "shard"}}
    rb = sharded(remote_config=config | {"runtime_env": environment})
    restart(rb, 0)
    assert "".join(shard.node_id[0] for shard in rb.shards) == nodes
    assert cluster.runtime_envs == [environment] * (3 + 3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"accelerator_type": "T4"}, "for 0 shards"),
        ({"label_selector": {"disk": "ssd"}}, "for 0 shards"),
        ({"label_selector": {"disk": None}}, "a string for each key"),
        ({"max_concurrency": 4}, "cannot have max_concurrency=4"),
        ({"max_restarts": -1}, "cannot have max_restarts"),
        ({"lifetime": "detached"}, "cannot have lifetime"),
        ({"scheduling_strategy": Node("a" * 56, "a").strategy}, "cannot have scheduling_strategy"),
        ({"fallback_strategy": [{"label_selector": {}}]}, "cannot have fallback_strategy"),
    ],
)
def test_a_remote_config_that_cannot_be_honoured_is_refused(sharded, cluster, config, message):
    with pytest.raises(ValueError, match=message):
        sharded(remote_config=config)
    assert cluster.starts == 0


def test_an_actor_that_cannot_be_reached_is_waited_for_and_not_replaced(
    sharded, cluster, warnings_of
):
    (rb := sharded()).shards[0].extend(steps(0, 10))
    handle_of(rb, 0).error = exceptions.ActorUnavailableError("No route.", None)
    pass_time(rb)
    (message,) = warnings_of(rb)
    assert "cannot be reached" in message and len(rb) == 0
    handle_of(rb, 0).error = None
    pass_time(rb)
    assert (len(rb), cluster.starts) == (10, 2)


def test_a_buffer_that_is_collected_in_the_supervisors_thread_is_closed(sharded, monkeypatch):
    rb = sharded()
    monkeypatch.setattr(rb._supervisor._watcher, "is_this_thread", True)
    with rb._supervisor._lock:
        (finalizer := threading.Thread(target=rb._close, daemon=True)).start()
        finalizer.join(30)
        assert not finalizer.is_alive()
        (closing,) = (each for each in threading.enumerate() if each.name == "rbstorage-close")
    closing.join()
    assert handle_of(rb, 0).error


def test_each_shard_falls_back_on_its_own_last_checkpoint(sharded, restart, tmp_path):
    def fail(path):
        raise StorageFullError("No room.")

    rb = sharded()
    for start, name in ((0, "first"), (10, "second")):
        for shard in rb.shards:
            shard.extend(steps(start, start + 10))
        if name == "first":
            rb.save(tmp_path / name)
    actor_of(rb, 0).save_to = fail
    with pytest.raises(StorageFullError):
        rb.save(tmp_path / "second")
    for number in range(2):
        restart(rb, number, partial(shutil.rmtree, tmp_path / "run" / f"shard-{number}"))
    assert held(rb) == [list(range(10)), list(range(20))]


def test_an_actor_that_cannot_start_is_tried_less_and_less_often(
    sharded, cluster, restart, warnings_of, tmp_path, monkeypatch
):
    def block():
        (tmp_path / "run" / "shard-0").rename(tmp_path / "aside")
        (tmp_path / "run" / "shard-0").touch()

    (rb := sharded()).shards[0].extend(steps(0, 10))
    (message,) = restart(rb, 0, block)
    assert "cannot start" in message and "shard-0" in message
    pass_time(rb, 20)
    assert cluster.starts == 2 + 2

    (tmp_path / "run" / "shard-0").unlink()
    (tmp_path / "aside").rename(tmp_path / "run" / "shard-0")
    monkeypatch.setattr(time, "monotonic", partial(lambda clock: clock() + 3, time.monotonic))
    pass_time(rb)
    assert warnings_of(rb) == [] and len(rb) == 10


def test_a_restart_that_ray_does_not_schedule_is_reported(sharded, cluster, restart, warnings_of):
    rb, cluster.can_schedule = sharded(timeout=0.3), False
    messages = restart(rb, 0)
    time.sleep(0.3)
    pass_time(rb)
    (message,) = messages + warnings_of(rb)
    assert "has not started again in 0.3 s" in message
    with pytest.raises(TimeoutError, match="Shard 0"):
        rb.shards[0].extend(steps(0, 1))


def test_a_shard_waits_for_a_node_that_has_room(sharded, cluster, restart, warnings_of):
    cluster.resources = {name: {"CPU": 1, "ssd": 1} for name in "ab"}
    rb = sharded(remote_config={"resources": {"ssd": 1}})
    rb.shards[1].extend(steps(0, 10))
    (message,) = restart(rb, 1, lambda: cluster.resources.pop("b"))
    assert "No living node has the resources" in message
    cluster.resources["c"] = {"CPU": 1, "ssd": 1}
    pass_time(rb)
    assert warnings_of(rb) == [] and rb.shards[1].node_id == "c" * 56 and len(rb) == 10


def test_a_silent_shard_is_left_out_until_it_answers(sharded, warnings_of):
    rb = sharded(sampler=PRIORITIZED, timeout=0.3)
    index = torch.cat([rb.shards[n].extend(steps(70 * n, 70 * n + 70)) + 100 * n for n in (0, 1)])
    handle_of(rb, 0).is_stuck = True
    with pytest.warns(StorageWarning, match="Shard 0 .* has not answered in 0.3 s"):
        rb.update_priority(index, 2.0)
    assert len(rb) == 70 and (rb.sample(50)["step"] >= 70).all()
    handle_of(rb, 1).is_stuck = True
    with pytest.raises(TimeoutError, match="No shard"), pytest.warns(StorageWarning):
        rb.sample(5)
    handle_of(rb, 0).is_stuck = handle_of(rb, 1).is_stuck = False
    pass_time(rb)
    assert warnings_of(rb) == [] and len(rb) == 140


def test_a_start_that_cannot_succeed_names_the_cause(sharded, cluster, tmp_path):
    with pytest.raises(ValueError, match="resources for 1 shards, but shard_count is 2"):
        sharded(remote_config={"num_cpus": 1})
    with pytest.raises(ValueError, match="resources for 0 shards"):
        sharded(remote_config={"num_gpus": 0.5})
    assert cluster.starts == 0
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match=r"Shard 0 on a .* could not start: .*file"):
        sharded(folder="file")
    cluster.can_schedule = False
    with pytest.raises(TimeoutError, match="may hold the resources"):
        sharded()
    assert all(handle.error for handle in cluster.actors.values())


def test_no_call_starts_ray_again_or_works_after_close(sharded, cluster):
    rb = sharded(batch_size=4, prefetch=1)
    calls = [rb.sample, rb.stats, rb.__len__, partial(rb.extend, steps(0, 1)), rb.shards[0].__len__]
    calls += [partial(rb.update_priority, 0, 1.0), partial(rb.update_tensordict_priority, None)]
    calls.append(rb.client().__len__)
    cluster.is_running = False
    for call in calls:
        with pytest.raises(RuntimeError, match=r"Ray (was shut down|is not running)"):
            call()
    cluster.is_running = True
    rb.close()
    for call in calls:
        with pytest.raises(RuntimeError, match="is closed"):
            call()


def test_shards_go_where_their_stores_are_and_the_others_even_the_load():
    a, b = Node("1", "a"), Node("2", "b")
    assert spread(4, {a: 9, b: 9}, {}) == [a, b, a, b]
    assert spread(4, {a: 9, b: 1}, {}) == [a, b, a, a]
    assert spread(4, {a: 9, b: 9}, {0: [b], 3: [b], 1: [a, b]}) == [b, a, a, b]
    with pytest.raises(ValueError, match="store of shard 1 is on b"):
        spread(2, {a: 9, b: 1}, {0: [b], 1: [b]})
