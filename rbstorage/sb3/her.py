"""Hindsight experience replay on a store. Pickles name this module.

SB3 keeps where each row's episode starts, and how long it is, in arrays of its own. Those stay in
RAM, since every sample searches all of them. After a restart they are worked out from the `dones`.
"""

import itertools
from typing import Any

import numpy as np
from stable_baselines3.her import her_replay_buffer

from rbstorage.sb3.buffers import DictReplayBuffer, StoredBuffer
from rbstorage.system import paths

_OWN_ARGUMENTS = (
    *("buffer_size", "observation_space", "action_space", "env", "device", "n_envs"),
    *("optimize_memory_usage", "handle_timeout_termination"),
    *("n_sampled_goal", "goal_selection_strategy", "copy_info_dict"),
)


class HerReplayBuffer(her_replay_buffer.HerReplayBuffer, DictReplayBuffer):
    """SB3's `HerReplayBuffer`. Beside SB3's arguments, it takes the options of `ArrayBuffer`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in list(kwargs) if name not in _OWN_ARGUMENTS}
        super().__init__(*args, **kwargs)
        self._set_options(options)

    def add(self, *args: Any, **kwargs: Any) -> None:
        """SB3 gives up the episodes that a step will overwrite, before it writes that step."""
        pos = self.pos
        starts, lengths, infos = (
            each[pos].copy() for each in (self.ep_start, self.ep_length, self.infos)
        )
        try:
            super().add(*args, **kwargs)
        except BaseException:
            if self.pos == pos:
                self.ep_start[pos], self.infos[pos] = starts, infos
                for env, (start, length) in enumerate(zip(starts, lengths, strict=True)):
                    self.ep_length[(start + np.arange(length)) % self.buffer_size, env] = length
            raise

    def reset(self) -> None:
        super().reset()
        self._find_episodes()

    def _after_loading(self, source: Any, moved_from: np.ndarray | None, truncates: bool) -> None:
        steps = (
            np.arange(self.size())
            if moved_from is None
            else moved_from[:: self.n_envs] // self.n_envs
        )
        if self.copy_info_dict:
            self.infos[: len(steps)] = source.infos[steps]
        if moved_from is None and hasattr(source, "ep_length"):
            self.ep_start[:], self.ep_length[:] = source.ep_start, source.ep_length
            self._current_ep_start[:] = source._current_ep_start
        else:
            self._find_episodes()
        if truncates:
            self.truncate_last_trajectory()

    def resume(
        self, checkpoint: paths.StrPath | None = None, *, truncate: bool | None = None
    ) -> int:
        self._refuse_infos("resume")
        rows = super().resume(checkpoint, truncate=truncate)
        self._find_episodes()
        return rows

    def save(self, path: paths.StrPath) -> None:
        self._refuse_infos("save")
        super().save(path)

    def _refuse_infos(self, function: str) -> None:
        if self.copy_info_dict:
            raise TypeError(
                "With copy_info_dict=True the infos are Python objects, which "
                f"rbstorage.{function} cannot keep. Use the model's save_replay_buffer and "
                "load_replay_buffer."
            )

    def _find_episodes(self) -> None:
        """The oldest episode may have lost its start. What is left of it is still an episode."""
        steps = np.roll(np.arange(self.size()), -self.pos)
        dones = self.dones[steps]
        self.ep_length[:] = 0
        for env in range(self.n_envs):
            edges = [0, *(np.flatnonzero(dones[:, env]) + 1).tolist()]
            for start, stop in itertools.pairwise(edges):
                self.ep_start[steps[start:stop], env] = steps[start]
                self.ep_length[steps[start:stop], env] = stop - start
            running = steps[edges[-1] :]
            self._current_ep_start[env] = running[0] if len(running) else self.pos
            self.ep_start[running, env] = self._current_ep_start[env]

    def __getstate__(self) -> dict[str, Any]:
        return StoredBuffer.__getstate__(self) | {"env": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        StoredBuffer.__setstate__(self, state)
