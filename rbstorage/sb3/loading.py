"""Getting rows into a buffer for Stable-Baselines3: from another buffer, or after a restart."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rbstorage.arrays import ArrayBuffer
from rbstorage.arrays.nesting import OWN_KEYS, matched
from rbstorage.arrays.saving import ArrayRestart
from rbstorage.boundaries import mark_cuts
from rbstorage.format.manifest import Column
from rbstorage.format.schema import Batch, Field, Key, Leaf, show_key
from rbstorage.snapshot import Snapshot


def _check_shapes(theirs: Mapping[Key, str], ours: Mapping[Key, str], place: str) -> None:
    for key in (*ours, *theirs):
        if theirs.get(key) != ours.get(key):
            raise ValueError(
                f"{show_key(key)} is {theirs.get(key, 'missing')} in {place}, but "
                f"{ours.get(key, 'missing')} in this buffer. Nothing was changed. Use the same "
                "spaces and wrappers."
            )


class BufferRows:
    """The rows of any replay buffer of SB3's, as the `DenseRows` that `target` can load."""

    def __init__(self, source: Any, target: Any) -> None:
        same = ["n_envs", "optimize_memory_usage"]
        if source.optimize_memory_usage:
            same.append("buffer_size")  # Or the oldest row, which it has spoiled, would be sampled.
        for name in same:
            if (theirs := getattr(source, name)) != (ours := getattr(target, name)):
                raise ValueError(
                    f"The buffer to load has {name}={theirs}, but this one has {name}={ours}. "
                    "Nothing was changed. Make the model with the same value."
                )
        if source.size() > target.buffer_size:
            rows = source.size() * source.n_envs
            raise ValueError(
                f"The buffer to load has {rows:,} rows, but this one has room for "
                f"{target.buffer_size * target.n_envs:,}. Make the model with buffer_size={rows:_}."
            )
        if getattr(target, "copy_info_dict", False) and not getattr(
            source, "copy_info_dict", False
        ):
            raise ValueError(
                "This buffer has copy_info_dict=True, but the one to load has no infos."
            )
        self._fields: dict[Key, Field] = target._fields
        self._arrays = _arrays_of(source, {key[0] for key in self._fields})
        _check_shapes(
            {key: f"of shape {array.shape[2:]}" for key, array in self._arrays.items()},
            {key: f"of shape {field.shape}" for key, field in self._fields.items()},
            "the buffer to load",
        )
        self._next_is_ahead = source.optimize_memory_usage
        self.shape = (source.buffer_size, source.n_envs)
        self.length, self.last_step = (
            source.size() * source.n_envs,
            (source.pos - 1) % self.shape[0],
        )
        self.rows_written = self.length + source.full * source.pos * source.n_envs
        self.step_bytes = source.n_envs * sum(each.row_bytes for each in self._fields.values())

    def batch(self, steps: slice, columns: Mapping[Key, Column]) -> Batch:
        batch, own = {}, np.arange(steps.start, steps.stop)
        for key, field in self._fields.items():
            is_ahead = self._next_is_ahead and key == ("next_observations",)
            values = self._arrays[key][(own + is_ahead) % self.shape[0]].reshape(-1, *field.shape)
            batch[key] = Leaf(field, matched(values, field, (len(values),), checks_scale=False))
        return batch


def _arrays_of(buffer: Any, names: set[str]) -> dict[Key, Any]:
    arrays: dict[Key, Any] = {}
    for name in sorted(names):
        is_shared = buffer.optimize_memory_usage and name == "next_observations"
        value = buffer.observations if is_shared else getattr(buffer, name)
        if isinstance(value, dict):
            arrays |= {(name, inner): each for inner, each in value.items()}
        else:
            arrays[name,] = value
    return arrays


class SB3Restart(ArrayRestart):
    def __init__(self, buffer: Any, rows: ArrayBuffer, truncate: bool | None) -> None:
        super().__init__(rows._store, rows._generator, rows.n_envs, truncate)
        self._buffer = buffer

    def _check_rows(self, snapshot: Snapshot) -> None:
        super()._check_rows(snapshot)
        stored = [c.field for c in snapshot.manifest.columns if c.field.key not in OWN_KEYS]
        theirs, ours = (
            {field.key: f"{field.dtype} of shape {field.shape}" for field in fields}
            for fields in (stored, self._buffer._fields.values())
        )
        if theirs:
            _check_shapes(theirs, ours, snapshot.source.label(""))

    def _mark_cuts(self) -> None:
        """SB3 marks a time limit with both flags. `optimize_memory_usage` has no timeouts."""
        store = self._store
        if not store.length:
            return
        cuts = mark_cuts(store, (), False if self._truncate is False else None)
        dones, timeouts = store.schema.by_key["dones",], store.schema.by_key["timeouts",]
        rows = cuts.rows.reshape(-1)
        # A timeout without a done is a cut that `convert` has marked.
        is_done, is_cut = (values != 0 for values in store.read(rows, [dones, timeouts]))
        is_cut.reshape(cuts.rows.shape)[cuts.after] = True
        rows = rows[is_cut & ~is_done]
        ones, has_timeouts = np.ones(len(rows), dones.dtype), not self._buffer.optimize_memory_usage
        store.patch_durably(rows, {dones: ones, timeouts: ones * has_timeouts})
