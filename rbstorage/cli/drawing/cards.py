"""The picture of one row. All the cards of a sheet or an animation have the same layout."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from rbstorage.cli.drawing import keys, text
from rbstorage.cli.drawing.frames import Frames
from rbstorage.cli.drawing.rows import Reader, check_on_disk
from rbstorage.cli.drawing.text import LINE_HEIGHT, caption
from rbstorage.cli.output import UsageError
from rbstorage.format.schema import without_next
from rbstorage.snapshot import Snapshot

# Greys, so that a card of grey frames needs no more colours than a GIF has.
_BACKGROUND, _HEADING, _PARAGRAPH, _LABEL = "#242424", "#ffffff", "#dcdcdc", "#a8a8a8"
_MARGIN, _BETWEEN_KEYS, _BETWEEN_TILES = 8, 14, 4
_NARROWEST, _NARROWEST_WITH_TEXT = 220, 420
_LINES_IN_A_PARAGRAPH = 3
_MOST_PIXELS, _LONGEST_SIDE = 2**26, 2**16 - 1

Point = tuple[int, int]


class Block(NamedTuple):
    """A key's label and tiles, placed from the corner of the area under the caption."""

    frames: Frames
    label_at: Point
    tile_size: Point
    tiles_at: list[Point]


class Arrangement(NamedTuple):
    blocks: list[Block]
    width: int
    height: int
    is_one_line: bool


def check_size(width: int, height: int) -> None:
    if width * height > _MOST_PIXELS or max(width, height) > _LONGEST_SIDE:
        raise UsageError(
            f"The picture would be {width:,} by {height:,} pixels. Choose fewer --rows, or fewer "
            "images with --key."
        )


def _tile_size(frames: Frames, shortest: int, longest: int) -> Point:
    """Frames are enlarged only by whole factors, which keep their pixels sharp."""
    side = max(frames.width, frames.height)
    factor = longest / side if side > longest else max(min(shortest, longest) // side, 1)
    return max(round(frames.width * factor), 1), max(round(frames.height * factor), 1)


class Cards:
    def __init__(
        self, snapshot: Snapshot, rows: list[int], typed_keys: Sequence[str], *, is_animated: bool
    ) -> None:
        images, written = keys.choose(
            snapshot.manifest.columns, typed_keys, with_next=not is_animated
        )
        check_on_disk(snapshot, [*images, *written], rows)
        reader = Reader(snapshot)
        self._captions = {row: caption(reader, written, row) for row in rows}
        self._frames = []
        for column in images:
            own = without_next(column.field.key)
            twins = [each for each in images if without_next(each.field.key) == own]
            self._frames.append(Frames(reader, column, twins, rows, newest_only=is_animated))

    def arrange(self, widest: int, shortest: int, longest: int) -> Arrangement:
        """Set keys side by side, in lines of up to `widest`, with tiles of those side lengths."""
        room = widest - 2 * _MARGIN
        blocks, left, top, right, bottom, is_one_line = [], 0, 0, 0, 0, True
        for frames in self._frames:
            size = _tile_size(frames, shortest, longest)
            across, down = (side + _BETWEEN_TILES for side in size)
            in_a_line = min(frames.count, max(room // across, 1))
            width = max(in_a_line * across - _BETWEEN_TILES, min(text.width_of(frames.label), room))
            if left and left + width > room:
                left, top = 0, bottom + _BETWEEN_TILES
            is_one_line &= not top and in_a_line == frames.count
            places = (divmod(place, in_a_line) for place in range(frames.count))
            tiles = [(left + x * across, top + LINE_HEIGHT + y * down) for y, x in places]
            blocks.append(Block(frames, (left, top), size, tiles))
            right, bottom = max(right, left + width), max(bottom, tiles[-1][1] + size[1])
            left += width + _BETWEEN_KEYS
        has_text = any(len(each) > 1 for each in self._captions.values())
        width = max(right, _NARROWEST_WITH_TEXT if has_text else _NARROWEST)
        return Arrangement(blocks, width, bottom, is_one_line)

    def _lines(self, row: int, width: int) -> list[tuple[str, str]]:
        return [
            (line, _PARAGRAPH if place else _HEADING)
            for place, paragraph in enumerate(self._captions[row])
            for line in text.wrap(paragraph, width, _LINES_IN_A_PARAGRAPH)
        ]

    def size(self, arrangement: Arrangement) -> Point:
        """With room for the longest caption."""
        lines = max(len(self._lines(row, arrangement.width)) for row in self._captions)
        height = lines * LINE_HEIGHT + _BETWEEN_TILES + arrangement.height
        return arrangement.width + 2 * _MARGIN, height + 2 * _MARGIN

    def draw(self, row: int, arrangement: Arrangement, size: Point) -> Image.Image:
        card = Image.new("RGB", size, _BACKGROUND)
        pen, font = ImageDraw.Draw(card), text.font()
        for place, (line, colour) in enumerate(self._lines(row, arrangement.width)):
            pen.text((_MARGIN, _MARGIN + place * LINE_HEIGHT), line, colour, font)
        top = size[1] - _MARGIN - arrangement.height
        for frames, (x, y), tile_size, tiles_at in arrangement.blocks:
            (label,) = text.wrap(frames.label, arrangement.width - x, 1)
            pen.text((_MARGIN + x, top + y), label, _LABEL, font)
            is_shrunk = tile_size < (frames.width, frames.height)
            method = Image.Resampling.HAMMING if is_shrunk else Image.Resampling.NEAREST
            for image, (x, y) in zip(frames.of(row), tiles_at, strict=True):
                card.paste(image.resize(tile_size, method), (_MARGIN + x, top + y))
        return card
