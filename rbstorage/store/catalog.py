"""The current manifest, as every process sees it, and its copy on disk.

The run itself goes by the text in shared memory. A new text is written beside the current one, and
one increment of `generation` switches to it, so a kill leaves either the old manifest or the new.

The copy on disk is only for `resume` and the commands. It takes turns between two files, and the
state file, which is written last, names the one that holds and its digest.

A copy that could not be brought up to date still describes a whole store, as long as nothing that
it refers to changes. So whatever overwrites rows or removes files first calls `require_persisted`,
which tries again and otherwise raises. Only a full disk does not stop the run: then the state file
is emptied, because no copy is safer than a wrong one.
"""

import contextlib
import uuid
from collections.abc import Iterable
from dataclasses import replace

from rbstorage.format.manifest import Manifest
from rbstorage.format.paths import MANIFEST_FILES, STATE_FILE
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
    unpack_fill,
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
        self._current = (0, self.blank())

    def blank(self) -> Manifest:
        """A manifest with no columns, and a new identity."""
        options = self._options
        role = "temporary" if options.scratch_dir is None and options.auto_cleanup else "store"
        return Manifest(uuid.uuid4().hex, options.backend, role, process.boot_id())

    @property
    def manifest(self) -> Manifest:
        own = self._own
        if self._current[0] != own.generation:
            place = own.generation & 1
            text = io.read_at(self._fd, own.text_offsets[place], own.text_sizes[place])
            self._current = (own.generation, load_manifest(text))
        return self._current[1]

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
            tally or self._tally,
            self._fills,
        )

    def as_sealed(self, record: ShardRecord) -> ShardRecord:
        return as_sealed(record, self._fills)

    def fill(self, kind: int) -> tuple[int, int]:
        return unpack_fill(self._fills[kind])

    def set_fill(self, kind: int, planes: int, data_bytes: int) -> None:
        self._fills[kind] = pack_fill(planes, data_bytes)

    @property
    def leaving(self) -> int:
        return int(self._own.leaving)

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

    def retire_arena(self) -> None:
        """Never again use the part of the arena that the present columns lie in."""
        ends = [stop for _, stop in arena_extents(self.manifest.columns)]
        self._own.arena_floor = max([self.arena_floor, *ends])

    def publish_shards(self, shards: Iterable[ShardRecord]) -> None:
        shards = tuple(shards)
        next_serial = max([self.manifest.next_serial, *(record.serial + 1 for record in shards)])
        self.publish(replace(self.manifest, shards=shards, next_serial=next_serial))

    def publish(self, manifest: Manifest) -> None:
        own, text = self._own, dump_manifest(manifest)
        now, offset = own.generation & 1, HEADER_BYTES
        if own.generation and offset + len(text) > own.text_offsets[now]:
            offset = own.text_offsets[now] + own.text_sizes[now]
        io.write_at(self._fd, offset, [text])
        own.text_offsets[1 - now], own.text_sizes[1 - now] = offset, len(text)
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
        if self.is_persisted:
            io.sync(self._directory.kept_open(STATE_FILE))

    def mark_clean(self) -> None:
        """Record on disk that every file is synced, and will not change again."""
        self._own.clean = True
        self.persist()
        self.sync()

    def adopt_files(self, slot: int) -> None:
        """Go on from an earlier run's copy, whose manifest is in the file `slot`."""
        own = self._own
        own.file_bytes[:] = [self._directory.size(name) or 0 for name in MANIFEST_FILES]
        own.slot = own.named_slot = slot
        own.has_state = True

    def _write_copy(self) -> None:
        if self._own.is_behind and self._own.has_state:
            # The last attempt may have been cut off between writing the state and noting that.
            on_disk = io.read_at(self._directory.kept_open(STATE_FILE), 0, STATE_BYTES)
            slot = State.from_buffer_copy(on_disk.ljust(STATE_BYTES, b"\0")).manifest_slot
            self._own.named_slot = slot & 1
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
