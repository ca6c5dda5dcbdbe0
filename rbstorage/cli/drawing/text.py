"""The caption above a row's frames, and fitting text to a width in any font."""

import bisect
import functools
import json
from collections.abc import Sequence

import numpy as np
from PIL import ImageFont

from rbstorage.boundaries import END_FLAGS
from rbstorage.cli.drawing.rows import Reader
from rbstorage.cli.values import dotted
from rbstorage.format.manifest import Column
from rbstorage.format.schema import JSON, without_next

LINE_HEIGHT = 18
_SIZE = 14
# Pillow's own font has little more than ASCII.
_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "LiberationSans-Regular.ttf", "Arial.ttf")
_IN_NO_FONT = "\U0010ffff"
_MOST_NUMBERS = 16
_MOST_CHARACTERS = 500


def _numbers(value: np.ndarray) -> str:
    first = value.ravel()[:_MOST_NUMBERS].tolist()
    shown = [str(each) if isinstance(each, int) else f"{each:.4g}" for each in first]
    if value.size > _MOST_NUMBERS:
        shown.append("...")
    return shown[0] if value.size == 1 else f"[{', '.join(shown)}]"


def _text(stored: np.ndarray) -> str:
    values = [json.loads(each or b"null") for each in stored.flat]
    value = values[0] if len(values) == 1 else values
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def caption(reader: Reader, columns: Sequence[Column], row: int) -> list[str]:
    """A heading with the row's scalars, then a paragraph for each other key."""
    heading, paragraphs = [f"row {row}"], []
    if (envs := reader.snapshot.manifest.width) > 1:
        heading.append(f"env {row % envs}")
    names = [without_next(column.field.key) for column in columns]
    for column, short in zip(columns, names, strict=True):
        value, key = reader.read(column, row), column.field.key
        is_outcome = dotted(key[-1:]) in ("reward", *END_FLAGS) and names.count(short) == 1
        name = dotted(short if is_outcome else key)
        if column.field.dtype == JSON:
            paragraphs.append(f"{name}: {_text(value)}")
        elif dotted(key[-1:]) in END_FLAGS and value.size == 1:
            heading += [name] if value.any() else []
        elif value.size == 1:
            heading.append(f"{name} {_numbers(value)}")
        else:
            paragraphs.append(f"{name}: {_numbers(value)}")
    return ["    ".join(heading), *paragraphs]


@functools.cache
def font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        try:
            return ImageFont.truetype(name, _SIZE, layout_engine=ImageFont.Layout.BASIC)
        except OSError:
            continue
    return ImageFont.load_default(_SIZE)


@functools.cache
def _legible(character: str) -> str:
    """The character or, where the font would draw an empty box, its escape."""
    if character.isspace():
        return " "
    if character.isprintable() and (character.isascii() or _has_glyph(character)):
        return character
    return character.encode("unicode_escape").decode()


def _has_glyph(character: str) -> bool:
    try:
        return bytes(font().getmask(character)) != bytes(font().getmask(_IN_NO_FONT))
    except UnicodeEncodeError:  # Without FreeType, Pillow draws only Latin-1.
        return False


def width_of(text: str) -> int:
    return int(font().getlength("".join(map(_legible, text)))) + 1


def _fitting(text: str, width: int) -> int:
    """How many of the first characters fit; at least one."""
    lengths = range(1, len(text) + 1)
    return max(bisect.bisect(lengths, width, key=lambda length: width_of(text[:length])), 1)


@functools.lru_cache(maxsize=256)
def wrap(text: str, width: int, most_lines: int) -> tuple[str, ...]:
    """Lines of at most `width` pixels. The last ends in "..." if some of the text is left out."""
    lines: list[str] = []
    while width_of(text) > width:
        if len(lines) == most_lines - 1:
            text = text[: _fitting(text, width - width_of("..."))] + "..."
            break
        end = _fitting(text, width)
        space = text.rfind(" ", end // 2, end + 1)
        end = space if space > 0 else end
        lines.append(text[:end])
        text = text[end:].lstrip()
    return tuple("".join(map(_legible, line)) for line in (*lines, text))
