import dataclasses
import json
import os

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import Bounded
from torchrl.envs import StepCounter, TransformedEnv

import rbstorage
from rbstorage import FrameStack, plan
from rbstorage.units import format_size
from tests import oracle
from tests.planner import envs

MACHINE = {"disk": "100GB", "ram": "48GB"}
CARTPOLE = (4, 3, 84, 84)
PLANE_BYTES = envs.SIDE**2


def frames_per_step(planned, plane_bytes=PLANE_BYTES):
    return planned.deduplicated_bytes / planned.max_size / plane_bytes


@pytest.mark.parametrize(
    ("shape", "planes"),
    [
        ((4, 3, 84, 84), 3),
        ((4, 84, 84), 1),
        ((12, 84, 84), 3),
        ((4, 1, 84, 84), 1),
        ((84, 84, 12), 3),
        ((4, 84, 84, 3), 3),
        ((3, 84, 84), 3),
        ((84, 84), 1),
        ((2, 4, 3, 84, 84), 6),
    ],
)
def test_a_shape_is_assumed_to_bring_one_raw_frame_a_step(shape, planes):
    planned = plan(shape, 10**6, compression="zstd", **MACHINE)
    assert frames_per_step(planned, 84 * 84) == pytest.approx(planes, rel=0.03)
    assert planned.stock_bytes == pytest.approx(2e6 * torch.Size(shape).numel(), rel=0.01)
    assert (planned.compressed, planned.compressed_bytes) == (False, None)
    assert planned.stored_bytes == planned.deduplicated_bytes
    assert any("no compression" in note for note in planned.assumed)
    assert planned.measured == ()
    assert not any("--stack" in sentence for sentence in planned.advice)


@pytest.mark.parametrize(
    ("shape", "depth", "dim"),
    [
        ((9, 84, 84), 3, -3),
        ((3, 3, 84, 84), 3, -4),
        ((84, 84, 4), 4, -1),
        ((224, 224, 4), 4, -1),
        ((2, 3, 224, 224), 2, -4),
    ],
)
def test_a_shape_that_may_be_a_stack_is_read_cautiously(shape, depth, dim):
    planned = plan(shape, 10**6, **MACHINE)
    stacked = plan(shape, 10**6, frames={"pixels": FrameStack(depth, dim)}, **MACHINE)
    assert planned.stored_bytes == pytest.approx(1e6 * torch.Size(shape).numel(), rel=0.03)
    assert stacked.stored_bytes == pytest.approx(planned.stored_bytes / depth, rel=0.03)
    other = planned.advice[0]
    assert f"--stack {depth}" in other and f"takes {format_size(stacked.stored_bytes)}" in other
    assert not any("--stack" in sentence for sentence in stacked.advice)


def test_frames_names_a_stack_or_turns_sharing_off():
    state = torch.randn(203, 50).unfold(0, 4, 1).transpose(1, 2).reshape(200, 200)
    rows = TensorDict({"state": state}, [200])
    dense = plan(rows, 10**5, **MACHINE)
    shared = plan(rows, 10**5, frames={"state": FrameStack(4)}, **MACHINE)
    assert dense.stored_bytes >= dense.stock_bytes
    assert shared.stored_bytes < 0.35 * dense.stored_bytes
    unshared = plan(CARTPOLE, 1000, frames=None)
    assert unshared.stored_bytes >= unshared.stock_bytes


@pytest.mark.parametrize(("batch_size", "ndim"), [((), 1), ((3,), 1), ((3,), 2)])
def test_a_rollout_measures_sharing_across_resets(batch_size, ndim):
    steps = 3 * envs.EPISODE_STEPS * torch.Size(batch_size).numel()
    planned = plan(envs.make_env(batch_size), 10**6, ndim=ndim, rollout_steps=steps, **MACHINE)
    new_frames = 1 + 2 / (3 * envs.EPISODE_STEPS - 1)
    assert (
        f"in {steps} steps, each added {new_frames:.2f} new frames to the 8 " in planned.measured[1]
    )
    assert planned.compressed_bytes < planned.deduplicated_bytes / 3
    assert planned.max_size % torch.Size(batch_size if ndim > 1 else ()).numel() == 0


def test_a_rollout_has_a_second_episode_even_if_the_first_never_ends():
    env, counts = TransformedEnv(envs.Wanderer(), StepCounter()), []

    def watch(td):
        counts.append(int(td["step_count"]))
        return td.set("action", torch.tensor(1))

    plan(env, 10**5, rollout_steps=320, policy=watch)
    assert (len(counts), counts.count(0)) == (320, 2)


def test_a_policy_acts_in_the_rollout():
    def moves_every_fourth_step(td):
        return td.set("action", (td["step_count"][0] % 4 == 0).long())

    env = envs.make_env()
    busy = plan(env, 10**5, rollout_steps=80)
    calm = plan(env, 10**5, rollout_steps=80, policy=moves_every_fourth_step)
    assert calm.deduplicated_bytes < 0.4 * busy.deduplicated_bytes


@pytest.mark.parametrize(
    "source_of",
    [
        lambda env: env.specs,
        lambda env: env.observation_spec,
        lambda env: env.observation_spec["pixels"],
        lambda env: env.fake_tensordict(),
        lambda env: env.fake_tensordict().expand(100),
        lambda env: env.rollout(3),
    ],
)
def test_specs_and_placeholders_count_as_shapes(source_of):
    planned = plan(source_of(envs.make_env()), 10**6, **MACHINE)
    assert planned.stock_bytes == pytest.approx(8e6 * PLANE_BYTES, rel=0.01)
    assert 1 < frames_per_step(planned) < 1.15
    assert planned.compressed_bytes is None
    assert any("stacks 4 frames" in note for note in planned.assumed)


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: rows["pixels"],
        lambda rows: rows["pixels"].numpy(),
        lambda rows: {"pixels": rows["pixels"]},
        lambda rows: list(rows.unbind(0)),
        lambda rows: rows["pixels"].permute(0, 2, 3, 1),
    ],
)
def test_example_data_in_any_form(form):
    planned = plan(form(oracle.steps(0, 40)), 10**6, **MACHINE)
    assert 1 < frames_per_step(planned) < 1.15
    assert planned.compressed_bytes is not None


def test_stacks_that_share_nothing_are_planned_in_full():
    rows = torch.randint(0, 256, (40, 4, 32, 32), dtype=torch.uint8)
    planned = plan(rows, 10**6, disk="1GB", ram="1GB")
    assert frames_per_step(planned) == pytest.approx(4, rel=0.05)
    assert planned.stored_bytes >= 4 * 32 * 32 * 10**6


def test_text_is_measured():
    texts = NonTensorStack(*(f"{row:0500}" for row in range(40)))
    planned = plan(TensorDict({"text": texts}, [40]), 10**5, **MACHINE)
    assert planned.stored_bytes == pytest.approx(556 * 10**5, rel=0.03)


@pytest.mark.parametrize("source", [CARTPOLE, (17,)])
def test_max_steps_is_the_boundary(source):
    small = {"disk": "10GB", "ram": "8GB"}
    first = plan(source, 1000, **small)
    on_disk, in_all = first.max_steps_on_disk, first.max_steps
    sizes = (on_disk, on_disk + 1, in_all, in_all + 1)
    plans = [plan(source, size, **small) for size in sizes]
    assert [each.verdict for each in plans] == ["disk", "ram", "ram", "no"]
    assert [each.fits for each in plans] == [True, True, True, False]
    assert {each.max_steps for each in plans} == {in_all}


@pytest.mark.parametrize(("compression", "compresses"), [("auto", True), ("none", False)])
def test_the_largest_size_says_whether_it_counts_on_compression(compression, compresses):
    planned = plan(oracle.steps(0, 40), 1000, compression=compression, disk="1GB", ram="48GB")
    assert planned.compressed == planned.max_steps_compressed == compresses
    assert (planned.max_steps_on_disk * PLANE_BYTES > 1e9) == compresses
    assert ("Largest max_size, compressed" in str(planned)) == compresses


def test_runs_and_ranks_share_the_machine(monkeypatch):
    alone, shared = (plan(CARTPOLE, 10**6, runs=runs, **MACHINE) for runs in (1, 8))
    assert shared.disk_room_bytes == alone.disk_room_bytes // 8
    assert (alone.fits, shared.fits) == (True, False)
    assert shared.disk_full_at_step < shared.ram_full_at_step < 10**6
    for name, value in {"RANK": "0", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    assert plan(CARTPOLE, 10**6, **MACHINE) == shared


def test_the_index_needs_ram_even_with_a_large_disk():
    planned = plan(CARTPOLE, 10**8, disk="100TB", ram="4GB")
    assert planned.index_bytes > 4e9 and planned.peak_bytes < planned.disk_room_bytes
    assert not planned.fits
    assert "of RAM, which is more than there is" in str(planned)


def test_the_call_fits_and_keeps_the_options(tmp_path):
    options = {"backend": "zarr", "frames": {("a", "b"): FrameStack(2)}, "ram_budget": 0}
    directory = tmp_path / 'a "b" c'
    planned = plan(CARTPOLE, 10**7, directory, **options, **MACHINE)
    names = {"SafeMemmapStorage": lambda *a, **k: (a, k), "FrameStack": FrameStack}
    (size,), given = eval(planned.call, names)
    assert given == {"scratch_dir": str(directory), **options}
    assert not planned.fits and plan(CARTPOLE, size, **given, **MACHINE).fits
    assert plan(CARTPOLE, 10**6, disk=0, ram=0).call is None


def test_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    plan(oracle.steps(0, 40), 1000, tmp_path / "new" / "run")
    plan(oracle.steps(0, 40), 1000)
    assert list(tmp_path.iterdir()) == []


def test_the_result_is_frozen_and_prints_keys_as_they_are():
    name = "[bold]<b>:smile:[/x]"
    planned = plan({name: oracle.steps(0, 40)["pixels"]}, 10**6, **MACHINE)
    with pytest.raises(dataclasses.FrozenInstanceError):
        planned.fits = False
    assert str(planned).count(name) == 2 and "\x1b" not in str(planned)
    assert "[bold]&lt;b&gt;:smile:[/x]" in planned._repr_html_()
    assert json.loads(json.dumps(planned.as_dict()))["peak_bytes"] == planned.peak_bytes


@pytest.mark.parametrize(
    ("source", "options", "error", "text"),
    [
        ("ALE/Pong-v5", {}, TypeError, "not a str"),
        (envs.make_env, {}, TypeError, "Call it first"),
        ((), {}, ValueError, "positive lengths"),
        ((4, 0, 84), {}, ValueError, "positive lengths"),
        (torch.zeros(0, 32, 32), {}, ValueError, "at least one row"),
        (Bounded(0, 1, (3,)), {"ndim": 2}, ValueError, "ndim=1"),
        (CARTPOLE, {"policy": print}, TypeError, "needs an environment"),
        (CARTPOLE, {"compresion": "zstd"}, TypeError, "plan.*'compresion'"),
        (CARTPOLE, {"compression": "lz4"}, ValueError, "compression must be"),
        (CARTPOLE, {"runs": 0}, ValueError, "runs must be"),
        (CARTPOLE, {"disk": "lots"}, ValueError, "disk='lots'"),
        (CARTPOLE, {"scratch_dir": f"{__file__}/run"}, NotADirectoryError, "is a file"),
        (CARTPOLE, {"frames": {"pixels": FrameStack(5, -4)}}, rbstorage.SchemaError, "5 frames"),
    ],
)
def test_bad_arguments_are_named(source, options, error, text):
    with pytest.raises(error, match=text):
        plan(source, 1000, **options)


def test_the_call_keeps_options_that_take_no_space():
    planned = plan(CARTPOLE, 1000, shared_init=True, device=torch.device("cpu"), **MACHINE)
    assert planned.call == 'SafeMemmapStorage(1_000, device="cpu", shared_init=True)'


def test_a_call_with_a_smaller_size_says_so():
    assert repr(plan(CARTPOLE, 10**8, **MACHINE)).endswith("# smaller, to fit")
    assert repr(plan(CARTPOLE, 10**6, **MACHINE)).endswith("(1_000_000)")


def test_a_shape_may_hold_numpy_integers():
    shape = tuple(torch.tensor(CARTPOLE).numpy())
    assert plan(shape, 1000, **MACHINE) == plan(CARTPOLE, 1000, **MACHINE)


def test_the_name_of_an_environment_is_sent_to_the_command():
    with pytest.raises(TypeError, match="--env ALE/Pong-v5"):
        plan("ALE/Pong-v5", 1000)


def test_a_volume_that_states_no_size_is_not_called_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((4096, 4096, *[0] * 7, 255)))
    planned = plan(CARTPOLE, 1000, tmp_path)
    assert any("states no size" in note for note in planned.assumed)
    assert not any("free in" in note for note in planned.measured)
