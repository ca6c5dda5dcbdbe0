"""Writing the pictures that were asked for, each whole or not at all."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from rbstorage.cli.drawing import rows
from rbstorage.cli.drawing.pictures import write_animation, write_sheet
from rbstorage.cli.output import UsageError
from rbstorage.errors import CorruptStoreError, fault_of
from rbstorage.snapshot import Snapshot, open_live, read_live


@contextlib.contextmanager
def _replacing(option: str, typed: str) -> Iterator[BinaryIO]:
    """A file that takes the place of the one at `typed` if the block ends without an error."""
    path = Path(os.path.expanduser(typed))
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device must be written to, not replaced.
            with open(path, "wb") as target, tempfile.TemporaryFile() as draft:
                yield draft
                draft.seek(0)
                shutil.copyfileobj(draft, target)
            return
        path = Path(os.path.realpath(path))
        partial = path.with_name(f".rbstorage-{secrets.token_hex(4)}.partial")
        try:
            with open(partial, "xb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"{option} {typed} cannot be written: {error.strerror or error}."
        ) from None


def draw(
    root: Path, typed_rows: str | None, keys: Sequence[str], png: str | None, gif: str | None
) -> list[str]:
    """Returns a line about each file."""

    def attempt(snapshot: Snapshot) -> list[str]:
        if not snapshot.length:
            return []
        on_sheet = rows.for_sheet(snapshot, typed_rows) if png else []
        animated = rows.for_animation(snapshot, typed_rows) if gif else []
        lines = []
        # Neither file appears until both are drawn.
        with contextlib.ExitStack() as stack:
            if png:
                write_sheet(snapshot, on_sheet, keys, stack.enter_context(_replacing("--png", png)))
                lines.append(f"Drew {png}")
            if gif:
                file = stack.enter_context(_replacing("--gif", gif))
                try:
                    write_animation(snapshot, animated, keys, file)
                finally:
                    # A replaced row may also have looked like damage.
                    rows.check_not_replaced(snapshot, open_live(root), animated[0])
                lines.append(f"Drew {gif}: {_steps(animated, snapshot.manifest.width)}")
        return lines

    before = open_live(root)
    try:
        lines = read_live(root, attempt)
    except CorruptStoreError as error:
        after = open_live(root)
        if before and after and before.tally.rows_written != after.tally.rows_written:
            raise UsageError(
                f"{fault_of(error)} The run in {root} kept writing meanwhile, which can look like "
                "damage. Draw a checkpoint, or see whether `rbstorage verify` finds the same."
            ) from error
        raise
    if not lines:
        raise UsageError(f"{root} has no rows to draw.")
    return lines


def _steps(animated: list[int], envs: int) -> str:
    steps = f"{len(animated):,} step{'s' * (len(animated) > 1)}"
    whose = f" of environment {animated[0] % envs}" if envs > 1 else ""
    return f"{steps}{whose}, from row {animated[0]} to row {animated[-1]}"
