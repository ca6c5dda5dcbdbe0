import ctypes.util
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchrl.collectors import Collector

from benchmarks import recordings
from rbstorage.demo.envs import make_env

pytest.importorskip("ale_py")
gymnasium = pytest.importorskip("gymnasium")

CAN_RENDER = importlib.util.find_spec("dm_control") and ctypes.util.find_library("OSMesa")
needs_dm_control = pytest.mark.skipif(
    not CAN_RENDER,
    reason="needs dm_control and libosmesa6",
)


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "CACHE_DIR", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "steps", "min_resets"),
    [("breakout", 400, 1), pytest.param("cartpole", 6, 0, marks=needs_dm_control)],
)
def test_rows_equal_a_collectors_rollout(cache_dir, name, steps, min_resets):
    recording = recordings.record(name, steps)
    actions = iter(recording.rows(0, 1)["action"])  # the collector tries its policy once
    env = make_env(recordings.ENV_NAMES[name])
    env.set_seed(recordings.SEED)
    collector = Collector(
        env,
        lambda state: state.set("action", next(actions)),
        frames_per_batch=steps,
        total_frames=steps,
        use_buffers=False,
        trust_policy=True,
    )
    actions = iter(recording.rows(0, steps)["action"])
    (expected,) = list(collector)
    collector.shutdown()

    assert expected["next", "done"].sum() >= min_resets
    for start in (0, steps // 2):
        actual = recording.rows(start, steps)
        torch.testing.assert_close(actual.to_dict(), expected[start:].to_dict(), rtol=0, atol=0)


def test_a_longer_recording_serves_a_shorter_request(cache_dir):
    fresh = recordings.record("pong", 20)
    (cache_dir / "pong-20.npz").unlink()
    recordings.record("pong", 40)
    served = recordings.record("pong", 20)
    assert [path.name for path in cache_dir.iterdir()] == ["pong-40.npz"]
    assert len(served) == 20
    np.testing.assert_array_equal(served.frames, fresh.frames)
    with pytest.raises(ValueError, match="0 to 21 are outside a recording of 20"):
        served.rows(0, 21)


def test_size_and_stack_shape_the_pixels():
    pixels = make_env("ALE/Pong-v5", size=32, stack=3).reset()["pixels"]
    assert (pixels.shape, pixels.dtype) == ((3, 32, 32), torch.uint8)


def test_other_gymnasium_environments_are_drawn_in_colour(monkeypatch):
    class Orange(gymnasium.Env):
        def __init__(self, render_mode):
            self.metadata = {"render_modes": ["rgb_array"]}
            self.render_mode = render_mode
            self.observation_space = self.action_space = gymnasium.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 0.0, False, False, {}

        def render(self):
            return np.full((40, 60, 3), (255, 128, 0), np.uint8)[::-1]

    spec = gymnasium.envs.registration.EnvSpec("Orange-v0", lambda **options: Orange(**options))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    pixels = make_env(spec.id, size=20).rollout(2)["next", "pixels"]
    assert pixels.shape == (2, 4, 3, 20, 20)
    assert (pixels.movedim(2, -1) == torch.tensor([255, 128, 0])).all()


@pytest.mark.slow
@needs_dm_control
def test_rendering_survives_an_optimizer_and_exits_quietly():
    script = (
        "import torch; from rbstorage.demo.envs import make_env;"
        "env = make_env('dm_control:cartpole-swingup'); env.reset();"
        "torch.optim.SGD([torch.zeros(1)]); import torch._dynamo"
    )
    environment = {key: value for key, value in os.environ.items() if key != "MUJOCO_GL"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ALE/Pnog-v5", {}, "Similar names: ALE/Pong-v5"),
        ("ALE/Pong-v5", {"size": 0}, "size must be .* got 0"),
        ("ALE/Pong-v5", {"stack": 2.5}, "stack must be .* got 2.5"),
        pytest.param(
            "dm_control:cartpole", {}, "Similar names: dm_control:cartpole-", marks=needs_dm_control
        ),
    ],
)
def test_bad_arguments_name_the_remedy(name, options, message):
    with pytest.raises(ValueError, match=message):
        make_env(name, **options)


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [("ale_py", "ALE/Pong-v5", "demo"), ("dm_control", "dm_control:walker-walk", "dm-control")],
)
def test_a_missing_package_names_its_extra(monkeypatch, module, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'rbstorage\[{extra}\]'"):
        make_env(name)
