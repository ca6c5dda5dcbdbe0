"""Writes, restarts, checkpoints and arguments of `ShardedReplayBuffer`."""

import pickle
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from torchrl.data import PrioritizedSampler

import rbstorage
from rbstorage import SchemaError, StorageWarning
from rbstorage.cli.main import main
from rbstorage.distributed.placement import spread
from tests.oracle import steps

PRIORITIZED = partial(PrioritizedSampler, 100, 1, 1)


def held(rb):
    actors = rb._supervisor.actors
    return [actor[:]["step"].tolist() if len(actor) else [] for actor in actors]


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


@pytest.mark.parametrize("restarts", [0, 1, 2])
def test_a_write_that_is_sent_again_lands_once(sharded, write_with_token, restarts):
    rb = sharded()
    first = [
        write_with_token(rb, 0, b"a", steps(0, 90)),
        write_with_token(rb, 0, b"b", steps(90, 105)),
    ]
    for _ in range(restarts):
        assert rb._supervisor.restart(0).source == "directory"
    again = [
        write_with_token(rb, 0, b"a", steps(0, 90)),
        write_with_token(rb, 0, b"b", steps(90, 105)),
    ]
    assert all(map(torch.equal, first, again)) and rb.write_count == 105


def test_a_write_that_was_logged_but_did_not_land_is_made_again(sharded, write_with_token):
    rb = sharded()
    write_with_token(rb, 0, b"a", steps(0, 10))
    with pytest.raises(SchemaError):
        write_with_token(rb, 0, b"b", steps(10, 20, (20, 20)))
    rb._supervisor.restart(0)
    write_with_token(rb, 0, b"c", steps(50, 55))
    rb._supervisor.restart(0)
    write_with_token(rb, 0, b"b", steps(10, 20))
    assert held(rb)[0] == [*range(10), *range(50, 55), *range(10, 20)]


@pytest.mark.parametrize("existsok", [False, True])
def test_a_restart_never_adopts_an_earlier_runs_rows(sharded, existsok):
    with sharded() as earlier:
        earlier.shards[0].extend(steps(0, 10))
    rb = sharded(existsok=existsok)
    assert rb._supervisor.restart(0).rows == 0
    with pytest.warns(StorageWarning, match=r"Shards \[1\] start empty"):
        assert rb.resume() == 10
    assert rb._supervisor.restart(0).rows == 10


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_shard_without_its_directory_says_where_it_came_back_from(sharded, tmp_path, is_saved):
    rb = sharded(sampler=PRIORITIZED)
    index = rb.shards[0].extend(steps(0, 10))
    rb.update_priority(index, 1 + 1e9 * (index == 3))
    if is_saved:
        rb.save(tmp_path / "saved")
    late = rb.shards[0].extend(steps(10, 20))
    rb._supervisor.actors[0].storage.close()
    shutil.rmtree(tmp_path / "run" / "shard-0")
    report = rb._supervisor.restart(0, has_moved=True)
    assert (report.source, report.rows) == (("checkpoint", 10) if is_saved else ("nowhere", 0))
    rb.update_priority(late, 1e30)
    if is_saved:
        assert rb.sample(9)["step"].tolist() == [3] * 9
        assert rb._supervisor.actors[0][:]["next", "truncated"][:, 0].tolist() == [False] * 9 + [
            True
        ]


def test_a_checkpoint_resumes_elsewhere_and_the_commands_read_it(sharded, tmp_path, capsys):
    rb = sharded(sampler=PRIORITIZED)
    index = rb.extend(with_ends(steps(0, 150), "flags"))
    rb.update_priority(index, 1 + 1e9 * (torch.arange(150) == 77))
    rbstorage.save(rb, tmp_path / "saved")
    other = sharded(folder="other", sampler=PRIORITIZED)
    assert rbstorage.resume(other, tmp_path / "saved") == 150
    assert "shards [0, 1] from their checkpoint" in capsys.readouterr().err
    assert held(other) == held(rb) and other.sample(9)["step"].tolist() == [77] * 9
    assert other.stats().logical_bytes == rb.stats().logical_bytes > 0
    assert main(["verify", str(tmp_path / "saved")]) == 0
    assert capsys.readouterr().out.count("intact") == 2


@pytest.mark.parametrize("source", ["run", "saved"])
def test_resuming_with_fewer_shards_is_refused(sharded, tmp_path, source):
    with sharded(3, 300) as rb:
        rb.extend(with_ends(steps(0, 270, (4, 4)), "flags"))
        rb.save(tmp_path / "saved")
    fewer = sharded(2, 200, folder="run" if source == "run" else "new")
    with pytest.raises(ValueError, match="shard_count=3"):
        fewer.resume(None if source == "run" else tmp_path / "saved")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"shard_count": 0}, ValueError, "shard_count"),
        ({"compresion": "zstd"}, TypeError, "compresion"),
        ({"disk_budget": "lots"}, ValueError, "disk_budget"),
        ({"sampler": partial(PrioritizedSampler, 99, 1, 1)}, ValueError, "max_capacity=100"),
        ({"sampler": "uniform"}, TypeError, "sampler"),
        ({"prefetch": 2}, ValueError, "batch_size"),
        ({"timeout": 0}, ValueError, "timeout"),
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
        (lambda: rb.update_priority(200, 1.0), IndexError, "shard 2"),
        (lambda: rb.save(tmp_path / "run"), ValueError, "scratch_dir"),
        (lambda: pickle.dumps(rb), TypeError, r"rb\.shards"),
    ):
        with pytest.raises(kind, match=message):
            call()


def test_shards_go_where_their_stores_are_and_the_others_even_the_load():
    assert spread(4, ["a", "b"], {}) == ["a", "b", "a", "b"]
    assert spread(4, ["a", "b"], {0: ["b"], 3: ["b"], 1: ["a", "b"]}) == ["b", "a", "a", "b"]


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
