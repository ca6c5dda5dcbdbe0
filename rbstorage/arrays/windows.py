"""Drawing windows: runs of one environment's consecutive steps, inside one episode.

A row is *linked* to the row one time step after it in the ring if that is the next step of the same
episode. A window is a run of linked rows. Write numbers show the write head and any rows that were
lost, since there the next row's number does not follow on.
"""

import numpy as np

from rbstorage.boundaries import EpisodeSigns, has_ended, rows_oldest_first, values_at
from rbstorage.format.durability.checksums import NUMBER
from rbstorage.format.manifest import checksums_column
from rbstorage.format.schema import WRITER_KEY, show_keys
from rbstorage.store import Store

# Starts are tried at random, this many for each window that is wanted. Then all rows are searched.
_TRIES_A_WINDOW = (2, 8, 32)


def draw_windows(
    store: Store, generator: np.random.Generator, count: int, length: int, signs: EpisodeSigns
) -> np.ndarray:
    """Return the rows of `count` windows, each as likely as any other. Callers hold the lock."""
    offsets = np.arange(length) * store.schema.width
    starts = np.zeros(0, np.int64)
    for tries in _TRIES_A_WINDOW:
        if len(starts) < count and tries * count * length < store.length:
            tried = generator.integers(store.length, size=tries * count)
            rows = (tried[:, None] + offsets) % store.length
            starts = np.append(starts, tried[_links(store, rows, signs).all(axis=1)])
    if len(starts) < count:
        more = generator.choice(_all_starts(store, length, signs), count - len(starts))
        starts = np.append(starts, more)
    return (starts[:count, None] + offsets) % store.length


def _links(store: Store, rows: np.ndarray, signs: EpisodeSigns) -> np.ndarray:
    """Return whether each of `rows` is linked to the next in its line."""
    width = store.schema.width
    records, *labels = values_at(store, rows, [checksums_column(0), *signs.makers, *signs.ids])
    numbers = records[..., NUMBER].astype(np.int64)
    is_linked = np.diff(numbers) == width
    if restarts := store.restarts():
        last_of_step = numbers + (width - 1 - rows % width)
        is_linked &= ~np.isin(last_of_step[:, :-1], restarts)
    for values in labels:
        is_linked &= (values[:, 1:] == values[:, :-1]).all(axis=-1)
    return is_linked & ~has_ended(store, rows, signs)


def _all_starts(store: Store, length: int, signs: EpisodeSigns) -> np.ndarray:
    """Return the first row of every window. Raises ValueError if there is none."""
    rows = rows_oldest_first(store).T
    is_first = np.ones(rows.shape, bool)
    is_first[:, 1:] = ~_links(store, rows, signs)
    places = np.arange(rows.shape[1])
    run_lengths = places + 1 - np.maximum.accumulate(places * is_first, axis=1)
    lanes, lasts = np.nonzero(run_lengths >= length)
    if not len(lanes):
        keys = [column.field.key for columns in signs for column in columns]
        has_workers = WRITER_KEY in keys
        remedy = " Each worker must `extend` by at least that many at a time." * has_workers
        if shown := show_keys(key for key in keys if key != WRITER_KEY):
            remedy += f" Episodes are told apart by {shown}: name others with id_key= or end_key=."
        raise ValueError(
            f"A window needs {length:,} consecutive steps of one episode, but the most that the "
            f"buffer has is {run_lengths.max():,}. Add more steps, or use a smaller length.{remedy}"
        )
    return rows[lanes, lasts - length + 1]
