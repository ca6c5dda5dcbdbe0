"""The columns that tell a store's episodes apart, and what they say about two steps in turn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rbstorage.boundaries.keys import (
    COUNTER_KEYS,
    START_KEYS,
    USUAL_ID_KEYS,
    is_maker,
    scalar_columns,
    usual_ends,
)
from rbstorage.format.manifest import Column
from rbstorage.format.schema import WRITER_KEY, Key, show_key, show_keys
from rbstorage.snapshot import keys_under
from rbstorage.store import ReadOnlyStore, Schema, Store


class UnknownEpisodesError(ValueError):
    """The rows have no key that shows where an episode ends."""


class EpisodeSigns(NamedTuple):
    # These two stay the same throughout an episode.
    makers: list[Column]
    ids: list[Column]
    # Flags on its last step, flags on its first, and counters that start again with it.
    ends: list[Column]
    starts: list[Column]
    counters: list[Column]


def signs_of_episodes(schema: Schema, id_key: Any, end_key: Any, place: object) -> EpisodeSigns:
    """Return the columns that a user has named, or else the usual ones.

    Args:
        schema: that of the rows.
        id_key: the key of the episodes' ids, or a list of such keys. None takes the usual ones.
            With `[]`, not even a key such as "env_id" counts.
        end_key: the same for the flags that end an episode. With `[]`, no flag or counter counts.
        place: where the rows are, for a message.

    Raises:
        UnknownEpisodesError: if no key shows where an episode ends.
        ValueError: if a key that is named is missing, or holds frames.
    """
    scalars = scalar_columns(schema)

    def present(keys: Sequence[Key]) -> list[Column]:
        return [scalars[key] for key in keys if key in scalars]

    ids = present(USUAL_ID_KEYS) if id_key is None else _columns_named(schema, "id_key", id_key)
    makers = [column for column in scalars.values() if is_maker(column.field)]
    if id_key is not None and not ids:
        makers = present([WRITER_KEY])
    named_ends = [] if end_key is None else _columns_named(schema, "end_key", end_key)
    for column in named_ends:
        if column.kind is not None or column in ids:
            what = "ids" if column in ids else "text"
            raise ValueError(f"{show_key(column.field.key)} holds {what}, so it is no end flag.")
    if end_key is not None and not named_ends:
        return EpisodeSigns(makers, ids, [], [], [])
    ends = named_ends + usual_ends(schema.columns, only_truncation=end_key is not None)
    signs = EpisodeSigns(makers, ids, ends, present(START_KEYS), present(COUNTER_KEYS))
    if not (signs.ids or signs.ends or signs.starts or signs.counters):
        raise UnknownEpisodesError(
            f"Nothing in {place} shows where an episode ends: none of the keys "
            f"{show_keys(schema.by_key, 20)} is a usual id or end flag. Name yours with id_key= or "
            "end_key=, or pass end_key=[] if episodes never end."
        )
    return signs


def _columns_named(schema: Schema, option: str, given: Any) -> list[Column]:
    columns = []
    for each in given if isinstance(given, list) else [given]:
        found = [schema.by_key[key] for key in keys_under(each, schema.by_key)]
        if len(found) != 1:
            raise ValueError(
                f"{option} is {each!r}, but the rows have {show_keys(schema.by_key, 20)}. A tuple "
                "names one nested key, and a list several keys."
            )
        if found[0].layout is not None or not found[0].row_bytes:
            what = "frames" if found[0].row_bytes else "no values"
            raise ValueError(f"{option} is {each!r}, but that key holds {what}.")
        columns += found
    return columns


def values_at(
    store: Store | ReadOnlyStore, rows: np.ndarray, columns: Sequence[Column]
) -> list[np.ndarray]:
    """Return the values of each column in the shape of `rows`, with one more axis for a row's."""
    arrays = store.read(rows.reshape(-1), columns) if columns else []
    return [each.reshape(*rows.shape, -1) for each in arrays]


def has_ended(store: Store | ReadOnlyStore, rows: np.ndarray, signs: EpisodeSigns) -> np.ndarray:
    """Return whether a flag or a counter parts each of `rows` from the next on the last axis."""
    is_parted = np.zeros(rows[..., 1:].shape, bool)
    for flags in values_at(store, rows, signs.ends):
        is_parted |= flags[..., :-1, :].any(axis=-1)
    for flags in values_at(store, rows, signs.starts):
        is_parted |= flags[..., 1:, :].any(axis=-1)
    for counts in values_at(store, rows, signs.counters):
        before, after = counts[..., :-1, 0], counts[..., 1:, 0]
        is_parted |= after < before
        # After an episode of one step the count stays. So does one that rows were written without.
        if not (signs.ids or signs.ends or signs.starts):
            is_parted |= after == before
    return is_parted
