"""Seeded random-policy rollouts of real environments, cached with each frame once.

`python -m benchmarks.recordings NAME STEPS` fills the cache ahead of time.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.envs import Compose, EnvBase, GrayScale, GymEnv, Resize, ToTensorImage, TransformedEnv

from benchmarks.timing import one_torch_thread
from rbstorage.demo.envs import make_env

ENV_NAMES = {
    "pong": "ALE/Pong-v5",
    "breakout": "ALE/Breakout-v5",
    "seaquest": "ALE/Seaquest-v5",
    "spaceinvaders": "ALE/SpaceInvaders-v5",
    "mspacman": "ALE/MsPacman-v5",
    "qbert": "ALE/Qbert-v5",
    "cartpole": "dm_control:cartpole-swingup",
    "walker": "dm_control:walker-walk",
}
FLOAT_PONG = "pong_float32"
NAMES = (*ENV_NAMES, FLOAT_PONG)
CACHE_DIR = Path(__file__).parent / ".cache"
SEED = 0
STACK = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """`frames` holds each episode's reset frame, then one frame a step; the rest, a row a step."""

    frames: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    episode: np.ndarray

    def __len__(self) -> int:
        return len(self.action)

    def planes(self) -> np.ndarray:
        """A view of `frames` whose last two axes are the height and the width."""
        return self.frames

    def _observations(self, stacks: np.ndarray) -> torch.Tensor:
        """`stacks` numbers the latest `STACK` frames of each row, oldest first."""
        return torch.from_numpy(self.frames[stacks])

    def rows(self, start: int, stop: int) -> TensorDict:
        """Steps `start` to `stop`, as a torchrl Collector yields them."""
        if not 0 <= start <= stop <= len(self):
            raise ValueError(f"Rows {start} to {stop} are outside a recording of {len(self)}.")
        episode = self.episode[start:stop]
        newest = np.arange(start, stop) + episode
        reset_frame = np.searchsorted(self.episode, episode) + episode
        window = np.maximum(newest[:, None] + np.arange(1 - STACK, 2), reset_frame[:, None])
        terminated = torch.tensor(self.terminated[start:stop])
        truncated = torch.tensor(self.truncated[start:stop])
        return TensorDict(
            {
                "pixels": self._observations(window[:, :-1]),
                "action": torch.tensor(self.action[start:stop]),
                "done": torch.zeros_like(terminated),
                "terminated": torch.zeros_like(terminated),
                "truncated": torch.zeros_like(terminated),
                ("next", "pixels"): self._observations(window[:, 1:]),
                ("next", "reward"): torch.tensor(self.reward[start:stop]),
                ("next", "done"): terminated | truncated,
                ("next", "terminated"): terminated,
                ("next", "truncated"): truncated,
                ("collector", "traj_ids"): torch.tensor(episode),
            },
            batch_size=[stop - start],
        )


def record(name: str, steps: int) -> Recording:
    """The first `steps` steps of `name`, from the shortest cached recording that has them."""
    if name not in NAMES:
        raise ValueError(f"Unknown recording {name!r}; choose from {', '.join(NAMES)}.")
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}.")
    cached_steps = (int(path.stem.rpartition("-")[2]) for path in CACHE_DIR.glob(f"{name}-*.npz"))
    enough_steps = min((count for count in cached_steps if count >= steps), default=steps)
    path = CACHE_DIR / f"{name}-{enough_steps}.npz"
    if not path.exists():
        save_arrays(vars(_roll_out(name, steps)), path)
    with np.load(path) as arrays:
        columns = {key: arrays[key][:steps] for key in arrays if key != "frames"}
        return Recording(frames=arrays["frames"][: steps + columns["episode"][-1] + 1], **columns)


def _float_pong() -> EnvBase:
    """The transforms of torchrl's Atari recipes. `Recording.rows` stacks as `CatFrames(4)` does."""
    base = GymEnv(ENV_NAMES["pong"], from_pixels=True, categorical_action_encoding=True)
    return TransformedEnv(base, Compose(ToTensorImage(), GrayScale(), Resize(84, 84)))


def _roll_out(name: str, steps: int) -> Recording:
    env = _float_pong() if name == FLOAT_PONG else make_env(ENV_NAMES[name], stack=1)
    frames: list[np.ndarray] = []
    columns: dict[str, list[np.ndarray]] = {"reward": [], "terminated": [], "truncated": []}
    actions, episodes = [], []
    episode, done = -1, True
    # The caller's random numbers must not depend on whether the cache was warm.
    # Frames this small gain nothing from threads, and lose much if the other cores are busy.
    with torch.random.fork_rng(devices=[]), one_torch_thread():
        env.set_seed(SEED)
        torch.manual_seed(SEED)
        for _ in range(steps):
            if done:
                state = env.reset()
                frames.append(state["pixels"][0].numpy().copy())
                episode += 1
            step = env.rand_step(state)
            frames.append(step["next", "pixels"][0].numpy().copy())
            actions.append(step["action"].numpy().copy())
            episodes.append(episode)
            for key, column in columns.items():
                column.append(step["next", key].numpy().copy())
            done = bool(step["next", "done"])
            state = env.step_mdp(step)
    env.close()
    return Recording(
        frames=np.stack(frames),
        action=np.stack(actions),
        episode=np.array(episodes, dtype=np.int64),
        **{key: np.stack(column) for key, column in columns.items()},
    )


def save_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = Path(directory) / path.name
        np.savez_compressed(draft, **arrays)
        os.replace(draft, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Record an environment into the cache.")
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()
    frames = record(arguments.name, arguments.steps).frames
    print(f"{arguments.name}: {len(frames):,} frames of {frames.shape[1:]} in {CACHE_DIR}")
