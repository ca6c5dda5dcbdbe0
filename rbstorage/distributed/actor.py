"""What runs on a shard's node: an ordinary replay buffer, and the calls that the whole needs.

Ray runs one call at a time, and none before the constructor has returned. So a restarted actor has
its rows back before any writer reaches it. Every index here is the shard's own.
"""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import PrioritizedSampler

from rbstorage.adapter import SafeMemmapStorage
from rbstorage.adapter.compat import restore, sharding
from rbstorage.adapter.episodes import end_cut_episodes
from rbstorage.adapter.tree import to_tensor
from rbstorage.api import resume, save
from rbstorage.distributed import batches, placement
from rbstorage.distributed.placement import Node, SavedPart, checkpoints_in, saved_part, shard_path
from rbstorage.distributed.streams.log import WriteLog
from rbstorage.distributed.streams.seams import IncomingRows, SeamMarker
from rbstorage.distributed.streams.stream import Token
from rbstorage.errors import StorageFullError, StorageWarning, max_size_needed, warn
from rbstorage.format.history import History
from rbstorage.format.schema import Key
from rbstorage.snapshot import Stats
from rbstorage.system import atomic_dir, disk, process
from rbstorage.system.directory import Directory
from rbstorage.system.io import is_no_space

DIRECTORY, CHECKPOINT, NOWHERE = "directory", "checkpoint", "nowhere"
ORIGIN_PREFIX = "sharded-"


@dataclass(frozen=True)
class Config:
    """The same for every shard."""

    run: bytes
    shard_count: int
    shard_rows: int
    scratch_dir: str
    storage_options: dict[str, Any]
    sampler: Any
    priority_key: str

    @property
    def origin(self) -> str:
        """That of its stores' `History`, unless this run resumes an earlier one."""
        return ORIGIN_PREFIX + self.run.hex()


class Sharing(NamedTuple):
    """How many shards divide this one's RAM, and its disk."""

    on_node: int = 1
    on_disk: int = 1


class ActorRestart(NamedTuple):
    """What an actor must know of the one that it replaces."""

    origin: str
    checkpoint: SavedPart | None
    has_resumed: bool
    has_moved: bool
    sharing: Sharing
    highest_priority: float | None


class Report(NamedTuple):
    rows: int
    # DIRECTORY, CHECKPOINT or NOWHERE.
    source: str
    # All that this actor has had, each once.
    warnings: list[str]
    # Equal for the shards that share a disk.
    volume: str


class ShardActor(sharding.ActorBuffer):
    def __init__(
        self, config: Config, number: int, node: Node, restart: ActorRestart | None
    ) -> None:
        self._config, self._number, self._node = config, number, node
        self._origin = config.origin if restart is None else restart.origin
        self._source, self._warnings = NOWHERE, dict[str, None]()
        path = shard_path(config.scratch_dir, number)
        with self._collecting_warnings():
            options = config.storage_options
            storage = SafeMemmapStorage(config.shard_rows, scratch_dir=path, **options)
        super().__init__(storage=storage, sampler=config.sampler, priority_key=config.priority_key)
        self._store = storage._store
        self._log = WriteLog(self._store, config.run)
        self._seams = SeamMarker(self, self._store, config.shard_rows)
        if restart is not None:
            self.divide(restart.sharing)
            self.raise_highest_priority(restart.highest_priority)
            with self._collecting_warnings():
                self._recover(restart)

    def __bool__(self) -> bool:
        # Ray tests an actor whose constructor has raised. Its `len` would hide that error.
        return True

    def __repr__(self) -> str:
        # Ray puts this before every line that the actor prints.
        return f"shard {getattr(self, '_number', '')}"

    def _recover(self, restart: ActorRestart) -> None:
        """No episode is ended here. If rows are lost, the next write finds a seam."""
        checkpoint = self._saved_path(restart.checkpoint)
        if self._log.is_of_this_run:
            # Given any path, `resume` starts empty where the rows are lost, and does not raise.
            self._resume(checkpoint or self._store.root.with_suffix(".unsaved"), truncate=False)
        elif checkpoint or restart.has_resumed:
            # Any store here is an earlier run's. After `resume`, it is a copy that was left behind.
            replacing = self._store.replacing_earlier_store()
            with replacing if restart.has_resumed else contextlib.nullcontext():
                if checkpoint:
                    self.loads(checkpoint)
                self._claim()

    def _saved_path(self, part: SavedPart | None) -> Path | None:
        """None unless this node sees the part, as this run has saved it or resumed from it."""
        if part is None:
            return None
        path = shard_path(part.parent, self._number)
        if not os.path.exists(atomic_dir.whereabouts(path)):
            return None
        found = saved_part(part.parent, self._number)
        if found != part and not placement.is_saved_by(self._config.run, path):
            warn(f"Another run has saved the checkpoint in {path}, so it is not used.")
            return None
        return path

    def _resume(self, checkpoint: Path | None, truncate: bool | None) -> None:
        # The driver says what happened, for all shards together.
        with contextlib.redirect_stderr(io.StringIO()):
            rows = resume(self, checkpoint, truncate=truncate)
        if not rows:
            self._source = NOWHERE
        elif self._source == NOWHERE:  # So it has not loaded the rows.
            self._source = DIRECTORY
        self._claim()

    def dumps(self, path: Any) -> None:
        # The trainer may never hear of this save, so the checkpoint itself says whose it is.
        super().dumps(path)
        placement.mark_saved_by(self._config.run, path)

    def loads(self, path: Any) -> None:
        super().loads(path)
        if not restore.is_keeping_resumed_rows():
            self._source = CHECKPOINT

    def _claim(self) -> None:
        """From here on, the directory is this run's."""
        self._store.claim()
        self._store.set_origin(self._origin)
        if self._log.is_started:
            return
        try:
            self._log.start()
        except OSError as error:
            if not is_no_space(error):
                raise
            raise StorageFullError(
                f"{self._store.root} has no room for a single file. Make room, or use another "
                "scratch_dir."
            ) from None

    @contextlib.contextmanager
    def _collecting_warnings(self) -> Iterator[None]:
        """The trainer gives them. In a node's log nobody would see them."""
        show = warnings.showwarning

        def collect(message: Warning | str, category: type[Warning], *others: Any) -> None:
            if category is StorageWarning:
                self._warnings[str(message)] = None
            else:
                show(message, category, *others)

        with warnings.catch_warnings():
            warnings.simplefilter("always", StorageWarning)
            warnings.showwarning = collect  # type: ignore[assignment]
            yield

    @contextlib.contextmanager
    def _naming_the_node(self) -> Iterator[None]:
        try:
            yield
        except StorageFullError as error:
            shard = f"Shard {self._number} of {self._config.shard_count} on {self._node.name}"
            raise StorageFullError(f"{shard}: {error} These sizes are of one shard.") from None

    @contextlib.contextmanager
    def _naming_the_whole_size(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if (needed := max_size_needed(error)) is None:
                raise
            config = self._config
            raise ValueError(
                f"What shard {self._number} resumes from needs shards of {needed:,} rows, but this "
                f"buffer's have {config.shard_rows:,}. With shard_count={config.shard_count}, "
                f"resume with max_size={needed * config.shard_count:_}."
            ) from None

    def report(self) -> Report:
        root = self._store.root
        volume = f"{process.boot_id()}:{Directory(root).device()}"
        if disk.file_system(root).network:
            volume = "network"
        return Report(len(self), self._source, list(self._warnings), volume)

    def node_id(self) -> str:
        return self._node.id

    def divide(self, sharing: Sharing) -> None:
        self._store.share_machine(sharing.on_node, sharing.on_disk)

    def write_once(
        self, token: Token, method: str, packed: Any, options: dict[str, Any], gaps: Sequence[int]
    ) -> Any:
        """`method` is "add" or "extend", and `gaps` is as for `SeamMarker`. Returns the index."""
        data, ndim = batches.unpack(packed), self.storage.ndim
        needed = ndim - (method == "add")
        if not isinstance(data, TensorDictBase) or data.ndim < needed:
            raise ValueError(f"{method} takes a tensordict with {needed} or more batch dimensions.")
        if method == "add" and ndim > 1:  # torchrl's own `add` would raise, after the write.
            method, data = "extend", data.unsqueeze(ndim - 1)
        if (rows_before := self._log.rows_before(token)) is not None:
            return sharding.index_of_write(self, method, data, rows_before)
        priorities = data.get(self.priority_key, None)
        if priorities is not None and isinstance(self.sampler, PrioritizedSampler):
            sharding.check_priorities(priorities)
        rows = IncomingRows(data, ndim, is_one_step=method == "add")
        with self._naming_the_node(), self._collecting_warnings():
            if self.storage.existsok and not self._store.has_files:
                # Claiming removes an earlier run's rows, so first see that these can be stored.
                getattr(self, method)(data.copy(), **options)
                self.empty()
            if not self._log.is_started or not len(self):  # A failed first write resets the origin.
                self._claim()
            with (
                self._seams.marking(rows, token, gaps, self._log.latest) as has_own_ids,
                self._log.recording(token, rows.count, has_own_ids),
            ):
                return getattr(self, method)(data, **options)

    def latest_rows(self, keys: list[Key], count: int) -> tuple[int, Any]:
        """The shard's length, and the plain arrays of `keys` in its last `count` rows, packed."""
        store, count = self._store, min(count, len(self))
        if not count:
            return 0, batches.pack(TensorDict(batch_size=[0]))
        rows = np.arange(store.last_step + 1 - count, store.last_step + 1) % len(self)
        columns = [c for c in store.schema.columns if c.field.key in keys and c.kind is None]
        pairs = zip(columns, store.read(rows, columns), strict=True)
        values = {column.field.key: to_tensor(each, column.field.dtype) for column, each in pairs}
        return len(self), batches.pack(TensorDict(values, [count]))

    def offer(self, batch_size: int, highest_priority: float | None) -> sharding.Offer:
        self.raise_highest_priority(highest_priority)
        return sharding.offer_of(self, batch_size)

    def draw(self, count: int, unit_rows: int, seed: int, beta: float | None) -> tuple[Any, Any]:
        """`count` rows or slices, packed, and the priority that their weights are relative to."""
        # Only the samplers of this actor use these.
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        if beta is not None:
            self.sampler.beta = beta
        with sharding.slices_of(self.sampler, unit_rows):
            return batches.pack(self.sample(count * unit_rows)), sharding.lowest_priority(self)

    def set_priorities(self, packed: Any, from_sample: bool) -> float | None:
        """`packed` has "index" and the priority key. Returns the highest priority so far."""
        data = batches.unpack(packed)
        # After a restart there may be fewer rows than were sampled.
        steps = data["index"].reshape(len(data), -1, self.storage.ndim)[..., 0]
        data = data[(steps < self.storage.shape[0] if len(self) else steps < 0).all(-1)]
        if len(data) and from_sample:
            self.update_tensordict_priority(data)
        elif len(data):
            self.update_priority(data["index"].squeeze(-1), data[self.priority_key])
        return sharding.highest_priority(self.sampler)

    def raise_highest_priority(self, priority: float | None) -> None:
        sharding.raise_highest_priority(self.sampler, priority)

    def save_to(self, checkpoint: str) -> SavedPart:
        with self._naming_the_node(), self._collecting_warnings():
            save(self, shard_path(checkpoint, self._number))
        return saved_part(checkpoint, self._number)

    def checkpoints_in(self, checkpoint: str) -> dict[int, History]:
        return checkpoints_in(checkpoint)

    def resume_from(
        self, origin: str, checkpoint: str | None, is_stale: bool, truncate: bool | None
    ) -> tuple[Report, SavedPart | None]:
        """`is_stale` says that the directory is another run's, which the checkpoint replaces.

        It is safe to repeat: after an error, or on an actor that has replaced the one first asked.
        """
        self._origin = origin
        path = None if checkpoint is None else shard_path(checkpoint, self._number)
        with self._naming_the_node(), self._naming_the_whole_size(), self._collecting_warnings():
            if self._source == NOWHERE and is_stale:
                with self._store.replacing_earlier_store():
                    self.loads(path)
                end_cut_episodes(self, truncate)
            elif self._source == NOWHERE:
                self._resume(path, truncate)
            self._claim()
        if truncate is False:
            self._seams.let_next_write_go_on()
        return self.report(), None if checkpoint is None else saved_part(checkpoint, self._number)

    def storage_stats(self) -> Stats:
        return self._store.stats()

    def close_storage(self) -> list[str]:
        """Returns the warnings."""
        self._log.remove()
        with self._collecting_warnings():
            self.storage.close()
        return list(self._warnings)
