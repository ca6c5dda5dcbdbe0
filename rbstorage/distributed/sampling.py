"""Sampling all shards as one buffer, and updating their priorities.

A *unit* is what a sampler draws: a row, or a slice. A shard's *mass* is the sum of its units'
unnormalised probabilities. Choosing a shard by its mass, and then a unit within it, gives each unit
the probability that it has in one buffer. Masses change with every write, so each batch asks anew.

torchrl's importance weight is `(priority / lowest priority) ** -beta`. A shard knows only its own
lowest priority, so its weights are rescaled to the lowest of all.
"""

import math
import time
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rbstorage.adapter.compat.sharding import WEIGHT_KEY, Offer
from rbstorage.distributed import batches
from rbstorage.distributed.recovery import ShardRecovery
from rbstorage.distributed.shard import PAUSE_SECONDS, raise_timeout
from rbstorage.distributed.supervisor import Supervisor
from rbstorage.pool import Recycler

# Ray takes far longer than this to notice that a node is gone.
PATIENCE_SECONDS = 10.0


class Indices:
    """An index of the whole is a shard's own, plus `stride` for each shard before it.

    With `ndim` above 1, an index has that many numbers, and the first one is shifted.
    """

    def __init__(self, stride: int, ndim: int) -> None:
        self.stride, self.ndim = stride, ndim

    def shifted(self, index: torch.Tensor, shards: torch.Tensor | int) -> torch.Tensor:
        """`shards` has a number for each place on the first axis. Negative ones shift back."""
        index = torch.as_tensor(index).clone()
        steps = index if self.ndim == 1 else index[..., 0]
        shards = torch.as_tensor(shards)
        steps += self.stride * shards.reshape(shards.shape + (1,) * (steps.ndim - shards.ndim))
        return index

    def shards_of(self, index: torch.Tensor) -> torch.Tensor:
        return index.reshape(len(index), -1)[:, 0] // self.stride


class ShardSampler:
    def __init__(
        self, supervisor: Supervisor, recovery: ShardRecovery, indices: Indices, timeout: float
    ) -> None:
        self._supervisor, self._recovery = supervisor, recovery
        self._indices, self._timeout = indices, timeout
        self._everyone, self._recycler = range(len(supervisor.shards)), Recycler()

    @property
    def _patience(self) -> float:
        return min(PATIENCE_SECONDS, self._timeout)

    def count_rows(self) -> int:
        everyone = dict.fromkeys(self._everyone, ())
        return sum(self._supervisor.ask("__len__", everyone, self._patience).values())

    def sample(self, batch_size: int, seed: int, beta: float | None) -> TensorDict:
        supervisor, generator = self._supervisor, np.random.default_rng(seed)
        deadline, patience = time.monotonic() + self._timeout, self._patience
        while time.monotonic() < deadline:
            arguments = dict.fromkeys(self._everyone, (batch_size, self._recovery.highest_priority))
            offers: dict[int, Offer] = supervisor.ask("offer", arguments, patience)
            _check_masses(offers)
            self._note_highest([offer.highest for offer in offers.values()])
            if any(offer.mass > 0 for offer in offers.values()):
                if (batch := self._draw(offers, batch_size, generator, beta, patience)) is not None:
                    return batch
                patience = min(2 * patience, self._timeout)  # It may only be a very large batch.
            elif len(offers) == len(self._everyone):
                raise _nothing_to_sample(offers)
            else:
                time.sleep(PAUSE_SECONDS)
        message = f"No shard that has rows has answered in {self._timeout:g} s."
        raise_timeout(message, supervisor.failure)

    def _draw(
        self,
        offers: dict[int, Offer],
        batch_size: int,
        generator: np.random.Generator,
        beta: float | None,
        patience: float,
    ) -> TensorDict | None:
        """None if a shard has failed meanwhile."""
        offers = {number: offer for number, offer in offers.items() if offer.rows}
        masses = np.array([offer.mass for offer in offers.values()])
        first = next(iter(offers.values()))
        units = batch_size // first.unit_rows
        owners = generator.choice(list(offers), units, p=masses / masses.sum())
        counts = {n: count for n, count in enumerate(np.bincount(owners).tolist()) if count}
        arguments = {
            number: (count, first.unit_rows, int(generator.integers(2**32)), beta)
            for number, count in counts.items()
        }
        answers = self._supervisor.ask("draw", arguments, patience)
        if len(answers) < len(arguments):
            return None
        parts = {number: part for number, (part, _) in answers.items()}
        owners = _owner_of_each_place(owners, counts, parts, first.unit_rows)
        batch = batches.Joiner(owners, self._recycler).join(parts)
        batch["index"] = self._indices.shifted(batch["index"], torch.from_numpy(owners))
        if first.beta is not None:
            lowest = np.full(len(self._everyone), np.inf)
            lowest[list(offers)] = [offer.lowest for offer in offers.values()]
            lowest[list(answers)] = [own for _, own in answers.values()]
            scale = (lowest[owners] / lowest.min()) ** -(first.beta if beta is None else beta)
            batch[WEIGHT_KEY].movedim(0, -1).mul_(torch.from_numpy(scale))
        return batch

    def update_priorities(self, data: TensorDict, *, from_sample: bool) -> None:
        """`data` has the whole's "index", and priorities. A shard that is away misses its part."""
        shards = self._indices.shards_of(data["index"])
        if len(wrong := shards[(shards < 0) | (shards >= len(self._everyone))]):
            raise IndexError(
                f"An index lies in shard {int(wrong[0])}, but there are {len(self._everyone)}. Use "
                "the indices that sample or extend returned."
            )
        data["index"] = self._indices.shifted(data["index"], -shards)
        arguments = {
            number: (batches.pack(data[shards == number]), from_sample)
            for number in shards.unique().tolist()
        }
        highest = self._supervisor.ask("set_priorities", arguments, self._patience).values()
        self._note_highest(list(highest))

    def _note_highest(self, priorities: list[float | None]) -> None:
        """New rows get the highest priority that any shard has seen, as in one buffer."""
        highest = max((each for each in priorities if each is not None), default=0)
        if math.isfinite(highest) and self._recovery.note_priority(highest):
            arguments = dict.fromkeys(self._everyone, (highest,))
            self._supervisor.ask("raise_highest_priority", arguments, self._patience)


def _owner_of_each_place(
    owners: np.ndarray, counts: dict[int, int], parts: dict[int, Any], unit_rows: int
) -> np.ndarray:
    """The shards stay mixed as they were drawn, unless slices of other lengths have come back."""
    lengths = {number: batches.length_of(part) for number, part in parts.items()}
    for places in (unit_rows, 1):
        if all(lengths[number] == count * places for number, count in counts.items()):
            return np.repeat(owners, places)
    return np.repeat(list(lengths), list(lengths.values()))


def _check_masses(offers: dict[int, Offer]) -> None:
    for number, offer in offers.items():
        if not math.isfinite(offer.mass):
            raise RuntimeError(
                f"The priorities in shard {number} add up to {offer.mass}. Give its rows smaller, "
                "finite ones with update_priority."
            )


def _nothing_to_sample(offers: dict[int, Offer]) -> RuntimeError:
    if not any(offer.rows for offer in offers.values()):
        return RuntimeError("Cannot sample from an empty storage.")
    steps = max(offer.unit_rows for offer in offers.values())
    return RuntimeError(
        f"No shard has a trajectory of {steps:,} steps to take a slice from. If workers or "
        "environments take turns in a shard, each must write that many steps at a time, or the "
        "sampler needs fragmented=True."
    )
