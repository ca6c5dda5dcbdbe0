"""`rbstorage convert`."""

import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from rbstorage.cli import output, values
from rbstorage.cli.output import BAD_NEWS, FINE, UsageError
from rbstorage.convert import convert
from rbstorage.errors import CorruptStoreError, StorageFullError, fault_of
from rbstorage.format.schema import Key, show_keys


def _id_key(text: str, known: Collection[Key]) -> Key:
    key, *others = found = values.keys(text, "--id-key", known)
    if others:
        raise UsageError(f"--id-key {text!r} stands for {show_keys(found)}. Name one key.")
    return key


def _keys(texts: Sequence[str], known: Collection[Key]) -> list[Key]:
    """Commas part keys, unless they are in brackets or in a key's own name."""
    found = []
    for text in texts:
        is_one = any(text == values.dotted(key) for key in known)
        names = [text] if is_one else re.findall(r"[\[(][^\])]*[\])]|[^,\s][^,]*", text) or [text]
        found += [key for name in names for key in values.keys(name.strip(), "--keys", known)]
    return found if texts else list(known)


def _size(text: str) -> tuple[int, int]:
    """Return the height and the width."""
    if not (
        match := re.fullmatch(
            r"([1-9]\d{0,3})(?: *[x\u00d7] *([1-9]\d{0,3}))?", text.strip().lower()
        )
    ):
        raise UsageError(f"--resize={text!r} is no size. Give WIDTHxHEIGHT, such as 320x240.")
    return int(match[2] or match[1]), int(match[1])


def run(
    sources: Sequence[str],
    target: str,
    target_format: str | None,
    rows: str | None,
    id_keys: Sequence[str],
    keys: Sequence[str],
    resize: str | None,
) -> int:
    if not all((*sources, target)):
        raise UsageError("SOURCE and TARGET must be paths, but one is empty.")
    if target_format is None and Path(target).suffix.lower() in (".zarr", ".zip"):
        raise UsageError(
            f"{target} is named like Zarr or an archive, but would be a checkpoint's directory. "
            "Add --to zarr or --to rbstorage. Either writes a directory."
        )
    length = values.optional_count(rows, "--rows")
    console = output.make_console()
    try:
        done = convert(
            sources,
            target,
            target_format or "rbstorage",
            output.progress,
            length,
            lambda known: [_id_key(text, known) for text in id_keys],
            lambda known: _keys(keys, known),
            None if resize is None else _size(resize),
            lambda line: console.print(line, soft_wrap=True),
        )
    except (CorruptStoreError, StorageFullError) as error:
        output.complain(fault_of(error))
        return BAD_NEWS
    except (ValueError, RuntimeError) as error:
        raise UsageError(str(error)) from None
    for note in done.notes:
        output.complain(note)
    count, width = math.prod(done.shape), math.prod(done.shape[1:])
    line = f"Wrote {count:,} row{'s' * (count > 1)} to {done.path}"
    if len(done.shape) > 1:
        line += f": {done.shape[0]:,} time steps of {width:,} environments (ndim={len(done.shape)})"
    console.print(f"{line}.", soft_wrap=True)
    return FINE
