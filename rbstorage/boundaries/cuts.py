"""How a cut is marked.

A *cut* follows the last time step before a restart, or before steps that were lost. A sampler sees
it if an end flag is set there, or if the trajectory id changes. No cut ever sets "terminated",
which would tell a loss that no reward follows.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rbstorage.boundaries.keys import (
    PADDING_ID,
    is_end_flag,
    says_terminated,
    scalar_columns,
    usual_ends,
    with_companions,
)
from rbstorage.errors import SchemaError, warn
from rbstorage.format.durability.checksums import NUMBER, steps_before_gaps
from rbstorage.format.manifest import Column
from rbstorage.format.schema import Key, show_key, show_keys
from rbstorage.store import Patch, ReadOnlyStore, Schema, Store

# Gives some columns' values at flat rows.
Read = Callable[[np.ndarray, Sequence[Column]], list[np.ndarray]]

# A collector counts from 0, and any worker may write first. These are ids that it does not reach.
_SPARE_IDS = range(2**30, 2**30 + 2**29)


class Cuts(NamedTuple):
    # The rows of each time step, oldest first.
    rows: np.ndarray
    # The places in that order of the steps that a cut follows.
    after: np.ndarray


class ReadsEpisodes(Protocol):
    """A sampler or the like, whose samples depend on where episodes end."""

    name: str
    # It goes by the first of these that the rows have.
    id_keys: list[Key]
    # Whether it leaves the flags alone if the rows have ids.
    prefers_ids: bool
    # Whether it joins equal ids wherever they lie.
    is_fragmented: bool

    @property
    def flag_keys(self) -> list[Key]: ...

    def read_truncation_too(self, columns: Sequence[Column]) -> None:
        """If it reads only flags that may mean "terminated", have it read one that a cut sets."""


def rows_oldest_first(store: Store | ReadOnlyStore) -> np.ndarray:
    """Return a line of rows for each time step, in the order of a writer that goes round."""
    schema = store.schema
    rows = np.arange(store.length - store.length % schema.width).reshape(-1, schema.width)
    return np.roll(rows, -store.last_step - 1, axis=0) if len(rows) == schema.shape[0] else rows


def mark_cuts(
    store: Store, readers: Sequence[ReadsEpisodes], truncate: bool | None, *, has_gaps: bool = True
) -> Cuts:
    """Mark the earlier cuts and, unless `truncate` is False, a new one after the last time step.

    Unless `truncate` is True, rows change only if there are `readers`. The store remembers the new
    cut either way, for a reader that comes later. It must have rows.
    """
    schema, rows = store.schema, rows_oldest_first(store)
    numbers, restarts = store.records()[rows, NUMBER], store.restarts()
    after = steps_before_gaps(numbers, store.rows_written, restarts)
    if not has_gaps:
        after = after[:0]
    if truncate is not False:
        _refuse_blind_readers(readers, schema)
        after = np.union1d(after, [len(rows) - 1])
    is_marked = len(after) and (readers or truncate)
    patches = marks(schema, store.read, readers, Cuts(rows, after)) if is_marked else []
    if truncate and not patches:
        warn(
            'truncate=True has nothing to mark: no ("next", "done") or "truncated" has one value '
            'a row. A plain "done" is not set, since it may mean that no reward follows. Store a '
            '"truncated" flag beside it.'
        )
    for column, marked_rows, values in patches:
        store.patch_durably(marked_rows, {column: values})
    if truncate is not False:
        oldest = int(numbers.min())
        kept = {int(numbers[-1, -1]), *(each for each in restarts if each >= oldest)}
        store.set_restarts(tuple(sorted(kept)))
    return Cuts(rows, after)


def _refuse_blind_readers(readers: Sequence[ReadsEpisodes], schema: Schema) -> None:
    for reader in readers:
        if not any(key in schema.by_key for key in (*reader.id_keys, *reader.flag_keys)):
            raise SchemaError(
                f"An episode was cut off, but {reader.name} reads no end flag and no id that the "
                "rows have, so it would join that to the next. No row was changed. Give it such a "
                "key. If the environments go on from where they were, pass truncate=False."
            )


def end_flags(columns: Sequence[Column]) -> list[Column]:
    """Return the flags that a cut sets: they end an episode without saying that it terminated.

    A "done" counts only under "next", since many training loops use it as "terminated". Rows of
    several steps have none.
    """
    flags = [
        column
        for column in columns
        if column.kind is None
        and column.field.key[:1] == ("next",)
        and column.field.key[-1] in ("truncated", "done")
    ]
    usual = usual_ends(columns)
    if not any(column in usual for column in flags):
        flags = [column for column in usual if is_end_flag(column.field, only_truncation=True)]
    # A flag with many values in a nested key is one for each agent, and not for each step.
    outermost = (each for each in flags if each.field.key[:-1] in ((), ("next",)))
    return [] if any(math.prod(each.row_shape) > 1 for each in outermost) else flags


def rows_in_mid_episode(read: Read, rows: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
    """Return those of `rows` that end no episode, by flags of which `columns` must have some."""
    if done := [column for column in end_flags(columns) if column.field.key[-1] == "done"]:
        return rows_without(read, rows, done, np.all)
    return rows_without(read, rows, usual_ends(columns), np.any)


def marks(schema: Schema, read: Read, readers: Sequence[ReadsEpisodes], cuts: Cuts) -> list[Patch]:
    """The changes that show `cuts` to `readers`, and to any that reads the usual flags."""
    scalars = scalar_columns(schema)
    rows, usual = cuts.rows[cuts.after].reshape(-1), end_flags(schema.columns)
    unfinished = rows_in_mid_episode(read, rows, schema.columns) if usual else rows[:0]
    # "done" comes last: after a kill between two patches, the next resume goes by it.
    in_order = sorted(usual, key=lambda column: column.field.key[-1] == "done")
    patches = [_ones(column, unfinished) for column in in_order]
    # By column of ids, whether every id must be new to the next run, and not only the last.
    id_columns: dict[Column, bool] = {}
    for reader in readers:
        ids = next((scalars[key] for key in reader.id_keys if key in scalars), None)
        if ids is not None:
            id_columns[ids] = id_columns.get(ids, False) or reader.is_fragmented
        reader.read_truncation_too(schema.columns)
        flags = [scalars[key] for key in reader.flag_keys if key in scalars]
        if flags and not any(column in usual for column in flags):
            own = [column for column in flags if not says_terminated(column.field.key)]
            unfinished = rows_without(read, rows, flags, np.any)
            if len(unfinished) and not own and not (ids and reader.prefers_ids):
                raise _only_terminated_error(flags[0].field.key)
            patches += [_ones(column, unfinished) for column in own]
    for column, is_fragmented in id_columns.items():
        old = read(cuts.rows.reshape(-1), [column])[0].reshape(cuts.rows.shape)
        relabel = _with_all_ids_spare if is_fragmented else _with_new_ids_before_cuts
        is_changed = (new := relabel(old, column, cuts.after)) != old
        values = new[is_changed].reshape(-1, *column.row_shape)
        patches.append(Patch(column, cuts.rows[is_changed], values))
    return patches


def rows_without(
    read: Read, rows: np.ndarray, flags: list[Column], combine: Callable
) -> np.ndarray:
    """Return those of `rows` in which `flags` are not set; `combine` is `np.any` or `np.all`."""
    are_set = [values.reshape(len(rows), -1).all(axis=1) for values in read(rows, flags)]
    return rows[~combine(are_set, axis=0)]


def _ones(column: Column, rows: np.ndarray) -> Patch:
    return Patch(column, rows, np.ones((len(rows), *column.row_shape), column.dtype))


def _only_terminated_error(key: Key) -> SchemaError:
    return SchemaError(
        f"An episode was cut off, but the sampler ends episodes only at {show_key(key)}, which "
        'would tell a loss that no reward follows. No row was changed. Store a "done" flag '
        "beside it, or trajectory ids, which Episodes.save adds to saved rows. If you resume, and "
        "the environments go on from where they were, pass truncate=False."
    )


def _spare_ids(column: Column) -> range:
    """The ids of its dtype that a collector is least likely to use, the least likely first."""
    dtype = column.dtype
    if dtype.name != column.field.dtype or dtype.kind not in "iuf":
        raise SchemaError(
            f"{show_key(column.field.key)} holds trajectory ids of {column.field.dtype}, so a cut "
            "episode cannot get a new one. No row was changed. Store ids as int64, or pass "
            "truncate=False."
        )
    if dtype.kind == "f":
        return range(-(2 ** min(np.finfo(dtype).nmant, 30)), PADDING_ID)
    limits = np.iinfo(dtype)
    if limits.max >= _SPARE_IDS.stop:
        return _SPARE_IDS
    return range(limits.min, PADDING_ID) if limits.min else range(limits.max, 0, -1)


def _with_all_ids_spare(ids: np.ndarray, column: Column, after: np.ndarray) -> np.ndarray:
    """A fragmented sampler joins equal ids wherever they lie, so none may recur after a cut."""
    stop = after[-1] + 1
    # Ids that rise at every cut, as in a merge, cannot recur: a collector only counts up.
    stretches = [each[each != PADDING_ID] for each in np.split(ids, after + 1)]
    if all(a.size and b.size and a.max() < b.min() for a, b in itertools.pairwise(stretches)):
        return ids
    places = np.unique(ids[:stop], return_inverse=True)[1].reshape(stop, -1)
    places = places + after.searchsorted(np.arange(stop))[:, None] * ids.size
    distinct, places = np.unique(places, return_inverse=True)
    spare = _spare_ids(column)[: len(distinct)]
    if len(spare) < len(distinct):
        raise SchemaError(
            f"{show_key(column.field.key)} has {len(distinct):,} trajectory ids, but "
            f"{column.field.dtype} has only {len(spare):,} that the next run would not use "
            "at once. No row was changed. Store ids as int64, or pass truncate=False."
        )
    return np.concatenate([np.array(spare, ids.dtype)[places.reshape(stop, -1)], ids[stop:]])


def _with_new_ids_before_cuts(ids: np.ndarray, column: Column, after: np.ndarray) -> np.ndarray:
    """Other samplers join equal ids only in neighbouring steps."""
    spare, used, new = _spare_ids(column), set(np.unique(ids).tolist()), ids.copy()
    unused: Iterator[int] = (each for each in spare if each not in used)
    for previous, cut in itertools.pairwise([-1, *after.tolist()]):
        stretch, is_last = ids[previous + 1 : cut + 1], cut == len(ids) - 1
        lengths = np.logical_and.accumulate(stretch[::-1] == ids[cut]).sum(axis=0)
        for lane, (old, length) in enumerate(zip(ids[cut].tolist(), lengths.tolist(), strict=True)):
            if is_last:  # The next run's first id is still unknown.
                may_recur = old != PADDING_ID and not (spare is _SPARE_IDS and old in spare)
            else:
                may_recur = old == ids[cut + 1, lane]
            if may_recur:
                start = cut + 1 - length
                # Where every id is taken, it is enough to differ from the neighbours.
                neighbours = (old, new[start - 1, lane])
                different = (each for each in spare if each not in neighbours)
                new[start : cut + 1, lane] = next(itertools.chain(unused, different))
    return new


def set_end_flags(
    flags: Mapping[Key, np.ndarray], named: list[Key], is_cut: np.ndarray
) -> list[Key]:
    """End the episodes at the rows of `is_cut`, in `flags`. Return the keys that have changed."""
    present = [key for key in named if key in flags]
    for key in present:
        is_cut = is_cut & ~flags[key].all(-1)
    if not is_cut.any():
        return []
    usable = [key for key in present if not says_terminated(key)]
    if not usable:
        raise ValueError(
            "These rows do not continue the unfinished episode before them in their shard, as "
            "when several workers write to it, or after a resume. A slice would join the two, "
            f"since the sampler finds the ends of episodes by {show_keys(named)}, and the rows "
            'have no such flag that may be set: "terminated" would say that no reward follows. '
            'Nothing was written to this shard. Give the sampler a traj_key, or end_key=("next", '
            '"done"), and the rows that key.'
        )
    mildest = min(usable, key=lambda key: (key[-1] != "truncated", key[-1] != "done"))
    changed = [key for key in with_companions([mildest]) if key in flags]
    for key in changed:
        flags[key][is_cut] = 1
    return changed
