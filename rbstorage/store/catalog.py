"""The current manifest, as every process sees it, and its copy on disk.

The run itself goes by the text in shared memory. A new text is written beside the current one, and
one increment of `generation` switches to it, so a kill leaves either the old manifest or the new.

The copy on disk is only for `resume` and the commands. It takes turns between two files, and the
state file, which is written last, names the one that holds and its digest. If it cannot be
written, the state file is removed: no copy is safer than one that is out of date.
"""

import contextlib
import uuid
from collections.abc import Iterable
from dataclasses import replace

from rbstorage.format.manifest import Manifest
from rbstorage.format.paths import MANIFEST_FILES, STATE_FILE
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.state import (
    MAGIC,
    STATE_BYTES,
    State,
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
from rbstorage.system.directory import Directory

_WITHDRAWN = -1


class Catalog:
    """Callers hold the lock."""

    def __init__(
        self, header: Header, control_fd: int, directory: Directory, options: Options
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
        return bool(self._own.persisted_generation == self._own.generation)

    def state(self) -> State:
        """A copy of what the state file says, or is about to."""
        own, version, in_doubt = self._own, self.manifest.version, self._journal.in_doubt
        return State(
            MAGIC, version, own.slot, own.digest, own.clean, in_doubt, self._tally, self._fills
        )

    def as_sealed(self, record: ShardRecord) -> ShardRecord:
        return as_sealed(record, self._fills)

    def fill(self, kind: int) -> tuple[int, int]:
        return unpack_fill(self._fills[kind])

    def set_fill(self, kind: int, planes: int, data_bytes: int) -> None:
        self._fills[kind] = pack_fill(planes, data_bytes)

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
        """The run does not depend on the copy, so a failure only withdraws it until next time."""
        try:
            if not self.is_persisted:
                self._write_manifest()
            self._directory.write(STATE_FILE, [(0, [self.state().packed()])])
            self._own.persisted_generation = self._own.generation
        except OSError:
            self.withdraw()

    def withdraw(self) -> None:
        self._own.persisted_generation = _WITHDRAWN
        with contextlib.suppress(OSError):
            self._directory.remove(STATE_FILE)

    def sync(self) -> None:
        if self.is_persisted:
            self._directory.sync(STATE_FILE)

    def mark_clean(self) -> None:
        """Record on disk that every file is synced, and will not change again."""
        self._own.clean = True
        self.persist()
        self.sync()

    def adopt_files(self, slot: int) -> None:
        """Go on from an earlier run's copy, whose manifest is in the file `slot`."""
        self._own.file_bytes[:] = [self._directory.size(name) or 0 for name in MANIFEST_FILES]
        self._own.slot = slot

    def _write_manifest(self) -> None:
        own, manifest = self._own, self.manifest
        slot, text = 1 - own.slot, dump_manifest(manifest)
        if own.persisted_generation <= 0:
            self._directory.reserve(STATE_FILE, STATE_BYTES)
        if own.file_bytes[slot] < max(len(text), LISTED_BYTES_PER_KIND * len(manifest.kinds)):
            size = manifest_file_bytes(manifest)
            self._directory.reserve(MANIFEST_FILES[slot], size)
            own.file_bytes[slot] = size
        self._directory.write(MANIFEST_FILES[slot], [(0, [text.ljust(own.file_bytes[slot])])])
        own.slot, own.digest = slot, manifest_digest(text)
