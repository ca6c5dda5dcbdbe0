"""`resume(rb, checkpoint)` and `truncate`: the whole of a restart in one call."""

import os
import shutil
import warnings

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyMemmapStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.envs import ObservationNorm

import rbstorage
from rbstorage import CorruptStoreError, StorageWarning
from tests.buffers import (
    OwnWriter,
    assert_holds,
    buffer,
    contents,
    killed_after,
    ring,
    rows_of,
    write,
)
from tests.oracle import steps
from tests.store.lifecycle.histories import between, checked_steps

pytestmark = pytest.mark.usefixtures("cleaned_up")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


def killed_run(run, saved, save_at, stop, **options):
    def script():
        rb = write(buffer(scratch_dir=run, **options), 0, save_at)
        rbstorage.save(rb, saved)
        return write(rb, save_at, stop)

    killed_after(script)


def one_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


def spoil_rows(run, rows):
    """Change the "step" of some rows in its file."""
    (column,) = run.glob("rbstore/*_step.column")
    with open(column, "r+b") as file:
        for row in rows:
            file.seek(8 * row)
            file.write(b"spoilt!!")


def test_the_first_start_has_neither(run, saved, capsys):
    rb = buffer(scratch_dir=run)
    assert rbstorage.resume(rb, saved) == 0
    assert "starts empty" in one_line(capsys)
    assert_holds(write(rb, 0, 5), range(5))
    assert not saved.exists()


@pytest.mark.parametrize("stop", [40, 50, 200])
def test_the_store_wins_if_it_is_not_behind(stop, run, saved, capsys):
    killed_run(run, saved, 40, stop)
    rb = buffer(scratch_dir=run)
    assert rbstorage.resume(rb, saved) == min(stop, 64)
    assert f"resumed {min(stop, 64)} rows ({stop} written so far) from {run}" in one_line(capsys)
    assert_holds(write(rb, stop, stop + 9), ring(stop + 9))


@pytest.mark.parametrize(("spoilt", "wins"), [(9, "resumed 55"), (11, "loaded 64")])
@pytest.mark.filterwarnings("ignore:.*are dropped")
def test_the_one_with_more_of_the_latest_rows_wins(spoilt, wins, run, saved, capsys):
    """The checkpoint has 54 of the last 64."""
    killed_run(run, saved, 100, 110)
    spoil_rows(run, range(spoilt))
    rbstorage.resume(buffer(scratch_dir=run), saved)
    assert wins in one_line(capsys)


def test_an_old_store_on_this_node_loses_to_a_later_checkpoint(run, saved, capsys):
    write(buffer(scratch_dir=run), 0, 70).storage.close()
    rbstorage.save(write(buffer(), 0, 500), saved)
    rb = buffer(scratch_dir=run)
    assert rbstorage.resume(rb, saved) == 64
    assert f"{saved}. It replaces an unrelated run's 64 rows (70 written" in one_line(capsys)
    assert_holds(write(rb, 500, 510), ring(510))


@pytest.mark.parametrize("fate", ["purged", "damaged", "in RAM", "temporary"])
@pytest.mark.filterwarnings("ignore:.*to RAM")
def test_the_checkpoint_stands_in_for_a_store_that_is(fate, run, saved, capsys):
    killed_run(run, saved, 40, 50, **({"disk_budget": 0} if fate == "in RAM" else {}))
    if fate == "purged":
        shutil.rmtree(run)
    elif fate == "damaged":
        next(run.glob("rbstore/*_step.column")).unlink()
    rb = buffer(scratch_dir=None if fate == "temporary" else run)
    assert rbstorage.resume(rb, saved) == 40
    assert ("of no use" in one_line(capsys)) == (fate in ("damaged", "in RAM"))
    assert_holds(write(rb, 40, 45), range(45))


def test_before_the_first_save_only_a_store_that_is_lost_for_good_is_replaced(run, saved, capsys):
    killed_after(lambda: write(buffer(scratch_dir=run), 0, 10))
    next(run.glob("rbstore/*_step.column")).unlink()
    before = contents(run)
    with pytest.raises(CorruptStoreError, match=r"step\.column is missing"):
        rbstorage.resume(buffer(scratch_dir=run), saved)
    assert contents(run) == before
    killed_after(lambda: write(buffer(scratch_dir=run, existsok=True, disk_budget=0), 0, 10))
    rb = buffer(scratch_dir=run)
    assert rbstorage.resume(rb, saved) == 0
    assert "in RAM" in one_line(capsys)
    assert_holds(write(rb, 0, 5), range(5))


def test_a_damaged_checkpoint_gives_way_to_the_store(run, saved):
    write(buffer(scratch_dir=run), 0, 30).storage.close()
    rbstorage.save(write(buffer(), 0, 50), saved)
    next(saved.rglob("*.shard")).write_bytes(b"")
    with pytest.warns(StorageWarning, match=r"cannot be loaded: .*\.shard is damaged"):
        assert rbstorage.resume(buffer(scratch_dir=run), saved) == 30
    with pytest.raises(CorruptStoreError, match=r"\.shard is damaged"):
        rbstorage.resume(buffer(scratch_dir=run.with_name("new")), saved)


@pytest.mark.parametrize(("written", "expected"), [(20, 50), (60, 60)])
def test_a_stock_checkpoint_competes_too(written, expected, run, saved):
    write(TensorDictReplayBuffer(storage=LazyMemmapStorage(64)), 0, 50).dumps(saved)
    write(buffer(scratch_dir=run), 0, written).storage.close()
    rbstorage.resume(rb := buffer(scratch_dir=run), saved)
    assert_holds(rb, range(expected))


def test_a_writer_with_a_state_of_its_own_gets_the_checkpoint(run, saved):
    rb = write(buffer(scratch_dir=run, writer=OwnWriter()), 0, 20)
    rbstorage.save(rb, saved)
    write(rb, 20, 30).storage.close()
    rb = buffer(scratch_dir=run, writer=OwnWriter())
    assert rbstorage.resume(rb, saved) == 20


@pytest.mark.parametrize("spoilt", [[], [3, 50]], ids=["in place", "moved"])
@pytest.mark.filterwarnings("ignore:.*are dropped")
def test_rows_that_both_hold_get_their_priorities_back(spoilt, run, saved, capsys):
    def prioritized():
        return buffer(scratch_dir=run, sampler=PrioritizedSampler(64, 1, 1, eps=0.0))

    def priorities(rb):
        return {int(step): rb.sampler._sum_tree[row] for row, step in enumerate(rb[:]["step"])}

    def script():
        rb = write(prioritized(), 0, 100)
        rb.update_priority(torch.arange(64), rb[:]["step"] / 2)
        rbstorage.save(rb, saved)
        return write(rb, 100, 120)

    killed_after(script)
    shutil.copytree(run, run.with_name("copy"))
    run = run.with_name("copy")
    spoil_rows(run, spoilt)
    for _ in range(2):
        rbstorage.resume(rb := prioritized(), saved)
        kept = [step for step in range(56, 120) if step % 64 not in spoilt]
        assert priorities(rb) == {step: min(step, 99) / 2 for step in kept}
        assert f"state from {saved}" in one_line(capsys)
        rb.storage.close()


@pytest.mark.parametrize("keys", [{}, {"traj_key": "game"}, {"end_key": "over"}], ids=str)
def test_rows_of_a_truncated_episode_keep_their_priorities(keys, run, saved):
    def prioritized():
        sampler = PrioritizedSliceSampler(64, 1, 1, eps=0.0, slice_len=2, **keys)
        return buffer(scratch_dir=run, sampler=sampler)

    rows = steps(0, 10)
    rows["over"], rows["next", "done"] = torch.zeros(2, 10, 1, dtype=torch.bool)
    rows[keys.get("traj_key", "episode")] = rows["step"] * 0
    (rb := prioritized()).extend(rows)
    rb.update_priority(torch.arange(10), torch.arange(1.0, 11))
    rbstorage.save(rb, saved)
    for _ in range(2):
        rb.storage.close()
        rbstorage.resume(rb := prioritized(), saved, truncate=True)
        assert [rb.sampler._sum_tree[row] for row in range(10)] == list(range(1, 11))


def test_rows_of_another_history_do_not_get_its_priorities(run, saved):
    rb = write(buffer(sampler=PrioritizedSampler(64, 1, 1)), 500, 520)
    rb.update_priority(torch.arange(20), torch.arange(1.0, 21))
    rbstorage.save(rb, saved)
    write(buffer(scratch_dir=run), 0, 30).storage.close()
    rbstorage.resume(rb := buffer(scratch_dir=run, sampler=PrioritizedSampler(64, 1, 1)), saved)
    assert len({rb.sampler._sum_tree[row] for row in range(30)}) == 1


def test_transforms_get_their_state_back_beside_the_store(run, saved):
    def normalising(loc):
        rb = buffer(scratch_dir=run)
        return rb.append_transform(ObservationNorm(loc, 1.0, in_keys=[("next", "reward")]))

    rbstorage.save(rb := write(normalising(7.0), 0, 10), saved)
    write(rb, 10, 20).storage.close()
    rb = normalising(0.0)
    assert rbstorage.resume(rb, saved) == 20
    assert rb[0]["next", "reward"] == 7


def test_directories_of_the_wrong_kind_are_explained(run, saved, tmp_path):
    rbstorage.save(rb := write(buffer(scratch_dir=run), 0, 10), saved)
    rb.storage.close()
    before = contents(tmp_path)
    for wrong in (saved, saved / "storage"):
        with pytest.raises(RuntimeError, match="is a checkpoint"):
            rbstorage.resume(rb := buffer(scratch_dir=wrong))
        rb.storage.close()
    for wrong, match in ((run, "is a scratch_dir"), (saved / "storage", "no sampler"), (3, "path")):
        with pytest.raises(ValueError, match=match):
            rbstorage.resume(buffer(), wrong)
    with pytest.raises(NotADirectoryError):
        rbstorage.resume(buffer(), saved / "buffer_metadata.json")
    with pytest.raises(ValueError, match="max_size=64"):
        rbstorage.resume(buffer(128, scratch_dir=run), saved)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["sampler/sumtree.memmap", "writer/metadata.json"])
def test_the_files_of_the_sampler_and_the_writer_are_checked(name, saved):
    rbstorage.save(write(buffer(sampler=PrioritizedSampler(64, 1, 1)), 0, 10), saved)
    data = bytearray((saved / name).read_bytes())
    data[data.find(b"10") if name.endswith("json") else 5] ^= 2
    (saved / name).write_bytes(data)
    rb = write(buffer(sampler=PrioritizedSampler(64, 1, 1)), 20, 25)
    with pytest.raises(CorruptStoreError, match=f"{name} is damaged"):
        rb.loads(saved)
    assert_holds(rb, range(20, 25))


def test_checksums_from_an_earlier_save_do_not_condemn_a_later_one(saved):
    rb = write(buffer(), 0, 10)
    rb.dumps(saved)
    write(rb, 10, 20).storage.dumps(saved / "storage")
    rb.writer.dumps(saved / "writer")
    (rb := buffer()).loads(saved)
    assert rb.write_count == len(rb) == 20


def by_envs(start, stop):
    rows = torch.stack([steps(start + 1000 * env, stop + 1000 * env) for env in range(3)])
    return rows.set(("collector", "traj_ids"), torch.arange(3)[:, None].expand(3, stop - start))


@pytest.mark.parametrize("key", [{"end_key": ("next", "done")}, {}], ids=["flags", "ids"])
@pytest.mark.parametrize("source", ["store", "checkpoint"])
@pytest.mark.parametrize("truncate", [True, False])
def test_truncate_keeps_slices_out_of_the_next_episode(truncate, source, key, run, saved):
    rbstorage.save(rb := write(buffer(150, ndim=2, scratch_dir=run), 0, 70, by_envs, 10), saved)
    rb.storage.close()
    sampler = SliceSampler(slice_len=8, **key)
    rb = buffer(150, ndim=2, scratch_dir=run if source == "store" else None, sampler=sampler)
    with warnings.catch_warnings():
        warnings.simplefilter("error", StorageWarning)
        rbstorage.resume(rb, saved, truncate=truncate)
    rows = rows_of(rb)
    marked = rows["step"][rows["next", "truncated"][..., 0]]
    assert marked.tolist() == ([69, 1069, 2069] if truncate else [])
    assert not rows["next", "terminated"].any()
    slices = write(rb, 500, 520, by_envs, 10).sample(8 * 500)["step"].view(-1, 8)
    assert bool((slices.diff() == 1).all()) == truncate


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("has_slices", [False, True])
@pytest.mark.filterwarnings("error::rbstorage.StorageWarning")
def test_by_default_a_cut_episode_is_ended_only_for_slices(has_slices, is_done, run):
    rb, rows = buffer(scratch_dir=run), between(0, 10)
    rows["next", "done"][-1] = is_done
    rb.extend(rows)
    rb.storage.close()
    rb = buffer(scratch_dir=run, sampler=SliceSampler(slice_len=2) if has_slices else None)
    rbstorage.resume(rb)
    assert checked_steps(rb) == list(range(10))
    truncated = rb[:]["next", "truncated"].flatten().tolist()
    assert truncated == [False] * 9 + [has_slices and not is_done]


def test_an_episode_that_has_ended_is_not_truncated(run):
    rb, rows = buffer(scratch_dir=run), between(0, 10)
    rows["next", "done"][-1] = rows["next", "terminated"][-1] = True
    rb.extend(rows)
    rb.storage.close()
    rbstorage.resume(rb := buffer(scratch_dir=run), truncate=True)
    assert not rb[:]["next", "truncated"].any()


def test_a_cut_episode_gets_an_id_that_no_worker_will_use(run):
    def episode(start, number):
        return steps(start, start + 10).set(("collector", "traj_ids"), torch.full((10,), number))

    (rb := buffer(scratch_dir=run)).extend(episode(0, 3))
    rb.storage.close()
    rb = buffer(scratch_dir=run, sampler=SliceSampler(slice_len=4))
    rbstorage.resume(rb, truncate=True)
    rb.extend(episode(500, 3))
    assert (rb.sample(4 * 200)["step"].view(-1, 4).diff() == 1).all()


def test_rows_that_are_whole_episodes_keep_their_flags(run):
    done = (torch.arange(6) == 5).expand(4, 6)[..., None]
    (rb := buffer(scratch_dir=run)).extend(TensorDict(next={"done": done}, batch_size=[4]))
    rb.storage.close()
    with pytest.warns(StorageWarning, match="nothing to mark"):
        rbstorage.resume(rb := buffer(scratch_dir=run), truncate=True)
    assert torch.equal(rb[:]["next", "done"], done)


def test_a_store_left_on_one_node_loses_to_the_run_that_went_on_elsewhere(run, saved, capsys):
    killed_run(run, saved, 20, 60)
    rbstorage.resume(elsewhere := buffer(), saved)
    rbstorage.save(write(elsewhere, 500, 510), saved)
    rbstorage.resume(rb := buffer(scratch_dir=run), saved)
    assert "replaces an earlier run's 60 rows" in capsys.readouterr().err
    assert_holds(rb, [*range(20), *range(500, 510)])


@pytest.mark.parametrize("written", [0, 10])
def test_rows_that_were_emptied_do_not_come_back(written, run, saved):
    def script():
        rbstorage.save(rb := write(buffer(scratch_dir=run), 0, 50), saved)
        rb.empty()
        return write(rb, 500, 500 + written)

    killed_after(script)
    for _ in range(2):
        rb = buffer(scratch_dir=run)
        assert rbstorage.resume(rb, saved) == written
        rb.storage.close()


@pytest.mark.parametrize("is_closed", [False, True])
def test_the_sound_rows_of_a_damaged_store_beat_an_old_checkpoint(is_closed, run, saved):
    killed_run(run, saved, 10, 60)
    if is_closed:
        rbstorage.resume(rb := buffer(scratch_dir=run))
        rb.storage.close()
        spoil_rows(run, [59])
    else:
        shard = max(run.rglob("*.shard"))
        os.truncate(shard, shard.stat().st_size - 100)
    with pytest.warns(StorageWarning, match="are dropped"):
        kept = rbstorage.resume(rb := buffer(scratch_dir=run), saved)
    assert 10 < kept < 60
    assert rb[:]["step"].tolist() == list(range(kept))
    assert torch.equal(rb[:]["pixels"], steps(0, kept)["pixels"])


def test_a_mistyped_path_does_not_cost_a_closed_store(run, saved):
    write(buffer(scratch_dir=run, writer=OwnWriter()), 0, 20).storage.close()
    before = contents(run)
    with pytest.raises(RuntimeError, match="no checkpoint at that path"):
        rbstorage.resume(buffer(scratch_dir=run, writer=OwnWriter()), saved)
    assert contents(run) == before


def test_a_path_that_save_would_refuse_is_refused_at_the_start(run):
    with pytest.raises(ValueError, match="replaces its whole directory"):
        rbstorage.resume(buffer(scratch_dir=run), run.parent)
