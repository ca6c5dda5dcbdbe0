"""What runs on a shard's node: an ordinary replay buffer, and the calls that the whole needs.

Ray runs one call at a time, and none before the constructor has returned. So a restarted actor has
its rows back before any writer reaches it. Every index here is the shard's own.
"""

import contextlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.data import TensorDictReplayBuffer

from rbstorage.adapter import SafeMemmapStorage, resume, save
from rbstorage.adapter.compat import sharding
from rbstorage.adapter.episodes import end_cut_episodes
from rbstorage.distributed import batches
from rbstorage.distributed.placement import Node, shard_path, shards_in
from rbstorage.distributed.write_log import WriteLog
from rbstorage.errors import StorageFullError, StorageWarning
from rbstorage.snapshot import Stats
from rbstorage.system import atomic_dir, disk, paths, process
from rbstorage.system.directory import Directory
from rbstorage.system.io import is_no_space

DIRECTORY, CHECKPOINT, NOWHERE = "directory", "checkpoint", "nowhere"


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


class Sharing(NamedTuple):
    """How many shards divide this one's RAM, and its disk."""

    on_node: int = 1
    on_disk: int = 1


class Restart(NamedTuple):
    """What an actor must know of the one that it replaces."""

    checkpoint: str | None
    has_resumed: bool
    has_moved: bool
    sharing: Sharing
    highest_priority: float | None


class Report(NamedTuple):
    rows: int
    # DIRECTORY, CHECKPOINT or NOWHERE.
    source: str
    warnings: list[str]
    # Equal for the shards that share a disk.
    volume: str


class ShardActor(TensorDictReplayBuffer):
    def __init__(self, config: Config, number: int, node: Node, restart: Restart | None) -> None:
        self._config, self._number, self._node = config, number, node
        self._source, self._warnings = NOWHERE, list[str]()
        path = shard_path(config.scratch_dir, number)
        storage = SafeMemmapStorage(config.shard_rows, scratch_dir=path, **config.storage_options)
        super().__init__(storage=storage, sampler=config.sampler, priority_key=config.priority_key)
        self._store = storage._store
        self._log = WriteLog(self._store.root, config.run)
        if restart is not None:
            self.divide(restart.sharing)
            self.raise_highest_priority(restart.highest_priority)
            with self._collecting_warnings():
                self._recover(restart)

    def __repr__(self) -> str:
        # Ray puts this before every line that the actor prints.
        return f"shard {getattr(self, '_number', '')}"

    def _recover(self, restart: Restart) -> None:
        checkpoint = self._saved_path(restart.checkpoint)
        if self._log.is_of_this_run:
            # Given a checkpoint's path, even of none, it starts empty where the rows are lost.
            self._resume(checkpoint or self._store.root.with_suffix(".unsaved"), truncate=False)
        elif checkpoint or restart.has_resumed:
            # Any store here is an earlier run's. After `resume`, it is a copy that was left behind.
            replacing = self._store.replacing_earlier_store()
            with replacing if restart.has_resumed else contextlib.nullcontext():
                if checkpoint:
                    self.loads(checkpoint)
                self._claim()
        # A writer goes on where it was, so only rows that were lost leave a gap.
        if len(self.storage) and (restart.has_moved or self._source == CHECKPOINT):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", StorageWarning)  # Rows may have no flags to set.
                end_cut_episodes(self, self._store, truncate=True)

    def _saved_path(self, checkpoint: str | None) -> Path | None:
        """None unless this node sees this shard's part of it."""
        path = None if checkpoint is None else shard_path(checkpoint, self._number)
        return path if path and paths.exists(atomic_dir.whereabouts(path)) else None

    def _resume(self, checkpoint: Path | None, truncate: bool | None) -> None:
        self._source = DIRECTORY
        # The driver says what happened, for all shards together.
        with contextlib.redirect_stderr(io.StringIO()):
            if not resume(self, checkpoint, truncate=truncate):
                self._source = NOWHERE
        self._claim()

    def loads(self, path: Any) -> None:
        super().loads(path)
        self._source = CHECKPOINT

    def _claim(self) -> None:
        self._store.claim()
        try:
            self._log.start(self._store.rows_written)
        except OSError as error:
            if not is_no_space(error):
                raise
            raise StorageFullError(
                f"{self._store.root} has no room for a single file. Make room, or use another "
                "scratch_dir."
            ) from None

    @contextlib.contextmanager
    def _collecting_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StorageWarning)
            yield
        self._warnings = [str(each.message) for each in caught if each.category is StorageWarning]

    @contextlib.contextmanager
    def _naming_the_node(self) -> Iterator[None]:
        try:
            yield
        except StorageFullError as error:
            shard = f"Shard {self._number} of {self._config.shard_count} on {self._node.name}"
            raise StorageFullError(f"{shard}: {error} These sizes are of one shard.") from None

    def report(self) -> Report:
        root = self._store.root
        volume = f"{process.boot_id()}:{Directory(root).device()}"
        is_shared = disk.file_system(root).network
        return Report(len(self), self._source, self._warnings, "network" if is_shared else volume)

    def node_id(self) -> str:
        return self._node.id

    def divide(self, sharing: Sharing) -> None:
        self._store.share_machine(sharing.on_node, sharing.on_disk)

    def write_once(self, token: bytes, method: str, packed: Any, options: dict[str, Any]) -> Any:
        """`method` is "add" or "extend". Returns its index, packed."""
        data = batches.unpack(packed)
        if (rows_before := self._log.rows_before(token)) is not None:
            return batches.pack(sharding.index_of_write(self, method, data, rows_before))
        with self._naming_the_node():
            if not self._log.is_started:
                self._claim()
            with self._log.recording(token, self._store.rows_written):
                return batches.pack(getattr(self, method)(data, **options))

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

    def save_to(self, checkpoint: str) -> None:
        with self._naming_the_node():
            save(self, shard_path(checkpoint, self._number))

    def shards_saved_in(self, checkpoint: str) -> list[int]:
        return shards_in(checkpoint)

    def resume_from(self, checkpoint: str | None, truncate: bool | None) -> Report:
        """Safe to repeat on an actor that has replaced the one which was first asked."""
        if self._source == NOWHERE:
            path = None if checkpoint is None else shard_path(checkpoint, self._number)
            with self._naming_the_node(), self._collecting_warnings():
                self._resume(path, truncate)
        return self.report()

    def storage_stats(self) -> Stats:
        return self._store.stats()

    def close_storage(self) -> list[str]:
        """Returns the warnings."""
        self._log.remove()
        with self._collecting_warnings():
            self.storage.close()
        return self._warnings
