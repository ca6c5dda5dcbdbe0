"""`ArrayBuffer`. Pickled buffers name this module.

The buffer has no rows and no cursor of its own. Both are in the store, which child processes share.
"""

import inspect
import math
import multiprocessing.context
import multiprocessing.reduction
import secrets
import threading
import weakref
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import numpy as np

from rbstorage.arrays import saving
from rbstorage.arrays.nesting import Shape, as_array, decoder_of, leaves_of, nested, write_of
from rbstorage.arrays.windows import draw_windows
from rbstorage.boundaries import signs_of_episodes
from rbstorage.checkpoints import SavesItself
from rbstorage.errors import SchemaError
from rbstorage.format.schema import INDEX_KEY, MAX_ROWS, WRITER_KEY, Field, Key, show_key, show_keys
from rbstorage.geometry import ring_shape
from rbstorage.options import Options, parse_options, parse_whole_number
from rbstorage.snapshot import Snapshot, Stats
from rbstorage.store import Store, flat_rows, in_bounds
from rbstorage.system import paths, process

_IN_THIS_PROCESS: "weakref.WeakSet[ArrayBuffer]" = weakref.WeakSet()


def storage_options(max_size: Any, has_envs: bool, given: Mapping[str, Any]) -> Options:
    """Check the options that a front end passes on. It sets `ndim` itself."""
    known = [name for name in inspect.signature(parse_options).parameters if name != "ndim"]
    for name in given.keys() - known:
        raise TypeError(f"{name!r} is no option of this buffer. It takes {', '.join(known[1:])}.")
    return parse_options(max_size, ndim=1 + has_envs, **given)


class ArrayBuffer(SavesItself):
    """A replay buffer for nested dicts of numpy arrays, which stores each frame once.

    A *row* is one step of one environment. Once the buffer is full, each new row replaces the
    oldest. The first write fixes the keys, and the dtype and shape of each.

    Args:
        max_size: the capacity in rows. It is rounded up to a multiple of `n_envs`.
        n_envs: the number of environments that `add` gets a step of. None is one, with no axis.
        seed: for the generator that `sample` draws from.
        **options: those of `SafeMemmapStorage` that concern its files, such as `scratch_dir`.

    Raises:
        TypeError: for an option that the buffer does not have.
        ValueError: if an argument has a wrong type or value.

    Examples:
        >>> import numpy as np
        >>> import rbstorage
        >>> obs = np.zeros((4, 84, 84), np.uint8)
        >>> with rbstorage.ArrayBuffer(1000, seed=0) as buffer:
        ...     for step in range(10):
        ...         _ = buffer.add({"obs": obs, "reward": 1.0, "done": step == 9})
        ...     buffer.sample(2)["obs"].shape, buffer.sample(2, length=5)["obs"].shape
        ((2, 4, 84, 84), (2, 5, 4, 84, 84))
    """

    def __init__(
        self,
        max_size: int | float | str,
        n_envs: int | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if n_envs is not None:
            n_envs = parse_whole_number("n_envs", n_envs, 1, MAX_ROWS)
        if seed is not None:
            seed = parse_whole_number("seed", seed, 0, 2**128)
        parsed = storage_options(max_size, n_envs is not None, options)
        self._start(Store.create(parsed), n_envs, np.random.default_rng(seed))

    def _start(self, store: Store, n_envs: int | None, generator: np.random.Generator) -> None:
        self._store, self.n_envs, self._generator = store, n_envs, generator
        self._step_shape: Shape = () if n_envs is None else (n_envs,)
        self.max_size = math.prod(ring_shape(store.options.max_size, self._step_shape))
        self._threads, self._children = process.core_count(), 0
        # Each thread that writes has an id, so that no window joins the steps of two. The
        # first gets 0, which need not be stored.
        self._writer, self._unused_ids = threading.local(), [0] if store.is_maker else []
        store.close_with(self)
        _IN_THIS_PROCESS.add(self)

    def add(self, step: Mapping[str, Any]) -> Any:
        """Write one step, all or none.

        Args:
            step: a nested dict of arrays or numbers. With `n_envs`, each has that axis first.

        Returns:
            The index of the row, or with `n_envs` an array of them.

        Raises:
            SchemaError: if `step` does not match the earlier ones, or cannot be stored.
            StorageFullError: if it fits neither on the disk nor in the RAM fallback.
        """
        rows = self._append(leaves_of(step), self._step_shape)
        return rows if self.n_envs is None else np.atleast_1d(rows)

    def extend(self, steps: Mapping[str, Any]) -> np.ndarray:
        """Write consecutive steps, all or none. It raises as `add` does.

        Args:
            steps: as for `add`, with time as one more axis, which comes first.

        Returns:
            The index of each row, in the shape `(time,)` or `(time, n_envs)`.
        """
        leaves = {key: as_array(key, value) for key, value in leaves_of(steps).items()}
        key, first = next(iter(leaves.items()))
        if not first.ndim:
            raise SchemaError(
                f"{show_key(key)} is one number, but extend() needs time as the first axis. "
                "Nothing was written. For one step, use add()."
            )
        lead = (len(first), *self._step_shape)
        if all(each.shape[:1] == (0,) for each in leaves.values()):
            return np.zeros(lead, np.int64)
        last = int(np.atleast_1d(self._append(leaves, lead))[-1])
        return np.arange(last + 1 - math.prod(lead), last + 1).reshape(lead) % self.max_size

    def _append(
        self, leaves: dict[Key, Any], lead: Shape, declared: Mapping[Key, Field] | None = None
    ) -> np.ndarray | int:
        """Returns the rows that it has written."""
        store, count = self._store, math.prod(lead)
        schema = store.schema
        try:
            writer = self._writer.id
        except AttributeError:
            writer = self._writer.id = self._new_writer_id()
        if writer or WRITER_KEY in schema.by_key:
            leaves[WRITER_KEY] = np.full(lead, writer)
        if INDEX_KEY in schema.by_key:
            leaves[INDEX_KEY] = np.zeros(lead + schema.by_key[INDEX_KEY].field.shape, np.int64)
        rows = 0 if count == 1 else np.arange(count) % self.max_size
        write = write_of(schema, leaves, rows, lead, self._step_shape, declared=declared)
        store.append(write)
        return write.row_or_rows

    def _new_writer_id(self) -> int:
        try:
            return self._unused_ids.pop()
        except IndexError:
            return secrets.randbits(62) + 1

    def sample(
        self, batch_size: int, *, length: int | None = None, id_key: Any = None, end_key: Any = None
    ) -> dict[str, Any]:
        """Draw rows, or windows of consecutive steps, uniformly and with replacement.

        A window is of one environment and one episode, so only its last step can end that. It never
        joins the newest step to the oldest, two runs, or the steps of two workers.

        Args:
            batch_size: the number of rows or windows.
            length: the steps in each window. None draws single rows.
            id_key: the key of the episodes' ids, or a list of them. None takes the usual names,
                such as "episode" and "env_id".
            end_key: the key of the flag that ends an episode, or a list of them. None takes the
                usual names, such as "done" and "terminated". "truncated" counts in either case.
                With `[]`, no flag does.

        Returns:
            The dict that was written, and the rows' "index". Each array is new, and starts with the
            axes `(batch_size,)` or `(batch_size, length)`.

        Raises:
            ValueError: if the buffer is empty, or has no window of that length.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = parse_whole_number("batch_size", batch_size, 1, MAX_ROWS)
        store = self._store
        if not store.length:
            raise ValueError("The buffer is empty. Add some steps before you sample.")
        if length is None:
            if id_key is not None or end_key is not None:
                raise ValueError("id_key and end_key are for windows, so give their length too.")
            # Twice as quick as `integers`, for a batch. No row is favoured by even 1 in a million.
            return self._batch((self._generator.random(batch_size) * store.length).astype(np.int64))
        steps = parse_whole_number("length", length, 1, MAX_ROWS)

        def locked() -> dict[str, Any]:
            signs = signs_of_episodes(store.schema, id_key, end_key, "the buffer")
            return self._batch(draw_windows(store, self._generator, batch_size, steps, signs))

        return store.exclusively(locked)

    def _batch(self, rows: np.ndarray) -> dict[str, Any]:
        decoder = decoder_of(self._store.schema)
        arrays = self._store.read(rows.reshape(-1), decoder, threads=self._threads)
        batch = nested(decoder.columns, arrays, rows.shape)
        batch["index"] = rows
        return batch

    def __getitem__(self, index: Any) -> Any:
        """Return copies of some rows, as a dict, or of one key in all the rows.

        `index` is an integer, an array of them, a slice, a mask or a key. With `n_envs`, the row of
        a step and an environment is `step * n_envs + env`, and the pair `step, env` will do too.
        Where numpy would give a view, the copies are read-only, since a change would be lost.
        """
        key = _as_key(index)
        rows, schema = self._rows_at(slice(None) if key else index), self._store.schema
        decoder = decoder_of(schema, key)
        if key and not decoder.columns:
            others = show_keys(schema.by_key, 12) or "no keys yet"
            raise KeyError(f"The rows have no {show_key(key)}. They have {others}.")
        if not decoder.columns:
            return {}
        arrays = self._store.read(rows.reshape(-1), decoder, threads=self._threads)
        if key or is_basic_index(index):
            for array in arrays:
                array.flags.writeable = False
        data: Any = nested(decoder.columns, arrays, rows.shape)
        for name in key:
            data = data[name]
        return data

    def __setitem__(self, index: Any, values: Any) -> None:
        """Change some keys of some rows, all or none. One number goes to all of those rows."""
        key = _as_key(index)
        rows, store = self._rows_at(slice(None) if key else index), self._store
        for name in reversed(key):
            values = {name: values}
        leaves = leaves_of(values)
        write = write_of(store.schema, leaves, rows, rows.shape, self._step_shape, is_patch=True)
        if rows.size:
            store.write(write)

    def _rows_at(self, index: Any) -> np.ndarray:
        length = len(self)
        if isinstance(index, slice):
            return np.arange(*index.indices(length))
        if isinstance(index, tuple) and self.n_envs is not None and len(index) == 2:
            shape = (length // self.n_envs, self.n_envs)
            steps, envs = (
                np.arange(*part.indices(size)) if isinstance(part, slice) else _integers(part, size)
                for part, size in zip(index, shape, strict=True)
            )
            if any(isinstance(part, slice) for part in index):
                steps = steps.reshape(steps.shape + (1,) * envs.ndim)
            return flat_rows([steps, envs], shape)
        return np.asarray(in_bounds(_integers(index, length), length, 0))

    def __contains__(self, key: Any) -> bool:
        return bool(_as_key(key) and decoder_of(self._store.schema, _as_key(key)).columns)

    def __len__(self) -> int:
        return self._store.length

    def __repr__(self) -> str:
        rows = "closed" if self._store.is_closed else f"rows={len(self):,} of {self.max_size:,}"
        return f"ArrayBuffer({rows}, n_envs={self.n_envs}, scratch_dir={self.scratch_dir!r})"

    @property
    def scratch_dir(self) -> str:
        """The directory of the files."""
        return str(self._store.root)

    def stats(self) -> Stats:
        """Count the rows, bytes and files, as `SafeMemmapStorage.stats` does."""
        return self._store.stats()

    def sync(self) -> None:
        """Make all that is written so far survive a power cut."""
        self._store.sync()

    def save(self, path: paths.StrPath) -> None:
        """As `rbstorage.save`."""
        saving.save(self._store, self._generator, path)

    def resume(
        self, checkpoint: paths.StrPath | None = None, *, truncate: bool | None = None
    ) -> int:
        """As `rbstorage.resume`."""
        saving.ArrayRestart(self._store, self._generator, self.n_envs, truncate).run(checkpoint)
        return len(self)

    def close(self) -> None:
        """Sync the files and close them, as `SafeMemmapStorage.close` does."""
        self._store.refuse_to_lose_rows()
        self._store.close()

    def cleanup(self) -> bool:
        """Close the buffer, and remove its own files. Returns whether there were any."""
        return self._store.close(remove=True)

    def __enter__(self) -> "ArrayBuffer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._store.close()  # A refusal would hide the block's own error.

    def _generator_for_child(self) -> np.random.Generator:
        """Each child gets another, or all workers would draw the same batches."""
        state = self._generator.bit_generator.state["state"]["state"]
        return np.random.default_rng([state, self._children])

    def __getstate__(self) -> dict[str, Any]:
        """A child that is being started shares the rows. Anything else gets a copy of them."""
        store, generator = self._store, self._generator
        if multiprocessing.context.get_spawning_popen() is not None:
            self._children += 1
            rows, generator = {"store": store}, self._generator_for_child()
        else:
            options = store.options.for_copy().arguments()
            rows = {"options": options, "files": store.save_to_memory()}  # type: ignore[dict-item]
        return {"n_envs": self.n_envs, "generator": generator.bit_generator.state, **rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        generator = np.random.default_rng()
        generator.bit_generator.state = state["generator"]
        store = state.get("store") or Store.create(parse_options(**state["options"]))
        self._start(store, state["n_envs"], generator)
        if "files" in state:
            store.load(Snapshot.from_memory(state["files"]))


def _as_key(index: Any) -> Key:
    """Return () for an index that is no key."""
    parts = index if isinstance(index, tuple) else (index,)
    return parts if all(isinstance(part, str) for part in parts) else ()


def _integers(index: Any, length: int) -> np.ndarray:
    """Return integers as an array, and the places that a mask of `length` picks."""
    array = np.asarray(None if isinstance(index, tuple) else index)
    if array.dtype.kind == "b" and array.shape == (length,):
        return np.flatnonzero(array)
    if array.dtype.kind not in "iu" and array.size:
        raise IndexError(
            f"An index must be an integer, an array of them, a slice, or a mask of length "
            f"{length:,}, not {index!r:.80}."
        )
    return array


def is_basic_index(index: Any) -> bool:
    """Whether numpy would give a view for `index`."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(p is None or p is ... or isinstance(p, int | np.integer | slice) for p in parts)


def _reduce_for_process(buffer: ArrayBuffer) -> Any:
    if multiprocessing.context.get_spawning_popen() is None:
        raise TypeError(
            "A running process can get only a copy of an ArrayBuffer, whose rows would be lost. "
            "Give the buffer to the process as it starts: in the args of a Process, or the "
            "initargs of a Pool. To send a copy, send pickle.dumps(buffer)."
        )
    return buffer.__reduce_ex__(2)


def _before_fork() -> None:
    for buffer in list(_IN_THIS_PROCESS):
        buffer._children += 1


def _after_fork() -> None:
    for buffer in list(_IN_THIS_PROCESS):
        buffer._generator = buffer._generator_for_child()
        buffer._writer, buffer._unused_ids = threading.local(), []


multiprocessing.reduction.register(ArrayBuffer, _reduce_for_process)
process.call_before_forking(_before_fork)
process.call_in_forked_children(_after_fork)
