"""The rules about episodes: which rows make one, and how a cut is marked. All front ends use them.

A *cut* follows the last time step before a restart, or before steps that were lost. A sampler sees
it if an end flag is set there, or if the trajectory id changes. No cut ever sets "terminated",
which would tell a loss that no reward follows.
"""

import itertools
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rbstorage.errors import SchemaError, warn
from rbstorage.format.durability.checksums import NUMBER, steps_before_gaps
from rbstorage.format.manifest import Column
from rbstorage.format.schema import WRITER_KEY, Field, Key, next_key, show_key, show_keys
from rbstorage.snapshot import keys_under
from rbstorage.store import Patch, ReadOnlyStore, Schema, Store

# Gives some columns' values at flat rows.
Read = Callable[[np.ndarray, Sequence[Column]], list[np.ndarray]]

END_FLAGS = ("done", "terminated", "truncated")
# What Stable-Baselines3, CleanRL, D4RL, Dreamer and users' own loops call them.
_TRUNCATION = r"trunc(ated|ations?)?|time_?outs?"
_END = rf"dones?|term(inated|inations?|inals?)?|is_last|{_TRUNCATION}"
# Flags on the first step of an episode, as Dreamer and torchrl have them.
START_KEYS = (("is_first",), ("is_init",))
NEXT_DONE, NEXT_TRUNCATED = ("next", "done"), ("next", "truncated")
COLLECTOR_IDS = ("collector", "traj_ids")
# Those that a slice sampler looks for if it is given none.
SAMPLER_ID_KEYS: tuple[Key, ...] = (COLLECTOR_IDS, ("episode",))
# `Episodes.save` numbers the episodes in this key, from 1, so that no other key need show them.
SAVED_IDS = ("rbstorage_episode",)
# Those of torchrl's collectors, samplers, data sets and `TrajCounter`, LeRobot's, and their like.
USUAL_ID_KEYS: tuple[Key, ...] = (
    *SAMPLER_ID_KEYS,
    ("traj_ids",),
    ("traj_count",),
    ("episode_index",),
    ("episode_id",),
    ("traj_id",),
    ("trajectory_id",),
    SAVED_IDS,
)
# The names of keys that say who made a step, and so stay the same from one episode to the next.
_MAKER = r"(env|worker|actor)(_?(ids?|idx|index))?"
# The place of a step in its episode, as torchrl's `StepCounter` and LeRobot have it.
_COUNTER_KEYS = (("step_count",), ("frame_index",))
# False in the rows with which a collector pads its trajectories.
_COLLECTOR_MASK = ("collector", "mask")

# A collector counts from 0, and any worker may write first. These are ids that it does not reach.
_SPARE_IDS = range(2**30, 2**30 + 2**29)
_PADDING_ID = -1


class Cuts(NamedTuple):
    # The rows of each time step, oldest first.
    rows: np.ndarray
    # The places in that order of the steps that a cut follows.
    after: np.ndarray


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


class UnknownEpisodesError(ValueError):
    """The rows have no key that shows where an episode ends."""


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

    def read_truncation_too(self, stored: Container[Key]) -> None:
        """If it reads only "terminated", have it read a flag beside that."""


def is_end_flag(field: Field, *, only_truncation: bool = False) -> bool:
    """Whether its name is a usual one. For bools, that may be any word of it: "is_truncated"."""
    words, name = _TRUNCATION if only_truncation else _END, _name(field.key)
    if field.dtype == "bool":
        return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name))
    return bool(re.fullmatch(rf"(is_)?({words})", name))


def rows_oldest_first(store: Store | ReadOnlyStore) -> np.ndarray:
    """Return a line of rows for each time step, in the order of a writer that goes round."""
    schema = store.schema
    rows = np.arange(store.length - store.length % schema.width).reshape(-1, schema.width)
    return np.roll(rows, -store.last_step - 1, axis=0) if len(rows) == schema.shape[0] else rows


def find_episodes(store: ReadOnlyStore, id_key: Any = None, end_key: Any = None) -> EpisodeRows:
    """Return the rows of each episode in time order, and the episodes in the order that they began.

    Two steps are of one episode if they have the same environment, writer and ids, and between them
    lies no cut, no end flag, no start flag and no fall of a step counter. Other episodes' steps may
    lie between them. What is left of an episode whose start or end is missing counts as one too.

    Args:
        store: the rows.
        id_key: the key of the episodes' ids, or a list of such keys. None takes the usual ones.
        end_key: the same for the flags that end an episode. With ids, `[]` leaves all to those.

    Raises:
        UnknownEpisodesError: if no key shows where an episode ends.
        ValueError: if a key that is named is missing, or holds frames.
    """
    signs = _signs_of_episodes(store, id_key, end_key)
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
    is_same, has_ended = np.diff(groups[places]) == 0, _has_ended(store, rows, signs)
    is_linked, is_apart = is_same & ~has_ended, np.diff(places) > 1
    if signs.ends or signs.starts or signs.counters:
        is_linked &= ~_spans_reuse_of_ids(places, is_same & has_ended & is_apart)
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
    leaps = np.diff(store.write_numbers().min(axis=1))
    if (leaps >= 0).all():
        return store.before_gaps()
    warn(
        f"The steps in {store.root} do not lie in the order in which they were written, as with a "
        "max-value writer or a consuming sampler. An episode ends wherever that order is broken."
    )
    return np.flatnonzero(leaps != store.schema.width)


class _Signs(NamedTuple):
    """The columns that tell episodes apart."""

    makers: list[Column]
    ids: list[Column]
    ends: list[Column]
    starts: list[Column]
    counters: list[Column]


def _signs_of_episodes(store: ReadOnlyStore, id_key: Any, end_key: Any) -> _Signs:
    schema, scalars = store.schema, _scalars(store.schema)

    def present(keys: Sequence[Key]) -> list[Column]:
        return [scalars[key] for key in keys if key in scalars]

    saved = present([SAVED_IDS])
    if saved and id_key is None and end_key is None and store.read(slice(None), saved)[0].all():
        return _Signs([], saved, [], [], [])
    makers = [
        column
        for key, column in scalars.items()
        if key == WRITER_KEY or (column.dtype.kind in "iu" and re.fullmatch(_MAKER, _name(key)))
    ]
    ids = present(USUAL_ID_KEYS) if id_key is None else _columns_named(schema, "id_key", id_key)
    named_ends = [] if end_key is None else _columns_named(schema, "end_key", end_key)
    for column in named_ends:
        if column.kind is not None:
            raise ValueError(f"{show_key(column.field.key)} holds text, so it is no end flag.")
    if end_key is not None and not named_ends:
        return _Signs(makers, ids + saved, [], [], [])
    ends = named_ends + _usual_ends(schema, only_truncation=end_key is not None)
    signs = _Signs(makers, ids + saved, ends, present(START_KEYS), present(_COUNTER_KEYS))
    if not (signs.ids or signs.ends or signs.starts or signs.counters):
        raise UnknownEpisodesError(
            f"Nothing in {store.root} shows where an episode ends: none of the keys "
            f"{show_keys(schema.by_key, 20)} is a usual id or end flag. Name yours with id_key= or "
            "end_key=, or pass end_key=[] if episodes never end."
        )
    return signs


def _name(key: Key) -> str:
    return "".join(key[-1:]).lower()


def _scalars(schema: Schema) -> dict[Key, Column]:
    """Return the columns that have one number in each row."""
    return {
        key: column
        for key, column in schema.by_key.items()
        if column.kind is None and math.prod(column.row_shape) == 1
    }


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


def _usual_ends(schema: Schema, *, only_truncation: bool) -> list[Column]:
    """Return the flags that say whether the whole episode ends with a row's own step."""
    flags = {
        key: column
        for key, column in schema.by_key.items()
        if column.kind is None
        and column.row_bytes
        and is_end_flag(column.field, only_truncation=only_truncation)
    }
    if NEXT_DONE in flags:
        # Others are of the step before, or a source's own: robomimic's "dones" means success.
        return [flags[key] for key in (NEXT_DONE, NEXT_TRUNCATED) if key in flags]
    own = [key for key in flags if next_key(key, flags) not in flags]
    # A nested flag may be that of one agent.
    outermost = [key for key in own if key[:-1] in ((), ("next",))]
    return [flags[key] for key in outermost or own]


def unflagged_ends(store: Store, last_rows: np.ndarray) -> np.ndarray:
    """Return those of some episodes' `last_rows` that have end flags, none of which is set."""
    flags = _usual_ends(store.schema, only_truncation=False)
    return (
        _unset(store.read, last_rows, flags, np.any) if flags and len(last_rows) else last_rows[:0]
    )


def _is_padding(store: ReadOnlyStore, rows: np.ndarray) -> np.ndarray:
    """Return which of `rows` are no steps, but were added by a collector to fill its batch."""
    scalars, is_padding = _scalars(store.schema), np.zeros(len(rows), bool)
    for key, mark in ((COLLECTOR_IDS, _PADDING_ID), (_COLLECTOR_MASK, False)):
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


def _has_ended(store: ReadOnlyStore, rows: np.ndarray, signs: _Signs) -> np.ndarray:
    """Return whether a flag or a counter parts each of `rows`, but the last, from the next."""
    has_ended = np.zeros(len(rows) - 1, bool)
    for flags in store.read(rows[:-1], signs.ends) + store.read(rows[1:], signs.starts):
        has_ended |= flags.any(axis=tuple(range(1, flags.ndim)))
    for counts in store.read(rows, signs.counters):
        has_ended |= (counts[1:] < counts[:-1]).reshape(-1)
    return has_ended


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
            "a row."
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
    """The usual flags that end a trajectory without saying that it terminated.

    A top-level "done" is none: many training loops use it as "terminated". Nor has a row of several
    steps any.
    """
    flags = [
        c for c in columns if c.kind is None and c.field.key[-1:] in (("truncated",), ("done",))
    ]
    flags = [column for column in flags if column.field.key[0] == "next"] or flags
    # A flag with many values in a nested key is one for each agent, and not for each step.
    outermost = (each for each in flags if each.field.key[:-1] in ((), ("next",)))
    if any(math.prod(each.row_shape) > 1 for each in outermost):
        return []
    return [column for column in flags if column.field.key != ("done",)]


def marks(schema: Schema, read: Read, readers: Sequence[ReadsEpisodes], cuts: Cuts) -> list[Patch]:
    """The changes that show `cuts` to `readers`, and to any that reads the usual flags."""
    scalars = _scalars(schema)
    rows, usual = cuts.rows[cuts.after].reshape(-1), end_flags(schema.columns)
    done = [column for column in usual if column.field.key[-1] == "done"]
    ends = done or [*usual, *(scalars[k] for k in [("done",), ("terminated",)] if k in scalars)]
    unfinished = _unset(read, rows, ends, np.all if done else np.any) if usual else rows[:0]
    # "done" comes last: after a kill between two patches, the next resume goes by it.
    patches = [_ones(column, unfinished) for column in sorted(usual, key=done.__contains__)]
    # By column of ids, whether every id must be new to the next run, and not only the last.
    id_columns: dict[Column, bool] = {}
    for reader in readers:
        ids = next((scalars[key] for key in reader.id_keys if key in scalars), None)
        if ids is not None:
            id_columns[ids] = id_columns.get(ids, False) or reader.is_fragmented
        reader.read_truncation_too(schema.by_key)
        flags = [scalars[key] for key in reader.flag_keys if key in scalars]
        if flags and not any(column in usual for column in flags):
            own = [column for column in flags if column.field.key[-1] != "terminated"]
            unfinished = _unset(read, rows, flags, np.any)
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


def _unset(read: Read, rows: np.ndarray, flags: list[Column], combine: Callable) -> np.ndarray:
    are_set = [values.reshape(len(rows), -1).all(axis=1) for values in read(rows, flags)]
    return rows[~combine(are_set, axis=0)]


def _ones(column: Column, rows: np.ndarray) -> Patch:
    return Patch(column, rows, np.ones((len(rows), *column.row_shape), column.dtype))


def _only_terminated_error(key: Key) -> SchemaError:
    return SchemaError(
        f"An episode was cut off, but the sampler ends episodes only at {show_key(key)}, which "
        'would tell a loss that no reward follows. No row was changed. Store a "done" flag '
        "beside it, or trajectory ids. If the environments go on from where they were, pass "
        "truncate=False."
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
        return range(-(2 ** min(np.finfo(dtype).nmant, 30)), _PADDING_ID)
    limits = np.iinfo(dtype)
    if limits.max >= _SPARE_IDS.stop:
        return _SPARE_IDS
    return range(limits.min, _PADDING_ID) if limits.min else range(limits.max, 0, -1)


def _with_all_ids_spare(ids: np.ndarray, column: Column, after: np.ndarray) -> np.ndarray:
    """A fragmented sampler joins equal ids wherever they lie, so none may recur after a cut."""
    stop = after[-1] + 1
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
                may_recur = old != _PADDING_ID and not (spare is _SPARE_IDS and old in spare)
            else:
                may_recur = old == ids[cut + 1, lane]
            if may_recur:
                start = cut + 1 - length
                # Where every id is taken, it is enough to differ from the neighbours.
                neighbours = (old, new[start - 1, lane])
                different = (each for each in spare if each not in neighbours)
                new[start : cut + 1, lane] = next(itertools.chain(unused, different))
    return new


def with_companions(keys: list[Key]) -> list[Key]:
    """Add the flags that go with `keys`. A "done" without "truncated" would read as terminal."""
    others = [(*key[:-1], "truncated") for key in keys if key[-1] == "done"]
    return list(dict.fromkeys(keys + others + [NEXT_DONE] * (NEXT_TRUNCATED in keys)))


def set_end_flags(
    flags: Mapping[Key, np.ndarray], named: list[Key], is_cut: np.ndarray
) -> list[Key]:
    """End the episodes at the rows of `is_cut`, in `flags`. Return the keys that have changed."""
    present = [key for key in named if key in flags]
    for key in present:
        is_cut = is_cut & ~flags[key].all(-1)
    if not is_cut.any():
        return []
    usable = [key for key in present if key[-1] != "terminated"]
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
