"""What it takes to sample several buffers as one. `distributed/sampling.py` has the terms."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.data import PrioritizedSampler, RayReplayBuffer, SliceSampler, TensorDictReplayBuffer

from rbstorage.adapter.compat.buffers import as_keys, episode_keys
from rbstorage.boundaries import SAMPLER_ID_KEYS
from rbstorage.format.schema import Key

WEIGHT_KEY = "priority_weight"


class Offer(NamedTuple):
    """What one buffer has to sample from. The last three are for a prioritized sampler."""

    rows: int
    mass: float
    unit_rows: int
    lowest: float | None = None
    highest: float | None = None
    beta: float | None = None


def offer_of(rb: Any, batch_size: int) -> Offer:
    sampler, storage, rows = rb.sampler, rb.storage, len(rb)
    is_slices = isinstance(sampler, SliceSampler)
    unit_rows = sampler._adjusted_batch_size(batch_size)[0] if is_slices else 1
    if not rows:
        return Offer(0, 0, unit_rows)
    if isinstance(sampler, PrioritizedSampler):
        if is_slices:
            mass = _mass_of_starts(sampler, storage, unit_rows)
        else:
            mass = sampler._sum_tree.query(0, len(storage))
        priorities = (lowest_priority(rb), highest_priority(sampler))
        return Offer(rows, float(mass), unit_rows, *priorities, float(sampler.beta))
    if not is_slices:
        return Offer(rows, rows, unit_rows)
    if getattr(sampler, "fragmented", False):
        # Without ids, the sampler's own error says more than "no slice" would.
        has_none = not sampler._sampleable_count(storage, batch_size) and sampler._fetch_traj
        return Offer(rows, 0 if has_none else rows, unit_rows)
    # torchrl draws a trajectory, and then a slice of it.
    lengths = sampler._get_stop_and_length(storage)[2]
    return Offer(
        rows, int((lengths >= (unit_rows if sampler.strict_length else 0)).sum()), unit_rows
    )


def _mass_of_starts(sampler: Any, storage: Any, slice_len: int) -> float:
    """A slice cannot start in the last steps of a trajectory."""
    starts, _, lengths = sampler._get_stop_and_length(storage)
    too_late = sampler._preceding_stop_idx(storage, lengths, slice_len, starts).cpu().numpy()
    # torchrl has counted those along time first, and the tree counts along time last.
    environment, step = np.divmod(too_late, storage.shape[0])
    too_late = step * storage.shape[1:].numel() + environment
    if len(too_late) == len(storage):
        return 0
    lost = np.sum(sampler._sum_tree[too_late], dtype=np.float64)
    return max(float(sampler._sum_tree.query(0, len(storage)) - lost), 0)


@contextlib.contextmanager
def slices_of(sampler: Any, slice_len: int) -> Iterator[None]:
    """A sampler with a fixed number of slices would cut a part of a batch into shorter ones."""
    if not isinstance(sampler, SliceSampler):
        yield
        return
    saved = sampler.num_slices, sampler.slice_len
    sampler.num_slices, sampler.slice_len = None, slice_len
    try:
        yield
    finally:
        sampler.num_slices, sampler.slice_len = saved


class BoundaryKeys(NamedTuple):
    """How a sampler tells episodes apart: by the first of `ids` that rows have, or else `flags`."""

    ids: list[Key]
    flags: list[Key]
    is_fragmented: bool


def boundary_keys(sampler: Any) -> BoundaryKeys | None:
    """Return None if it takes no slices, or was given the places where episodes end."""
    if not isinstance(sampler, SliceSampler) or "static-stop-and-length" in sampler._cache:
        return None
    ids = [sampler.traj_key] if sampler._fetch_traj else []
    if getattr(sampler, "_traj_key_auto", False):
        ids = [*SAMPLER_ID_KEYS]
    id_keys, flag_keys = as_keys(ids), episode_keys(sampler)[1]
    return BoundaryKeys(id_keys, flag_keys, getattr(sampler, "fragmented", False))


def end_stream(rb: Any) -> None:
    """Keep a streaming sampler from adding the next rows to the slice that it has begun."""
    if hasattr(rb.sampler, "_end_stream"):
        rb.sampler._end_stream(torch.zeros(0, dtype=torch.int64), storage=rb.storage)


def check_priorities(priorities: torch.Tensor) -> None:
    """torchrl takes any, and one that is negative or not finite spoils every later sample."""
    if len(wrong := priorities[~priorities.isfinite() | (priorities < 0)]):
        raise ValueError(
            f"{len(wrong):,} of {priorities.numel():,} priorities are negative or not finite, such "
            f"as {wrong[0].item()}. Nothing was changed. Check the loss that they come from."
        )


def lowest_priority(rb: Any) -> float | None:
    """To the power of alpha, as the trees hold it."""
    if not isinstance(rb.sampler, PrioritizedSampler):
        return None
    return float(rb.sampler._min_tree.query(0, len(rb.storage)))


def _keeps_highest(sampler: Any) -> bool:
    """Whether new rows get the highest priority that was ever seen."""
    return isinstance(sampler, PrioritizedSampler) and not sampler._max_priority_within_buffer


def highest_priority(sampler: Any) -> float | None:
    priority = sampler._max_priority[0] if _keeps_highest(sampler) else None
    return None if priority is None else float(priority)


def raise_highest_priority(sampler: Any, priority: float | None) -> None:
    if (
        priority is not None
        and _keeps_highest(sampler)
        and priority > (highest_priority(sampler) or 0)
    ):
        sampler._max_priority = (torch.tensor(priority), torch.tensor(0))


def index_of_write(rb: Any, method: str, data: Any, rows_before: int) -> Any:
    """What a round-robin writer's "add" or "extend" returned, when it wrote `data`."""
    storage = rb.storage
    capacity, first = storage._max_size_along_dim0(), rows_before // storage._width
    steps = first if method == "add" else first + torch.arange(data.shape[storage.ndim - 1])
    return rb.writer._replicate_index(steps % capacity)


class ActorBuffer(TensorDictReplayBuffer):
    def _set_index_in_td(self, tensordict: Any, index: Any) -> None:
        """torchrl raises for `[envs, 1]`, after the write. Nobody sees the batch again."""
        ndim = self.storage.ndim
        if ndim == 1 or tensordict.shape[ndim - 1 : ndim] != (1,):
            super()._set_index_in_td(tensordict, index)


class ActorHandleBuffer(RayReplayBuffer):
    """A `RayReplayBuffer` on an actor that another object starts, and may replace."""

    has_gpu, _delayed_init, _transport_kind = False, False, "ray"

    @abc.abstractmethod
    def _actor_handle(self) -> Any: ...

    @property
    def _rb(self) -> Any:
        return self._actor_handle()

    @property
    def _client(self) -> Any:
        """torchrl 0.15 makes some of its calls through one."""
        return RayReplayBuffer.client(self)
