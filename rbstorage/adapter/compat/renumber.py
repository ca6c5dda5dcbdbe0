"""The row numbers in the state of torchrl's samplers and writers, after a load has moved the rows.

Priorities are not here: they need another tree, which `priorities` makes.
"""

import collections
from typing import Any

import numpy as np
import torch
from torchrl.data import SamplerWithoutReplacement, SliceSampler


class Renumbering:
    """`order` has the saved row that each row now holds. Time steps of `width` rows stay whole."""

    def __init__(self, order: np.ndarray, width: int) -> None:
        old_rows = torch.from_numpy(order)
        self._new_rows = old_rows.argsort()
        self._old_steps = old_rows[::width] // width
        self._new_steps = self._old_steps.argsort()
        self._moves_any = bool(len(order) and order[0])

    def apply_to_sampler(self, sampler: Any) -> None:
        if not self._moves_any:
            return
        if isinstance(sampler, SamplerWithoutReplacement) and sampler._sample_list is not None:
            # A slice sampler lists trajectories, by their place in a ring that is gone.
            is_slices = isinstance(sampler, SliceSampler)
            sampler._sample_list = None if is_slices else self._new_rows[sampler._sample_list]
        if hasattr(sampler, "_queued_slices"):
            queued = (
                (self._new_steps[rows], versions) for rows, versions in sampler._queued_slices
            )
            sampler._queued_slices = collections.deque(queued)
            sampler._pending_indices = self._new_steps[sampler._pending_indices]
            sampler._slot_versions = self._by_step(sampler._slot_versions, 0)
        if getattr(sampler, "_position_recency", None) is not None:
            sampler._position_recency = self._by_step(sampler._position_recency, -1)

    def apply_to_writer(self, writer: Any) -> None:
        if self._moves_any and getattr(writer, "tracks_generations", False):
            saved = writer._generation
            writer._generation = None if saved is None else self._by_step(saved, -1)

    def prefetched(self, state: Any) -> Any:
        """A buffer's saved queue of batches, whose indices users hand to `update_priority`."""
        if state is None or not self._moves_any:
            return state
        queue = [
            (data, {**info, "index": self._index(info["index"])}) for data, info in state["queue"]
        ]
        return {**state, "queue": queue}

    def _index(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return (self._new_steps[index[0]], *index[1:])
        return self._new_steps[index]

    def _by_step(self, values: torch.Tensor, blank: int) -> torch.Tensor:
        """`values` has an entry for each saved time step, but may stop short of the last."""
        missing = max(len(self._old_steps) - len(values), 0)
        return torch.cat([values, values.new_full((missing,), blank)])[self._old_steps]
