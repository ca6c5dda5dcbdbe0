"""Float planes that are exactly `uint8 / 255`, as `ToTensorImage` makes them."""

from typing import Any

import numpy as np

LEVEL_DTYPES = ("float16", "float32", "float64")

_VALUES = {name: np.arange(256, dtype=name) / np.dtype(name).type(255) for name in LEVEL_DTYPES}


def to_levels(plane: Any, dtype: str) -> np.ndarray | None:
    """The uint8 image whose `/ 255` is this plane bit for bit, if there is one."""
    if dtype not in _VALUES:
        return None
    values = np.frombuffer(plane, dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        levels = np.rint(values * 255).astype(np.uint8)
    return levels if _VALUES[dtype].take(levels).tobytes() == values.tobytes() else None


def from_levels(levels: np.ndarray, out: np.ndarray) -> None:
    np.divide(levels, 255, out=out, dtype=out.dtype)
