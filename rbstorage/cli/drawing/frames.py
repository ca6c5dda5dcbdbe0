"""The frames of an image key, from values of any dtype to pixels."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from rbstorage.cli.drawing import keys
from rbstorage.cli.drawing.rows import Reader, is_on_disk, spread
from rbstorage.cli.values import dotted
from rbstorage.format.manifest import Column
from rbstorage.format.schema import next_key, without_next
from rbstorage.geometry import planes_per_frame

_MOST_FRAMES = 32
_ROWS_COMPARED = 16
_HOLE_COLOUR = (255, 0, 255)
_SAMPLED_VALUES = 2**19
_RANKS = 64
# Values are bunched if a quarter of them would get no more than this share of the greys.
_BUNCHED_SHARE = 1 / 32
# Values from 0 to 255 that all stay below this are more likely labels than a dark picture.
_DIMMEST_PICTURE = 32
# 0 stands for no reading if the next value is this many usual steps away from it.
_HOLE_GAP = 10


class Frames:
    """Cuts the values of `column` into frames, in the same way for all of `rows`.

    `twins` are the drawn columns that share its scale: itself, and the same key under "next".
    With `newest_only`, a stack of past frames gives only its last.
    """

    def __init__(
        self,
        reader: Reader,
        column: Column,
        twins: list[Column],
        rows: list[int],
        *,
        newest_only: bool,
    ) -> None:
        layout = keys.image_layout(column)
        assert layout is not None
        self._reader, self._column, self._layout = reader, column, layout
        self.height, self.width = layout.plane_shape
        step = self._planes_added_by_a_step(rows) if layout.planes > 1 else None
        self._channels = step or planes_per_frame(layout)
        total = layout.planes // self._channels
        self._shown = range(total)[-1:] if step and newest_only else range(total)[:_MOST_FRAMES]
        self.count = len(self._shown)

        self.label = dotted(column.field.key)
        if self.count < total:
            self.label += f", {'newest' if self.count == 1 else f'first {self.count}'} of {total}"
        self._scale = None
        if column.field.dtype != "uint8":
            arrays = (reader.read(twin, row) for twin in twins for row in rows)
            count = len(twins) * len(rows)
            is_colour = self._channels == 3
            is_depth = not is_colour and "depth" in dotted(column.field.key).lower()
            self._scale = fit_scale(arrays, count, is_colour=is_colour, is_depth=is_depth)
            self.label += self._scale.note

    def _planes(self, column: Column, row: int) -> np.ndarray:
        value = self._reader.read(column, row).reshape(self._layout.view)
        return value.transpose(self._layout.order).reshape(-1, self.height, self.width)

    def _planes_added_by_a_step(self, rows: list[int]) -> int | None:
        """1 for a stack of grey frames, 3 for one of colour frames, and None for no stack.

        The shape cannot tell three grey frames from three colours, or a stack from several
        cameras. But a stack slides from one step to the next.
        """
        snapshot, votes = self._reader.snapshot, []
        alike = {
            c.field.key: c
            for c in snapshot.manifest.columns
            if c.layout == self._column.layout and c.field.shape == self._column.field.shape
        }
        own = without_next(self._column.field.key)
        twin = next_key(own, alike)
        if own in alike and twin in alike:
            before, after, rows_on = alike[own], alike[twin], 0
        else:
            before, after, rows_on = self._column, self._column, snapshot.manifest.width
        for row in (rows[place] for place in spread(len(rows), _ROWS_COMPARED)):
            later = (row + rows_on) % snapshot.length
            if not (is_on_disk(snapshot, before, row) and is_on_disk(snapshot, after, later)):
                continue
            old, new = self._planes(before, row), self._planes(after, later)
            if old.tobytes() != new.tobytes():
                steps = (step for step in (1, 3) if step < len(old) and not len(old) % step)
                votes.append(next((n for n in steps if old[n:].tobytes() == new[:-n].tobytes()), 0))
        return max(sorted(set(votes), reverse=True), key=votes.count, default=0) or None

    def of(self, row: int) -> list[Image.Image]:
        planes = self._planes(self._column, row)
        frames = planes.reshape(-1, self._channels, self.height, self.width).transpose(0, 2, 3, 1)
        images = []
        for frame in (frames[place] for place in self._shown):
            pixels = self._scale.apply(frame) if self._scale else frame
            rgb = np.broadcast_to(pixels, (self.height, self.width, 3))
            images.append(Image.fromarray(np.ascontiguousarray(rgb)))
        return images


@dataclass(frozen=True)
class Scale:
    """`levels` rise, and are drawn in evenly spaced greys from black to white."""

    levels: tuple[float, ...]
    # Whether 0 is drawn as NaN is.
    has_holes: bool = False

    @property
    def note(self) -> str:
        """For a label. There is none for the usual scale."""
        if self.levels in ((0, 1), (0, 255)) and not self.has_holes:
            return ""
        way = " by rank" if len(self.levels) > 2 else ""
        return f", {self.levels[0]:.5g} to {self.levels[-1]:.5g}{way}"

    def apply(self, frame: np.ndarray) -> np.ndarray:
        """uint8 pixels for a frame of the shape `(height, width, 1 or 3)`."""
        # Halves, because the span of two float64 may overflow.
        halves, levels = frame.astype(np.float64) / 2, np.array(self.levels) / 2
        greys = np.interp(halves, levels, np.linspace(0, 255, len(levels)))
        pixels = np.rint(np.nan_to_num(greys)).astype(np.uint8)
        is_hole = (np.isnan(greys) | (self.has_holes & (frame == 0))).any(axis=-1, keepdims=True)
        return np.where(is_hole, np.array(_HOLE_COLOUR, np.uint8), pixels)


def fit_scale(
    arrays: Iterable[np.ndarray], count: int, *, is_colour: bool, is_depth: bool = False
) -> Scale:
    """One scale for `count` arrays, so that a brightness means the same value in them all."""
    samples, is_float = [np.zeros(0)], False
    for array in arrays:
        distinct = np.unique(array[np.isfinite(array)]).astype(np.float64)
        step = len(distinct) * count // _SAMPLED_VALUES + 1
        # The second value is the least of the scene if the first is a hole.
        samples.append(np.concatenate([distinct[:2], distinct[::step], distinct[-1:]]))
        is_float |= array.dtype.kind == "f"
    distinct = np.unique(np.concatenate(samples))
    if not len(distinct):
        return Scale((0, 1))
    if not is_depth and distinct[0] >= 0:
        if distinct[-1] <= 1:
            return Scale((0, 1))
        is_picture = is_colour or (is_float and not (distinct % 1).any())
        if is_picture and _DIMMEST_PICTURE <= distinct[-1] <= 255:
            return Scale((0, 255))
    has_holes = not is_colour and _has_holes(distinct, is_depth)
    return Scale(_levels(distinct[1:] if has_holes else distinct, is_colour), has_holes)


def _has_holes(distinct: np.ndarray, is_depth: bool) -> bool:
    """Whether 0 is where a sensor had no reading, and so no part of the scene's range."""
    if distinct[0] != 0 or len(distinct) < 2:
        return False
    return is_depth or bool(distinct[1] / _HOLE_GAP > np.median(np.diff(distinct)))


def _levels(distinct: np.ndarray, is_colour: bool) -> tuple[float, ...]:
    low, high = float(distinct[0]), float(distinct[-1])
    if low == high:
        return (min(low, 0), max(high, 0)) if low else (0, 1)
    # In a depth image, the sky or a failed reading is so far that it would leave the scene black.
    quartiles = np.quantile(distinct, np.linspace(0, 1, 5), method="nearest")
    if (
        is_colour
        or len(distinct) < 5
        or np.diff(quartiles / 2).min() > _BUNCHED_SHARE * (high / 2 - low / 2)
    ):
        return low, high
    levels = np.quantile(distinct, np.linspace(0, 1, _RANKS + 1), method="nearest")
    return tuple(np.unique(levels).tolist())
