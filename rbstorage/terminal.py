"""Tables and the progress bar. rich is imported late, because most runs print neither."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table

_QUIET_SECONDS = 3


@contextlib.contextmanager
def progress_bar(
    description: str, total: float = 1, console: "Console | None" = None
) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each amount of `total` that is done.

    The bar appears on standard error only if the job turns out to be long. A command passes its
    own `console`: then the bar shows at once, on a terminal only, and is erased at the end.
    """
    started, done = time.monotonic(), 0.0
    shown: list[tuple[Any, Any]] = []

    def advance(amount: float) -> None:
        nonlocal done
        done += amount
        is_due = console.file.isatty() if console else time.monotonic() - started > _QUIET_SECONDS
        if is_due and not shown:
            bar = stack.enter_context(_make_bar(console))
            shown.append((bar, bar.add_task(description, total=total)))
        for bar, task in shown:
            bar.update(task, completed=done)

    with contextlib.ExitStack() as stack:
        advance(0)
        yield advance
        if shown:
            advance(max(total - done, 0))


def _make_bar(console: "Console | None") -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console or Console(stderr=True),
        transient=console is not None,
        redirect_stdout=console is not None,
    )


def table(*headings: str, left: int = 1) -> "Table":
    """The first `left` columns hold words, and the others numbers."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, show_header=any(headings))
    for place, heading in enumerate(headings):
        made.add_column(heading, justify="left" if place < left else "right", overflow="fold")
    return made


def print_trimmed(console: "Console", part: "RenderableType") -> None:
    """Print without the spaces that rich pads lines with."""
    from rich.text import Text

    for segments in console.render_lines(part, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)
