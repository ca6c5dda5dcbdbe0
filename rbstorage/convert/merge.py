"""Several sources as one, in which no trajectory runs on from one source into the next.

Sources with the same environments follow each other in time. Otherwise the result has one axis,
along which each environment of each source follows the last. A single source keeps every value,
unless its run was resumed, some of its steps were lost, or its ring had turned.

A cut shows in the rows' ids and end flags, if they have them. A checkpoint also lists the cuts. An
export has no such list, so there rows with only a flag like "done" get a "truncated" beside it.
"""

import bisect
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rbstorage.boundaries import end_flags, rows_in_mid_episode, usual_ends
from rbstorage.convert.source import ConvertError, Source, Values
from rbstorage.convert.trajectory_ids import NewIds, Stretch, id_groups, new_ids
from rbstorage.format.manifest import Column
from rbstorage.format.schema import INDEX_KEY, JSON, Field, Key, show_key


@dataclass(frozen=True)
class _Part:
    """A stretch whose first time step becomes `start`."""

    stretch: Stretch
    start: int
    new_ids: dict[Key, NewIds]
    # Whether the step that follows it in the result is not its own next step.
    is_cut: bool


class Merged(Source):
    def __init__(self, sources: Sequence[Source], id_keys: Sequence[Key], is_export: bool) -> None:
        """`id_keys` hold trajectory ids, as the usual keys do."""
        first, is_merge = sources[0], len(sources) > 1
        indexes = [each.fields[INDEX_KEY] for each in sources if INDEX_KEY in each.fields]
        moves_rows = (is_merge or first.is_reordered) and INDEX_KEY not in id_keys
        self._renumbers = moves_rows and bool(indexes) and all(map(_is_row_number, indexes))
        fields = dict(first.fields)
        if self._renumbers:
            fields.setdefault(INDEX_KEY, indexes[0])
        for other in sources[1:]:
            _check_alike(first, other, ignored=[INDEX_KEY] if self._renumbers else [])

        keeps_envs = all(each.shape[1:] == first.shape[1:] for each in sources)
        stretches = [each for source in sources for each in _stretches(source, keeps_envs)]
        groups = id_groups(fields, id_keys)
        changes = [new_ids(stretches, keys) for keys in groups] if len(stretches) > 1 else []
        self._sources, self._parts, steps = sources, [], 0
        for place, stretch in enumerate(stretches):
            ids = {key: new for change in changes for key, new in change[place].items()}
            is_cut = is_merge or stretch.steps[-1] in stretch.source.before_gaps
            self._parts.append(_Part(stretch, steps, ids, is_cut))
            steps += len(stretch.steps)
        self._starts = [part.start for part in self._parts]
        shape = (steps, *first.shape[1:]) if keeps_envs else (steps,)
        if not keeps_envs:
            fields = {key: _flattened(field) for key, field in fields.items()}
        self._columns = _as_columns(fields)
        self._flags = [column.field.key for column in end_flags(self._columns)]
        is_unmarked = is_export and len(stretches) > 1 and not self._flags and not groups
        self._new_flag = _truncation_flag(self._columns) if is_unmarked else None
        if self._new_flag:
            fields[self._new_flag.key] = self._new_flag
            self._flags = [self._new_flag.key]
        super().__init__(first.path, shape, fields.values())

        cuts = [start - 1 for start in self._starts[1:]]
        ends_in_cut = sources[-1].steps - 1 in sources[-1].before_gaps
        self.before_gaps = np.array(cuts + [steps - 1] * ends_in_cut, np.int64)
        for source in reversed(sources):
            self.stacks |= source.stacks
        self.shares_all = any(source.shares_all for source in sources)
        self.notes = [note for source in sources for note in source.notes]
        if self._new_flag:
            self.notes.append(
                f"The rows get the key {show_key(self._new_flag.key)}, which marks where a source "
                "ends, a run was resumed or rows were lost."
            )
        elif is_unmarked:
            self.notes.append(
                "The rows have no usual key of trajectory ids, and no usual end flag of one value, "
                "so nothing marks where a source ends or rows were lost. If a key holds ids, add "
                "--id-key."
            )

    def read(self, steps: range, keys: Sequence[Key], env: int | None = None) -> Values:
        first = bisect.bisect_right(self._starts, steps.start) - 1
        pieces = [
            self._read_part(part, steps, keys, env)
            for part in self._parts[first : bisect.bisect_left(self._starts, steps.stop)]
        ]
        if len(pieces) == 1:
            return pieces[0]
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in keys}

    def _read_part(self, part: _Part, steps: range, keys: Sequence[Key], env: int | None) -> Values:
        source, own_env, whole = part.stretch
        skipped = max(steps.start - part.start, 0)
        own = whole[skipped : steps.stop - part.start]
        env = env if own_env is None else own_env
        width = source.width if env is None else 1
        values: Values = {}
        if self._renumbers and INDEX_KEY in keys:
            numbers = np.arange(len(own), dtype=np.int64) + part.start + skipped
            values[INDEX_KEY] = numbers.repeat(width)
        if (new := self._new_flag) and new.key in keys:
            values[new.key] = np.zeros((len(own) * width, *new.shape), bool)
        values |= source.read(own, [key for key in keys if key not in values], env)
        for key in values.keys() & part.new_ids.keys():
            values[key] = part.new_ids[key].applied_to(values[key])
        flags = [key for key in self._flags if key in values]
        if flags and part.is_cut and own.stop == whole.stop:
            rows = (len(own) - 1) * width + self._unfinished(source, own[-1:], env, width)
            for key in flags:
                values[key] = values[key].copy()
                values[key][rows] = 1
        return {key: values[key] for key in keys}

    def _unfinished(self, source: Source, step: range, env: int | None, width: int) -> np.ndarray:
        """Return which of the `width` rows of one time step do not end an episode."""

        def read(rows: np.ndarray, columns: Sequence[Column]) -> list[np.ndarray]:
            keys = [column.field.key for column in columns]
            values = source.read(step, list(dict.fromkeys(keys)), env)
            return [values[key][rows] for key in keys]

        return rows_in_mid_episode(read, np.arange(width), self._columns)

    def check_unchanged(self) -> None:
        for source in self._sources:
            source.check_unchanged()


def _stretches(source: Source, keeps_envs: bool) -> list[Stretch]:
    bounds = sorted({0, *(source.before_gaps + 1).tolist(), source.steps})
    envs = [None] if keeps_envs or source.width == 1 else range(source.width)
    return [
        Stretch(source, env, range(*each)) for env in envs for each in itertools.pairwise(bounds)
    ]


def _flattened(field: Field) -> Field:
    """`field` in rows that lie along one axis, which has no name."""
    return replace(field, containers=tuple(map(_without_lead_names, field.containers)))


def _without_lead_names(tag: str) -> str:
    kind, _, text = tag.partition(" ")
    details = json.loads(text or "{}")
    names = details.pop("names", [])
    if any(inner := names[len(names) - len(details.get("batch", ())) :]):
        details["names"] = [None, *inner]
    return f"{kind} {json.dumps(details)}" if details else kind


def _is_row_number(field: Field) -> bool:
    return (field.dtype, field.shape) == ("int64", ())


def _as_columns(fields: dict[Key, Field]) -> list[Column]:
    dense = [field for field in fields.values() if field.row_bytes]
    return [Column(0, field, layout=None, kind=None, rows=0, is_zarr=False) for field in dense]


def _truncation_flag(columns: list[Column]) -> Field | None:
    """Return a "truncated" to go beside the flag that ends the rows' episodes, if they have one."""
    taken = {column.field.key for column in columns}
    for flag in (column.field for column in usual_ends(columns)):
        key = (*flag.key[:-1], "truncated")
        if math.prod(flag.shape) == 1 and key not in taken:
            return replace(flag, key=key, dtype="bool")
    return None


def _described(field: Field | None) -> str:
    if field is None:
        return "missing"
    if field.is_empty_container:
        return "empty"
    return "text" if field.dtype == JSON else f"{field.dtype} of shape {field.shape}"


def _check_alike(first: Source, other: Source, ignored: list[Key]) -> None:
    for key in first.fields | other.fields:
        ours, theirs = _described(first.fields.get(key)), _described(other.fields.get(key))
        if ours != theirs and key not in ignored:
            raise ConvertError(
                f"{show_key(key)} is {ours} in {first.path}, but {theirs} in {other.path}. "
                "Sources must have the same keys, dtypes and shapes."
            )
