"""The current manifest, as every process sees it, and its copy on disk.

The run itself goes by the text in shared memory. A new text is written beside the current one, and
one increment of `generation` switches to it, so a kill leaves either the old manifest or the new.

The copy on disk is only for `resume` and the commands. It takes turns between two files, and the
state file, which is written last, names the one that holds and its digest.

A copy that could not be brought up to date still describes a whole store, as long as nothing that
it refers to changes. So whatever overwrites rows or removes files first calls `require_persisted`,
which tries again and otherwise raises. Only a full disk does not stop the run: then the state file
is emptied, because no copy is safer than a wrong one.

None of that is synced. For a power cut there is the schema file, which is replaced whenever more
than the shards change. It is synced after the columns that it lists, and before any is removed.
"""

import contextlib
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rbstorage.format.durability.sync_files import fingerprint_of, pack_schema, schema_of
from rbstorage.format.history import History
from rbstorage.format.manifest import Manifest
from rbstorage.format.paths import (
    DIGESTS_FILE,
    MANIFEST_FILES,
    NEW_SCHEMA_FILE,
    PRIVATE_DIR,
    SCHEMA_FILE,
    STATE_FILE,
)
from rbstorage.format.placement import arena_extents
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.state import (
    MAGIC,
    STATE_BYTES,
    State,
    Tally,
    as_sealed,
    manifest_digest,
    pack_fill,
)
from rbstorage.format.versions import dump_manifest, load_manifest
from rbstorage.options import Options
from rbstorage.space.footprint import LISTED_BYTES_PER_KIND, manifest_file_bytes
from rbstorage.store.control import HEADER_BYTES, Header
from rbstorage.system import io, process
from rbstorage.system.held_directory import DirectoryLostError, HeldDirectory


class Catalog:
    """Callers hold the lock."""

    def __init__(
        self, header: Header, control_fd: int, directory: HeldDirectory, options: Options
    ) -> None:
        self._own, self._fills = header.catalog, header.catalog.fills
        self._tally, self._journal = header.table.tally, header.journal
        self._fd, self._directory, self._options = control_fd, directory, options
        self._current, self._files_epoch = (0, self.blank()), 0
        # The kernel's descriptions of the store. They hold mappings and descriptors, so they are
        # dropped whenever the manifest changes, and before any of those files is closed.
        self.descriptions: dict[str, Any] = {}

    def blank(self) -> Manifest:
        """A manifest with no columns, and a new identity."""
        options = self._options
        role = "temporary" if options.is_temporary else "store"
        identity, history = uuid.uuid4().hex, History().continued()
        return Manifest(identity, options.backend, role, process.boot_id(), history=history)

    @property
    def manifest(self) -> Manifest:
        own = self._own
        if self._current[0] != own.generation:
            self.descriptions.clear()
            place = own.generation & 1
            text = io.read_at(self._fd, own.text_offsets[place], own.text_sizes[place])
            self._current = (own.generation, load_manifest(text))
        return self._current[1]

    @property
    def generation(self) -> int:
        """It changes with the manifest."""
        return int(self._own.generation)

    @property
    def files_epoch(self) -> int:
        return int(self._own.files_epoch)

    @property
    def is_persisted(self) -> bool:
        own = self._own
        return own.written_generation == own.generation and not own.is_behind

    def state(self, tally: Tally | None = None) -> State:
        """A copy of what the state file says, or is about to; or will say with `tally`."""
        own, version, in_doubt = self._own, self.manifest.version, self._journal.in_doubt
        return State(
            MAGIC,
            version,
            own.slot,
            own.digest,
            own.clean,
            in_doubt,
            0,
            tally or self._tally,
            self._fills,
        )

    def as_sealed(self, record: ShardRecord) -> ShardRecord:
        return as_sealed(record, self._fills)

    def set_fill(self, kind: int, planes: int, data_bytes: int) -> None:
        self._fills[kind] = pack_fill(planes, data_bytes)

    def set_fills(self, fills: Iterable[int]) -> None:
        self._own.fills[:] = list(fills)

    def set_leaving(self, serial: int) -> None:
        self._own.leaving = serial

    def was_linked(self, serial: int) -> bool:
        return bool(serial < self._own.linked_below)

    def expect_links(self, serials: Iterable[int]) -> None:
        """Call it before the files of these shards get, or may have got, a second name."""
        self._own.linked_below = max(self._own.linked_below, max(serials, default=0) + 1)

    @property
    def arena_floor(self) -> int:
        return int(self._own.arena_floor)

    def protect_arena(self) -> None:
        """Neither use nor free the part of the arena that is in use now, until `release_arena`."""
        ends = [stop for _, stop in arena_extents(self.manifest.placed)]
        self._own.arena_floor = max(ends, default=0)

    def release_arena(self) -> None:
        self._own.arena_floor = 0

    def publish_shards(self, shards: Iterable[ShardRecord]) -> None:
        shards = tuple(shards)
        next_serial = max([self.manifest.next_serial, *(record.serial + 1 for record in shards)])
        self._switch_to(replace(self.manifest, shards=shards, next_serial=next_serial))

    def publish(self, manifest: Manifest) -> None:
        own, fingerprint = self._own, self.manifest.fingerprint
        if not own.has_schema_file or schema_of(manifest) != schema_of(self.manifest):
            own.has_schema_file = False
            fingerprint = self._replace_schema_file(manifest)
        self._switch_to(replace(manifest, fingerprint=fingerprint))
        own.has_schema_file = bool(fingerprint)

    def set_history(self, **changes: Any) -> None:
        self.publish(replace(self.manifest, history=replace(self.manifest.history, **changes)))

    def mend_schema_file(self) -> None:
        """Write it, if the last attempt failed or was cut off."""
        if not self._own.has_schema_file:
            self.publish(self.manifest)

    def _replace_schema_file(self, manifest: Manifest) -> str:
        """Returns the new fingerprint; "" if it failed, and then no older schema is left."""
        directory, known = self._directory, self.manifest.all_columns
        new = [c.name for c in manifest.all_columns if c not in known and not c.in_ram]
        folders = {name.partition("/")[0] for name in new}
        syncs = not self._options.is_temporary
        try:
            directory.create(NEW_SCHEMA_FILE, [(0, [pack_schema(manifest)])])
            directory.sync_all([*new, *folders, "", NEW_SCHEMA_FILE] if syncs else ())
            directory.move(NEW_SCHEMA_FILE, SCHEMA_FILE)
            directory.sync_all([PRIVATE_DIR] if syncs else ())
            return fingerprint_of(directory)
        except OSError:
            for name in (SCHEMA_FILE, NEW_SCHEMA_FILE):
                with contextlib.suppress(OSError):
                    directory.remove(name)
            return ""

    def _switch_to(self, manifest: Manifest) -> None:
        own, text = self._own, dump_manifest(manifest)
        now, offset = own.generation & 1, HEADER_BYTES
        if own.generation and offset + len(text) > own.text_offsets[now]:
            offset = own.text_offsets[now] + own.text_sizes[now]
        io.write_at(self._fd, offset, [text])
        own.text_offsets[1 - now], own.text_sizes[1 - now] = offset, len(text)
        self.descriptions.clear()
        own.generation += 1
        self._current = (own.generation, manifest)
        self.persist()

    def persist(self) -> None:
        """Bring the copy on disk up to date, or leave it behind if that fails."""
        with contextlib.suppress(OSError):
            self._write_copy()

    def require_persisted(self) -> None:
        """Raise OSError unless the copy is up to date, or there is none that could mislead."""
        own = self._own
        try:
            # Opened now, so that the `persist` after a write cannot lack a descriptor.
            self._directory.kept_open(STATE_FILE)
            if not self.is_persisted:
                self._write_copy()
        except DirectoryLostError:
            pass
        except OSError as error:
            if not io.is_disk_full(error):
                raise
            if own.has_state:
                io.truncate(self._directory.kept_open(STATE_FILE), 0)
                own.has_state = False

    def sync(self) -> None:
        """Of the state and the manifest."""
        if self.is_persisted:
            for name in (MANIFEST_FILES[self._own.slot], STATE_FILE):
                io.sync(self._directory.kept_open(name))

    def is_state_foreign(self) -> bool:
        """Whether another run has written to the state file that we hold open."""
        if not self._own.has_state or not self.is_persisted:
            return False
        with contextlib.suppress(DirectoryLostError):
            return self._state_on_disk().manifest_digest != self._own.digest
        return False

    def _state_on_disk(self) -> State:
        packed = io.read_at(self._directory.kept_open(STATE_FILE), 0, STATE_BYTES)
        return State.from_buffer_copy(packed.ljust(STATE_BYTES, b"\0"))

    def mark_clean(self) -> None:
        """Record on disk that every file is synced, and will not change again."""
        self._own.clean = True
        self.persist()
        self.sync()
        if self.is_persisted:
            # From here on any damage is an error, and no reason to rebuild the store.
            for name in (SCHEMA_FILE, DIGESTS_FILE):
                with contextlib.suppress(OSError):
                    self._directory.remove(name)

    def adopt_files(self) -> None:
        """Go on from a copy on disk that another store wrote."""
        own = self._own
        own.file_bytes[:] = [self._directory.size(name) or 0 for name in MANIFEST_FILES]
        own.has_state = (self._directory.size(STATE_FILE) or 0) >= STATE_BYTES
        own.is_behind = True  # So the next copy first reads which manifest file the state names.

    def forget_files(self) -> None:
        """The files are about to be moved, so the next copy goes into new ones."""
        own = self._own
        own.files_epoch += 1
        own.file_bytes[:], own.written_generation = (0, 0), -1
        own.has_state = own.has_schema_file = False
        self.close_moved_files()

    def close_moved_files(self) -> None:
        """Before each use, in every process."""
        if self._files_epoch != self._own.files_epoch:
            self.descriptions.clear()
            self._directory.close_kept_files()
            self._files_epoch = self._own.files_epoch

    def _write_copy(self) -> None:
        if self._own.is_behind and self._own.has_state:
            # The last attempt may have been cut off between writing the state and noting that.
            self._own.named_slot = self._state_on_disk().manifest_slot & 1
        self._own.is_behind = True
        try:
            self._write_files()
        except OSError:
            self._write_files()  # A write that stopped half way has left a file that needs mending.
        self._own.is_behind = False

    def _write_files(self) -> None:
        own, state_fd = self._own, self._directory.kept_open(STATE_FILE)
        if own.written_generation != own.generation:
            self._write_manifest()
        if not own.has_state:
            io.reserve(state_fd, STATE_BYTES)
            own.has_state = True
        io.write_at(state_fd, 0, [self.state().packed()])
        own.named_slot = own.slot

    def _write_manifest(self) -> None:
        own, manifest = self._own, self.manifest
        slot, text = 1 - own.named_slot, dump_manifest(manifest)
        fd = self._directory.kept_open(MANIFEST_FILES[slot])
        if own.file_bytes[slot] < max(len(text), LISTED_BYTES_PER_KIND * len(manifest.kinds)):
            size = manifest_file_bytes(manifest)
            io.reserve(fd, size)
            own.file_bytes[slot] = size
        io.write_at(fd, 0, [text.ljust(own.file_bytes[slot])])
        own.slot, own.digest = slot, manifest_digest(text)
        own.written_generation = own.generation
