"""Stable-Baselines3's own DQN: its wall time on Pong, and the size of a million steps."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import rbstorage
from benchmarks import machine, scenes
from benchmarks.contenders import DEFAULT, SB3
from benchmarks.recordings import Recording
from benchmarks.replay import Replay
from benchmarks.report import Report, Target
from benchmarks.scale import Scale
from benchmarks.timing import speedup, take_turns

_ROWS_CHECKED = 2000


def run(scale: Scale, directory: Path) -> Report:
    ((_, recording),) = scenes.load(scale, ["pong"])
    with machine.scratch(directory) as parent:
        ratio = _wall_time(scale, parent / "timed")
        disk_bytes, ram_bytes = _fill(recording, scale.restart_rows, parent / "filled")
    steps = f"{scale.restart_rows:,} steps"
    targets = [
        Target(
            f"DQN on Pong: wall time over that with the buffer of {SB3}",
            ratio,
            "at most",
            1.03,
            aim=1,
        ),
        Target(f"{steps}: GB of disk", disk_bytes / 1e9, "at most", 1, aim=0.3),
        Target(f"{steps}: MB of private memory", ram_bytes / 1e6, "at most", 200, aim=50),
    ]
    return Report(targets=targets)


def _dqn(env: Any, capacity: int, learning_starts: int, directory: Path | None) -> Any:
    """With our buffer if there is a `directory`."""
    from stable_baselines3 import DQN

    return DQN(
        "CnnPolicy",
        env,
        buffer_size=capacity,
        learning_starts=learning_starts,
        replay_buffer_class=directory and rbstorage.sb3.ReplayBuffer,
        replay_buffer_kwargs=directory and {"scratch_dir": directory},
        seed=0,
        device="cpu",
    )


def _wall_time(scale: Scale, directory: Path) -> float:
    import ale_py
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gym.register_envs(ale_py)
    models = {}
    for name, place in ((DEFAULT, directory), (SB3, None)):
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
        start = scale.speed_rows // 4
        models[name] = _dqn(env, scale.large_rows, start, place).learn(start)
    calls = {
        name: functools.partial(model.learn, 4 * scale.rounds, reset_num_timesteps=False)
        for name, model in models.items()
    }
    timings = take_turns(calls, 2 * scale.rounds)
    models[DEFAULT].replay_buffer.close()
    return speedup(timings, SB3, DEFAULT)


class _Replayed(gym.Env):
    """Plays a recording back, whatever the actions. Every lap's frames are new."""

    action_space = gym.spaces.Discrete(6)

    def __init__(self, recording: Recording) -> None:
        self._replay, self._steps = Replay(recording), []
        self.observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)

    def _coming(self) -> tuple[np.ndarray, np.ndarray, bool]:
        if not self._steps:
            rows = self._replay.take(25)
            keys = ("pixels", ("next", "pixels"), ("next", "done"))
            self._steps = list(zip(*(rows[key].numpy() for key in keys), strict=True))[::-1]
        return self._steps[-1]

    def reset(self, **options: Any) -> tuple[np.ndarray, dict]:
        return self._coming()[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        _, obs, done = self._coming()
        self._steps.pop()
        return obs, 0.0, bool(done[0]), False, {}


def _fill(recording: Recording, steps: int, directory: Path) -> tuple[int, int]:
    """The disk that a full buffer takes, and the most that it adds to the process's memory."""
    env, source = _Replayed(recording), Replay(recording)
    model = _dqn(env, steps, steps, directory)
    before = machine.settled_private_bytes()
    with machine.Peak(machine.private_bytes) as peak:
        buffer = model.learn(steps).replay_buffer
        buffer.sample(32)
        peak.look()
    for row in range(0, steps, max(steps // _ROWS_CHECKED, 1)):
        source.skip_to(row)
        expected = source.take(1)
        for stored, key in (
            (buffer.observations, "pixels"),
            (buffer.next_observations, ("next", "pixels")),
        ):
            if not np.array_equal(stored[row], expected[key].numpy()):
                raise AssertionError(f"Row {row:,} is not the one that was added.")
    disk_bytes = machine.du(directory)
    buffer.close()
    return disk_bytes, peak.value - before
