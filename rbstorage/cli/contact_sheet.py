"""Rows of a store as one picture: a line for each row and key, and a tile for each frame."""

import numpy as np
from PIL import Image, ImageDraw

from rbstorage.cli.output import UsageError
from rbstorage.format.ids import serial_of
from rbstorage.format.manifest import Column
from rbstorage.format.planes import Layout
from rbstorage.format.schema import show_key
from rbstorage.geometry import planes_per_frame
from rbstorage.snapshot import Snapshot

_GAP, _LABEL_HEIGHT = 4, 14
_NARROWEST = 220
_MOST_TILES_IN_A_LINE = 32
_BACKGROUND, _INK = (32, 32, 40), (230, 230, 230)


def _is_drawable(column: Column) -> bool:
    is_plain = not column.field.dtype.startswith(("complex", "float8"))
    return is_plain and column.layout is not None and column.layout.plane_ndim == 2


def _as_bytes(values: np.ndarray, dtype: str) -> np.ndarray:
    """Floats from 0 to 1 keep their brightness, and any other range is stretched."""
    if dtype == "uint8":
        return values
    if dtype == "bfloat16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    values = values.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=0), finite.max(initial=1)
    shares = np.nan_to_num((values - low) / (high - low), posinf=1, neginf=0)
    return np.rint(shares * 255).astype(np.uint8)


def _tiles(row: np.ndarray, layout: Layout) -> list[Image.Image]:
    planes = row.reshape(layout.view).transpose(layout.order)
    if planes_per_frame(layout) == 3:
        frames = planes.reshape(-1, 3, *layout.plane_shape).transpose(0, 2, 3, 1)
    else:
        frames = planes.reshape(-1, *layout.plane_shape)
    return [Image.fromarray(np.ascontiguousarray(each)) for each in frames[:_MOST_TILES_IN_A_LINE]]


def _check_on_disk(snapshot: Snapshot, columns: list[Column], rows: np.ndarray) -> None:
    in_ram = [record.serial for record in snapshot.manifest.shards if record.in_ram]
    for column in columns:
        away = rows
        if not column.in_ram:
            away = rows[np.isin(serial_of(snapshot.stored_rows(column, rows)), in_ram).any(axis=1)]
        if len(away):
            raise UsageError(
                f"Row {away[0]:,} is in the RAM fallback, which only its run can read. Choose "
                "other --rows, or draw a checkpoint."
            )


def draw(snapshot: Snapshot, rows: list[int]) -> Image.Image:
    columns = list(filter(_is_drawable, snapshot.manifest.columns))
    if not columns:
        raise UsageError("--png has nothing to draw: no key of this store is kept as images.")
    _check_on_disk(snapshot, columns, np.array(rows))
    batch = snapshot.read(np.array(rows), columns)
    images = {key: _as_bytes(leaf.values, leaf.field.dtype) for key, leaf in batch.items()}
    lines = [
        (f"row {row}  {show_key(c.field.key)}", _tiles(images[c.field.key][place], c.layout))
        for place, row in enumerate(rows)
        for c in columns
        if c.layout is not None
    ]
    width = max(_NARROWEST, *(len(tiles) * (tiles[0].width + _GAP) + _GAP for _, tiles in lines))
    height = sum(_LABEL_HEIGHT + tiles[0].height + _GAP for _, tiles in lines)
    sheet, top = Image.new("RGB", (width, height), _BACKGROUND), 0
    pen = ImageDraw.Draw(sheet)
    for label, tiles in lines:
        pen.text((_GAP, top), label, fill=_INK)
        top += _LABEL_HEIGHT
        for place, tile in enumerate(tiles):
            sheet.paste(tile, (_GAP + place * (tile.width + _GAP), top))
        top += tiles[0].height + _GAP
    return sheet
