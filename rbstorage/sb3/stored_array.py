"""What stands in for each of the arrays of Stable-Baselines3's buffers.

Those have the shape `(buffer_size, n_envs, ...)`. SB3's own sampling and its users' code index
them, and assign to them. A stand-in keeps no values: every read and every edit goes to the store.
"""

import math
from typing import Any, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from rbstorage.arrays.buffer import is_basic_index
from rbstorage.arrays.nesting import as_array, matched
from rbstorage.format.schema import CARRIERS, Field
from rbstorage.store import in_bounds

_ALL = slice(None)


class KeyedRows(Protocol):
    """The owner of the values. `rows` are flat: `step * n_envs + env`."""

    buffer_size: int
    n_envs: int

    def _read(self, field: Field, rows: np.ndarray) -> np.ndarray: ...

    def _read_sampled(self, field: Field, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """Return the values at those coordinates, which broadcast together."""

    def _write(self, field: Field, rows: np.ndarray, values: np.ndarray) -> None: ...


class _PlainRows:
    """The owner of an array that the buffer has replaced."""

    def __init__(self, values: np.ndarray) -> None:
        self._values, (self.buffer_size, self.n_envs) = values, values.shape[:2]

    def _read(self, field: Field, rows: np.ndarray) -> np.ndarray:
        return self._values[np.divmod(rows, self.n_envs)]

    def _read_sampled(self, field: Field, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return self._values[steps, envs]

    def _write(self, field: Field, rows: np.ndarray, values: np.ndarray) -> None:
        self._values[np.divmod(rows, self.n_envs)] = values


class StoredArray(NDArrayOperatorsMixin):
    """Indexing gives a copy. Where numpy would give a view, the copy is read-only."""

    def __init__(self, owner: KeyedRows, field: Field) -> None:
        self._owner: KeyedRows = owner
        self._field = field

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._owner.buffer_size, self._owner.n_envs, *self._field.shape)

    @property
    def dtype(self) -> np.dtype:
        return CARRIERS[self._field.dtype]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Those of a plain array. The buffer's `stats` has what is really taken."""
        return self.size * self.dtype.itemsize

    def detach(self, values: np.ndarray) -> None:
        """From now on, stand for `values` and no longer for the buffer's."""
        self._owner = _PlainRows(values)

    def __len__(self) -> int:
        return self._owner.buffer_size

    def __repr__(self) -> str:
        return f"StoredArray(shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, index: Any) -> Any:
        if self._is_sample(index):
            return self._owner._read_sampled(self._field, index[0], index[1])
        rows, within = self._steps_for(index)
        values = self._read_steps(rows)
        values.flags.writeable = not is_basic_index(index)
        return values[within]

    def _is_sample(self, index: Any) -> bool:
        """Whether it is `[steps, envs]` or `[steps, envs, :]`, as sampling gives them."""
        if type(index) is not tuple or not 2 <= len(index) <= 2 + bool(self._field.shape):
            return False
        steps, envs, last = index[0], index[1], index[-1]
        return (
            type(steps) is type(envs) is np.ndarray
            and steps.dtype.kind == envs.dtype.kind == "i"
            and (len(index) == 2 or (type(last) is slice and last == _ALL))
        )

    def _steps_for(self, index: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        """Return the rows of the time steps that `index` touches, and the same index into those."""
        first, *rest = (index or (...,)) if isinstance(index, tuple) else (index,)
        size, n_envs = self.shape[:2]
        if isinstance(first, slice):
            steps, first = np.arange(*first.indices(size)), _ALL
        else:
            picked = np.asarray(None if isinstance(first, tuple) else first)
            if (
                picked.dtype.kind == "b"
                and picked.ndim
                and picked.shape == self.shape[: picked.ndim]
            ):
                picked, *others = picked.nonzero()
                rest = others + rest
            if picked.dtype.kind in "iu":
                steps, places = np.unique(in_bounds(picked, size, 0), return_inverse=True)
                first = places.reshape(picked.shape) if picked.ndim else 0
            else:
                steps = np.arange(size)  # numpy makes sense of it, or refuses it.
        return steps[:, None] * n_envs + np.arange(n_envs), (first, *rest)

    def _read_steps(self, rows: np.ndarray) -> np.ndarray:
        values = self._owner._read(self._field, rows.reshape(-1))
        return values.reshape(rows.shape + self._field.shape)

    def __setitem__(self, index: Any, value: Any) -> None:
        field, given = self._field, as_array(self._field.key, value)
        scalars = Field(field.key, field.dtype, (), field.containers)
        rows, within = self._steps_for(index)
        values = self._read_steps(rows)
        values[within] = matched(given, scalars, given.shape, checks_scale=False)
        if rows.size:
            self._owner._write(field, rows.reshape(-1), values.reshape(rows.size, *field.shape))

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[...], dtype) if copy else np.asarray(self[...], dtype)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
    ) -> Any:
        """It makes `buffer.rewards * 2` and `buffer.rewards *= 2` work."""
        targets = inputs[:1] if method == "at" else out or ()
        edited = [each for each in targets if isinstance(each, StoredArray)]
        copies = {id(each): np.array(each[...]) for each in edited}

        def plain(each: Any) -> Any:
            if id(each) in copies:
                return copies[id(each)]
            return each[...] if isinstance(each, StoredArray) else each

        if out is not None:
            options["out"] = tuple(map(plain, out))
        result = getattr(ufunc, method)(*map(plain, inputs), **options)
        for each in edited:
            each[...] = copies[id(each)]
        return result if out is None else out[0] if len(out) == 1 else out

    def __getattr__(self, name: str) -> Any:
        """numpy's other methods, such as `mean`, work on a read-only copy of all the values."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self[...], name)

    def __reduce__(self) -> Any:
        """A copy or a pickle is a plain array."""
        return np.array, (self[...],)
