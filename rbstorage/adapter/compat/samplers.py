"""What torchrl's samplers remember about rows, kept true when rows change behind their backs.

That happens in a load, in a resume, and when a write is undone. `earlier` always gives, for each
time step that the storage has now, the step at which the sampler knew it, or `NEW`.
"""

import collections
import itertools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data import (
    PrioritizedSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)

from rbstorage.adapter.compat.buffers import episode_keys
from rbstorage.adapter.compat.storage_attrs import StoreReading
from rbstorage.system import paths

NEW = -1
_PRIORITIES_METADATA = "sampler_metadata.json"


def _is_consuming(sampler: Any) -> bool:
    return hasattr(sampler, "_live_mask")


def _is_streaming(sampler: Any) -> bool:
    return hasattr(sampler, "_queued_slices")


def check_capacity(sampler: Any, rows: int) -> None:
    """torchrl would write past the end of a prioritized sampler's trees, and corrupt the heap."""
    if getattr(sampler, "_max_capacity", rows) < rows:
        raise ValueError(
            f"The sampler has max_capacity={sampler._max_capacity:,}, but it must cover "
            f"{rows:,} rows. Pass max_capacity={rows:_} or more."
        )


def load_state(sampler: Any, load: Callable[[], None], source: Any) -> bool:
    """Run `load`, which reads `source`: a folder or a state dict. False if that is another kind's.

    A prioritized sampler then has the saved trees, of any capacity, so `follow` must come next.
    """
    capacity = getattr(sampler, "_max_capacity", None)
    try:
        if isinstance(sampler, PrioritizedSampler) and not isinstance(source, Mapping):
            saved = json.loads(paths.read_text(Path(source) / _PRIORITIES_METADATA))
            sampler._max_capacity = int(saved["_max_capacity"])
            sampler._init()  # torchrl loads only into an unused sampler of the same capacity.
        load()
    except (FileNotFoundError, KeyError):
        # That is all that torchrl's own samplers say of another's state.
        is_torchrls = type(sampler).loads.__module__.startswith("torchrl.")
        if not is_torchrls or _saved_names(source) & sampler.state_dict().keys():
            raise
        return False
    finally:
        if capacity is not None:
            sampler._max_capacity = capacity
    return True


def _saved_names(source: Any) -> set[str]:
    if isinstance(source, Mapping):
        return set(source)
    files = (Path(source) / name for name in ("meta.json", _PRIORITIES_METADATA))
    return {
        name for file in files if os.path.exists(file) for name in json.loads(paths.read_text(file))
    }


class StepMap:
    """`earlier`, and its inverse."""

    def __init__(self, earlier: np.ndarray, width: int) -> None:
        self.earlier, self.width = torch.from_numpy(earlier), width
        self.kept = (self.earlier != NEW).nonzero().flatten()
        self.moves_any = not torch.equal(self.earlier[self.kept], self.kept)
        # Its last entry stands for every step past those that are kept.
        self._now = torch.full([int(earlier.max(initial=0)) + 2], NEW)
        self._now[self.earlier[self.kept]] = self.kept

    def now(self, steps: torch.Tensor) -> torch.Tensor:
        """Where earlier steps are now. `NEW` for those that are gone."""
        return self._now[steps.cpu().clamp_max(len(self._now) - 1)]

    def rows_now(self, rows: torch.Tensor) -> torch.Tensor:
        """Where earlier rows are now. Negative for those that are gone."""
        return self.now(rows // self.width) * self.width + rows.cpu() % self.width

    def rows(self, steps: torch.Tensor) -> torch.Tensor:
        return (steps[:, None] * self.width + torch.arange(self.width)).flatten()

    def carried(self, values: torch.Tensor, blank: int) -> torch.Tensor:
        """`values`, which has an entry for some of the earlier steps, for the steps of now."""
        padded = torch.cat([values, values.new_full([1], blank)])
        return padded[self.earlier.clamp_max(len(values))]


def follow(rb: Any, storage: StoreReading, steps: StepMap, new_steps: np.ndarray) -> None:
    """Keep what the sampler knows of the kept steps. Then show it `new_steps`, in that order."""
    sampler, shown = rb._sampler, torch.from_numpy(new_steps)
    check_capacity(sampler, len(storage))
    if isinstance(sampler, PrioritizedSampler):
        _carry_priorities(sampler, steps)
    if isinstance(sampler, SamplerWithoutReplacement) and steps.moves_any:
        _carry_epoch(sampler, steps, len(storage))
    if _is_consuming(sampler) and sampler._live_mask is not None:
        _carry_counts(sampler, steps)
    if _is_streaming(sampler):
        shown = torch.cat([_carry_queue(sampler, steps), shown])
    if getattr(sampler, "_position_recency", None) is not None:
        sampler._position_recency = steps.carried(sampler._position_recency, -1)
    forget_cached_episodes(rb)
    show_steps(rb, storage, shown)


def _carry_priorities(sampler: Any, steps: StepMap) -> None:
    device = getattr(sampler, "device", "cpu")
    old, new = (steps.rows(each).to(device) for each in (steps.earlier[steps.kept], steps.kept))
    sums, minima, (highest, row) = (
        sampler._sum_tree[old],
        sampler._min_tree[old],
        sampler._max_priority,
    )
    sampler._init()
    sampler._sum_tree[new], sampler._min_tree[new] = sums, minima
    if highest is not None:
        row = torch.tensor(int(row))
        # If new rows have replaced that one, the sampler finds out when it is shown them.
        sampler._max_priority = (
            highest,
            steps.rows_now(row).clamp_min(0) if steps.moves_any else row,
        )


def _carry_epoch(sampler: Any, steps: StepMap, length: int) -> None:
    # A slice sampler lists trajectories, by their place in a ring that is gone.
    if sampler._sample_list is None or isinstance(sampler, SliceSampler):
        sampler._sample_list = None
        return
    left = steps.rows_now(sampler._sample_list)
    left = left[left >= 0]
    sampler._sample_list = left if len(left) else None
    if len(steps.kept) == len(steps.earlier):  # New rows start a new epoch, as after a write.
        sampler.len_storage = length


def _carry_counts(sampler: Any, steps: StepMap) -> None:
    sampler._sample_count = steps.carried(sampler._sample_count, 0)
    sampler._live_mask = steps.carried(sampler._live_mask, True)
    sampler._known_storage_len = len(steps.earlier)
    if sampler._free_indices is not None:
        free = steps.now(sampler._free_indices[sampler._free_head :])
        sampler._free_indices, sampler._free_head = free[free != NEW], 0


def _carry_queue(sampler: Any, steps: StepMap) -> torch.Tensor:
    """Returns the steps of the unfinished slice. They are shown again, since it may now end."""
    queued = ((steps.now(rows), versions) for rows, versions in sampler._queued_slices)
    sampler._queued_slices = collections.deque(each for each in queued if each[0].min() != NEW)
    sampler._slot_versions = steps.carried(sampler._slot_versions, 0)
    pending = steps.now(sampler._pending_indices)
    end_stream(sampler)
    return pending[pending != NEW]


def end_stream(sampler: Any) -> None:
    """Keep a streaming sampler from joining the next rows to those that it has seen."""
    if _is_streaming(sampler):
        sampler._pending_indices = sampler._pending_versions = torch.empty(0, dtype=torch.long)
        sampler._last_traj, sampler._last_was_done = None, True


def forget_cached_episodes(rb: Any) -> None:
    """These caches do not go by the storage's revision. Ends that the user gave stay."""
    cache = getattr(rb._sampler, "_cache", {})
    for name in [name for name in cache if not name.startswith("static")]:
        del cache[name]
    if hasattr(rb, "_episode_ends_cache"):
        rb._last_cache_key = None


class _WithoutFrames:
    """A storage whose `get` reads only the keys that a streaming sampler looks at."""

    def __init__(self, storage: StoreReading, sampler: Any) -> None:
        ids, flags = episode_keys(sampler)
        self._whole, self._keys = storage, [*ids, *flags, "is_init"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def get(self, index: torch.Tensor) -> Any:
        return self._whole[:].select(*self._keys, strict=False)[index].clone()


def show_steps(rb: Any, storage: StoreReading, steps: torch.Tensor) -> None:
    """Tell the sampler of some time steps, oldest first, as the buffer does when it writes them."""
    if not len(steps):
        return
    sampler, index = rb._sampler, rb._writer._replicate_index(steps)
    if _is_streaming(sampler):
        sampler.mark_update(index, storage=_WithoutFrames(storage, sampler))
    else:
        rb.mark_update(index)
    sampler.extend(index)


def give_stored_priorities(rb: Any, storage: StoreReading, steps: np.ndarray) -> None:
    """A buffer of tensordicts takes the priority of a new row from one of its keys."""
    is_prioritized = isinstance(rb._sampler, PrioritizedSampler)
    if not len(steps) or not is_prioritized or not isinstance(rb, TensorDictReplayBuffer):
        return
    stored = storage[:].get(rb.priority_key, None)
    if not isinstance(stored, torch.Tensor) or stored.numel() != len(storage):
        return
    rows = StepMap(steps[:0], storage._width).rows(torch.from_numpy(steps))
    priorities = stored.clone().flatten()[rows].float()
    # Zero is what a row reads as that was written without the key.
    is_given = (priorities > 0) & priorities.isfinite()
    if is_given.any():
        rb._sampler.update_priority(rows[is_given], priorities[is_given], storage=storage)


def undoer(sampler: Any, rows: np.ndarray) -> Callable[[], None] | None:
    """Before a write of `rows`: a call that makes the sampler forget it."""
    if isinstance(sampler, PrioritizedSampler):
        check_capacity(sampler, int(rows.max(initial=-1)) + 1)
        index = torch.from_numpy(rows).to(getattr(sampler, "device", "cpu"))
        before = sampler._sum_tree[index], sampler._min_tree[index], sampler._max_priority

        def undo_priorities() -> None:
            sampler._sum_tree[index], sampler._min_tree[index], sampler._max_priority = before

        return undo_priorities
    if _is_consuming(sampler) and sampler._live_mask is not None:
        known = torch.from_numpy(rows[rows < sampler._known_storage_len])
        counts, live = sampler._sample_count[known], sampler._live_mask[known]

        def undo_counts() -> None:
            sampler._sample_count[known], sampler._live_mask[known] = counts, live

        return undo_counts
    if _is_streaming(sampler):
        names = ("_pending_indices", "_pending_versions", "_last_traj", "_last_was_done")
        stream = {name: getattr(sampler, name) for name in names}

        seen = torch.from_numpy(rows[rows < len(sampler._slot_versions)])
        old_versions, old_count = sampler._slot_versions[seen], len(sampler._queued_slices)
        # The slices that the write adds to a full queue push these out.
        oldest = list(itertools.islice(sampler._queued_slices, len(rows)))

        def undo_slices() -> None:
            versions, queued = sampler._slot_versions, sampler._queued_slices
            versions[torch.from_numpy(rows[rows < len(versions)])] = 0
            versions[seen] = old_versions
            kept = [each for each in queued if (each[1] <= versions[each[0]]).all()]
            kept[:0] = oldest[: old_count - len(kept)]
            vars(sampler).update(stream, _queued_slices=collections.deque(kept))

        return undo_slices
    return None
