"""Writing the pictures that were asked for, each whole or not at all."""

import contextlib
import itertools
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
from rbstorage.snapshot import Snapshot, is_held, read_live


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

    def chosen(snapshot: Snapshot) -> tuple[list[int], list[int]]:
        """The rows on the sheet, and those of the animation."""
        return (
            rows.for_sheet(snapshot, typed_rows) if png and snapshot.length else [],
            rows.for_animation(snapshot, typed_rows) if gif and snapshot.length else [],
        )

    def attempt(snapshot: Snapshot) -> list[str]:
        if snapshot.length and is_held(root):
            snapshot = rows.copy_of(root, lambda run: [*itertools.chain(*chosen(run))])
        if not snapshot.length:
            return []
        on_sheet, animated = chosen(snapshot)
        lines = []
        # Neither file appears until both are drawn.
        with contextlib.ExitStack() as stack:
            if png:
                write_sheet(snapshot, on_sheet, keys, stack.enter_context(_replacing("--png", png)))
                lines.append(f"Drew {png}")
            if gif:
                file = stack.enter_context(_replacing("--gif", gif))
                write_animation(snapshot, animated, keys, file)
                lines.append(f"Drew {gif}: {_steps(animated, snapshot.manifest.width)}")
        return lines

    lines = read_live(root, attempt)
    if not lines:
        raise UsageError(f"{root} has no rows to draw.")
    return lines


def _steps(animated: list[int], envs: int) -> str:
    steps = f"{len(animated):,} step{'s' * (len(animated) > 1)}"
    whose = f" of environment {animated[0] % envs}" if envs > 1 else ""
    return f"{steps}{whose}, from row {animated[0]} to row {animated[-1]}"
