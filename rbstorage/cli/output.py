"""Exit statuses, and where and how the commands print."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console

from rbstorage.terminal import progress_bar

FINE, BAD_NEWS, WRONG_USAGE = 0, 1, 2
_WIDTH_IN_A_PIPE = 88


class UsageError(Exception):
    """The command cannot be carried out as it was typed."""


def complain(message: str) -> None:
    print("rbstorage:", *message.splitlines(), file=sys.stderr)


def make_console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return Console(
        file=stream,
        width=None if stream.isatty() else _WIDTH_IN_A_PIPE,
        # rich would keep bold under NO_COLOR.
        color_system=None if os.environ.get("NO_COLOR") or not stream.isatty() else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Environments print, from C as well, and that must not end up among our results."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share that is done. Only a terminal shows the bar."""
    done = 0.0

    def report(share: float) -> None:
        nonlocal done
        advance(share - done)
        done = share

    with progress_bar(description, console=make_console(stderr=True)) as advance:
        yield report
