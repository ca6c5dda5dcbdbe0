"""From values of any dtype to pixels."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

_NAN_COLOUR = (255, 0, 255)
_SAMPLED_VALUES = 2**19
_RANKS = 64
# Values are bunched if a quarter of them would get no more than this share of the greys.
_BUNCHED_SHARE = 1 / 32


@dataclass(frozen=True)
class Scale:
    """`levels` rise, and are drawn in evenly spaced greys from black to white."""

    levels: tuple[float, ...]

    @property
    def note(self) -> str:
        """For a label. There is none for the usual scale."""
        if self.levels == (0, 1):
            return ""
        way = " by rank" if len(self.levels) > 2 else ""
        return f", {self.levels[0]:.5g} to {self.levels[-1]:.5g}{way}"

    def apply(self, frame: np.ndarray) -> np.ndarray:
        """uint8 pixels for a frame of the shape `(height, width, 1 or 3)`."""
        # Halves, because the span of two float64 may overflow.
        halves, levels = frame.astype(np.float64) / 2, np.array(self.levels) / 2
        greys = np.interp(halves, levels, np.linspace(0, 255, len(levels)))
        pixels = np.rint(np.nan_to_num(greys)).astype(np.uint8)
        is_nan = np.isnan(greys).any(axis=-1, keepdims=True)
        return np.where(is_nan, np.array(_NAN_COLOUR, np.uint8), pixels) if is_nan.any() else pixels


def fit(arrays: Iterable[np.ndarray], count: int, *, is_colour: bool) -> Scale:
    """One scale for `count` arrays, so that a brightness means the same value in them all."""
    low, high, samples = np.inf, -np.inf, []
    for array in arrays:
        distinct = np.unique(array[np.isfinite(array)]).astype(np.float64)
        if len(distinct):
            low, high = min(low, float(distinct[0])), max(high, float(distinct[-1]))
            samples.append(distinct[:: len(distinct) * count // _SAMPLED_VALUES + 1].copy())
    if low >= 0 and high <= 1:
        return Scale((0, 1))
    if low == high:
        return Scale((min(low, 0), max(high, 0)))
    # In a depth image, the sky or a failed reading is so far that it would leave the scene black.
    distinct = np.unique(np.concatenate([*samples, [low, high]]))
    quartiles = np.quantile(distinct, np.linspace(0, 1, 5), method="nearest")
    if (
        is_colour
        or len(distinct) < 5
        or np.diff(quartiles / 2).min() > _BUNCHED_SHARE * (high / 2 - low / 2)
    ):
        return Scale((low, high))
    levels = np.quantile(distinct, np.linspace(0, 1, _RANKS + 1), method="nearest")
    return Scale(tuple(np.unique(levels).tolist()))
