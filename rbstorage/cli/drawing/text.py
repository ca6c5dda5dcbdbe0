"""Fitting text to a width, in whatever font the machine has."""

import bisect
import functools

from PIL import ImageFont

LINE_HEIGHT = 18
_SIZE = 14
# Pillow's own font has little more than ASCII.
_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "LiberationSans-Regular.ttf", "Arial.ttf")
_IN_NO_FONT = "\U0010ffff"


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
