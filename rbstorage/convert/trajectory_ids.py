"""New trajectory ids, such that no id is on both sides of a cut between sources or of lost rows.

A *stretch* is the time steps from one cut to the next. Within a stretch, equal ids stay equal and
different ids stay different. An id keeps its dtype and its sign.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rbstorage.boundaries import USUAL_ID_KEYS
from rbstorage.convert.source import ConvertError, Source
from rbstorage.format.schema import CARRIERS, JSON, Field, Key, show_key


class Stretch(NamedTuple):
    """Time steps of a source, or of one of its environments, between which no step is missing."""

    source: Source
    env: int | None
    steps: range


class NewIds(NamedTuple):
    """The distinct ids of one key in one stretch, in ascending order, and what each becomes."""

    old: np.ndarray
    new: np.ndarray

    def applied_to(self, ids: np.ndarray) -> np.ndarray:
        return self.new[np.searchsorted(self.old, ids)]


def id_groups(fields: Mapping[Key, Field], named: Iterable[Key]) -> list[list[Key]]:
    """The keys that hold ids. A key is in one group with its twin under "next"."""
    named = list(named)
    for key in named:
        if not fields[key].row_bytes:
            what = "text" if fields[key].dtype == JSON else "no values"
            raise ConvertError(f"--id-key needs a key of numbers, but {show_key(key)} has {what}.")
    stems = (key[1:] if key[:1] == ("next",) else key for key in (*USUAL_ID_KEYS, *named))
    groups = (
        [key for key in (stem, ("next", *stem)) if key in fields and fields[key].row_bytes]
        for stem in dict.fromkeys(stems)
    )
    return [group for group in groups if group]


def new_ids(stretches: Sequence[Stretch], keys: list[Key]) -> list[dict[Key, NewIds]]:
    """For each stretch, what the ids become in each key of one group."""
    found = [{key: _distinct_ids(each, key) for key in keys} for each in stretches]
    # Python's integers hold every id of every dtype, and their sums cannot wrap.
    ids = [sorted({int(i) for own in each.values() for i in own.tolist()}) for each in found]
    ups = _kept_apart([[i for i in each if i >= 0] for each in ids], stretches[0].source, keys)
    downs = [{~i: ~i for i in reversed(each) if i < 0} for each in ids]
    # Negative ids mark the padding after an episode, and stay. But a stretch that starts with one
    # could continue the stretch before it. `~` mirrors them onto the numbers from 0.
    if any(_starts_with_negative_id(each, keys) for each in stretches):
        downs = _kept_apart([list(each) for each in downs], stretches[0].source, keys)
    changes: list[dict[Key, NewIds]] = []
    for by_key, up, down in zip(found, ups, downs, strict=True):
        changes.append({})
        for key, old in by_key.items():
            new = [up[i] if i >= 0 else ~down[~i] for i in map(int, old.tolist())]
            changes[-1][key] = NewIds(old, np.array(new, old.dtype))
    return changes


def _kept_apart(ids: list[list[int]], source: Source, keys: list[Key]) -> list[dict[int, int]]:
    """Map each stretch's ascending ids to ones above those of the stretches before it.

    Adding one number to a stretch's ids keeps them easy to trace. If the dtype has no room for
    that, the ids are counted from 0 instead.
    """
    narrowest = min(keys, key=lambda key: _largest_id(source.fields[key].dtype))
    dtype = source.fields[narrowest].dtype
    for is_counted in (False, True):
        changes, unused = [], 0
        for old in ids:
            offset = max(unused - old[0], 0) if old else 0
            new = range(unused, unused + len(old)) if is_counted else [i + offset for i in old]
            changes.append(dict(zip(old, new, strict=True)))
            unused = new[-1] + 1 if new else unused
        if unused - 1 <= _largest_id(dtype):
            return changes
    raise ConvertError(
        f"{show_key(narrowest)} needs {unused:,} different ids to keep the episodes apart, but "
        f"{dtype} has {_largest_id(dtype) + 1:,}. Store the ids as int64."
    )


def _largest_id(dtype: str) -> int:
    """The end of the whole numbers that `dtype` can tell apart."""
    carrier = CARRIERS[dtype]
    if carrier.kind == "f":
        return 2 ** np.finfo(carrier).nmant
    return 1 if carrier.kind == "b" else int(np.iinfo(carrier).max)


def _starts_with_negative_id(stretch: Stretch, keys: list[Key]) -> bool:
    first = stretch.source.read(stretch.steps[:1], keys, stretch.env)
    return any((ids < 0).any() for ids in first.values())


def _distinct_ids(stretch: Stretch, key: Key) -> np.ndarray:
    source = stretch.source
    batches = source.batches([key], stretch.env, stretch.steps)
    ids = np.unique(np.concatenate([np.unique(values[key]) for _, values in batches]))
    # numpy has only the bits of some of torch's dtypes.
    is_real = ids.dtype.name == source.fields[key].dtype and ids.dtype.kind != "c"
    if not is_real or (
        ids.dtype.kind == "f" and not (np.isfinite(ids) & (ids == ids.round())).all()
    ):
        raise ConvertError(
            f"{show_key(key)} of {source.path} is taken for trajectory ids, but its "
            f"{source.fields[key].dtype} values are not all whole numbers that can be renumbered. "
            "Store the ids as int64, or rename the key."
        )
    return ids
