"""Seeded kinds of data, and real rings that turn on them."""

import re
import warnings
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictMaxValueWriter, TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage, StorageFullError, StorageWarning
from tests.runs import random_frames

STACK = 4
LAPS = 3


@dataclass(frozen=True)
class Data:
    """Transitions of stacks of four frames. Row `n` is the same whatever ring it goes to."""

    max_size: int
    batch: int
    side: int
    seed: int
    # Steps in a row, if rows are clips of single frames.
    clip: int = 0
    envs: int = 1
    # The rows of each such stretch come in random order.
    shuffled: int = 0
    is_ranked: bool = False
    # The share of each frame that is noise, and the rows over which it drifts to `later_noise`.
    noise: float = 1.0
    later_noise: float | None = None
    drift: tuple[int, int] = (0, 1)

    def noise_at(self, rows):
        later = self.noise if self.later_noise is None else self.later_noise
        return np.interp(rows, self.drift, (self.noise, later))

    def as_it_is_at(self, row):
        return replace(self, noise=float(self.noise_at(row)), later_noise=None)

    def _frames(self, numbers):
        frames = random_frames(numbers.reshape(-1), self.side).flatten(1)
        noisy = torch.from_numpy(self.noise_at(numbers.reshape(-1).numpy())) * self.side**2
        frames *= torch.arange(self.side**2, dtype=torch.int16) < noisy.short()[:, None]
        return frames.reshape(*numbers.shape, self.side, self.side)

    def rows(self, start, stop):
        steps = torch.arange(start, stop)
        if self.shuffled:
            order = torch.from_numpy(np.random.default_rng(self.seed).permutation(self.shuffled))
            steps = steps - steps % self.shuffled + order[steps % self.shuffled]
        if self.clip:
            frames = self._frames(steps[:, None] * (self.clip + 1) + torch.arange(self.clip + 1))
            frames = frames[:, :, None]
        else:
            frames = self._frames(steps[:, None] + self.envs * torch.arange(STACK + 1))
        rows = TensorDict({"pixels": frames[:, :-1], "next": {"pixels": frames[:, 1:]}}, len(steps))
        if self.is_ranked:
            ranks = np.random.default_rng([self.seed, start]).random(len(steps), np.float32)
            rows["rank"] = torch.from_numpy(ranks)
        return rows


@dataclass(frozen=True)
class Message:
    text: str
    # The last row of the write that brought it, and the disk in use after that write.
    row: int
    used_bytes: int

    @property
    def advised_size(self):
        found = re.search(r"max_size=([\d_]+)", self.text)
        return found and int(found[1])


@dataclass
class Outcome:
    peak_bytes: int = 0
    # Forecasts that the ring will not fit, be they warnings or the refusal.
    forecasts: list[Message] = field(default_factory=list)
    is_refused: bool = False
    # The error of a write that found no room.
    overflow: Message | None = None


def turn(data, directory, budget=None, *, rows=None, **options):
    """Write three laps or `rows` rows, with no RAM fallback, and stop at the first error."""
    outcome = Outcome()
    storage = SafeMemmapStorage(
        data.max_size, scratch_dir=directory, disk_budget=budget, ram_budget=0, **options
    )
    writer = TensorDictMaxValueWriter(rank_key="rank") if data.is_ranked else None
    rb = TensorDictReplayBuffer(storage=storage, writer=writer)
    batch, error = min(data.batch, data.max_size), None
    try:
        for start in range(0, rows or LAPS * data.max_size, batch):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", StorageWarning)
                try:
                    rb.extend(data.rows(start, start + batch))
                except StorageFullError as raised:
                    error = str(raised)
            used_bytes = storage.stats().disk_bytes
            outcome.peak_bytes = max(outcome.peak_bytes, used_bytes)
            for text in [*(str(each.message) for each in caught), error or ""]:
                if "steps need about" in text:
                    outcome.forecasts.append(Message(text, start + batch - 1, used_bytes))
            if error:
                outcome.is_refused = "steps need about" in error
                if not outcome.is_refused:
                    outcome.overflow = Message(error, start + batch - 1, used_bytes)
                break
    finally:
        storage.cleanup()
    return outcome
