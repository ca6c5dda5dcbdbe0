"""What every format looks like to the others: fields, and time steps that are read in ranges."""

import abc
import contextlib
import importlib.util
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.checks import unsound_container
from rbstorage.errors import CorruptStoreError, SchemaError
from rbstorage.format.schema import JSON, MAX_NDIM, MAX_ROWS, Field, Key, check_fields, show_key
from rbstorage.options import FrameStack
from rbstorage.system import paths

# By key, arrays of shape `(rows, *field.shape)`, as in a `Leaf`.
Values = dict[Key, np.ndarray]
# Called with the share of the work that is done.
Progress = Callable[[float], None]

_BATCH_BYTES = 2**23
# Even a short text is a Python object.
_LEAST_TEXT_BYTES = 2**10
# Texts are measured in reads of this many rows, since their size is not yet known.
_MEASURED_ROWS = 32
_MOST_BATCH_ROWS = 2**16
_SAMPLES, _SAMPLE_STEPS, _SAMPLE_BYTES = 5, 2**9, 2**25


class ConvertError(ValueError):
    """A source or a target that cannot be used. The message is one line, which names it."""


@contextlib.contextmanager
def reading(label: object) -> Iterator[None]:
    """Each codec and each parser has exceptions of its own, and none names the file."""
    try:
        yield
    except (ConvertError, CorruptStoreError):
        raise
    except Exception as error:
        raise CorruptStoreError(
            f"{label} cannot be read: {type(error).__name__}: {str(error)[:200]}"
        ) from None


def require(package: str, extra: str, label: object) -> None:
    """Raise unless `package`, which our `extra` installs, is there to read `label`."""
    if importlib.util.find_spec(package) is None:
        raise ConvertError(f"{label} takes {package} to read: pip install 'rbstorage[{extra}]'.")


def stamp_of(path: Path) -> int:
    """A number that changes when a file at or below `path` is written, added or removed."""
    stamp = hash(paths.identity(path))
    # A file has no names in it, and a folder that may not be listed has none that were read.
    with contextlib.suppress(OSError):
        for inner in (path / name for name in sorted(os.listdir(path))):
            # A link may lead back up the tree.
            stamp = hash(
                (stamp, paths.identity(inner) if os.path.islink(inner) else stamp_of(inner))
            )
    return stamp


class Source(abc.ABC):
    """Rows in the order in which they were written.

    `shape` is the number of time steps, followed by the axes of the environments if there are any.
    """

    def __init__(self, path: Path, shape: Shape, fields: Iterable[Field]) -> None:
        listed = list(fields)
        self.path, self.shape = path, shape
        self.fields = {field.key: field for field in listed}
        self.steps, self.width, self.rows = shape[0], math.prod(shape[1:]), math.prod(shape)
        # The keys that were declared to hold stacks of frames.
        self.stacks: dict[Key, FrameStack] = {}
        # Whether it was written with `frames="all"`.
        self.shares_all = False
        # The time steps that a cut follows: the next was lost, or is that of another run.
        self.before_gaps = np.zeros(0, np.int64)
        # Whether time steps are read at other places than they had in their ring.
        self.is_reordered = False
        # Why some keys cannot be converted, which matters only if they are chosen.
        self.faults: dict[Key, Exception] = {}
        # By their names in the source, the keys that have other names here.
        self.renamed: dict[Key, Key] = {}
        # Whether it is another program's data set, whose images may be far smaller than ours.
        self.is_data_set = False
        # The keys that are decoded from video.
        self.videos: set[Key] = set()
        # What the user should know, though it is no error.
        self.notes: list[str] = []
        # The `stamp_of` its path before anything was read, for formats that other programs write.
        self.stamp: int | None = None
        self._longest_texts: dict[Key, int] = {}
        self._check(listed)

    def _check(self, fields: list[Field]) -> None:
        if not self.rows or not fields:
            raise ConvertError(f"{self.path} holds no rows.")
        if self.rows > MAX_ROWS or len(self.shape) > MAX_NDIM:
            raise ConvertError(
                f"{self.path} has rows in the shape {self.shape}, but the limit is {MAX_ROWS:,} "
                f"rows on {MAX_NDIM} axes."
            )
        try:
            check_fields(fields)
        except SchemaError as error:
            raise ConvertError(f"{self.path}: {error}") from None
        if (key := unsound_container(fields, len(self.shape))) is not None:
            raise ConvertError(f"{self.path}: {show_key(key)} does not match what it holds.")

    def choose(self, keys: Collection[Key]) -> None:
        """Forget every other key, so that nothing reads it."""
        for key, fault in self.faults.items():
            if key in keys:
                remedy = "To go without it, name the other keys with --keys."
                raise type(fault)(f"{str(fault).rstrip('.')}. {remedy}")
        self.fields = {key: field for key, field in self.fields.items() if key in keys}
        self.stacks = {key: stack for key, stack in self.stacks.items() if key in keys}

    @abc.abstractmethod
    def read(self, steps: range, keys: Sequence[Key], env: int | None = None) -> Values:
        """The rows of `steps`, one step after another, or only those of one environment.

        Callers must not change the arrays.
        """

    def check(self, progress: Progress) -> None:  # noqa: B027
        """Look for damage that `read` would not notice."""

    def check_unchanged(self) -> None:
        """Raise if what was read may be a mix of old and new files."""
        if self.stamp is not None and stamp_of(self.path) != self.stamp:
            raise ConvertError(
                f"{self.path} was written again while it was being read. Convert it once nothing "
                "writes to it, or convert a copy."
            )

    def row_bytes(self, key: Key) -> int:
        """The memory that the largest value of a key needs."""
        if self.fields[key].dtype != JSON:
            return self.fields[key].row_bytes
        if key not in self._longest_texts:
            count, steps = max(_MEASURED_ROWS // self.width, 1), range(self.steps)
            pieces = (self.read(steps[at : at + count], [key])[key] for at in steps[::count])
            self._longest_texts[key] = max(len(text) for texts in pieces for text in texts)
        return max(self._longest_texts[key], _LEAST_TEXT_BYTES)

    def ranges(
        self, keys: Sequence[Key], env: int | None = None, within: range | None = None
    ) -> Iterator[range]:
        """All the time steps, or those `within` a range, in ranges that take a few megabytes."""
        size = sum(self.row_bytes(key) for key in keys)
        rows = min(_BATCH_BYTES // max(size, 1), _MOST_BATCH_ROWS)
        count = max(rows // (self.width if env is None else 1), 1)
        steps = range(self.steps) if within is None else within
        for start in range(0, len(steps), count):
            yield steps[start : start + count]

    def batches(
        self, keys: Sequence[Key], env: int | None = None, within: range | None = None
    ) -> Iterator[tuple[range, Values]]:
        for steps in self.ranges(keys, env, within):
            yield steps, self.read(steps, keys, env)

    def samples(self, keys: Sequence[Key]) -> list[range]:
        """Return a few runs of steps, one from the middle of each equal part of the source."""
        size = max(self.width * sum(self.row_bytes(key) for key in keys), 1)
        parts = min(_SAMPLES, self.steps)
        count = min(_SAMPLE_BYTES // size + 1, _SAMPLE_STEPS, part := self.steps // parts)
        starts = (at * part + (part - count) // 2 for at in range(parts))
        return [range(start, start + count) for start in starts]

    def rows_of(self, steps: np.ndarray, env: int | None) -> np.ndarray:
        """The flat numbers of the rows, where each time step's lie together."""
        envs = np.arange(self.width) if env is None else np.array([env])
        return (steps[:, None] * self.width + envs).reshape(-1)
