"""The front of a live store: every operation that the layers above can ask for."""

import contextlib
import multiprocessing.context
import multiprocessing.reduction
import multiprocessing.util
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rbstorage.errors import CorruptStoreError
from rbstorage.format import files, owners
from rbstorage.format.manifest import CHECKSUMS, Column
from rbstorage.format.paths import PRIVATE_DIR
from rbstorage.format.placement import DISK
from rbstorage.format.schema import show_keys
from rbstorage.options import Options
from rbstorage.pool import EncodedRows, NoRoom, Pool, RowDecoder, Tiers, removed_error
from rbstorage.snapshot import Snapshot, Stats, Survivors, stats_of
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import Control, SharedFiles
from rbstorage.store.lifecycle.close import Closer
from rbstorage.store.lifecycle.load import DenseRows, Loader
from rbstorage.store.lifecycle.resume import Resumer
from rbstorage.store.lifecycle.save import Saver, SaveRequest
from rbstorage.store.lifecycle.sync import Syncer
from rbstorage.store.lock import StoreLock, closed_error, nested_call_error
from rbstorage.store.readers import Readers
from rbstorage.store.recovery import Recovery
from rbstorage.store.replacement import Replacement, keep_if_done
from rbstorage.store.rows.journal import Journal
from rbstorage.store.rows.schema import Origin, RowCopy, Rows, Schema, View, flat_rows
from rbstorage.store.rows.table import Table
from rbstorage.store.scratch.directory import ScratchDirectory
from rbstorage.store.scratch.location import Location, Run
from rbstorage.store.write import Write
from rbstorage.store.writer import Writer
from rbstorage.system import process
from rbstorage.system.held_directory import DirectoryLostError
from rbstorage.system.io import OpenFile
from rbstorage.threads import Periodic

T = TypeVar("T")

# Below zero, multiprocessing runs a finalizer at exit only after it has ended the workers.
_AFTER_WORKERS = -10
_IN_THIS_PROCESS: "weakref.WeakValueDictionary[str, Store]" = weakref.WeakValueDictionary()


class Store:
    """One process's handle on a store. Its methods take the lock; its properties do not."""

    def __init__(
        self, options: Options, control: Control, location: Location, *, is_new: bool
    ) -> None:
        self.options, self.root = options, location.directory.path
        self._control = control
        self._maker_id = process.current_id() if is_new else None
        self._last_stats: Stats | None = None
        # For each child that is being started, our descriptors, and its handle on them.
        self._packed: dict[Any, tuple[OpenFile, Any]] = {}

        header, fds, directory = control.header, control.files, location.directory
        limits = replace(options.limits, runs=location.run.on_machine)
        self._table_part = header.table
        self._readers = Readers(fds.digests)
        catalog = Catalog(header, fds.control, directory, options)
        tiers = Tiers(directory, fds.arena, catalog, self._readers.wait)
        scratch = ScratchDirectory(header, location, catalog, options)
        budget = Budget(header, catalog, directory, limits)
        pool = Pool(catalog, budget, tiers, control.header_for_kernel, fds.digests, options.codec)
        journal = Journal(header.journal, fds.journal, directory, catalog, budget)
        table = Table(header, fds.hidden_rows, catalog, journal, budget, pool)
        space = SpaceManager(header, catalog, budget, pool, table, options)
        replacement = Replacement(
            header.replacement, fds.previous_manifest, scratch, catalog, table, pool, space
        )
        recovery = Recovery(scratch, catalog, table, space, tiers, replacement)
        lock = StoreLock(
            header.lock,
            control,
            self._readers,
            recovery.recover,
            scratch.join,
            table.refresh,
            scratch.guard,
        )
        writer = Writer(lock, scratch, catalog, table, journal, pool, space, replacement, options)

        self._lock, self._scratch, self._catalog = lock, scratch, catalog
        self._table, self._pool, self._space, self._writer = table, pool, space, writer
        self._syncer = Syncer(lock, directory, catalog, table, space.barriers, options)
        self._replacement, self._recovery = replacement, recovery
        self._saver = Saver(catalog, table, pool, space, lock, options)
        self._loader = Loader(scratch, catalog, table, pool, space, writer, replacement, options)
        self._resumer = Resumer(scratch, catalog, table, pool, space, lock.mark_closed, options)
        self._closer = Closer(scratch, catalog, table, pool, space)
        self._background: list[Periodic] = []
        if is_new:
            table.set_position(last_step=-1, rows_written=0)
            self._start_background(location)
        _IN_THIS_PROCESS[location.run.name] = self

    def _start_background(self, location: Location) -> None:
        """Two threads, because a slow sync must not hold the heartbeat up."""
        if self.options.is_temporary:
            return
        beat = location.send_heartbeat
        self._background.append(Periodic("rbstorage-heartbeat", owners.HEARTBEAT_SECONDS, beat))
        if seconds := self.options.sync_every:
            sync = self._syncer.sync_in_background
            self._background.append(Periodic("rbstorage-sync", seconds, sync))

    @classmethod
    def create(cls, options: Options) -> "Store":
        """A store with no rows. An earlier run's files stay as they are until the first write."""
        location = Location.open(options)
        return cls(options, Control(), location, is_new=True)

    def close_with(self, owner: object) -> None:
        """In the process that made the store, close it once `owner` is collected, or at exit."""
        if self.is_maker:
            multiprocessing.util.Finalize(owner, self.close, exitpriority=_AFTER_WORKERS)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only for a child that is being started, which inherits the descriptors."""
        multiprocessing.context.assert_spawning(self)
        if self.is_closed:
            raise closed_error()
        child, location = multiprocessing.context.get_spawning_popen(), self._scratch.location
        # A child that has a pid has started, and has its own copy.
        self._packed = {c: each for c, each in self._packed.items() if not getattr(c, "pid", None)}
        if child not in self._packed:
            packed = process.pack_descriptors([*location.descriptors, *self._control.files])
            self._packed[child] = packed, multiprocessing.reduction.DupFd(packed.fd)
        return _attach, (self.options, self.root, location.run, self._packed[child][1])

    @property
    def is_maker(self) -> bool:
        """Whether this process made the store, and so is the one that closes it."""
        return self._maker_id == process.current_id()

    @property
    def is_closed(self) -> bool:
        return self._lock.is_closed

    @property
    def has_files(self) -> bool:
        """Whether the directory has been taken, by a first write, a load or a resume."""
        return self._scratch.is_claimed

    @property
    def has_schema(self) -> bool:
        return self._table.tally.columns > 0

    def has_schema_between_changes(self) -> bool:
        return not self.is_closed and self._lock.hold(lambda: self.has_schema)

    @property
    def length(self) -> int:
        """The written rows, counting those of a time step that is only partly written."""
        return self._table.tally.length

    @property
    def last_step(self) -> int:
        """The time step that was written last, or -1."""
        return self._table.tally.last_step

    @property
    def rows_written(self) -> int:
        """The rows ever written, including those that were overwritten."""
        return self._table.tally.rows_written

    @property
    def revision(self) -> int:
        """The count of changes by which torchrl's samplers tell that their caches are stale."""
        return self._table.revision

    @property
    def schema(self) -> Schema:
        """A new object whenever a key is added or the rows are replaced."""
        table = self._table
        schema = table.schema
        # Without the lock it may be changing. Its epoch tells, since that is raised first.
        if schema.epoch == self._table_part.epoch and len(schema.columns) == table.tally.columns:
            return schema
        return self._lock.hold(lambda: table.schema)

    # Whether this thread is inside one of the store's calls, as a signal handler may be.
    is_in_call = property(operator.attrgetter("_lock.is_in_call"))

    def _begin_outer_call(self) -> None:
        """For what is never part of a sequence of calls, and so never borrows the lock."""
        if self.is_in_call:
            raise nested_call_error()
        self._begin_call()

    def _begin_call(self) -> None:
        if self._lock.is_in_call:
            if not self._lock.is_held_by_this_thread:
                raise nested_call_error()
        elif self._syncer.failure is not None:
            self._syncer.raise_failure()

    def exclusively(self, action: Callable[[], T]) -> T:
        """Run `action`, which may call the store, with every other thread and process kept out."""
        self._begin_call()
        return self._lock.hold(lambda: self._lock.lend(action))

    def is_inside(self, path: Path) -> bool:
        """Whether the store's files now lie under `path`, which has no symbolic links."""
        return self._scratch.directory.is_inside(path, PRIVATE_DIR)

    def write(self, write: Write, origin: Origin | None = None) -> None:
        """Write all of the rows or none. `origin` is that of the view that is written through."""
        self._begin_call()
        try:
            self._lock.hold(self._writer.write, write, origin, catch_up=False)
        except DirectoryLostError:
            raise removed_error(str(self.root)) from None

    def append(self, write: Write) -> None:
        """As `write`, for a front end that has no cursor of its own.

        The rows of `write` count from the time step after the last, and are changed to their places
        in the ring. If it raises once they have landed, as on Ctrl-C, they are taken back.
        """
        self._begin_call()
        write.moves_cursor = write.is_undoable = True
        try:
            self._lock.hold(self._writer.append, write)
        except BaseException as error:
            self.undo(write)
            if isinstance(error, DirectoryLostError):
                raise removed_error(str(self.root)) from None
            raise
        if write.has_replaced_store:
            self.remove_earlier_store()

    def undo(self, write: Write) -> bool:
        """Take back a write that was `is_undoable`. False if the store has changed since."""

        def locked() -> None:
            self._writer.undo(write)
            self._recovery.recover()

        if write.receipts:
            with contextlib.suppress(OSError, RuntimeError, NoRoom):
                self._lock.change(locked)
        return not write.receipts

    def remove_earlier_store(self) -> None:
        """After a write that `has_replaced_store`, once it will not be undone."""
        self._lock.hold(self._replacement.remove_previous)

    def raise_background_failure(self) -> None:
        self._syncer.raise_failure()

    def take(self, coordinates: Sequence[np.ndarray], threads: int = 1) -> Rows:
        """Copies of the written rows at integer `coordinates` along the ring's first axes."""

        self._begin_call()
        schema, shape = self._table.schema, (0,)

        def locked() -> Callable[[], list[np.ndarray]]:
            nonlocal schema, shape
            table, rows = self._table, coordinates[0]
            schema, length = table.schema, table.tally.length
            if len(schema.shape) > 1:
                rows = flat_rows(coordinates, (length // schema.width, *schema.shape[1:]))
            shape, decoder = rows.shape, schema.decoder
            decoder.check_memory(rows.size)
            stored = table.take(rows, decoder.columns, length)
            return decoder.prepare(stored, self._pool.reader, threads)

        arrays = self._readers.read(self._lock.hold, locked)
        return Rows(schema, shape, arrays)

    def read(
        self,
        rows: np.ndarray,
        columns: Sequence[Column] | RowDecoder,
        origin: Origin | None = None,
        growth: float = 1,
        threads: int = 1,
    ) -> list[np.ndarray]:
        """Copies of some columns at flat row numbers, which the caller has checked.

        A caller that reads the same columns often keeps their `RowDecoder`, and gives that. Raises
        MemoryError unless there is memory for `growth` times the result.
        """
        self._begin_call()
        decoder = columns if isinstance(columns, RowDecoder) else RowDecoder(columns)
        decoder.check_memory(len(rows), growth)

        def locked() -> Callable[[], list[np.ndarray]]:
            self._table.check_origin(origin)
            stored = self._table.take(rows, decoder.columns)
            return decoder.prepare(stored, self._pool.reader, threads)

        return self._readers.read(self._lock.hold, locked)

    def view(self) -> View:
        self._begin_call()
        return self._lock.hold(self._table.view)

    def borrow(self, column: Column, rows: slice, origin: Origin) -> tuple[np.ndarray, int] | None:
        """An ordinary key's own memory, only to be read, and the count of commits so far.

        What is read from it is right only if `view` still gives that count afterwards. A column in
        RAM is not lent, since its memory may be given back meanwhile.
        """

        def locked() -> tuple[np.ndarray, int] | None:
            table = self._table
            table.check_origin(origin)
            if table.schema.columns[column.number].in_ram:
                return None
            return table.arrays[column.number], table.tally.commits

        self._begin_call()
        return self._lock.hold(locked)

    def copy_rows(self, rows: np.ndarray, column: Column, origin: Origin) -> RowCopy | None:
        """A copy of some rows' frames that decodes none. None for any other key."""
        if column.layout is None:
            return None

        def locked() -> EncodedRows:
            self._table.check_origin(origin)
            (ids,), manifest = self._table.take(rows, [column]), self._catalog.manifest
            # As with a checkpoint's links, the files are then never emptied under the copy.
            self._catalog.expect_links(record.serial for record in manifest.shards)
            shards = tuple(map(self._catalog.as_sealed, manifest.shards))
            return EncodedRows.of(column, ids, replace(manifest, shards=shards), self._pool.reader)

        self._begin_call()
        return self._lock.hold(locked)

    def records(self) -> np.ndarray:
        """A copy of each written row's write number and checksum."""

        def locked() -> np.ndarray:
            table = self._table
            if not table.tally.columns:
                return np.zeros((0, 2), np.uint64)
            return table.arrays[CHECKSUMS][
                : self._catalog.manifest.in_whole_steps(self.length)
            ].copy()

        return self._lock.hold(locked)

    def patch_durably(self, rows: np.ndarray, values: Mapping[Column, np.ndarray]) -> None:
        """Change dense keys of written rows. Unlike a write, it never puts a synced row at risk."""

        def locked() -> None:
            try:
                self._table.replace_durably(rows, {c.number: each for c, each in values.items()})
            except NoRoom as shortage:
                keys = show_keys(column.field.key for column in values)
                raise self._space.full_error({DISK: shortage}, keys) from None

        if len(rows):
            self._lock.change(locked)

    def sync(self) -> None:
        """Make the rows that are written so far survive a power cut."""
        self._begin_outer_call()
        if self._lock.hold(lambda: self.has_files) and not self.options.is_temporary:
            self._syncer.sync()

    def set_length(self, length: int, *, trust: bool = False) -> None:
        """Show or hide rows. Unless told to `trust`, it stops at the first one never written."""

        def locked() -> None:
            try:
                self._table.set_length(length, trust=trust)
            except NoRoom as shortage:
                raise self._space.full_error({DISK: shortage}, "row checksums") from None

        self._lock.change(locked)

    def expect_ranking_writer(self) -> None:
        """This process's writer keeps the best rows, which will not be neighbours in time."""
        self._space.outlook.has_ranking_writer = True

    def share_machine(self, runs: int, runs_on_disk: int) -> None:
        """In this process, take only a share of the memory and of the disk."""
        self._lock.hold(lambda: self._space.budget.share(runs, runs_on_disk))

    def set_last_step(self, step: int) -> None:
        self._lock.hold(lambda: self._table.set_position(step, self.rows_written))

    def set_revision(self, revision: int) -> None:
        self._lock.hold(lambda: self._table.set_revision(revision))

    def bump_revision(self) -> None:
        self._lock.hold(lambda: self._table.set_revision(self.revision + 1))

    def empty(self) -> None:
        """Drop the rows and their frames, and keep the schema."""
        self._lock.change(self._writer.empty)

    def save(self, target: Path, request: SaveRequest) -> None:
        """Write a checkpoint into `target`, an empty directory."""
        self._begin_outer_call()
        self._lock.hold(lambda: self._saver.to_directory(target, request))

    def save_to_memory(self) -> dict[str, bytearray]:
        """The files of a checkpoint, by name."""
        self._begin_outer_call()
        return self._lock.hold(self._saver.to_memory)

    def track_checkpoint(self, path: Path) -> None:
        """Count the shards that the checkpoint at `path` shares with this store in `stats`."""
        self._saver.pinned.track(path)

    def warn_if_ring_cannot_turn(self, checkpoint: Path) -> None:
        """Warn if the shards that a new checkpoint keeps leave the ring too little disk."""
        with contextlib.suppress(OSError, CorruptStoreError):  # The save itself has succeeded.
            self._lock.hold(lambda: self._saver.warn_if_ring_cannot_turn(checkpoint))

    def load(self, checkpoint: Snapshot, *, keep_order: bool = False) -> np.ndarray | None:
        """Replace the rows with a checkpoint's.

        If the capacity differs, returns the saved row that each row now holds: oldest first, or
        with `keep_order` the same as before. If it is the same, rows keep their numbers: None.
        """
        return self._load(lambda: self._loader.load(checkpoint, keep_order))

    def load_dense(self, rows: DenseRows, *, keep_order: bool = False) -> np.ndarray | None:
        """As `load`, for rows that another storage saved as plain arrays."""
        return self._load(lambda: self._loader.load_dense(rows, keep_order))

    def load_no_rows(self) -> None:
        """As `load`, for a checkpoint that has the present keys and no rows."""
        self._load(self._loader.load_no_rows)

    def _load(self, fill: Callable[[], T]) -> T:
        if self._lock.is_held_by_this_thread:
            return self._lock.change(fill)
        return Store.all_or_none([self], lambda: self._lock.change(fill))

    @staticmethod
    def all_or_none(
        stores: Sequence["Store"], action: Callable[[], T], undo: Callable[[], None] = lambda: None
    ) -> T:
        """Run `action`, which loads `stores`, with all their locks held.

        If it raises, each gets its previous rows back, and `undo` is called for the caller's part.
        """

        def with_locks(left: Sequence[Store]) -> T:
            if not left:
                return keep_if_done([store._replacement for store in stores], action, undo)
            store = left[0]

            def locked() -> T:
                result = store._lock.lend(lambda: with_locks(left[1:]))
                store._replacement.end()
                return result

            store._begin_call()
            return store._lock.change(locked)

        return with_locks(stores)

    def find_survivors(self, *, salvage: bool = False) -> Survivors | None:
        """What can be kept of the store that an earlier run left, if any. It changes nothing."""
        return self._lock.change(lambda: self._resumer.find(salvage=salvage))

    def take_up(self, found: Survivors, place: Column | None) -> None:
        """Go on with what `find_survivors` found."""
        self._lock.change(lambda: self._resumer.take_up(found, place))

    def claim(self) -> None:
        """Take the directory, as a first write does."""
        self._lock.change(self._scratch.claim)

    def abandon(self) -> None:
        """Close the store, and leave its files for another to resume."""
        self._lock.mark_closed()
        self._lock.release(self._let_go)

    def set_origin(self, origin: str) -> None:
        """Mark a claimed store, and its later checkpoints, as related to others. See `History`."""
        if self._catalog.manifest.history.origin != origin:
            self._lock.change(lambda: self._catalog.set_history(origin=origin))

    def restarts(self) -> tuple[int, ...]:
        """As in `History`."""
        return self._lock.hold(lambda: self._catalog.manifest.history.restarts)

    def set_restarts(self, restarts: tuple[int, ...]) -> None:
        self._lock.change(lambda: self._catalog.set_history(restarts=restarts))

    @contextlib.contextmanager
    def replacing_earlier_store(self) -> Iterator[None]:
        """Act as if the storage had `existsok`."""
        self._scratch.may_replace = True
        try:
            yield
        finally:
            self._scratch.may_replace = False

    def let_others_in(self) -> None:
        """Unlock a directory that `find_survivors` has locked, unless it has been taken since."""
        if not self.is_closed and not self.has_files and self.options.scratch_dir is not None:
            self._lock.hold(self._scratch.location.release)

    def stats(self) -> Stats:
        if self.is_closed and self._last_stats is not None:
            return self._last_stats
        return self._lock.hold(self._measure)

    def _measure(self) -> Stats:
        measured = stats_of(
            self._catalog.manifest,
            self._catalog.state(),
            disk_bytes=files.occupied_bytes(self._scratch.directory) if self.has_files else 0,
            ram_bytes=self._pool.tiers.arena_bytes(),
            pinned_bytes=self._saver.pinned_bytes(),
        )
        return replace(measured, max_rows=measured.max_rows or self.options.max_size)

    def refuse_to_lose_rows(self) -> None:
        """Before `close`: raise StorageFullError if that would lose rows which are not saved."""
        is_kept = self.is_maker and not self.options.auto_cleanup and not self.is_closed
        is_saved = self._saver.saved_commits == self._table.tally.commits
        if is_kept and self.length and not is_saved and not self.is_in_call:
            with contextlib.suppress(RuntimeError):  # A store that was taken over still closes.
                self._lock.change(self._closer.refuse_to_lose_rows)

    def close(self, *, remove: bool = False) -> bool:
        """Returns whether files were removed. In a worker it only unmaps and closes its files."""
        if any(each.is_this_thread for each in self._background):
            # The garbage collector has interrupted that thread, perhaps in the midst of a sync.
            threading.Thread(target=self.close, kwargs={"remove": remove}, daemon=False).start()
            return False
        removed = self._lock.run_close(lambda: self._close(remove or self.options.auto_cleanup))
        self._syncer.raise_failure()
        return removed

    def _close(self, remove: bool) -> bool:
        if self.is_closed and self.is_maker and remove:
            return self._closer.remove_after_closing()
        removed = False
        try:
            if self.is_maker and not self.is_closed:
                removed = self._lock.hold(lambda: self._shut(remove), catch_up=False)
        finally:
            self._lock.release(self._let_go)
        return removed

    def _shut(self, remove: bool) -> bool:
        is_ours = True
        try:
            is_ours = not self._scratch.is_taken_over()
            if self.has_files and is_ours and not remove:
                self._lock.catch_up()
                self._lock.change_while_held(self._closer.finish)
            with contextlib.suppress(OSError):
                self._last_stats = self._measure()
        finally:
            self._lock.mark_closed()
            removed = self._closer.leave(remove, is_ours=is_ours)
        return removed

    def _let_go(self) -> None:
        location = self._scratch.location
        for each in self._background:
            each.stop()
        try:
            # Closing a file drops the locks by which other processes see this one's reads.
            if not self._readers.wait_before_closing():
                self._control.keep_open(self._control.files.digests)
        finally:
            self._table.unmap()
            self._pool.unmap()
            self._writer.free_memory()
            self._packed = {}
            if self.is_maker and location.directory.lock.is_open:
                location.release()
            location.directory.close()

    def _after_fork(self) -> None:
        self._background = []
        self._lock.reset_after_fork()
        self._readers.reset_after_fork()
        self._writer.reset_after_fork()
        if self._control.is_open:
            self._scratch.after_fork()
            self._table.unmap()
            self._pool.unmap()


def _attach(options: Options, root: Path, run: Run, handle: Any) -> Store:
    store = _IN_THIS_PROCESS.get(run.name)
    if store is None:
        fds = process.unpack_descriptors(handle, 2 + len(SharedFiles._fields))
        location = Location.inherit(root, fds[:2], run)
        store = Store(options, Control(SharedFiles(*fds[2:])), location, is_new=False)
    return store


def _after_fork() -> None:
    for store in list(_IN_THIS_PROCESS.values()):
        store._after_fork()


process.call_in_forked_children(_after_fork)
