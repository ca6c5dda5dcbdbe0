"""Which rows of a store make each episode."""

import math
from typing import Any, NamedTuple

import numpy as np

from rbstorage.boundaries.cuts import rows_oldest_first, rows_without
from rbstorage.boundaries.keys import (
    COLLECTOR_IDS,
    COLLECTOR_MASK,
    PADDING_ID,
    USUAL_ID_KEYS,
    is_end_flag,
    scalar_columns,
    usual_ends,
)
from rbstorage.boundaries.signs import has_ended, signs_of_episodes
from rbstorage.errors import warn
from rbstorage.format.manifest import Column
from rbstorage.format.schema import next_key, show_keys
from rbstorage.store import ReadOnlyStore, Store

_CHANGES_FOR_A_JUMP = 4


class EpisodeRows(NamedTuple):
    """The rows of some episodes. `rows[edges[n] : edges[n + 1]]` are those of episode n."""

    rows: np.ndarray
    edges: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.edges)

    def select(self, numbers: np.ndarray) -> "EpisodeRows":
        """Return the episodes that have these numbers, in that order."""
        lengths = self.lengths[numbers]
        edges = np.append(0, lengths.cumsum())
        places = np.arange(edges[-1]) + (self.edges[numbers] - edges[:-1]).repeat(lengths)
        return EpisodeRows(self.rows[places], edges)


def find_episodes(store: ReadOnlyStore, id_key: Any = None, end_key: Any = None) -> EpisodeRows:
    """Return the rows of each episode in time order, and the episodes in the order that they began.

    Two steps are of one episode if they have the same environment, writer and ids, and between them
    lies no cut, no end flag, no start flag and no fall of a step counter. Other episodes' steps may
    lie between them. Where there are only end flags, the second step's observation must also be the
    first one's next observation. What is left of an episode whose start or end is missing counts as
    one too.

    The keys are named, and refused, as in `signs_of_episodes`.
    """
    signs = signs_of_episodes(store.schema, id_key, end_key, store.root)
    grid = rows_oldest_first(store)
    cuts_before = _before_cuts(store).searchsorted(np.arange(len(grid)))
    # A stream is the steps that one environment made between two cuts.
    streams = (cuts_before[:, None] * grid.shape[1] + np.arange(grid.shape[1])).reshape(-1)
    times = np.flatnonzero(~_is_padding(store, grid.reshape(-1)))
    rows, streams = grid.reshape(-1)[times], streams[times]
    if not len(rows):
        return EpisodeRows(rows, np.zeros(1, np.int64))
    streams = _refined(streams, store, rows, signs.makers)
    order = streams.argsort(kind="stable")
    rows, times, streams = rows[order], times[order], streams[order]

    # From here, each step is followed by the next one that has the same stream and ids.
    groups = _refined(streams, store, rows, signs.ids)
    places = groups.argsort(kind="stable")
    rows, times = rows[places], times[places]
    is_same, is_parted = np.diff(groups[places]) == 0, has_ended(store, rows, signs)
    is_linked, is_apart = is_same & ~is_parted, np.diff(places) > 1
    if signs.ends and not (signs.ids or signs.starts or signs.counters):
        is_linked[_jumps(store, rows, np.flatnonzero(is_linked))] = False
    if signs.ends or signs.starts or signs.counters:
        is_linked &= ~_spans_reuse_of_ids(places, is_same & is_parted & is_apart)
    elif end_key is None and (is_linked & is_apart).any():
        is_linked &= ~is_apart
        warn(
            f"An id in {show_keys(c.field.key for c in signs.ids)} comes back after other ids, and "
            "no end flag says whether its episode had ended, so a new one starts there. Name the "
            "flag with end_key=, or pass end_key=[] if equal ids always mean one episode."
        )
    edges = np.flatnonzero(np.concatenate([[True], ~is_linked, [True]]))
    return EpisodeRows(rows, edges).select(times[edges[:-1]].argsort())


def _before_cuts(store: ReadOnlyStore) -> np.ndarray:
    """Return the places of the time steps, oldest first, that the next one does not follow on."""
    numbers = store.write_numbers()
    leaps = np.diff(numbers.min(axis=1))
    if (leaps >= 0).all():
        return store.before_gaps()
    warn(
        f"The steps in {store.root} do not lie in the order in which they were written, as with a "
        "max-value writer or a consuming sampler. An episode ends wherever that order is broken."
    )
    return np.flatnonzero(
        (leaps != store.schema.width) | np.isin(numbers[:-1, -1], store.restarts())
    )


def unmarked_ends(store: Store, last_rows: np.ndarray) -> np.ndarray:
    """Return those of some episodes' `last_rows` where flags or ids might not show the end.

    Another episode follows each in the next row.
    """
    scalars = scalar_columns(store.schema)
    ids = [scalars[key] for key in USUAL_ID_KEYS if key in scalars]
    flags = usual_ends(store.schema.columns)
    is_unmarked = np.full(len(last_rows), not (ids or flags))
    for own, following in zip(
        store.read(last_rows, ids), store.read(last_rows + 1, ids), strict=True
    ):
        is_unmarked |= (own == following).reshape(-1)
        if not flags and len(np.union1d(own, following)) <= len(last_rows):
            return last_rows  # Some id comes back.
    if flags and len(last_rows):
        is_unmarked |= np.isin(last_rows, rows_without(store.read, last_rows, flags, np.any))
    return last_rows[is_unmarked]


def _is_padding(store: ReadOnlyStore, rows: np.ndarray) -> np.ndarray:
    """Return which of `rows` are no steps, but were added by a collector to fill its batch."""
    scalars, is_padding = scalar_columns(store.schema), np.zeros(len(rows), bool)
    for key, mark in ((COLLECTOR_IDS, PADDING_ID), (COLLECTOR_MASK, False)):
        if key in scalars:
            is_padding |= store.read(rows, [scalars[key]])[0].reshape(-1) == mark
    return is_padding


def _refined(
    groups: np.ndarray, store: ReadOnlyStore, rows: np.ndarray, columns: list[Column]
) -> np.ndarray:
    """Return numbers that are equal where `groups` and the values of all `columns` are."""
    for column in columns:
        for values in store.read(rows, [column])[0].reshape(len(rows), -1).T:
            distinct, numbers = np.unique(values, return_inverse=True)
            groups = np.unique(groups * len(distinct) + numbers, return_inverse=True)[1]
    return groups


def _jumps(store: ReadOnlyStore, rows: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Return those of `links`, which are places in `rows`, whose next observation does not follow.

    That shows a reset which set no flag, as at a second `learn` of Stable-Baselines3. A key counts
    only if it changes far more often than it jumps. One that looks several steps ahead does not.
    """
    by_key, found = store.schema.by_key, links[:0]
    before, after = rows[links], rows[links + 1]
    for key, column in by_key.items():
        twin = by_key.get(next_key(key, by_key))
        is_observation = math.prod(column.field.shape) > 1 and not is_end_flag(column.field)
        if twin is None or not is_observation or "reward" in key:
            continue
        jumps = store.differences(twin, before, column, after, len(links) // _CHANGES_FOR_A_JUMP)
        if jumps is not None and len(jumps):
            too_few = len(jumps) * _CHANGES_FOR_A_JUMP
            if store.differences(column, before, column, after, too_few) is None:
                found = np.union1d(found, links[jumps])
    return found


def _spans_reuse_of_ids(places: np.ndarray, is_reused: np.ndarray) -> np.ndarray:
    """Return whether the ids started again between each of `places` and the next.

    That shows where an id comes back whose episode had ended, as when a second collector follows
    the first. The episodes that the first left unfinished must not go on in the second's.
    """
    fresh_starts = [-1]
    reuses = zip(places[1:][is_reused].tolist(), places[:-1][is_reused].tolist(), strict=True)
    for back, ended in sorted(reuses):
        if ended >= fresh_starts[-1]:
            fresh_starts.append(back)
    return np.diff(np.searchsorted(fresh_starts, places, side="right")) != 0
