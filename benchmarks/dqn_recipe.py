"""Pong as torchrl's Atari DQN recipe prepares it, with `VecNorm` after `CatFrames`.

These rows are collected live. No frame repeats in them, so a recording would take gigabytes.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import torch
from tensordict import TensorDict
from torchrl import envs
from torchrl.collectors import Collector

from benchmarks.recordings import ENV_NAMES, SEED, STACK
from benchmarks.replay import BATCH_ROWS

VECNORM = "pong_vecnorm"


def make_env(*, keep_frames: bool = False) -> envs.EnvBase:
    """With `keep_frames`, "frames" holds each stack as it was before `VecNorm`."""
    base = envs.GymEnv(
        ENV_NAMES["pong"],
        frame_skip=4,
        from_pixels=True,
        pixels_only=False,
        categorical_action_encoding=True,
    )
    copy = envs.RenameTransform(["pixels"], ["frames"], create_copy=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # The recipe uses the deprecated class.
        vecnorm = envs.VecNorm(in_keys=["pixels"])
    transforms = envs.Compose(
        envs.NoopResetEnv(noops=30, random=True),
        envs.EndOfLifeTransform(),
        envs.SignTransform(in_keys=["reward"]),
        envs.ToTensorImage(),
        envs.GrayScale(),
        envs.Resize(84, 84),
        envs.CatFrames(STACK, dim=-3),
        envs.RewardSum(),
        envs.StepCounter(max_steps=4500),
        envs.DoubleToFloat(),
        *([copy] if keep_frames else []),
        vecnorm,
    )
    return envs.TransformedEnv(base, transforms)


def batches(steps: int) -> Iterator[tuple[TensorDict, TensorDict]]:
    """The same steps as the recipe stores them, and as "Normalising frames" in the manual does."""
    env = make_env(keep_frames=True)
    env.set_seed(SEED)
    torch.manual_seed(SEED)
    collector = Collector(env, frames_per_batch=BATCH_ROWS, total_frames=steps)
    try:
        for rows in collector:
            yield (
                rows.exclude("frames", ("next", "frames")),
                rows.exclude("pixels", ("next", "pixels")),
            )
    finally:
        collector.shutdown()
