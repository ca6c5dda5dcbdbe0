"""`rbstorage convert`."""

import math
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


def run(
    sources: Sequence[str],
    target: str,
    target_format: str | None,
    rows: str | None,
    id_keys: Sequence[str],
) -> int:
    if not all((*sources, target)):
        raise UsageError("SOURCE and TARGET must be paths, but one is empty.")
    if target_format is None and Path(target).suffix.lower() in (".zarr", ".zip"):
        raise UsageError(
            f"{target} is named like Zarr or an archive, but would be a checkpoint's directory. "
            "Add --to zarr or --to rbstorage. Either writes a directory."
        )
    length = values.optional_count(rows, "--rows")
    try:
        done = convert(
            sources,
            target,
            target_format or "rbstorage",
            output.progress,
            length,
            lambda known: [_id_key(text, known) for text in id_keys],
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
    output.make_console().print(f"{line}.", soft_wrap=True)
    return FINE
