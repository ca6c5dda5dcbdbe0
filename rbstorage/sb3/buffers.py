"""Stable-Baselines3's replay buffers, with their arrays in a store. Pickles name this module.

Sampling is SB3's own, on stand-ins for its arrays, so one seed gives the same batches. `add` is
ours, because SB3's assigns the arrays one by one, and a step must be written all or none.

The store is made only when it is first needed. So a model that is loaded to be evaluated, with the
same `scratch_dir` as its run, never touches that directory.
"""

import contextlib
import threading
from dataclasses import astuple, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.save_util import load_from_pkl

from rbstorage.arrays import ArrayBuffer
from rbstorage.arrays.buffer import storage_options
from rbstorage.arrays.nesting import decoder_of, new_field, write_of
from rbstorage.checkpoints import SavesItself
from rbstorage.errors import warn
from rbstorage.format.schema import CARRIERS, Field, Key
from rbstorage.sb3.loading import BufferRows, SB3Restart
from rbstorage.sb3.stored_array import StoredArray
from rbstorage.snapshot import Snapshot, Stats
from rbstorage.store import Store, flat_rows
from rbstorage.system import paths

_OBSERVATIONS, _NEXT_OBSERVATIONS, _TIMEOUTS = (
    ("observations",),
    ("next_observations",),
    ("timeouts",),
)


class _Sample(threading.local):
    """What this thread's call of `sample` needs while it lasts."""

    buffer: object = None
    # The indices that it has read whole rows at, and the keys that it has not yet asked for.
    indices: tuple[Any, ...] = ()
    unread: dict[Key, np.ndarray]
    # The newest step's timeouts, as the n-step buffer has changed them for this sample.
    timeouts: np.ndarray | None = None


_SAMPLE = _Sample()


class _Array:
    """An attribute that is an array in SB3, or a dict of them."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        if buffer is None:
            return self
        if (self._name,) in buffer._fields:
            return buffer._array((self._name,))
        own = (key for key in buffer._fields if key[0] == self._name)
        return _Arrays(buffer, self._name, {key[1]: buffer._array(key) for key in own})

    def __set__(self, buffer: Any, value: Any) -> None:
        if not buffer._is_built:  # SB3's constructor shows which dtypes and shapes it wants.
            named = value.items() if isinstance(value, dict) else [(None, value)]
            for name, array in named:
                key = (self._name,) if name is None else (self._name, name)
                buffer._fields[key] = new_field(key, array.dtype, array.shape[2:])
        else:
            for key in (key for key in buffer._fields if key[0] == self._name):
                buffer._replace_array(key, value[key[1]] if len(key) > 1 else value)


class _Arrays(dict):
    """The arrays of a dict of observations. An assignment to a key reaches the buffer."""

    def __init__(self, buffer: "StoredBuffer", name: str, arrays: dict[str, StoredArray]) -> None:
        super().__init__(arrays)
        self._buffer, self._name = buffer, name

    def __setitem__(self, name: str, value: Any) -> None:
        del self[name]  # Or it would count as someone's reference to the old array.
        self._buffer._replace_array((self._name, name), value)
        self.setdefault(name, self._buffer._array((self._name, name)))

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class StoredBuffer(SavesItself):
    """What the four buffers share. It comes before SB3's class among the bases of each."""

    observations, next_observations = _Array(), _Array()
    actions, rewards, dones, timeouts = _Array(), _Array(), _Array(), _Array()

    # SB3's constructor sets these.
    handle_timeout_termination: bool
    optimize_memory_usage: bool
    n_envs: int
    action_dim: int

    # Whether a sample has every key of the same rows.
    _samples_whole_rows = True

    _is_built = False
    # Whether the rows are those of a pickle, and have yet to move to `scratch_dir`.
    _must_move = False
    _array_buffer: ArrayBuffer | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        **options: Any,
    ) -> None:
        if isinstance(observation_space, spaces.Dict) != isinstance(self, buffers.DictReplayBuffer):
            raise TypeError(
                f"{type(self).__name__} does not suit a {type(observation_space).__name__} of "
                "observations. Use rbstorage.sb3.DictReplayBuffer for a Dict, and ReplayBuffer for "
                "any other space."
            )
        self._fields: dict[Key, Field] = {}
        self._arrays_in_use: WeakValueDictionary[Key, StoredArray] = WeakValueDictionary()
        # SB3 makes its arrays whole, so it is asked for a single step.
        super().__init__(  # type: ignore[call-arg]
            n_envs,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
        )
        if optimize_memory_usage:
            self._fields[_NEXT_OBSERVATIONS] = replace(
                self._fields[_OBSERVATIONS], key=_NEXT_OBSERVATIONS
            )
        self.buffer_size = max(int(buffer_size) // n_envs, 1)
        self._set_options(options)
        self._is_built = True

    def _set_options(self, options: dict[str, Any]) -> None:
        self._options = storage_options(self.buffer_size * self.n_envs, True, options).arguments()
        del self._options["ndim"]

    def _array(self, key: Key) -> StoredArray:
        if (array := self._arrays_in_use.get(key)) is None:
            array = self._arrays_in_use[key] = StoredArray(self, self._fields[key])
        return array

    def _replace_array(self, key: Key, value: Any) -> None:
        """As with numpy's, whoever still has the old array keeps its values."""
        old = self._arrays_in_use.get(key)
        if value is old:  # As after `buffer.rewards *= 2`.
            return
        kept = None if old is None else np.array(old[...])
        StoredArray(self, self._fields[key])[...] = value
        if kept is not None:
            self._arrays_in_use.pop(key).detach(kept)

    def _open(self) -> ArrayBuffer:
        """Return the buffer that holds the rows, which is made at the first call."""
        if self._array_buffer is None:
            self._array_buffer = ArrayBuffer(n_envs=self.n_envs, **self._options)
        return self._array_buffer

    @property
    def _store(self) -> Store:
        return self._open()._store

    @property
    def pos(self) -> int:
        """The time step that `add` writes next."""
        return 0 if self._array_buffer is None else (self._store.last_step + 1) % self.buffer_size

    @pos.setter
    def pos(self, pos: int) -> None:
        if self._is_built and pos != self.pos:
            self._set_position(int(pos), self.full)

    @property
    def full(self) -> bool:
        return (
            self._array_buffer is not None
            and len(self._array_buffer) == self._array_buffer.max_size
        )

    @full.setter
    def full(self, full: bool) -> None:
        if self._is_built and full != self.full:
            self._set_position(self.pos, full)

    def _set_position(self, pos: int, full: bool) -> None:
        """For code that fills the arrays itself."""
        store = self._store
        if not store.has_schema:
            self._patch({}, np.arange(self.n_envs))
        store.set_last_step(pos - 1)
        store.set_length((self.buffer_size if full else pos) * self.n_envs, trust=True)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Write one step of each environment, all or none.

        Raises:
            SchemaError: if a value has another shape than its space, or its dtype cannot hold it.
            StorageFullError: if the step fits neither on the disk nor in the RAM fallback.
        """
        timeouts = [False] * self.n_envs
        if self.handle_timeout_termination:
            timeouts = [info.get("TimeLimit.truncated", False) for info in infos]
        action = np.asarray(action)
        if action.size == self.n_envs * self.action_dim:
            action = action.reshape(self.n_envs, self.action_dim)
        if _OBSERVATIONS not in self._fields:
            both = {"observations": obs, "next_observations": next_obs}
            leaves = {key: both[key[0]][key[1]] for key in self._fields if len(key) > 1}
        else:
            leaves = {_OBSERVATIONS: obs, _NEXT_OBSERVATIONS: next_obs}
        leaves["actions",], leaves["rewards",], leaves["dones",] = action, reward, done
        leaves[_TIMEOUTS] = np.array(timeouts, np.float32)
        if self._must_move:
            self._move_to_scratch_dir()
        self._open()._append(leaves, (self.n_envs,), self._fields)

    def _move_to_scratch_dir(self) -> None:
        """A run that goes on from a pickle should be as safe from a kill as the first was."""
        copy = self._open()
        try:
            with contextlib.ExitStack() as unless_loaded:
                own = unless_loaded.enter_context(ArrayBuffer(n_envs=self.n_envs, **self._options))
                own._store.load(Snapshot.from_memory(copy._store.save_to_memory()))
                unless_loaded.pop_all()
        except (RuntimeError, OSError) as error:
            self._must_move = False
            warn(
                f"The loaded buffer stays in a temporary directory, which a kill loses: {error} "
                "(Here, rbstorage.resume takes the place of load_replay_buffer, and options go in "
                "replay_buffer_kwargs.)"
            )
        else:
            self._array_buffer, self._must_move = own, False
            copy.close()

    def _read(self, field: Field, rows: np.ndarray) -> np.ndarray:
        """Rows that were never written are zero, as in SB3."""
        decoder = self._array_buffer is not None and decoder_of(self._store.schema, field.key)
        if not decoder or not decoder.columns:
            return np.zeros((len(rows), *field.shape), CARRIERS[field.dtype])
        (values,) = self._store.read(rows, decoder, threads=torch.get_num_threads())
        if self.optimize_memory_usage and field.key == _OBSERVATIONS and self._store.length:
            # There, SB3 keeps the newest step's next observation in the place of the coming step.
            is_coming = rows // self.n_envs == self.pos
            if is_coming.any():
                newest = self._rows_before(rows[is_coming])
                values[is_coming] = self._read(self._fields[_NEXT_OBSERVATIONS], newest)
        return values

    def _read_sampled(self, field: Field, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """SB3 asks for one key after another, with the same indices. One read gets them all."""
        sample, shape = _SAMPLE, (self.buffer_size, self.n_envs)
        has_whole_rows = self._samples_whole_rows and not self.optimize_memory_usage
        if has_whole_rows and sample.buffer is self and steps.ndim == envs.ndim == 1:
            indices = (steps.tobytes(), envs.tobytes(), steps.dtype, envs.dtype)
            if not sample.indices:
                store = self._store
                decoder, rows = decoder_of(store.schema), flat_rows([steps, envs], shape)
                arrays = store.read(rows, decoder, threads=torch.get_num_threads())
                keys = (column.field.key for column in decoder.columns)
                sample.indices, sample.unread = indices, dict(zip(keys, arrays, strict=True))
            if sample.indices == indices and field.key in sample.unread:
                return sample.unread.pop(field.key)
        rows = flat_rows([steps, envs], shape)
        return self._read(field, rows.reshape(-1)).reshape(rows.shape + field.shape)

    def _rows_before(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.n_envs) % (self.buffer_size * self.n_envs)

    def _write(self, field: Field, rows: np.ndarray, values: np.ndarray) -> None:
        # This comes first, since it shows only for the newest step.
        if self.optimize_memory_usage and field.key == _OBSERVATIONS:
            self._patch({_NEXT_OBSERVATIONS: values}, self._rows_before(rows))
        self._patch({field.key: values}, rows)

    def _patch(self, leaves: dict[Key, Any], rows: np.ndarray) -> None:
        """Arrays that were never assigned to are made now too, and are zero."""
        store, fields = self._store, self._fields
        missing = (each for key, each in fields.items() if key not in store.schema.by_key)
        leaves = {each.key: np.zeros((), CARRIERS[each.dtype]) for each in missing} | leaves
        _SAMPLE.unread = {}  # What a sample has read ahead may be out of date after this.
        lead, step_shape = rows.shape, (self.n_envs,)
        store.write(
            write_of(store.schema, leaves, rows, lead, step_shape, is_patch=True, declared=fields)
        )

    def sample(self, batch_size: int, env: Any = None) -> Any:
        try:
            _SAMPLE.buffer = self
            return super().sample(batch_size, env)  # type: ignore[misc]
        finally:
            vars(_SAMPLE).clear()

    def to_torch(self, array: np.ndarray, copy: bool = True) -> torch.Tensor:
        """The arrays of a sample are new, so they need no second copy."""
        return super().to_torch(array, copy and _SAMPLE.buffer is not self)  # type: ignore[misc]

    def reset(self) -> None:
        if self._array_buffer is not None:
            self._store.empty()

    def load(self, source: Any, truncate_last_traj: bool = True) -> None:
        """Replace the rows with those of another buffer, which may be of SB3's own class.

        Args:
            source: the buffer, or the file that `save_replay_buffer` wrote. That is a pickle, so
                load only one that you trust.
            truncate_last_traj: for HER, as in `load_replay_buffer`.

        Raises:
            ValueError: if it has other spaces or another `n_envs`, or more rows than fit.
            StorageFullError: if its rows fit neither on the disk nor in the RAM fallback.
        """
        if not hasattr(source, "observations"):
            source = load_from_pkl(paths.expanded(source) if paths.as_text(source) else source)
        rows = BufferRows(source, self)
        if rows.length:
            self._after_loading(source, self._store.load_dense(rows), truncate_last_traj)
        else:
            self.reset()

    def _after_loading(self, source: Any, moved_from: np.ndarray | None, truncates: bool) -> None:
        """`moved_from` has the row of `source` that each row is, unless they are the same."""

    def save(self, path: paths.StrPath) -> None:
        """As `rbstorage.save`."""
        self._open().save(path)

    def resume(
        self, checkpoint: paths.StrPath | None = None, *, truncate: bool | None = None
    ) -> int:
        """As `rbstorage.resume`. An episode that was cut off ends as it would at a time limit."""
        if self.size():  # type: ignore[attr-defined]
            raise RuntimeError(
                "The buffer has rows already. Call rbstorage.resume before learn, and in place of "
                "load_replay_buffer."
            )
        rows = self._open()
        SB3Restart(self, rows, truncate).run(checkpoint)
        return len(rows)

    def stats(self) -> Stats:
        """Count the rows, bytes and files, as `SafeMemmapStorage.stats` does."""
        return self._open().stats()

    def __repr__(self) -> str:
        rows = "no rows yet" if self._array_buffer is None else repr(self._array_buffer)
        return f"{type(self).__name__}({rows})"

    def sync(self) -> None:
        """Make all that is written so far survive a power cut."""
        if self._array_buffer is not None:
            self._array_buffer.sync()

    def close(self) -> None:
        """Sync the files and close them. That also happens when the program ends."""
        if self._array_buffer is not None:
            self._array_buffer.close()

    def __getstate__(self) -> dict[str, Any]:
        """Plain values stand for the fields, so that a pickle does not name their class."""
        return vars(self) | {
            "_fields": list(map(astuple, self._fields.values())),
            "_arrays_in_use": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fields={each[0]: Field(*each) for each in state["_fields"]})
        self._arrays_in_use = WeakValueDictionary()
        has_own_store = self._array_buffer is not None and self._store.options.scratch_dir is None
        self._must_move = has_own_store and self._options["scratch_dir"] is not None


class ReplayBuffer(StoredBuffer, buffers.ReplayBuffer):
    """SB3's `ReplayBuffer`, which here stores each frame once and never dies of a full disk.

    Args:
        buffer_size, observation_space, action_space, device, n_envs: as in SB3, whose algorithms
            pass them.
        optimize_memory_usage, handle_timeout_termination: as in SB3.
        **options: those of `ArrayBuffer`, such as `scratch_dir`, from `replay_buffer_kwargs`.

    Examples:
        >>> from stable_baselines3 import DQN
        >>> import rbstorage.sb3
        >>> model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=rbstorage.sb3.ReplayBuffer)
        >>> model.learn(20).replay_buffer.size()
        20
    """


class DictReplayBuffer(StoredBuffer, buffers.DictReplayBuffer):
    """SB3's `DictReplayBuffer`. It takes the same options as our `ReplayBuffer`."""


class NStepReplayBuffer(buffers.NStepReplayBuffer, ReplayBuffer):
    """SB3's `NStepReplayBuffer`. Give `n_steps` and `gamma` in `replay_buffer_kwargs`."""

    _samples_whole_rows = False

    def _write(self, field: Field, rows: np.ndarray, values: np.ndarray) -> None:
        """SB3 changes the newest step's timeouts for the length of a sample.

        They stay out of the store: a full disk could refuse them, and a kill could leave them.
        """
        if _SAMPLE.timeouts is None:
            super()._write(field, rows, values)
        else:
            _SAMPLE.timeouts = values

    def _read(self, field: Field, rows: np.ndarray) -> np.ndarray:
        values = super()._read(field, rows)
        if field.key == _TIMEOUTS and _SAMPLE.timeouts is not None:
            steps, envs = np.divmod(rows, self.n_envs)
            is_newest = steps == (self.pos - 1) % self.buffer_size
            values[is_newest] = _SAMPLE.timeouts[envs[is_newest]]
        return values

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        try:
            _SAMPLE.timeouts = self.timeouts[self.pos - 1]
            return super()._get_samples(batch_inds, env)
        finally:
            _SAMPLE.timeouts = None
