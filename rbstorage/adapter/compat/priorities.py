"""Taking saved priorities out of a prioritized sampler, and putting them back for other rows."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.data import PrioritizedSampler

from rbstorage.system import paths

_METADATA = "sampler_metadata.json"


class Priorities(NamedTuple):
    """The leaves of the sampler's two trees for `rows`, and the highest priority that it saw."""

    rows: torch.Tensor
    sums: torch.Tensor
    minima: torch.Tensor
    highest: tuple[Any, torch.Tensor] | None

    def restore_highest(self, sampler: Any) -> None:
        if self.highest is not None:
            sampler._max_priority = self.highest

    def restore(self, sampler: Any) -> None:
        sampler._sum_tree[self.rows], sampler._min_tree[self.rows] = self.sums, self.minima
        self.restore_highest(sampler)


def has_priorities(sampler: Any, checkpoint: Path) -> bool:
    """Whether both are prioritized."""
    is_saved = paths.is_present(checkpoint / "sampler" / "sumtree.memmap")
    return is_saved and isinstance(sampler, PrioritizedSampler)


def saved_priorities(
    sampler: Any, checkpoint: Path, saved_rows: np.ndarray, rows: np.ndarray
) -> Priorities:
    folder = checkpoint / "sampler"
    return read_priorities(sampler, lambda: sampler.loads(folder), folder, saved_rows, rows)


def read_priorities(
    sampler: Any,
    load: Callable[[], None],
    folder: Path | None,
    saved_rows: np.ndarray,
    rows: np.ndarray,
) -> Priorities:
    """Those of `saved_rows`, for `rows`. `load` fills the sampler, which is left empty.

    `folder` is where it loads from, unless that is a state dict.
    """
    capacity, device = sampler._max_capacity, getattr(sampler, "device", "cpu")
    old_rows, new_rows = (torch.from_numpy(each).to(device) for each in (saved_rows, rows))
    sampler._max_priority = None
    try:
        if folder is not None:
            saved = json.loads(paths.read_text(folder / _METADATA))
            sampler._max_capacity = int(saved["_max_capacity"])
            sampler._init()
        load()
        sums, minima = sampler._sum_tree[old_rows], sampler._min_tree[old_rows]
        highest, row = sampler._max_priority
    finally:
        sampler._max_capacity = capacity
        sampler._init()
    if highest is None or not len(rows):
        return Priorities(new_rows, sums, minima, None)
    return Priorities(
        new_rows, sums, minima, (highest, new_rows[(old_rows == int(row)).int().argmax()])
    )
