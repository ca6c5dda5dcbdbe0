"""`Episodes`. Pickles name this module."""

import contextlib
import copy
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rbstorage.adapter.read_only import ReadOnlyStorage
from rbstorage.boundaries import find_episodes
from rbstorage.episodes.saving import save_episodes
from rbstorage.episodes.statistics import statistics_of
from rbstorage.episodes.steps import StepReader, positions
from rbstorage.episodes.windows import Windows
from rbstorage.errors import StorageFullError, StorageWarning, warn
from rbstorage.format.schema import show_keys
from rbstorage.options import parse_whole_number
from rbstorage.system import disk, paths
from rbstorage.units import format_size


class Episodes:
    """A data set as a sequence of episodes, in the order in which they began.

    An episode is a tensordict with time as its axis, whose frames are decoded when they are used.
    It is a copy: to keep a change, use `save`. A slice, a list of indices or a mask gives
    `Episodes`. What is left of an episode whose start or end is missing counts as one too.

    Args:
        path: as for `rbstorage.open`, whose errors this raises too.
        id_key: the key that numbers the episodes, or a list of such keys. None takes the usual
            ones, such as "episode" and `("collector", "traj_ids")`.
        end_key: the flag on an episode's last step, or a list of them. None takes the usual ones,
            such as `("next", "done")`. With `[]`, all steps of one id are one episode.

    Raises:
        ValueError: if a key that is named is missing, or none shows where an episode ends.

    Examples:
        >>> import numpy as np
        >>> import rbstorage
        >>> with rbstorage.ArrayBuffer(5) as buffer:
        ...     _ = buffer.extend({"action": np.arange(5), "episode": [0, 0, 1, 1, 1]})
        ...     rbstorage.save(buffer, "demos")
        >>> with rbstorage.Episodes("demos") as episodes:
        ...     episodes.lengths, episodes.windows({"action": [0, 1, 2]})[3]["action"]
        (tensor([2, 3]), tensor([3, 4, 4]))
    """

    def __init__(self, path: paths.StrPath, *, id_key: Any = None, end_key: Any = None) -> None:
        given = _parse_path(path)
        self._path = paths.resolved(given)
        with contextlib.ExitStack() as on_error:
            self._find(on_error.enter_context(ReadOnlyStorage(given)), id_key, end_key)
            on_error.pop_all()

    def _find(self, storage: ReadOnlyStorage, id_key: Any, end_key: Any) -> None:
        self._storage, self._keys = storage, (id_key, end_key)
        self._reader = StepReader(storage._store)
        self._rows = find_episodes(storage._store, id_key, end_key)
        # Which of all the store's episodes these are.
        self._numbers = np.arange(len(self._rows.edges) - 1)

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def lengths(self) -> torch.Tensor:
        """The number of steps in each episode."""
        return torch.from_numpy(self._rows.lengths)

    def __getitem__(self, index: Any) -> Any:
        places = positions(index, len(self), "episodes")
        if places.ndim > 1:
            raise IndexError(f"An index of episodes has one axis at most, not {places.ndim}.")
        if places.ndim:
            some = copy.copy(self)
            some._numbers, some._rows = self._numbers[places], self._rows.select(places)
            return some
        rows, edges = self._rows
        return self._reader.tensordict(rows[edges[places] : edges[places + 1]])

    def __iter__(self) -> Iterator[TensorDict]:
        return (self[place] for place in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"Episodes(episodes={len(self):,}, steps={len(self._rows.rows):,}, "
            f"keys=[{show_keys(self._reader.columns, 20)}], path={str(self._path)!r})"
        )

    def where(self, predicate: Callable[[TensorDict], Any]) -> "Episodes":
        """Return the episodes for which `predicate`, which takes one, is true.

        Raises:
            ValueError: if it gives None, or a value for each step.
        """
        kept = []
        for place, episode in enumerate(self):
            verdict = predicate(episode)
            if verdict is None or np.prod(getattr(verdict, "shape", ())) != 1:
                found = "None" if verdict is None else f"values of shape {tuple(verdict.shape)}"
                raise ValueError(
                    f"The function must give True or False, but for episode {place:,} it gave "
                    f"{found}. Reduce an episode's steps with .any(), .all() or .sum()."
                )
            if verdict:
                kept.append(place)
        return self[kept]

    def split(self, fraction: float, seed: int = 0) -> "tuple[Episodes, Episodes]":
        """Return a random `fraction` of the episodes, and the others. Each keeps its order.

        Each part gets at least one episode. The same `seed` gives the same parts in every process.

        Raises:
            ValueError: unless `fraction` is between 0 and 1, and there are two episodes or more.
        """
        if np.ndim(fraction) or not 0 < fraction < 1:
            raise ValueError(f"fraction must be between 0 and 1, such as 0.9, not {fraction!r}.")
        if len(self) < 2:
            raise ValueError(f"A split needs at least 2 episodes, but there are {len(self)}.")
        generator = np.random.default_rng(parse_whole_number("seed", seed, 0, 2**128))
        count = min(max(round(float(fraction) * len(self)), 1), len(self) - 1)
        is_first = generator.permutation(len(self)) < count
        return self[is_first], self[~is_first]

    def statistics(
        self, key: Any, quantiles: Sequence[float] = (0.01, 0.1, 0.5, 0.9, 0.99)
    ) -> dict[str, Any]:
        """Return what normalising a key needs, over all the steps. It takes little memory.

        NaN and infinities, such as the holes of a depth image, are left out.

        Args:
            key: a name, or a tuple for a nested key.
            quantiles: which ones, from 0 to 1. They are exact for up to 16 million numbers, and
                past that are those of a random sample of this size.

        Returns:
            Tensors under "mean", "std", "min" and "max", and a dict of them under "quantiles". Each
            has the shape of one step's value, but an image has one number for each channel. They
            are float32, unless that cannot hold the key's values. "std" is that of the population.

        Raises:
            KeyError: if the steps have no such key.
            ValueError: if it holds text or further keys, or there are no episodes.
        """
        column, *others = columns = self._reader.columns_under(key)
        if others:
            keys = show_keys(each.field.key for each in columns)
            raise ValueError(f"{key!r} holds several keys. Name one of {keys}.")
        self._check_not_empty("take statistics of")
        levels = np.atleast_1d(quantiles).tolist()
        return statistics_of(self._reader.store, self._rows.rows, column, levels)

    def windows(self, offsets: Mapping[Any, Any]) -> Windows:
        """Return a torch `Dataset` with one window for each step, in the order of the episodes.

        A window is a dict of the keys asked for, nested as they are stored. Past an episode's ends,
        its first or last step is repeated, and the key's mask under "is_pad" is True. An index may
        also be a list, which gives the batch in one read.

        Args:
            offsets: for each key, the steps to take, counted from the window's own: `[-1, 0]` is
                the one before and itself. A single number gives that step with no axis of time.

        Raises:
            KeyError: if the steps have no such key.
            ValueError: if offsets are not whole numbers, or a key is named twice.
        """
        return Windows(self, offsets)

    def save(
        self, path: paths.StrPath, transform: Callable[[TensorDict], TensorDict] | None = None
    ) -> None:
        """Write these episodes as a new data set, which appears only once it is whole.

        Args:
            path: where there is nothing yet.
            transform: it takes an episode, and returns the one to save. It may change the keys, the
                values and the length. Frames that it does not use are decoded a few at a time.

        Raises:
            FileExistsError: if something is at `path`.
            SchemaError: if the episodes come to differ in their keys, dtypes or shapes.
            StorageFullError: if they do not fit on the disk.
            ValueError: if there are no episodes, or `transform` returns none.
        """
        self._check_not_empty("save")
        target = _parse_path(path)
        if os.path.lexists(target):
            raise FileExistsError(f"{target} already exists. Remove it, or choose another path.")
        if paths.resolved(target).is_relative_to(self._path):
            raise ValueError(f"{target} is inside {self._path}. Choose a path outside it.")
        episodes = iter(self) if transform is None else map(transform, self)
        try:
            save_episodes(episodes, target, len(self._rows.rows), self._reader.columns)
        except StorageFullError:
            # The store's own remedies are options that this call does not have.
            raise StorageFullError(
                f"{target} does not fit in the {format_size(disk.probe_disk(target).free_bytes)} "
                "that its disk has free. Nothing is left of it. Free some space, or write to "
                "another disk."
            ) from None
        with Episodes(target) as saved:
            if len(saved) != len(self):
                warn(
                    f"{len(self):,} episodes were saved to {target}, but their own ids, end flags "
                    f"or step counters divide them into {len(saved):,}. If that is not meant, open "
                    "them with end_key=[], or save them with a transform that mends those keys."
                )

    def _check_not_empty(self, action: str) -> None:
        if not len(self):
            raise ValueError(f"There are no episodes to {action}.")

    def close(self) -> None:
        """Let go of the files, also for the `Episodes` and windows that share them."""
        self._storage.close()

    def __enter__(self) -> "Episodes":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __copy__(self) -> "Episodes":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """The rows are found again, and which episodes these are takes about a bit for each."""
        gaps = np.diff(self._numbers, prepend=0).astype("<i4")
        found_by = (self._storage, *self._keys)
        return {"path": self._path, "found_by": found_by, "gaps": zlib.compress(gaps.data)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", StorageWarning)  # They were given the first time.
            self._find(*state["found_by"])
        self._path = state["path"]
        self._numbers = np.frombuffer(zlib.decompress(state["gaps"]), "<i4").cumsum()
        self._rows = self._rows.select(self._numbers)


def _parse_path(path: paths.StrPath) -> Path:
    if not paths.as_text(path):
        raise ValueError(f"path must be a path, not {path!r}.")
    return paths.expanded(path)
