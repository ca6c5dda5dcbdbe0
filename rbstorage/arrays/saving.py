"""Saving an `ArrayBuffer`, and resuming it. Beside its rows, it has only a random generator.

The checkpoint is laid out as that of a torchrl buffer, so the same commands read both.
"""

import json
from pathlib import Path

import numpy as np

from rbstorage.boundaries import mark_cuts
from rbstorage.checkpoints import (
    CHECKPOINT_ENTRIES,
    ROWS_DIR,
    Restart,
    SavedRows,
    check_target,
    note_checkpoint,
)
from rbstorage.errors import CorruptStoreError, SchemaError, fault_of, warn
from rbstorage.format.manifest import Manifest
from rbstorage.format.paths import BUFFER_METADATA
from rbstorage.format.schema import CARRIERS, JSON, show_key
from rbstorage.snapshot import (
    Contents,
    Snapshot,
    Survivors,
    check_buffer_files,
    contents_of,
    manifest_in,
    record_buffer_files,
)
from rbstorage.store import SaveRequest, Store
from rbstorage.system import atomic_dir, paths
from rbstorage.system.directory import Directory

# Room for the generator's state and the checksums.
_OTHER_BYTES = 2**14
_GENERATOR = "numpy_generator"


def save(store: Store, generator: np.random.Generator, path: paths.StrPath) -> None:
    final = paths.resolved(paths.expanded(path))
    check_target(final, [store])
    with atomic_dir.replacing(final, CHECKPOINT_ENTRIES) as staging:
        paths.make_directories(staging / ROWS_DIR)
        store.save(staging / ROWS_DIR, SaveRequest(final / ROWS_DIR, _OTHER_BYTES))
        text = json.dumps({_GENERATOR: generator.bit_generator.state})
        Directory(staging).create(BUFFER_METADATA, [(0, [text.encode()])])
        record_buffer_files(staging)
    note_checkpoint(store, final / ROWS_DIR)


class ArrayRestart(Restart):
    def __init__(
        self,
        store: Store,
        generator: np.random.Generator,
        n_envs: int | None,
        truncate: bool | None,
    ) -> None:
        super().__init__(store, truncate)
        self._generator, self._n_envs = generator, n_envs

    def _survivors(self, **options: bool) -> Survivors | None:
        """The store would speak of `ndim`, which this buffer's users do not know."""
        if (manifest := manifest_in(Directory(self._store.root))) is not None:
            self._check_envs(manifest, str(self._store.root))
        return super()._survivors(**options)

    def _check_envs(self, manifest: Manifest, place: str) -> None:
        n_envs = manifest.width if len(manifest.shape) > 1 else None
        if manifest.columns and n_envs != self._n_envs:
            raise ValueError(
                f"{place} holds steps of n_envs={n_envs}, but this buffer has "
                f"n_envs={self._n_envs}. Nothing was changed. Use the same number."
            )

    def _check_rows(self, snapshot: Snapshot) -> None:
        manifest, place = snapshot.manifest, snapshot.source.label("")
        self._check_envs(manifest, place)
        for field in (column.field for column in manifest.columns):
            if not field.key or field.dtype == JSON or CARRIERS[field.dtype].name != field.dtype:
                raise SchemaError(
                    f"{place} has {show_key(field.key)} of {field.dtype}, but this buffer holds "
                    "only dicts of numpy's numbers. Nothing was changed. Read it with "
                    "rbstorage.open."
                )

    def _saved_rows(self, checkpoint: Path) -> SavedRows:
        if (contents := contents_of(checkpoint)) is Contents.STOCK_BUFFER:
            raise ValueError(contents.describe(checkpoint))
        return SavedRows(checkpoint)

    def _load(self, checkpoint: Path) -> None:
        store, state = self._store, _generator_state(checkpoint)
        self._check_rows(snapshot := Snapshot.open(checkpoint / ROWS_DIR))

        def load() -> None:
            store.load(snapshot)
            self._mark_cuts()

        Store.all_or_none([store], load)
        store.track_checkpoint(checkpoint / ROWS_DIR)
        self._set_generator(state)

    def _go_on_with(self, found: Survivors, saved: SavedRows | None) -> bool:
        try:
            state = _generator_state(saved.path) if saved else None
        except CorruptStoreError as error:
            warn(f"The random generator starts afresh: {fault_of(error)}")
            state = None
        self._store.take_up(found, None)
        self._mark_cuts()
        self._set_generator(state)
        return state is not None

    def _set_generator(self, state: dict | None) -> None:
        if state is not None:
            self._generator.bit_generator.state = state

    def _mark_cuts(self) -> None:
        if self._store.length:
            mark_cuts(self._store, (), self._truncate)


def _generator_state(checkpoint: Path) -> dict | None:
    """None for a checkpoint that torchrl or `rbstorage convert` wrote."""
    check_buffer_files(checkpoint)
    try:
        return json.loads(paths.read_text(checkpoint / BUFFER_METADATA)).get(_GENERATOR)
    except (FileNotFoundError, ValueError):
        raise CorruptStoreError(f"{checkpoint / BUFFER_METADATA} is missing or damaged.") from None
