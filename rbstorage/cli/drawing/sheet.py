"""Rows as one PNG: a grid of cards, read as text is."""

import math
from collections.abc import Sequence
from typing import BinaryIO

from PIL import Image

from rbstorage.cli.drawing.cards import Cards, check_size
from rbstorage.snapshot import Snapshot

_WIDTH, _HEIGHT, _GAP = 1600, 2400, 4
# Large frames are shrunk to the first of these sides at which the sheet fits.
_LONGEST_SIDES = (1280, 960, 640, 480, 384, 320, 288, 256, 224, 192)


def write(snapshot: Snapshot, rows: list[int], keys: Sequence[str], file: BinaryIO) -> None:
    cards = Cards(snapshot, rows, keys, is_animated=False)
    for longest in _LONGEST_SIDES:
        arrangement = cards.arrange(_WIDTH, 0, longest)
        size = cards.size(arrangement)
        across, down = (side + _GAP for side in size)
        # One column is the easiest to compare, so there are more only if it would be long.
        columns = max(min(_WIDTH // across, math.ceil(len(rows) * down / _WIDTH), len(rows)), 1)
        height = math.ceil(len(rows) / columns) * down - _GAP
        if height <= _HEIGHT and (arrangement.is_one_line or len(rows) == 1):
            break
    check_size(columns * across - _GAP, height)
    sheet = Image.new("RGB", (columns * across - _GAP, height))
    for place, row in enumerate(rows):
        y, x = divmod(place, columns)
        sheet.paste(cards.draw(row, arrangement, size), (x * across, y * down))
    sheet.save(file, format="PNG")
