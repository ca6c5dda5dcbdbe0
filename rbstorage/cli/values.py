"""What people type as the values of options."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from rbstorage.cli.output import UsageError
from rbstorage.format.paths import PRIVATE_DIR
from rbstorage.format.schema import CARRIERS, MAX_ROWS, Key
from rbstorage.snapshot import Contents, contents_of, keys_under, stores_below
from rbstorage.units import parse_count, parse_size

_DTYPE_ALIASES = {"byte": "uint8", "half": "float16", "double": "float64", "long": "int64"}
_FOREIGN = (Contents.STOCK_BUFFER, Contents.STOCK_STORAGE, Contents.TENSORDICT, Contents.ZARR)
_SMALLEST_BARE_SIZE = 10**6


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None


def count(text: str, name: str) -> int:
    with as_usage_errors():
        number = parse_count(text, name)
    if not 1 <= number <= MAX_ROWS:
        raise UsageError(f"{name} must be from 1 to {MAX_ROWS:,}, not {number:,}.")
    return number


def optional_count(text: str | None, name: str) -> int | None:
    return None if text is None else count(text, name)


def optional_size(text: str | None, name: str) -> int | None:
    if text is None:
        return None
    with as_usage_errors():
        size = parse_size(text, name)
    if 0 < size < _SMALLEST_BARE_SIZE and text.strip()[-1].isdigit():
        raise UsageError(f"{name}={text!r} has no unit. Did you mean {text.strip()}GB?")
    return size


def choice(text: str, name: str, choices: tuple[str, ...]) -> str:
    if text.strip().lower() not in choices:
        raise UsageError(f"{name}={text!r} is not one of {', '.join(choices)}.")
    return text.strip().lower()


def dtype(text: str, option: str) -> str:
    name = re.sub(r"^(torch|np|numpy)\.", "", text.strip().lower())
    if name in ("float", "int"):
        raise UsageError(f"{option}={text!r} is ambiguous. Give {name}32 or {name}64.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in CARRIERS:
        raise UsageError(f"{option}={text!r} is unknown. Give one such as uint8 or float32.")
    return name


def directory(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if not text or not path.exists():
        raise UsageError(f"{text!r} does not exist.")
    if not path.is_dir():
        raise UsageError(f"{path} is a file. Give a directory.")
    return path


def stores(text: str) -> list[Path]:
    """The stores in a scratch_dir or a checkpoint."""
    folder = directory(text)
    if (contents := contents_of(folder)) in _FOREIGN:
        raise UsageError(contents.describe(folder))
    roots = list(stores_below(folder))
    if not roots and folder.resolve().name == PRIVATE_DIR:
        return [folder.resolve().parent]
    if not roots:
        inside = [str(child) for child in sorted(folder.iterdir()) if _holds_a_store(child)]
        hint = (
            f"Try {' or '.join(inside[:3])}." if inside else "Give a scratch_dir or a checkpoint."
        )
        raise UsageError(f"{folder} holds no store. {hint}")
    return roots


def _holds_a_store(path: Path) -> bool:
    try:
        return any(stores_below(path))
    except OSError:
        return False


def dotted(key: Key) -> str:
    return ".".join(key) or "data"


def keys(text: str, option: str, known: Collection[Key]) -> list[Key]:
    """The one of `known` that `text` names, or all those nested under it."""
    # A shell may have taken the quotes out of ("next", "pixels").
    listed = re.sub(r"^[\[(](.*)[\])]$", r"\1", text.strip()).strip().removesuffix(",")
    parts = tuple(part.strip().strip("'\"") for part in listed.split(","))
    if found := keys_under(text, known) or keys_under(parts, known):
        return found
    raise UsageError(
        f"{option} {text!r} is not in this store. Its keys are {', '.join(map(dotted, known))}."
    )


def row_ranges(text: str, length: int) -> list[range]:
    """Row numbers and inclusive ranges; negative numbers count from the end."""
    chosen = []
    listed = re.sub(r"^[\[(](.*)[\])]$", r"\1", text.strip()).strip().removesuffix(",")
    for part in re.split(r"\s*,\s*|\s+", listed):
        match = re.fullmatch(r"(-?\d{1,10})|(\d{1,10})-(\d{1,10})", part.replace("_", ""), re.ASCII)
        if match is None:
            raise UsageError(f"--rows has {part!r} where a row should be. Give 0,500 or 10-15.")
        if re.fullmatch(r"0\d\d", part):
            raise UsageError(f"--rows={text!r} is ambiguous: commas separate rows, not thousands.")
        first, last = int(match[1] or match[2]), int(match[1] or match[3])
        if first > last:
            raise UsageError(f"--rows has the range {part}, which runs backwards.")
        if first < -length or last >= length:
            raise UsageError(f"--rows has {part}, but the rows are 0 to {length - 1:,}.")
        chosen.append(range(first % length, last % length + 1))
    return chosen
