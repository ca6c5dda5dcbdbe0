"""Drawing windows: runs of one environment's consecutive steps, inside one episode.

A row is *linked* to the row one time step after it in the ring if that is the next step of the same
episode. A window is a run of linked rows. Write numbers show the write head and any rows that were
lost, since there the next row's number does not follow on.
"""

from typing import Any

import numpy as np

from rbstorage.boundaries import START_KEYS, is_end_flag, rows_oldest_first
from rbstorage.format.durability.checksums import NUMBER
from rbstorage.format.manifest import Column, checksums_column
from rbstorage.format.schema import WRITER_KEY, Key, show_key, show_keys
from rbstorage.store import Schema, Store

# Starts are tried at random, this many for each window that is wanted. Then all rows are searched.
_TRIES_A_WINDOW = (2, 8, 32)


def flag_columns(schema: Schema, end_key: Any) -> list[Column]:
    """Return those of `end_key`, or else the usual ones. Time limits and starts always count."""
    keys: list[Key] = [
        key
        for key, column in schema.by_key.items()
        if column.kind is None
        and (key in START_KEYS or is_end_flag(column.field, only_truncation=end_key is not None))
    ]
    named = end_key if isinstance(end_key, list) else [] if end_key is None else [end_key]
    for given in named:
        key = (given,) if isinstance(given, str) else given
        if key not in schema.by_key:
            raise ValueError(
                f"end_key is {given!r}, but the rows have {show_keys(schema.by_key, 12)}. A tuple "
                "names one nested key, and a list several keys."
            )
        keys.append(key)
    if not keys and end_key is None:
        raise ValueError(
            "A window must stay inside one episode, but none of the keys "
            f"{show_keys(schema.by_key, 12)} is a usual end flag. Name yours with end_key=, or "
            "pass end_key=[] if episodes never end."
        )
    for key in keys:
        if schema.by_key[key].kind is not None:
            raise ValueError(f"{show_key(key)} holds frames, so it cannot be an end flag.")
    return [schema.by_key[key] for key in keys]


def draw_windows(
    store: Store, generator: np.random.Generator, count: int, length: int, flags: list[Column]
) -> np.ndarray:
    """Return the rows of `count` windows, each as likely as any other. Callers hold the lock."""
    offsets = np.arange(length) * store.schema.width
    starts = np.zeros(0, np.int64)
    for tries in _TRIES_A_WINDOW:
        if len(starts) < count and tries * count * length < store.length:
            tried = generator.integers(store.length, size=tries * count)
            rows = (tried[:, None] + offsets) % store.length
            starts = np.append(starts, tried[_links(store, rows, flags).all(axis=1)])
    if len(starts) < count:
        more = generator.choice(_all_starts(store, length, flags), count - len(starts))
        starts = np.append(starts, more)
    return (starts[:count, None] + offsets) % store.length


def _links(store: Store, rows: np.ndarray, flags: list[Column]) -> np.ndarray:
    """Return whether each of `rows` is linked to the next in its line."""
    width, writer = store.schema.width, store.schema.by_key.get(WRITER_KEY)
    columns = [checksums_column(0), *flags, *filter(None, [writer])]
    records, *others = (
        values.reshape(*rows.shape, -1) for values in store.read(rows.reshape(-1), columns)
    )
    numbers = records[..., NUMBER].astype(np.int64)
    is_linked = np.diff(numbers) == width
    if restarts := store.restarts():
        last_of_step = numbers + (width - 1 - rows % width)
        is_linked &= ~np.isin(last_of_step[:, :-1], restarts)
    if writer is not None:
        is_linked &= np.diff(others.pop()[..., 0]) == 0
    for column, values in zip(flags, others, strict=True):
        values = values[:, 1:] if column.field.key in START_KEYS else values[:, :-1]
        is_linked &= ~values.any(axis=-1)
    return is_linked


def _all_starts(store: Store, length: int, flags: list[Column]) -> np.ndarray:
    """Return the first row of every window. Raises ValueError if there is none."""
    rows = rows_oldest_first(store).T
    is_first = np.ones(rows.shape, bool)
    is_first[:, 1:] = ~_links(store, rows, flags)
    places = np.arange(rows.shape[1])
    run_lengths = places + 1 - np.maximum.accumulate(places * is_first, axis=1)
    lanes, lasts = np.nonzero(run_lengths >= length)
    if not len(lanes):
        has_workers = WRITER_KEY in store.schema.by_key
        remedy = " Each worker must `extend` by at least that many at a time." * has_workers
        raise ValueError(
            f"A window needs {length:,} consecutive steps of one episode, but the most that the "
            f"buffer has is {run_lengths.max():,}. Add more steps, or use a smaller length.{remedy}"
        )
    return rows[lanes, lasts - length + 1]
