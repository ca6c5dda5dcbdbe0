"""A data set that is a list of episodes. Each format says only what one episode holds.

Nothing is read until its steps are asked for, so an episode may be longer than the RAM.
"""

import abc
import bisect
import io
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.containers import TENSORDICT
from rbstorage.adapter.tree.json_values import encode_values
from rbstorage.boundaries import ADDED_IDS, NEXT_DONE, NEXT_TRUNCATED, USUAL_ID_KEYS
from rbstorage.convert.source import ConvertError, Progress, Source, Values, reading
from rbstorage.errors import CorruptStoreError
from rbstorage.format.schema import CARRIERS, JSON, Field, Key, show_key, squeezed

NEXT_REWARD, NEXT_TERMINATED = ("next", "reward"), ("next", "terminated")
# As torchrl's vision-language-action models call it.
INSTRUCTION = ("language_instruction",)


class Series(NamedTuple):
    """The values of one key, step by step. `read` gives those of a range, as `Source.read` does."""

    length: int
    dtype: str
    shape: Shape
    read: Callable[[range], np.ndarray]
    # Whether it repeats one value that belongs to the whole episode.
    is_constant: bool = False

    def part(self, start: int, length: int) -> "Series":
        """Return at most `length` steps of it, from `start` on."""
        return self._replace(
            length=max(min(length, self.length - start), 0),
            read=lambda steps: self.read(range(start + steps.start, start + steps.stop)),
        )

    def repeated(self, length: int) -> "Series":
        """Return its first value at each of `length` steps."""
        return self._replace(
            length=length, read=lambda at: self.read(range(1)).repeat(len(at), 0), is_constant=True
        )


class Episode(NamedTuple):
    # What errors call it.
    label: object
    id: int
    length: int
    series: dict[Key, Series]


def as_texts(values: Sequence[Any]) -> np.ndarray:
    """Return the JSON of each of some values, which may be arrays or UTF-8 bytes."""
    return encode_values((), [_plain(value) for value in values], (len(values),))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value


def constant(value: Any, length: int) -> Series:
    """Return a series that has `value` at every step."""
    is_array = isinstance(value, int | float | np.ndarray | np.generic)
    if is_array and (array := np.asarray(value)[None]).dtype.name in CARRIERS:
        dtype = array.dtype.name
    else:
        dtype, array = JSON, as_texts([value])
    return Series(1, dtype, array.shape[1:], lambda steps: array).repeated(length)


def decoded_images(files: Sequence[Any]) -> np.ndarray:
    """Return the pixels of the JPEG or PNG files whose bytes are given."""
    images = (Image.open(io.BytesIO(each), formats=("JPEG", "PNG")) for each in files)
    return np.stack([np.asarray(image) for image in images])


def _new_names(keys: Sequence[Key], renames: Mapping[Key, Key]) -> dict[Key, Key]:
    names: dict[Key, Key] = {}
    for old, new in renames.items():
        # A name that is taken stays with its owner.
        if not any(key[: len(new)] == new for key in keys):
            names |= {key: new + key[len(old) :] for key in keys if key[: len(old)] == old}
    return names


def _described(series: Series) -> str:
    return "text" if series.dtype == JSON else f"{series.dtype} of shape {series.shape}"


class EpisodeList(Source):
    """It adds ids and end flags. An episode is truncated unless its source says why it ended."""

    # What some of the format's keys, and those nested under them, are called here.
    RENAMES: ClassVar[dict[Key, Key]] = {}

    def __init__(self, path: Path, count: int) -> None:
        self._numbers: list[int] = []
        self._starts, self._latest = [0], (-1, Episode(path, 0, 0, {}))
        self._path, self._names = path, dict[Key, Key]()
        kinds, faults = self._survey(count)
        fields = [
            Field(key, kind.dtype, kind.shape, (TENSORDICT,) * len(key))
            for key, kind in kinds.items()
            if key not in faults
        ]
        super().__init__(path, (self._starts[-1],), fields)
        self.faults, self.renamed, self.is_data_set = faults, self._names, True

    @abc.abstractmethod
    def open_episode(self, number: int) -> Episode:
        """Return the episode at this place in the order, under the format's own keys."""

    def _episode(self, number: int) -> Episode:
        if self._latest[0] != number:
            with reading(self._path):
                episode = self.open_episode(number)
            names = _new_names(list(episode.series), self.RENAMES)
            self._names |= names
            series = {names.get(key, key): each for key, each in episode.series.items()}
            self._latest = number, episode._replace(series=_with_boundaries(episode, series))
        return self._latest[1]

    def _survey(self, count: int) -> tuple[dict[Key, Series], dict[Key, Exception]]:
        """Return a dtype and a shape for each key that suit every episode, or why there is none."""
        kinds: dict[Key, Series] = {}
        faults: dict[Key, Exception] = {}
        holders: Counter[Key] = Counter()
        for number in range(count):
            episode = self._episode(number)
            if not episode.length:
                continue
            self._numbers.append(number)
            self._starts.append(self._starts[-1] + episode.length)
            holders.update(episode.series.keys())
            for key, series in episode.series.items():
                try:
                    kinds[key] = _common_kind(kinds.get(key, series), series, episode, key)
                except (ConvertError, CorruptStoreError) as error:
                    faults.setdefault(key, error)
        for key, kind in kinds.items():
            if holders[key] < len(self._numbers) and kind.is_constant:
                kinds[key] = kind._replace(dtype=JSON, shape=())
            elif holders[key] < len(self._numbers):
                lacking = next(e for e in map(self._episode, self._numbers) if key not in e.series)
                fault = ConvertError(f"{lacking.label} lacks {show_key(key)}, which others have.")
                faults.setdefault(key, fault)
        return kinds, faults

    def check(self, progress: Progress) -> None:
        """A file that is missing or cut short shows at an episode's last step."""
        for stop in self._starts[1:]:
            self.read(range(stop - 1, stop), list(self.fields))
            progress(stop / self.steps)

    def read(self, steps: range, keys: Sequence[Key], env: int | None = None) -> Values:
        pieces = [
            {key: self._read_key(episode, own, key) for key in keys}
            for episode, own in self._parts(steps)
        ]
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in keys}

    def _parts(self, steps: range) -> Iterator[tuple[Episode, range]]:
        for at in itertools.count(bisect.bisect_right(self._starts, steps.start) - 1):
            if (start := self._starts[at]) >= steps.stop:
                return
            episode = self._episode(self._numbers[at])
            yield episode, range(episode.length)[max(steps.start - start, 0) : steps.stop - start]

    def _read_key(self, episode: Episode, steps: range, key: Key) -> np.ndarray:
        field, series = self.fields[key], episode.series.get(key) or constant(None, episode.length)
        with reading(name := f"{show_key(key)} of {episode.label}"):
            values = series.read(steps)
            if field.dtype == JSON:
                return values if series.dtype == JSON else as_texts(list(values))
        # Some formats store each value flat.
        shapes = (squeezed(field.shape), squeezed((math.prod(field.shape),)))
        if squeezed(values.shape[1:]) not in shapes or not np.can_cast(values.dtype, field.dtype):
            raise ConvertError(
                f"{name} is {values.dtype} of shape {values.shape[1:]}, but the data set describes "
                f"it as {field.dtype} of shape {field.shape}. Name the other keys with --keys."
            )
        return values.astype(field.dtype, order="C", copy=False).reshape(len(steps), *field.shape)


def _common_kind(known: Series, series: Series, episode: Episode, key: Key) -> Series:
    name = f"{show_key(key)} of {episode.label}"
    if series.dtype not in (*CARRIERS, JSON):
        raise ConvertError(f"{name} has the dtype {series.dtype}, which cannot be stored.")
    if series.length != episode.length:
        raise CorruptStoreError(
            f"{name} has {series.length:,} steps, but the episode has {episode.length:,}."
        )
    if (known.dtype, known.shape) == (series.dtype, series.shape):
        return series
    if known.is_constant and series.is_constant:
        return series._replace(dtype=JSON, shape=())
    if known.shape != series.shape or JSON in (known.dtype, series.dtype):
        raise ConvertError(
            f"{name} is {_described(series)}, but earlier episodes have {_described(known)}."
        )
    # The rewards of some episodes may happen to be whole numbers.
    return series._replace(dtype=np.promote_types(known.dtype, series.dtype).name)


def _with_boundaries(episode: Episode, series: dict[Key, Series]) -> dict[Key, Series]:
    """Return `series` with ids and flags, in the shapes that torchrl expects."""
    length = episode.length
    if all(series[key].dtype == JSON for key in USUAL_ID_KEYS if key in series):
        series.setdefault(ADDED_IDS, constant(episode.id, length))
    for key, each in series.items():
        if key in (NEXT_REWARD, NEXT_TERMINATED, NEXT_TRUNCATED) and each.dtype != JSON:
            series[key] = each._replace(shape=each.shape or (1,))
    done = Series(length, "bool", (1,), lambda steps: np.array(steps) == length - 1)
    ended = series.setdefault(NEXT_TERMINATED, constant(np.zeros(1, bool), length))
    cut = done._replace(read=lambda steps: done.read(steps) & (ended.read(steps).reshape(-1) == 0))
    return {NEXT_TRUNCATED: cut, **series, NEXT_DONE: done}
