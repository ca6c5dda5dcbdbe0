"""`rbstorage.open`: the rows that it gives, and what can be done with them."""

import copy
import pickle

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchrl.data import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs import ToTensorImage

import rbstorage
from rbstorage import SafeMemmapStorage
from tests.buffers import (
    ON_DISK,
    assert_holds,
    buffer,
    contents,
    read_only,
    ring,
    rows_of,
    with_text,
    write,
)
from tests.oracle import CONFIGS, assert_same, skip_on_torchrl_0_13, steps


def episodes(start, stop):
    data = steps(start, stop)
    data["next", "done"][data["step"] % 9 == 8] = True
    return data.set(("collector", "traj_ids"), data["step"] // 9)


def saved(path, written=100, source=episodes):
    with (rb := write(buffer(config="delta"), 0, written, source)).storage:
        rbstorage.save(rb, path)
    return path


@pytest.mark.parametrize("written", [40, 100])
@pytest.mark.parametrize("config", CONFIGS)
def test_every_kind_of_directory_gives_the_rows_and_is_left_as_it_was(tmp_path, config, written):
    rb = write(buffer(config=config, scratch_dir=tmp_path / "run"), 0, written, with_text)
    rbstorage.save(rb, tmp_path / "saved")
    rb.storage.dumps(tmp_path / "rows")
    rb.storage.close() if config in ON_DISK else rb.storage.cleanup()
    before = contents(tmp_path)
    names = ["saved", "saved/storage", "saved/storage/rbsnapshot", "rows"]
    for name in names + ["run"] * (config in ON_DISK):
        opened = rbstorage.open(tmp_path / name)
        assert type(opened) is TensorDictReplayBuffer
        assert_holds(opened, ring(written), with_text)
        assert opened[:]["task"] == rows_of(opened)["task"]
        assert opened.write_count == written
        assert opened.storage.stats().rows == min(written, 64)
    assert contents(tmp_path) == before


def test_a_read_only_mount_is_enough(tmp_path):
    write(buffer(scratch_dir=tmp_path / "all" / "run"), 0, 100).storage.close()
    saved(tmp_path / "all" / "saved", source=steps)
    with read_only(tmp_path / "all", tmp_path / "mounted") as mounted:
        for name in ("run", "saved"):
            assert_holds(rbstorage.open(mounted / name), ring(100))


@pytest.mark.parametrize("rows", [torch.arange(6.0), {"a": torch.arange(6), "b": (torch.ones(6),)}])
def test_tensors_and_pytrees_get_a_plain_buffer(tmp_path, rows):
    rb = ReplayBuffer(storage=SafeMemmapStorage(10))
    rb.extend(rows)
    rbstorage.save(rb, tmp_path / "saved")
    opened = rbstorage.open(str(tmp_path / "saved"), batch_size=3)
    assert type(opened) is ReplayBuffer
    torch.testing.assert_close(opened[torch.arange(6)], rows)
    batch, info = opened.sample(return_info=True)
    torch.testing.assert_close(batch, rb[info["index"]])


def test_a_buffer_that_was_emptied_has_no_rows(tmp_path):
    rb = write(buffer(), 0, 10)
    rb.empty()
    rbstorage.save(rb, tmp_path / "saved")
    assert len(rbstorage.open(tmp_path / "saved")) == 0


SLICES = {"slice_len": 4, "end_key": ("next", "done")}
SAMPLERS = {
    "without replacement": SamplerWithoutReplacement,
    "prioritized": lambda: PrioritizedSampler(200, 0.7, 0.5),
    "slices by flags": lambda: SliceSampler(**SLICES),
    "slices by ids": lambda: SliceSampler(slice_len=4, traj_key=("collector", "traj_ids")),
    "cached slices": lambda: SliceSampler(**SLICES, cache_values=True),
    "slices without replacement": lambda: SliceSamplerWithoutReplacement(**SLICES),
    "prioritized slices": lambda: PrioritizedSliceSampler(200, 0.7, 0.5, **SLICES),
}


@pytest.mark.parametrize("written", [50, 104])
@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_give_real_rows_and_never_join_the_newest_to_the_oldest(tmp_path, name, written):
    torch.manual_seed(0)
    opened = rbstorage.open(saved(tmp_path / "s", written), sampler=SAMPLERS[name](), batch_size=16)
    batches = [opened.sample() for _ in range(60)]
    expected, seen = episodes(0, written), torch.cat([batch["step"] for batch in batches])
    assert set(seen.tolist()) == set(range(max(written - 64, 0), written))
    for batch in batches:
        assert torch.equal(batch["pixels"], expected["pixels"][batch["step"]])
    if "slices" in name:
        assert (seen.view(-1, 4).diff() == 1).all()


def test_priorities_can_be_updated(tmp_path):
    opened = rbstorage.open(saved(tmp_path / "s"), sampler=PrioritizedSampler(64, 1, 1))
    opened.update_priority(torch.tensor([5]), torch.tensor([1e9]))
    assert opened.sample(20)["index"].tolist() == [5] * 20
    small = PrioritizedSampler(10, 1, 1)
    for sampler in (small, lambda: small):
        with pytest.raises(ValueError, match="max_capacity=64"):
            rbstorage.open(tmp_path / "s", sampler=sampler)
    assert small._sum_tree.query(0, 10) == 0, "torchrl has written to it, and so past its end"


@pytest.mark.parametrize("name", ["prioritized", "slices by flags"])
def test_several_environments_keep_their_axis(tmp_path, name):
    data = torch.stack([episodes(0, 40), episodes(100, 140)])
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(64, ndim=2))
    for part in data.split(10, dim=1):
        rb.extend(part)
    rbstorage.save(rb, tmp_path / "saved")
    opened = rbstorage.open(tmp_path / "saved", sampler=SAMPLERS[name]())
    assert opened.storage.ndim == 2
    assert_same(opened[:].clone(), rb[:].clone())
    torch.manual_seed(0)
    seen = opened.sample(2000)["step"]
    assert set(seen.tolist()) | {8} == {*range(8, 40), *range(108, 140)}  # 8 ends an episode.
    assert name == "prioritized" or (seen.view(-1, 4).diff() == 1).all()


def test_transforms_and_prefetching_apply(tmp_path):
    transform = ToTensorImage(from_int=True, shape_tolerant=True, in_keys=["pixels"])
    path = saved(tmp_path / "s")
    batch = rbstorage.open(path, transform=transform, prefetch=2, batch_size=4).sample()
    assert_same(batch["pixels"], transform(episodes(0, 100)[batch["step"]])["pixels"])


@skip_on_torchrl_0_13("has no query")
@pytest.mark.parametrize("written", [50, 104])
def test_query_finds_the_episodes_that_the_live_buffer_does(tmp_path, written):
    rb = write(buffer(), 0, written, episodes)
    rbstorage.save(rb, tmp_path / "saved")

    def found(each):
        return [episode.step.tolist() for episode in each.query(lambda e: len(e) > 3)]

    assert sorted(found(rbstorage.open(tmp_path / "saved"))) == sorted(found(rb)) != []


@skip_on_torchrl_0_13("has no as_dataset")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_the_same_rows_even_after_the_checkpoint_is_replaced(tmp_path, method):
    from torchrl.data import tensordict_collate

    opened = rbstorage.open(saved(tmp_path / "saved", 50))
    saved(tmp_path / "saved", 300)
    loader = DataLoader(
        opened.storage.as_dataset(),
        batch_size=16,
        num_workers=1 + (method == "fork"),
        collate_fn=tensordict_collate,
        multiprocessing_context=method,
    )
    assert_same(torch.cat(list(loader)).exclude("index"), episodes(0, 50))


@skip_on_torchrl_0_13("has no as_dataset")
def test_a_worker_reads_several_environments_flat_without_a_copy_of_the_frames(tmp_path):
    from torchrl.data import tensordict_collate

    rows = torch.stack([episodes(0, 100), episodes(200, 300)])
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(400, ndim=2))
    rb.extend(rows.clone())
    rbstorage.save(rb, tmp_path / "saved")
    expected = rows.transpose(0, 1).flatten()
    flat = [
        each.storage.flatten().as_dataset() for each in (rb, rbstorage.open(tmp_path / "saved"))
    ]
    assert len(pickle.dumps(flat[1])) < expected["pixels"].nbytes / 50
    loader = DataLoader(
        torch.utils.data.ConcatDataset(flat),
        batch_size=50,
        num_workers=1,
        collate_fn=tensordict_collate,
        multiprocessing_context="spawn",
    )
    assert_same(torch.cat(list(loader)).exclude("index"), torch.cat([expected] * 2))


WRITES = {
    "extend": lambda rb: rb.extend(episodes(0, 2)),
    "add": lambda rb: rb.add(episodes(0, 1)[0]),
    "assign": lambda rb: rb.__setitem__(0, episodes(0, 1)[0]),
    "set_": lambda rb: rb.set_("step", torch.zeros(64).long()),
    "set_at_": lambda rb: rb.set_at_("step", torch.tensor(0), 1),
    "update_": lambda rb: rb.update_(TensorDict(step=torch.zeros(64).long(), batch_size=[64])),
    "empty": lambda rb: rb.empty(),
    "in place": lambda rb: rb[:]["next", "reward"].mul_(2),
    "into a view": lambda rb: rb[:]["step"][3:].view(-1, 1).__setitem__(0, 7),
    "out": lambda rb: torch.add(torch.arange(64), 1, out=rb[:]["step"]),
    "data": lambda rb: rb[:]["step"].data.zero_(),
    "apply_": lambda rb: rb[:]["step"].apply_(lambda value: 0),
    "set_ from it": lambda rb: torch.zeros(1).long().set_(rb[:]["step"]).zero_(),
    "unsafe view": lambda rb: rb[:]["step"].unsafe_chunk(2)[0].zero_(),
    "frames": lambda rb: rb[:]["pixels"][0].zero_(),
    "storage": lambda rb: rb.storage.set(0, episodes(0, 1)[0]),
}


@pytest.mark.parametrize("is_inferring", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_raises(tmp_path, name, is_inferring):
    opened = rbstorage.open(saved(tmp_path / "saved"))
    with (
        pytest.raises(RuntimeError, match=r"rbstorage\.open|source of set_"),
        torch.inference_mode(is_inferring),
    ):
        WRITES[name](opened)
    assert_holds(opened, ring(100), episodes)


def test_saving_and_loading_are_refused(tmp_path):
    opened = rbstorage.open(saved(tmp_path / "saved"))
    with pytest.raises(RuntimeError, match="cannot be changed"):
        opened.loads(tmp_path / "saved")
    with pytest.raises(RuntimeError, match="rbstorage convert"):
        opened.state_dict()
    with pytest.raises(TypeError, match="makes the storage itself"):
        rbstorage.open(tmp_path / "saved", storage=None)


def test_a_view_acts_as_the_tensors_do(tmp_path):
    view, expected = rbstorage.open(saved(tmp_path / "saved", 50))[:], episodes(0, 50)
    reward, plain = view["next", "reward"], expected["next", "reward"]
    assert (repr(reward), f"{reward[3, 0]:.2f}") == (repr(plain), "0.38")
    assert reward.tolist() == reward.numpy().tolist() == plain.tolist()
    with pytest.raises(ValueError, match="read-only"):
        reward.numpy()[0] = 1
    copies = [reward.clone(), reward + 0, copy.deepcopy(reward), pickle.loads(pickle.dumps(reward))]
    for each in copies:
        assert type(each) is torch.Tensor and torch.equal(each.zero_().add_(reward), plain)
    weight = torch.ones(1, requires_grad=True)
    (weight * reward).sum().backward()
    assert weight.grad == plain.sum()
    rb = buffer()
    rb.extend(view)
    assert_holds(rb, range(50), episodes)


def test_a_pickle_holds_the_path_and_notices_other_rows_there(tmp_path):
    pickled = pickle.dumps(rbstorage.open(saved(tmp_path / "saved")))
    assert len(pickled) < 10_000
    assert_holds(pickle.loads(pickled), ring(100), episodes)
    saved(tmp_path / "saved", 101)
    with pytest.raises(RuntimeError, match="written again"):
        pickle.loads(pickled)


def test_closing_removes_nothing(tmp_path):
    opened = rbstorage.open(saved(tmp_path / "saved"))
    view, before = opened[:], contents(tmp_path)
    assert not opened.storage.cleanup()
    assert view["step"].tolist() == ring(100)
    for read in (lambda: opened.sample(2), view["pixels"].clone):
        with pytest.raises(RuntimeError, match="closed"):
            read()
    assert contents(tmp_path) == before


def test_importing_every_name_leaves_pythons_own_open():
    names = {}
    exec("from rbstorage import *", names)
    assert "resume" in names and "open" not in names
