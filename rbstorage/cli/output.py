"""Exit statuses, and where and how the commands print.

Every line for people goes through `complain` or a console from `make_console`. Both escape what is
not printable, so no key or path reaches a terminal as an escape code. JSON has its own escapes.
"""

import contextlib
import io
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from rbstorage.errors import printable
from rbstorage.terminal import progress_bar

FINE, BAD_NEWS, WRONG_USAGE = 0, 1, 2
_WIDTH_IN_A_PIPE = 88


class UsageError(Exception):
    """The command cannot be carried out as it was typed."""


class _PrintableConsole(Console):
    """Only rich's own styles and cursor movements get through as escape codes."""

    def render_str(self, text: str, **options: Any) -> Text:
        # A string is one line, and is escaped before a table measures it.
        return super().render_str(printable(text), **options)

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        # A `Text` that the caller made has not been through `render_str`.
        for text, style, control in super().render(renderable, options):
            shown = text if control else "\n".join(map(printable, text.split("\n")))
            yield Segment(shown, style, control)


def complain(message: str) -> None:
    print("rbstorage:", *map(printable, message.split("\n")), file=sys.stderr)


def print_traceback() -> None:
    print(*map(printable, traceback.format_exc().split("\n")), sep="\n", end="", file=sys.stderr)


@contextlib.contextmanager
def warnings_as_complaints() -> Iterator[None]:
    """Other libraries put the names of files in their warnings too."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        yield


def make_console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return _PrintableConsole(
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

    with progress_bar(printable(description), console=make_console(stderr=True)) as advance:
        yield report
