"""Sizes, counts and shapes, as people type and read them."""

import math
import numbers
import re
from fractions import Fraction

_LARGEST = 2**63 - 1
_LONGEST_TEXT = 200
_PREFIXES = "kmgtpe"
_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate(_PREFIXES[:5], start=1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}

_SIZE_REMEDY = 'Give a number of bytes, or a size such as "200GB" or "1.5 TiB".'
_COUNT_REMEDY = "Give a whole number such as 1000000, 1_000_000, 1e6 or 1M."
_SHAPE_REMEDY = "Give positive whole numbers such as 4,3,84,84 or 4x3x84x84."

_QUANTITY = re.compile(
    r"(?P<sign>[+-]?)(?P<digits>[\d.,_]+)(?P<exponent>e[+-]?\d{1,2})?\s*(?P<unit>[a-z]*)", re.ASCII
)
_DIGITS = re.compile(r"(\d+(_\d+)*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?|\.\d+")
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_BRACKETS = (("torch.size([", "])"), ("(", ")"), ("[", "]"))


def parse_size(value: int | float | str, name: str) -> int:
    """Bytes in `value`, rounded down. "GB" and "G" are decimal, "GiB" and "Gi" binary."""
    try:
        return _in_range(_size(value))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}={_shown(value)} {error}. {_SIZE_REMEDY}") from None


def parse_count(text: str, name: str) -> int:
    """The whole number, zero or more, in `text`: "1000000", "1,000,000", "1e6" or "1M"."""
    try:
        count = _quantity(str(text), _COUNT_UNITS)
        if count.denominator != 1:
            raise ValueError("is not a whole number")
        return _in_range(count)
    except ValueError as error:
        raise ValueError(f"{name}={_shown(text)} {error}. {_COUNT_REMEDY}") from None


def parse_shape(text: str, name: str) -> tuple[int, ...]:
    """The lengths in `text`: "4,3,84,84", "(4, 3, 84, 84)", "4x3x84x84" or "4 3 84 84"."""
    try:
        return tuple(_axis_length(part) for part in _shape_parts(text))
    except ValueError as error:
        raise ValueError(f"{name}={_shown(text)} {error}. {_SHAPE_REMEDY}") from None


def format_size(n: float, *, beside: float | None = None) -> str:
    """Return `n` bytes in decimal units: "512 B", "6.0 GB", "21.4 GB", "24 GB", "169 GB".

    A message that compares two sizes formats each one `beside` the other. If rounding would make
    them look equal, they are then given to the byte, as "268,435,457 B".
    """
    text = _rounded_size(n)
    if beside is None or beside == n or _rounded_size(beside) != text:
        return text
    # An estimate may differ by less than a byte, so each is rounded away from the other.
    return f"{math.ceil(n) if n > beside else math.floor(n):,} B"


def _rounded_size(n: float) -> str:
    if n < 0:
        return "-" + _rounded_size(-n)
    # The thresholds are where rounding would reach the next digit: 999.5 MB is "1.0 GB".
    if n < 999.5:
        return f"{n:.0f} B"
    for prefix in _PREFIXES:
        n /= 1000
        unit = "kB" if prefix == "k" else prefix.upper() + "B"
        if n < 999.5:
            break
    if n < 9.95:
        return f"{n:.1f} {unit}"
    if n < 99.95:
        return f"{n:.1f}".removesuffix(".0") + f" {unit}"
    return f"{n:,.0f} {unit}"


def _size(value: object) -> Fraction:
    if isinstance(value, str):
        size = _quantity(value, _SIZE_UNITS)
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"is a {type(value).__name__}, not a size")
    elif isinstance(value, numbers.Integral):
        size = Fraction(int(value))
    elif math.isfinite(value):
        size = Fraction(float(value))
    else:
        raise ValueError("is not a finite number")
    # 0.5 or 1.5 means a share or gigabytes; a large fraction is just the result of arithmetic.
    if 0 < size < 1000 and size.denominator != 1:
        raise ValueError("is not a whole number of bytes, so a unit may be missing")
    return size


def _quantity(text: str, units: dict[str, int]) -> Fraction:
    match = _QUANTITY.fullmatch(text.strip().lower()) if len(text) <= _LONGEST_TEXT else None
    if match is None:
        raise ValueError("is not a number")
    digits, exponent, unit = match["digits"], match["exponent"] or "", match["unit"]
    if unit not in units:
        raise ValueError(f"has the unknown unit {unit!r}")
    if units[unit] == 1 and not exponent and _DOTTED_THOUSANDS.fullmatch(digits):
        raise ValueError("is ambiguous: the dot could mark decimals or thousands")
    if not _DIGITS.fullmatch(digits):
        if "," in digits:
            raise ValueError("is ambiguous: a comma may only separate thousands")
        raise ValueError("is not a number")
    return Fraction(match["sign"] + re.sub("[,_]", "", digits) + exponent) * units[unit]


def _in_range(number: Fraction) -> int:
    if number < 0:
        raise ValueError("is negative")
    if number > _LARGEST:
        raise ValueError(f"is over the limit of {_LARGEST:,}")
    return int(number)


def _shape_parts(text: str) -> list[str]:
    if len(text) > _LONGEST_TEXT:
        raise ValueError("is too long for a shape")
    inner = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x")
    for opening, closing in _BRACKETS:
        if inner.startswith(opening) and inner.endswith(closing):
            inner = inner[len(opening) : -len(closing)].strip()
            break
    if not inner:
        raise ValueError("is empty")
    if "," in inner and "x" in inner:
        raise ValueError("is ambiguous: it mixes ',' and 'x'")
    if "," in inner:
        return inner.removesuffix(",").split(",")
    return inner.split("x") if "x" in inner else inner.split()


def _axis_length(part: str) -> int:
    part = part.strip()
    if re.fullmatch(r"0\d\d", part):
        raise ValueError(f"is ambiguous: {part!r} could be a length or a group of thousands")
    if not re.fullmatch(r"[1-9][0-9]*", part):
        raise ValueError(f"has {part!r} where a length should be")
    return _in_range(Fraction(part))


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
