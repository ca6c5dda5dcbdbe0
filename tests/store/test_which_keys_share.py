"""Which keys are cut into planes, and along which axes."""

import re
import warnings

import pytest
import torch
from tensordict import TensorDict

import rbstorage
from rbstorage import StorageFullError, StorageWarning
from rbstorage.units import parse_size
from tests import oracle
from tests.buffers import buffer, rows_of

pytestmark = pytest.mark.filterwarnings("error::rbstorage.StorageWarning")


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def transitions(values, key="state"):
    return TensorDict({key: values[:-1], ("next", key): values[1:]}, [len(values) - 1])


def states(steps, width=512):
    return transitions(torch.randn(steps + 1, width))


def views(steps, agents=20):
    """What each agent sees of a grid world: a mostly empty 13x13 patch."""
    return transitions((torch.rand(steps + 1, agents, 13, 13, 5) < 0.01).float(), "view")


def fill(rb, rows, batch=20):
    """Check the buffer against a dense one, and return its statistics."""
    dense = oracle.reference(rb.storage.max_size)
    for part in rows.split(batch):
        rb.extend(part.clone())
        dense.extend(part.clone())
    oracle.assert_same(rows_of(rb), rows_of(dense))
    return rb.storage.stats()


@pytest.mark.parametrize("config", ["raw", "delta"])
@pytest.mark.parametrize(
    ("length", "frame", "planes"),
    [
        (16, (24, 32, 3), 3),
        (32, (24, 32, 3), 3),
        (24, (24, 32, 3), 3),
        (64, (48, 20, 3), 3),
        (16, (3, 24, 32), 3),
        (16, (24, 32, 1), 1),
        (16, (24, 32), 1),
    ],
)
def test_overlapping_clips_store_each_frame_once(config, length, frame, planes):
    video = noise(39 + length, *frame)
    clips = video.unfold(0, length, 1).movedim(-1, 1)
    rb = buffer(40, config)
    with rb.storage:
        assert fill(rb, TensorDict(video=clips, batch_size=[40])).planes == len(video) * planes


@pytest.mark.parametrize("shape", [(84, 84, 16), (60, 80, 24), (84, 84, 16, 3)])
def test_deep_stacks_after_the_image_are_not_taken_for_clips(shape):
    height, width, depth, *colours = shape
    stacks = noise(19 + depth, height, width, *colours).unfold(0, depth, 1).movedim(-1, 3)
    rb = buffer(20)
    with rb.storage:
        stats = fill(rb, TensorDict(pixels=stacks, batch_size=[20]))
    assert stats.planes == (19 + depth) * torch.Size(colours).numel()


@pytest.mark.parametrize("shape", [(3, 3, 24, 32), (4, 24, 32, 3), (4, 24, 32), (2, 3, 32, 32)])
@pytest.mark.parametrize("has_next", [True, False])
def test_cameras_in_one_key_are_not_taken_for_a_spoiled_stack(shape, has_next):
    rows = transitions(noise(*shape) // 2 + noise(201, *shape) // 8, "cameras")
    rows = rows if has_next else rows.exclude("next")
    rb = buffer(200)
    with rb.storage:
        fill(rb, rows)
    assert not any("shares few" in each for each in rbstorage.plan(rows, 200).advice)


@pytest.mark.parametrize("has_next", [True, False])
def test_feature_maps_cost_no_more_than_dense_storage(has_next):
    rows = transitions(torch.randn(201, 64, 16, 16).half(), "features")
    rows = rows if has_next else rows.exclude("next")
    rb = buffer(200, "delta")
    with rb.storage:
        stats = fill(rb, rows)
    assert stats.saving > (1.95 if has_next else 0.99)
    assert stats.planes <= 201


@pytest.mark.parametrize("config", ["delta", "zstd", "zarr-zstd"])
@pytest.mark.parametrize(("source", "saving"), [(states, 1.6), (views, 20)])
def test_all_shares_other_large_keys(config, source, saving):
    rows = source(300).set("small", torch.randn(300, 63))
    usual, shared = buffer(100, config), buffer(100, config, frames="all")
    with usual.storage, shared.storage:
        assert fill(usual, rows[:100]).planes == 0
        assert fill(shared, rows[:100]).saving > saving
        shared.empty()
        fill(shared, rows)


@pytest.mark.parametrize("frames", ["all", "auto"])
@pytest.mark.parametrize("route", ["loads", "resume", "resume from a checkpoint"])
def test_all_survives_a_restart(tmp_path, route, frames):
    rows, run, checkpoint = states(80), tmp_path / "run", tmp_path / "checkpoint"
    first = buffer(100, frames="all", scratch_dir=run)
    with first.storage:
        fill(first, rows[:40])
        rbstorage.save(first, checkpoint)
    rb = buffer(100, frames=frames, scratch_dir=run if route == "resume" else tmp_path / "new")
    with rb.storage:
        if route == "loads":
            rb.loads(checkpoint)
        else:
            assert rbstorage.resume(rb, None if route == "resume" else checkpoint) == 40
        rb.extend(rows[40:].clone())
        oracle.assert_same(rows_of(rb).exclude("index"), rows)
        assert rb.storage.stats().planes == 81


def test_all_leaves_keys_dense_rather_than_run_out_of_kinds():
    rows = TensorDict({f"key {at}": torch.randn(20, 64 + at) for at in range(40)}, [20])
    rb = buffer(20, frames="all")
    with rb.storage:
        fill(rb, rows.set("pixels", noise(20, 32, 32)))


@pytest.mark.parametrize(
    ("source", "is_named"),
    [(states, True), (views, True), (lambda steps: states(steps).exclude("next"), False)],
)
def test_all_is_named_only_where_it_saves_a_third(source, is_named):
    rows = source(100)
    rb = buffer(10_000, "delta", disk_budget="10MB", ram_budget=0)
    with rb.storage, pytest.raises(StorageFullError) as refusal:
        rb.extend(rows)
    assert ('frames="all"' in str(refusal.value)) == is_named
    assert ('frames="all"' in str(rbstorage.plan(rows, 10_000))) == is_named


@pytest.mark.parametrize(("width", "is_named"), [(2048, True), (64, False)])
def test_a_forecast_of_frames_names_all_only_where_it_saves_a_third(width, is_named):
    rows = states(1200, width).set("pixels", noise(1200, 64, 64))
    budget = 5000 * (8 * width + 3000)
    rb = buffer(5000, disk_budget=budget, ram_budget=0, preflight="warn")
    with rb.storage, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", StorageWarning)
        for part in rows.split(100):
            rb.extend(part)
    (message,) = (str(each.message) for each in caught if each.category is StorageWarning)
    assert ('frames="all"' in message) == is_named


def test_the_repr_adds_up():
    rb = buffer(20_000, "delta")
    with rb.storage:
        rb.extend(oracle.steps(0, 200).set("state", torch.randn(200, 32)))
        text = repr(rb.storage)
    sizes = {
        name: parse_size(size, name) for name, size in re.findall(r"(\w+)=([\d.]+ \w?B)", text)
    }
    saving = float(re.search(r"saving=([\d.]+)x", text)[1])
    assert sizes["logical"] / sizes["stored"] == pytest.approx(saving, rel=0.03)
    assert sizes["stored"] + sizes["reserved"] == pytest.approx(sizes["disk"], rel=0.03)


@pytest.mark.parametrize(
    ("frame", "depth", "axis"), [((30, 40), 16, 3), ((64, 64, 3), 24, 3), ((64, 96), 64, 1)]
)
@pytest.mark.parametrize("has_next", [True, False])
def test_the_first_rows_show_which_of_three_long_axes_slides(frame, depth, axis, has_next):
    rows = transitions(noise(20 + depth, *frame).unfold(0, depth, 1).movedim(-1, axis))
    rb = buffer(20)
    with rb.storage:
        stats = fill(rb, rows if has_next else rows.exclude("next"))
    assert stats.planes == (19 + depth + has_next) * torch.Size(frame[2:]).numel()


def test_a_feature_map_that_stays_the_same_for_an_episode_is_stored_once():
    goals = torch.randn(4, 64, 16, 16).repeat_interleave(25, 0)
    rb = buffer(100)
    with rb.storage:
        assert fill(rb, TensorDict(goal=goals, batch_size=[100])).planes == 4


def test_one_first_row_does_not_make_a_stack_a_feature_map():
    stacks = noise(51, 32, 32).unfold(0, 32, 1).movedim(-1, 1)
    rb = buffer(20)
    with rb.storage:
        assert fill(rb, TensorDict(pixels=stacks, batch_size=[20]), batch=1).planes == 51


def test_advice_on_all_never_fails_for_want_of_kinds():
    rows = TensorDict({f"key {at}": torch.randn(20, 64 + at) for at in range(28)}, [20])
    rows.update({f"image {at}": noise(20, 16, 16 + at) for at in range(5)})
    assert rbstorage.plan(rows, 20).fits
    rows.update({f"image {at}": noise(20, 16, 16 + at) for at in range(34)})
    rb = buffer(10**5, frames=None, disk_budget="1MB", ram_budget=0)
    with rb.storage, pytest.raises(StorageFullError):
        rb.extend(rows)


@pytest.mark.parametrize("case", ["every second step of cameras", "smooth clips"])
def test_rows_that_share_nothing_by_nature_are_not_taken_for_a_spoiled_stack(case):
    if case == "smooth clips":
        video = torch.randn(1600, 24, 32).cumsum(0) + torch.arange(1600)[:, None, None]
        rows = TensorDict(video=video.view(200, 8, 24, 32), batch_size=[200])
    else:
        rows = transitions(noise(4, 24, 32) // 2 + noise(401, 4, 24, 32) // 8)[::2]
    rb = buffer(200)
    with rb.storage:
        fill(rb, rows)
