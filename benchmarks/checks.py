"""Comparing our rows with what was written, since the speed of a wrong buffer means nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.contenders import OPTIONS, STOCK, Contender
from benchmarks.recordings import Recording
from benchmarks.replay import BATCH_ROWS, Replay


def check_rows(name: str, storage: Any, indices: torch.Tensor, expected: TensorDict) -> None:
    """Raise `RuntimeError` unless `storage[indices]` has the bytes of `expected` in every key."""
    found = storage[indices]
    for key, value in expected.items(include_nested=True, leaves_only=True):
        if not np.array_equal(_bytes(found[key]), _bytes(value)):
            raise RuntimeError(
                f"{name} differs from what was written in {key!r}, "
                f"within rows {int(indices[0])} to {int(indices[-1])}."
            )


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def check_against_stock(contenders: Mapping[str, Contender], stride: int = 1) -> None:
    """Check every `stride`th row of our storages, which have the stock storage's capacity."""
    stock = contenders[STOCK].storage
    for indices in torch.arange(0, len(stock), stride).split(BATCH_ROWS):
        expected = stock[indices]
        for name in contenders.keys() & OPTIONS.keys():
            check_rows(name, contenders[name].storage, indices, expected)


def check_against_source(
    name: str, storage: Any, recording: Recording, written: int, stride: int = 1
) -> None:
    """Check every `stride`th batch of a ring that took `written` rows of `Replay(recording)`."""
    replay = Replay(recording)
    for start in range(max(written - storage.max_size, 0), written, stride * BATCH_ROWS):
        stop = min(start + BATCH_ROWS, written)
        replay.skip_to(start)
        indices = torch.arange(start, stop) % storage.max_size
        check_rows(name, storage, indices, replay.take(stop - start))
