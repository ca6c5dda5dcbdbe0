"""Loading a whole buffer: its paths, its hooks, its failures, and the state that names rows."""

import pickle

import pytest
import torch
import torchrl.data
from tensordict import NonTensorStack, TensorDict
from torchrl.data import (
    PrioritizedSampler,
    RandomSampler,
    ReplayBufferEnsemble,
    SamplerWithoutReplacement,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
    replay_buffers,
)

import rbstorage
from rbstorage import CorruptStoreError, SafeMemmapStorage
from tests.oracle import assert_same, assert_same_rows, reference, skip_on_torchrl_0_13, steps

pytestmark = pytest.mark.usefixtures("cleaned_up")


class Unloadable(RandomSampler):
    def loads(self, source):
        raise LookupError("unloadable")

    load_state_dict = loads


def buffer(max_size=10, **options):
    return TensorDictReplayBuffer(storage=SafeMemmapStorage(max_size), **options)


def turned(rb):
    """Fill a buffer of 10 rows with the steps from 3 to 12, of which the oldest is in row 3."""
    for start, stop in ((0, 10), (10, 13)):
        data = steps(start, stop)
        rb.extend(data.set("episode", data["step"] // 3))
    return rb


@pytest.fixture(params=["loads", "load_state_dict"])
def transfer(request, tmp_path):
    def through_files(source, target):
        rbstorage.save(source, tmp_path / "saved")
        target.loads(tmp_path / "saved")

    if request.param == "loads":
        return through_files
    return lambda source, target: target.load_state_dict(source.state_dict())


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize("save", [rbstorage.save, lambda rb, path: rb.dumps(path=path)])
def test_a_whole_buffer_is_saved_and_loaded_under_the_home_directory(home, save):
    rb, restored = (buffer(sampler=PrioritizedSampler(10, 1, 1)) for _ in range(2))
    turned(rb).update_priority(torch.arange(10), torch.eye(10)[7])
    save(rb, "~/saved")
    restored.loads("~/saved")
    assert (home / "saved/writer").is_dir()
    assert_same_rows(restored, rb)
    assert (restored.writer._cursor, restored.sample(20)["step"].tolist()) == (3, [7] * 20)


def test_a_storage_is_saved_and_loaded_under_the_home_directory(home):
    rb, restored = turned(buffer()), buffer()
    rb.storage.dumps("~/rows")
    restored.storage.loads("~/rows")
    assert (home / "rows").is_dir()
    assert_same_rows(restored, rb)


@skip_on_torchrl_0_13("cannot save an ensemble")
def test_an_ensemble_is_saved_and_loaded_under_the_home_directory(home):
    member, restored = turned(buffer()), buffer()
    ReplayBufferEnsemble(member).dumps("~/saved")
    ReplayBufferEnsemble(restored).loads("~/saved")
    assert_same_rows(restored, member)


def test_a_buffer_on_a_stock_storage_still_takes_a_tilde_for_a_name(home):
    with pytest.raises(FileNotFoundError, match="work/~/saved"):
        turned(reference(10)).dumps("~/saved")


@pytest.mark.parametrize("inside", ["", "storage"])
def test_a_checkpoint_in_scratch_dir_outlasts_later_writes(tmp_path, inside):
    def make():
        storage = SafeMemmapStorage(10, scratch_dir=tmp_path / inside, existsok=True)
        return TensorDictReplayBuffer(storage=storage)

    rb = turned(make())
    rb.dumps(tmp_path)
    rb.extend(rb[torch.arange(10)].apply(torch.zeros_like))
    rb.storage.close()
    (restored := make()).loads(tmp_path)
    assert_same_rows(restored, turned(reference(10)))


@pytest.mark.parametrize("inside", ["rbsnapshot", "rbsnapshot/run"])
def test_a_checkpoint_that_would_replace_scratch_dir_is_refused(tmp_path, inside):
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(10, scratch_dir=tmp_path / inside))
    with pytest.raises(ValueError, match="holds scratch_dir"):
        turned(rb).storage.dumps(tmp_path)
    assert_same_rows(rb, turned(reference(10)))


@pytest.mark.parametrize(
    "name", ["buffer_metadata.json", "writer/metadata.json", "sampler/sumtree.memmap"]
)
def test_a_checkpoint_that_lacks_a_part_changes_nothing(tmp_path, name):
    rb, other = (buffer(sampler=PrioritizedSampler(10, 1, 1)) for _ in range(2))
    rbstorage.save(turned(rb), tmp_path / "saved")
    (tmp_path / "saved" / name).unlink()
    other.extend(steps(50, 52))
    with pytest.raises(CorruptStoreError, match=name):
        other.loads(tmp_path / "saved")
    assert other[:]["step"].tolist() == [50, 51]


def test_a_load_that_fails_in_the_sampler_changes_nothing(transfer):
    larger = buffer(20, sampler=Unloadable())
    larger.extend(steps(50, 53))
    with pytest.raises(LookupError, match="unloadable"):
        transfer(turned(buffer()), larger)
    copy = pickle.loads(pickle.dumps(larger))
    assert (copy.writer._cursor, copy.write_count) == (3, 3)
    assert copy[:]["step"].tolist() == [50, 51, 52]


def test_a_method_that_the_user_put_on_a_writer_runs_and_stays(transfer):
    larger, calls = buffer(20), []
    larger.writer.loads = larger.writer.load_state_dict = record = calls.append
    transfer(turned(buffer()), larger)
    assert len(calls) == 1
    assert larger.writer.loads is larger.writer.load_state_dict is record


@pytest.mark.parametrize("ndim", [1, 2])
def test_an_epoch_goes_on_after_the_rows_are_renumbered(transfer, ndim):
    rb, larger = (
        TensorDictReplayBuffer(
            storage=SafeMemmapStorage(size * ndim, ndim=ndim), sampler=SamplerWithoutReplacement()
        )
        for size in (10, 20)
    )
    for start, stop in ((0, 10), (10, 13)):
        envs = [steps(start, stop), steps(start + 100, stop + 100)]
        rb.extend(envs[0] if ndim == 1 else torch.stack(envs))
    rb.sample(4)
    transfer(rb, larger)
    assert_same(larger.sample(5)["step"], rb.sample(5)["step"])


def test_an_epoch_of_slices_starts_again_after_the_rows_are_renumbered(transfer):
    rb, larger = (
        buffer(size, sampler=SliceSamplerWithoutReplacement(slice_len=1, traj_key="episode"))
        for size in (10, 20)
    )
    turned(rb).sample(1)
    transfer(rb, larger)
    assert sorted(larger.sample(4)["episode"].tolist()) == [1, 2, 3, 4]


@skip_on_torchrl_0_13("has no StreamingSliceSampler")
def test_queued_slices_follow_their_rows(transfer):
    rb, larger = (
        buffer(size, sampler=torchrl.data.StreamingSliceSampler(slice_len=3, traj_key="episode"))
        for size in (10, 20)
    )
    transfer(turned(rb), larger)
    larger.extend(steps(13, 15).set("episode", torch.tensor([4, 4])))
    assert larger.sample(12)["step"].tolist() == list(range(3, 15))


@skip_on_torchrl_0_13("has no PromptGroupSampler")
def test_the_recency_of_rows_follows_them(transfer):
    rb, larger = (
        buffer(size, sampler=torchrl.data.PromptGroupSampler(num_groups=1, strategy="recency"))
        for size in (10, 20)
    )
    transfer(turned(rb), larger)
    assert larger.sampler._position_recency.argsort().tolist() == list(range(10))


@skip_on_torchrl_0_13("has no generations")
def test_a_handle_is_stale_once_its_row_has_another_number(transfer):
    rb, larger = (
        buffer(size, writer=TensorDictRoundRobinWriter(track_generations=True)) for size in (10, 20)
    )
    index, patch = torch.arange(10), {"step": torch.full([10], -1)}
    handles = turned(rb).writer.generations_of(index)
    transfer(rb, larger)
    assert not larger.update_if_present(index=index, generation=handles, patch=patch).updated.any()
    handles = larger.writer.generations_of(index)
    assert larger.update_if_present(index=index, generation=handles, patch=patch).updated.all()


@skip_on_torchrl_0_13("does not save prefetched batches")
def test_prefetched_batches_name_their_rows_by_the_new_numbers(transfer):
    rb, larger = (buffer(size, batch_size=6, prefetch=2) for size in (10, 20))
    turned(rb).sample()
    transfer(rb, larger)
    batch = larger.sample()
    assert_same(batch["step"], rb.sample()["step"])
    assert_same(larger[batch["index"]]["step"], batch["step"])


def test_a_load_hook_changes_the_rows_as_on_the_stock_storage(make_storage, tmp_path):
    def hook(data, out=None):
        return data.clone(False).set("pixels", 255 - data["pixels"])

    pairs = [TensorDictReplayBuffer(storage=make_storage(10)) for _ in range(2)]
    dense = [reference(10), reference(10)]
    for name, (source, target) in {"ours": pairs, "stock": dense}.items():
        turned(source).dumps(tmp_path / name)
        target.register_load_hook(hook)
        target.loads(tmp_path / name)
    assert_same_rows(pairs[1], dense[1])
    assert pairs[1].storage._last_cursor_index == 2


def test_a_load_hook_that_works_in_place_leaves_the_checkpoint_alone(tmp_path):
    def hook(data, out=None):
        data["pixels"].zero_()
        return data

    rb, hooked, plain = buffer(), buffer(), buffer()
    rb.extend(steps(0, 3).set("task", NonTensorStack(*"abc")))
    rb.dumps(tmp_path)
    hooked.register_load_hook(hook)
    for each in (hooked, plain):
        each.loads(tmp_path)
    assert (list(hooked[:]["task"]), hooked[:]["pixels"].any()) == (list("abc"), False)
    assert_same(plain[:]["pixels"], steps(0, 3)["pixels"])


def test_hindsight_replay_finds_the_same_episodes_after_resume(tmp_path):
    def make():
        storage = SafeMemmapStorage(8, scratch_dir=tmp_path)
        return replay_buffers.HERReplayBuffer(lambda td: td["desired_goal"], storage=storage)

    rb, goals = make(), {"desired_goal": torch.zeros(1), "achieved_goal": torch.ones(1)}
    for step in range(11):
        rb.add(TensorDict(**goals, next={"done": torch.tensor([step == 6])}))
    ends = rb._get_episode_ends(rb.storage).tolist()
    rb.storage.close()
    rbstorage.resume(resumed := make())
    assert resumed._get_episode_ends(resumed.storage).tolist() == ends == [2, 6]
