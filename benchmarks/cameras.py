"""Colour and depth from dm_control's cameras under a seeded random policy, kept in the cache."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from benchmarks import recordings
from benchmarks.timing import one_torch_thread
from rbstorage.demo.envs import make_env

SIZE = 128
# The task and the camera. The first follows the body, the second rides on it, the last is fixed.
CAMERAS = {
    "walker": ("walker-walk", "side"),
    "quadruped": ("quadruped-walk", "egocentric"),
    "reacher": ("reacher-easy", "fixed"),
}


class Footage(NamedTuple):
    # uint8, with the colours last.
    colour: np.ndarray
    # float32, in metres.
    depth: np.ndarray


def shoot(name: str, frames: int) -> Footage:
    path = recordings.CACHE_DIR / f"camera_{name}-{frames}.npz"
    if not path.exists():
        recordings.save_arrays(_render(*CAMERAS[name], frames)._asdict(), path)
    with np.load(path) as arrays:
        return Footage(**arrays)


def _render(task: str, camera: str, frames: int) -> Footage:
    env, colour, depth = make_env(f"dm_control:{task}", size=SIZE, stack=1), [], []
    with torch.random.fork_rng(devices=[]), one_torch_thread():
        env.set_seed(recordings.SEED)
        torch.manual_seed(recordings.SEED)
        state, physics = env.reset(), env.base_env.physics
        for _ in range(frames):
            colour.append(physics.render(SIZE, SIZE, camera).copy())
            depth.append(physics.render(SIZE, SIZE, camera, depth=True).copy())
            _, state = env.step_and_maybe_reset(env.rand_action(state))
    env.close()
    return Footage(np.stack(colour), np.stack(depth))
