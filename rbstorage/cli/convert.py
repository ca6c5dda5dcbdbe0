"""`rbstorage convert`."""

import math
from collections.abc import Sequence
from pathlib import Path

from rbstorage.cli import output
from rbstorage.cli.output import BAD_NEWS, FINE, UsageError
from rbstorage.convert import convert
from rbstorage.errors import CorruptStoreError, StorageFullError, fault_of


def run(sources: Sequence[str], target: str, target_format: str | None) -> int:
    if not all((*sources, target)):
        raise UsageError("SOURCE and TARGET must be paths, but one is empty.")
    if target_format is None and Path(target).suffix.lower() in (".zarr", ".zip"):
        raise UsageError(
            f"{target} is named like Zarr or an archive, but would be a checkpoint's directory. "
            "Add --to zarr or --to rbstorage. Either writes a directory."
        )
    try:
        done = convert(sources, target, target_format or "rbstorage", output.progress)
    except (CorruptStoreError, StorageFullError) as error:
        output.complain(fault_of(error))
        return BAD_NEWS
    except (ValueError, RuntimeError) as error:
        raise UsageError(str(error)) from None
    for note in done.notes:
        output.complain(note)
    rows, width = math.prod(done.shape), math.prod(done.shape[1:])
    line = f"Wrote {rows:,} row{'s' * (rows > 1)} to {done.path}"
    if len(done.shape) > 1:
        line += f": {done.shape[0]:,} time steps of {width:,} environments (ndim={len(done.shape)})"
    output.make_console().print(f"{line}.", soft_wrap=True)
    return FINE
