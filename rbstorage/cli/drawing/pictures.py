"""Rows as one PNG, a grid of cards that is read as text is, or as a GIF of one card a frame."""

import math
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from PIL import GifImagePlugin, Image

from rbstorage.cli import output
from rbstorage.cli.drawing.cards import Cards, check_size
from rbstorage.snapshot import Snapshot

_SHEET_WIDTH, _HEIGHT, _GAP = 1600, 2400, 4
# Large frames are shrunk to the first of these sides at which the sheet fits.
_SHEET_LONGEST_SIDES = (1280, 960, 640, 480, 384, 320, 288, 256, 224, 192)
_GIF_WIDTH, _SHORTEST_SIDE = 1280, 336
_GIF_LONGEST_SIDES = (640, 480, 384, 320, 256)
_MILLISECONDS_A_STEP = 80
_TRANSPARENT, _KEEP_LAST_FRAME, _END_OF_GIF = 255, 1, b";"


def write_sheet(snapshot: Snapshot, rows: list[int], keys: Sequence[str], file: BinaryIO) -> None:
    cards = Cards(snapshot, rows, keys, is_animated=False)
    for longest in _SHEET_LONGEST_SIDES:
        arrangement = cards.arrange(_SHEET_WIDTH, 0, longest)
        size = cards.size(arrangement)
        across, down = (side + _GAP for side in size)
        # One column is the easiest to compare, so there are more only if it would be long.
        columns = max(
            min(_SHEET_WIDTH // across, math.ceil(len(rows) * down / _SHEET_WIDTH), len(rows)), 1
        )
        height = math.ceil(len(rows) / columns) * down - _GAP
        if height <= _HEIGHT and (arrangement.is_one_line or len(rows) == 1):
            break
    check_size(columns * across - _GAP, height)
    sheet = Image.new("RGB", (columns * across - _GAP, height))
    for place, row in enumerate(rows):
        y, x = divmod(place, columns)
        sheet.paste(cards.draw(row, arrangement, size), (x * across, y * down))
    sheet.save(file, format="PNG")


def _changes(card: np.ndarray, last: np.ndarray | None) -> Image.Image:
    """The pixels that differ from the `last` card, in 255 colours. The others are transparent.

    Each frame has its own palette, so what stands still would shimmer if it were drawn again.
    """
    is_new = np.ones(card.shape[:2], bool) if last is None else (card != last).any(axis=-1)
    is_new[0, 0] = True  # Pillow cannot make a palette for no pixels.
    # This method keeps a small object of a rare colour, where the default would merge it.
    new = Image.fromarray(card[is_new][None]).quantize(_TRANSPARENT, Image.Quantize.MAXCOVERAGE)
    indices = np.full(is_new.shape, _TRANSPARENT, np.uint8)
    indices[is_new] = np.asarray(new)[0]
    frame = Image.fromarray(indices)
    frame.putpalette(bytes(new.getpalette() or ()).ljust(3 * 256, b"\0"))
    return frame


def write_animation(
    snapshot: Snapshot, rows: list[int], keys: Sequence[str], file: BinaryIO
) -> None:
    cards = Cards(snapshot, rows, keys, is_animated=True)
    for longest in _GIF_LONGEST_SIDES:
        arrangement = cards.arrange(_GIF_WIDTH, _SHORTEST_SIDE, longest)
        if arrangement.is_one_line:
            break
    size = cards.size(arrangement)
    check_size(*size)
    # `Image.save` would keep every frame in memory until it has the last.
    header, _ = GifImagePlugin.getheader(Image.new("P", size), info={"loop": 0})
    file.writelines(header)
    last = None
    with output.progress("Drawing") as report:
        for done, row in enumerate(rows, 1):
            card = np.asarray(cards.draw(row, arrangement, size))
            pieces = GifImagePlugin.getdata(
                _changes(card, last),
                duration=_MILLISECONDS_A_STEP,
                transparency=_TRANSPARENT,
                disposal=_KEEP_LAST_FRAME,
                include_color_table=True,
            )
            file.writelines(pieces)
            # The list belongs to a class that Pillow makes for each call, and frees only later.
            pieces.clear()
            last = card
            report(done / len(rows))
    file.write(_END_OF_GIF)
