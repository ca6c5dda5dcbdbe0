"""The frames of an image key."""

import numpy as np
from PIL import Image

from rbstorage.cli.drawing import brightness, keys
from rbstorage.cli.drawing.rows import Reader, is_on_disk, spread
from rbstorage.cli.values import dotted
from rbstorage.format.manifest import Column
from rbstorage.format.schema import without_next
from rbstorage.geometry import planes_per_frame

_MOST_FRAMES = 32
_ROWS_COMPARED = 16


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
            self._scale = brightness.fit(arrays, count, is_colour=self._channels == 3)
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
        twin = ("next", *own)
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
