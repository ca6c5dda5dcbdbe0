"""Each frame is stored once, however the stacks are laid out, padded and ordered."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer
from torchrl.envs import CatFrames
from torchrl.envs.transforms import MultiStepTransform

from rbstorage import FrameStack, SafeMemmapStorage, SchemaError, StorageWarning
from tests.oracle import assert_same, assert_same_rows, frame, reference, steps

COUNT = 40


def stored(storage, data):
    rb = TensorDictReplayBuffer(storage=storage)
    rb.extend(data.clone())
    assert_same(rb[torch.arange(len(data))].exclude("index"), data)
    return storage.stats()


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x.flatten(1, 2),
        lambda x: x.flatten(1, 2).permute(0, 2, 3, 1).contiguous(),
        lambda x: x.permute(0, 1, 3, 4, 2).contiguous(),
        lambda x: x.flatten(1, 2).contiguous(memory_format=torch.channels_last),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: x.to(torch.uint16),
        lambda x: x.double(),
    ],
)
def test_every_layout_shares(make_storage, arrange):
    data = steps(0, COUNT, (3, 20, 24))
    for key in ("pixels", ("next", "pixels")):
        data[key] = arrange(data[key])
    assert stored(make_storage(COUNT), data).planes == 3 * (COUNT + 4)


def test_cameras_of_several_sizes_share_under_any_name(make_storage):
    data = TensorDict(
        {"wrist": steps(0, COUNT, (16, 16)), "over head": steps(100, 100 + COUNT, (3, 20, 20))},
        [COUNT],
    )
    assert stored(make_storage(COUNT), data).planes == (1 + 3) * (COUNT + 4)


def test_shuffled_rows_written_one_at_a_time_share(make_storage):
    rb, dense = TensorDictReplayBuffer(storage=make_storage(COUNT)), reference(COUNT)
    for row in steps(0, COUNT)[torch.randperm(COUNT)]:
        rb.add(row.clone())
        dense.add(row.clone())
    assert_same_rows(rb, dense)
    assert rb.storage.stats().planes == COUNT + 4


@pytest.mark.parametrize(("padding", "value", "extra"), [("same", 0, 0), ("constant", 7, 1)])
def test_padding_after_a_reset_costs_at_most_one_frame(make_storage, padding, value, extra):
    frames = torch.stack([frame(number, (1, 32, 32)) for number in range(COUNT + 4)])
    episodes = frames.view(4, -1, 1, 32, 32)
    done = torch.zeros(4, COUNT // 4, 1, dtype=torch.bool)
    data = {"pixels": episodes[:, :-1], "next": {"pixels": episodes[:, 1:], "done": done}}
    data = TensorDict(data, [4, COUNT // 4], names=[None, "time"])
    keys = ["pixels", ("next", "pixels")]
    data = CatFrames(4, dim=-3, in_keys=keys, padding=padding, padding_value=value)(data)
    assert stored(make_storage(COUNT), data.reshape(-1)).planes == COUNT + 4 + extra


def test_multi_step_targets_share(make_storage):
    rb = TensorDictReplayBuffer(storage=make_storage(COUNT), transform=MultiStepTransform(3, 0.9))
    dense = reference(COUNT, transform=MultiStepTransform(3, 0.9))
    for start in range(0, COUNT, 10):
        rb.extend(steps(start, start + 10))
        dense.extend(steps(start, start + 10))
    assert_same_rows(rb, dense)
    assert rb.storage.stats().planes <= COUNT + 4


def test_parallel_environments_share(make_storage):
    rb, dense = TensorDictReplayBuffer(storage=make_storage(59, ndim=2)), reference(59, ndim=2)
    for start in range(0, 20, 5):
        batch = torch.stack([steps(100 * env + start, 100 * env + start + 5) for env in range(3)])
        rb.extend(batch.clone())
        dense.extend(batch.clone())
    assert_same_rows(rb, dense)
    assert rb.storage.max_size == dense.storage.max_size == 60
    assert rb.storage.stats().planes == 3 * 24


def stacked_states():
    states = torch.randn(COUNT + 4, 17).unfold(0, 4, 1).transpose(1, 2).flatten(1)
    return TensorDict({"state": states[:-1], "next": {"state": states[1:]}}, [COUNT])


def test_a_frame_stack_shares_vectors_and_covers_next(make_storage):
    storage = make_storage(COUNT, frames={"state": FrameStack(n=4, dim=-1)})
    assert stored(storage, stacked_states()).planes == COUNT + 4


def test_a_frame_stack_shares_images_joined_side_by_side(make_storage):
    data = steps(0, COUNT)
    for key in ("pixels", ("next", "pixels")):
        data[key] = torch.cat(data[key].unbind(1), -1)
    assert stored(make_storage(COUNT, frames={"pixels": FrameStack(4)}), data).planes == COUNT + 4


def test_nothing_is_shared_without_frames(make_storage):
    assert stored(make_storage(COUNT, frames=None), steps(0, COUNT)).planes == 0


@pytest.mark.parametrize(
    ("frames", "planes"),
    [
        ({"latent": None}, COUNT + 4),
        ({"latent": "null"}, COUNT + 4),
        ({"next": {"latent": None}}, 2 * COUNT + 4),
    ],
)
def test_a_key_can_be_left_out_of_the_frames(make_storage, frames, planes):
    data = steps(0, COUNT)
    data["latent"], data["next", "latent"] = torch.randint(256, (2, COUNT, 32, 32)).byte()
    assert stored(make_storage(COUNT, frames=frames), data).planes == planes


@pytest.mark.parametrize("count", [1, COUNT])
def test_a_latent_is_dense_but_a_float_image_that_compresses_is_not(make_storage, count):
    latent = TensorDict({"state": torch.randn(count, 32, 32).softmax(-1)}, [count])
    assert stored(make_storage(COUNT), latent).planes == 0
    assert stored(make_storage(COUNT, frames="all"), latent).planes == count
    assert stored(make_storage(COUNT), latent.apply(lambda x: x * (x > 0.15))).planes == count


def test_noisy_float_images_that_repeat_under_next_are_shared(make_storage):
    images = torch.randn(COUNT + 1, 32, 32)
    data = TensorDict({"depth": images[:-1], "next": {"depth": images[1:]}}, [COUNT])
    assert stored(make_storage(COUNT), data).planes == COUNT + 1


def test_a_frame_stack_that_does_not_divide_its_axis_is_refused():
    with SafeMemmapStorage(COUNT, frames={"state": FrameStack(n=5)}) as storage:
        with pytest.raises(SchemaError, match=r'"state" has shape \(68,\).* 5 frames'):
            stored(storage, stacked_states())
        assert not storage.initialized


def test_a_frame_stack_for_an_unknown_key_warns():
    storage = SafeMemmapStorage(COUNT, frames={"stat": FrameStack(n=4)})
    with storage, pytest.warns(StorageWarning, match='names "stat", but the data has "state"'):
        stored(storage, stacked_states())


def test_stacks_that_were_altered_after_stacking_warn_once():
    data = steps(0, 400)
    data["pixels"] = data["pixels"] + torch.rand(400, 4, 1, 1)
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(500))
    with rb.storage, pytest.warns(StorageWarning, match='"pixels" shares few frames') as caught:
        for part in data.split(50):
            rb.extend(part)
    assert len(caught) == 1
