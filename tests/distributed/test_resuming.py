"""`save` and `resume` of the whole buffer."""

import shutil
from functools import partial

import pytest
import torch
from torchrl.data import PrioritizedSampler, SliceSampler, TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage, StorageWarning
from rbstorage.cli.main import main
from tests.distributed.fake_ray import actor_of, handle_of, held
from tests.distributed.test_writing import with_ends
from tests.oracle import steps

PRIORITIZED = partial(PrioritizedSampler, 100, 1, 1)


def fill(rb, first=0):
    """Ten rows for each shard. Returns what they hold."""
    for number, shard in enumerate(rb.shards):
        shard.extend(steps(first + 10 * number, first + 10 * number + 10, (4, 4)))
    return held(rb)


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
        fill(rb)
        rb.save(tmp_path / "saved")
    fewer = sharded(2, 200, folder="run" if source == "run" else "new")
    with pytest.raises(ValueError, match="shard_count=3"):
        fewer.resume(None if source == "run" else tmp_path / "saved")


@pytest.mark.parametrize(("source", "needed"), [("run", 200), ("saved", 20)])
def test_the_size_to_resume_with_is_that_of_the_whole_buffer(sharded, tmp_path, source, needed):
    with sharded(2, 200) as rb:
        expected = fill(rb)
        rb.save(tmp_path / "saved")
    folder, checkpoint = ("run", None) if source == "run" else ("new", tmp_path / "saved")
    with sharded(2, 10, folder=folder) as rb, pytest.raises(ValueError, match=f"size={needed}\\."):
        rb.resume(checkpoint)
    (rb := sharded(2, needed, folder=folder)).resume(checkpoint)
    assert held(rb) == expected


def test_shards_that_a_resumed_run_adds_belong_to_it(sharded):
    with sharded() as rb:
        fill(rb)
    with sharded(3, 300) as rb:
        with pytest.warns(StorageWarning, match=r"Shards \[2\] start empty"):
            rb.resume()
        expected = fill(rb, 100)
    rb = sharded(3, 300)
    assert rb.resume() == 50 and held(rb) == expected


@pytest.mark.parametrize("how", ["flags", "ids"])
def test_an_unfinished_episode_goes_on_in_its_shard(sharded, how):
    rows = with_ends(steps(0, 120, (4, 4)), how)
    with sharded() as rb:
        rb.extend(rows[:45])
    (rb := sharded()).resume(truncate=False)
    rb.extend(rows[45:])
    assert held(rb) == [[*range(30), *range(60, 90)], [*range(30, 60), *range(90, 120)]]


def test_a_resume_that_failed_keeps_the_rows_and_can_be_made_again(sharded, restart, tmp_path):
    with sharded() as rb:
        expected = fill(rb)
    rb = sharded()
    storage = SafeMemmapStorage(100, scratch_dir=tmp_path / "run" / "shard-1")
    rbstorage.resume(TensorDictReplayBuffer(storage=storage))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="shard-1"):
            rb.resume()
    storage.close()
    restart(rb, 1)
    assert rb.resume() == 20 and held(rb) == expected


def test_a_resume_that_timed_out_can_be_made_again(sharded):
    with sharded() as rb:
        expected = fill(rb)
    handle_of(rb := sharded(), 1).late.add("resume_from")
    with pytest.raises(TimeoutError):
        rb.resume()
    assert rb.resume() == 20 and held(rb) == expected


def test_a_checkpoint_that_a_kill_left_set_aside_is_found(sharded, tmp_path):
    with sharded(3, 300) as rb:
        fill(rb)
        rb.save(saved := tmp_path / "saved")
    (saved / "shard-2").rename(saved / ".shard-2.rbstorage-old")
    with pytest.raises(ValueError, match="shard_count=3"):
        sharded(folder="fewer").resume(saved)
    assert sharded(3, 300, "same").resume(saved) == 30


@pytest.mark.parametrize("has_directory", [True, False])
def test_a_restart_ignores_a_checkpoint_that_another_run_has_replaced(
    sharded, restart, tmp_path, has_directory
):
    def remove():
        if not has_directory:
            shutil.rmtree(tmp_path / "run" / "shard-0")

    expected = fill(rb := sharded())
    rb.save(tmp_path / "saved")
    with sharded(folder="other") as other:
        other.resume(tmp_path / "saved")
        fill(other, 100)
        other.save(tmp_path / "saved")
    assert "Another run has saved the checkpoint" in restart(rb, 0, remove)[-1]
    assert held(rb)[0] == (expected[0] if has_directory else [])


@pytest.mark.parametrize("has_resumed", [True, False])
def test_a_restart_uses_a_save_that_was_never_answered(sharded, restart, tmp_path, has_resumed):
    if has_resumed:
        with sharded() as rb:
            fill(rb), rb.save(tmp_path / "saved")
    rb = sharded()
    if has_resumed:
        rb.resume(tmp_path / "saved")
    expected = fill(rb, 100)
    handle_of(rb, 0).late.add("save_to")
    with pytest.raises(TimeoutError):
        rb.save(tmp_path / "saved")
    (warning,) = restart(rb, 0, partial(shutil.rmtree, tmp_path / "run" / "shard-0"))
    assert "from its checkpoint" in warning and held(rb) == expected


def test_a_resume_that_timed_out_cannot_go_on_with_another_run(sharded, tmp_path):
    for first in (100, 0):
        with sharded(folder=f"run-{first}") as rb:
            expected = fill(rb, first)
            rb.save(tmp_path / f"saved-{first}")
    rb = sharded()
    for number in range(2):
        handle_of(rb, number).late.add("resume_from")
    with pytest.raises(TimeoutError):
        rb.resume(tmp_path / "saved-0")
    with pytest.raises(ValueError, match="saved-100, another run"):
        rb.resume(tmp_path / "saved-100")
    assert rb.resume(tmp_path / "saved-0") == 20 and held(rb) == expected


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize(
    "keys", [{}, {"traj_key": "game"}, {"end_key": "over"}, {"end_key": ("next", "done")}], ids=str
)
def test_no_slice_joins_a_truncated_episode_to_the_next(sharded, keys, is_done):
    make = partial(sharded, 1, 100, sampler=partial(SliceSampler, slice_len=2, **keys))
    rows = steps(0, 30, (4, 4))
    rows["over"] = rows["step"][:, None] < 0
    rows["next", "done"] = (rows["step"][:, None] == 9) & is_done
    rows[keys.get("traj_key", "episode")] = rows["step"] * 0
    with make() as rb:
        rb.extend(rows[:10])
    (rb := make()).resume(truncate=True)
    rb.extend(rows[20:])
    assert (rb.sample(600)["step"].view(-1, 2).diff() == 1).all()


def test_a_truncated_episode_is_not_marked_as_terminated(sharded):
    sampler = partial(SliceSampler, slice_len=2, end_key=("next", "terminated"))
    with sharded(1, 100, sampler=sampler) as rb:
        rb.extend(steps(0, 10, (4, 4)).set(("next", "terminated"), torch.zeros(10, 1).bool()))
    (rb := sharded(1, 100, sampler=sampler)).resume(truncate=True)
    last = actor_of(rb, 0)[9]["next"]
    assert last["truncated"] and not last["terminated"]


def test_a_shard_that_restarts_empty_still_belongs_to_the_resumed_run(sharded, restart, tmp_path):
    with sharded() as rb:
        fill(rb)
    with sharded() as rb:
        rb.resume()
        restart(rb, 0, partial(shutil.rmtree, tmp_path / "run" / "shard-0"))
        expected = fill(rb, 100)
    (rb := sharded()).resume()
    assert held(rb) == expected


def test_resume_comes_once_and_before_the_first_write(sharded, restart, tmp_path):
    written, resumed = sharded(), sharded(folder="other")
    written.shards[1].extend(steps(0, 5))
    written.save(tmp_path / "saved")
    restarted = sharded(folder="third")
    fill(restarted), restart(restarted, 0), restart(restarted, 1)
    assert resumed.resume() == 0
    for rb in (written, resumed, restarted):
        with pytest.raises(RuntimeError, match="only once, and before the first write"):
            rb.resume(tmp_path / "saved")


@pytest.mark.parametrize("source", ["run", "saved"])
def test_the_folders_of_an_older_run_with_more_shards_are_never_mixed_in(sharded, tmp_path, source):
    for count in (3, 2):
        with sharded(count, 100 * count, existsok=True) as rb:
            expected = fill(rb, 100 * count)
            rb.save(tmp_path / "saved")
    folder, checkpoint = ("run", None) if source == "run" else ("new", tmp_path / "saved")
    with sharded(3, 300, folder) as rb, pytest.raises(ValueError, match="has written shard-2"):
        rb.resume(checkpoint)
    rb = sharded(2, 200, folder)
    assert rb.resume(checkpoint) == 20 and held(rb) == expected


def test_a_checkpoint_replaces_an_unrelated_store_only_if_that_is_older(sharded, restart, tmp_path):
    with sharded(folder="older") as rb:
        fill(rb), fill(rb, 20)
    with sharded() as rb:
        expected = fill(rb, 100)
        rb.save(tmp_path / "saved")
    with sharded(folder="newer") as rb:
        fill(rb, 200)
    with pytest.raises(ValueError, match=r"newer, another run .* shard-0, shard-1"):
        sharded(folder="newer").resume(tmp_path / "saved")
    rb = sharded(folder="older")
    assert rb.resume(tmp_path / "saved", truncate=True) == 20
    assert actor_of(rb, 0)[:]["next", "truncated"].nonzero()[:, 0].tolist() == [9]
    assert restart(rb, 0) == [] and held(rb) == expected


def test_the_stores_of_ordinary_buffers_can_become_shards(sharded, tmp_path):
    for number in range(2):
        storage = SafeMemmapStorage(100, scratch_dir=tmp_path / "plain")
        TensorDictReplayBuffer(storage=storage).extend(steps(10 * number, 10 * number + 10))
        storage.close()
        shutil.move(tmp_path / "plain", tmp_path / "run" / f"shard-{number}")
    rb = sharded()
    assert rb.resume() == 20 and held(rb) == [[*range(10)], [*range(10, 20)]]
