"""Replay buffers for Stable-Baselines3's `replay_buffer_class=`, which store each frame once."""

import importlib.util

if importlib.util.find_spec("stable_baselines3") is None:
    raise ModuleNotFoundError(
        "rbstorage.sb3 needs Stable-Baselines3: pip install stable-baselines3",
        name="stable_baselines3",
    )

from rbstorage.sb3.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from rbstorage.sb3.her import HerReplayBuffer

__all__ = ["DictReplayBuffer", "HerReplayBuffer", "NStepReplayBuffer", "ReplayBuffer"]
