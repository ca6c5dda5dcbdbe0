"""What all the processes of one storage share: a few nameless files in RAM.

They do not depend on /dev/shm, outlive any one worker, and cannot leak. The first starts with the
*header*, which has one part for each owner. Any code in this package may read a part, but only
its owner changes it, and only under the store's lock. Everything starts as zero.

Taking and freeing the lock are system calls, which order memory on any processor. Without the lock,
code reads only single aligned words, such as the length. These may be out of date, but never torn,
and no row or plane is read on their word alone. So ARM's weaker order of memory needs nothing more.

The kernel's `commit` works for the owners: it adds to their counts, and counts down the credits and
deadlines that they leave there. kernel/native/header.h lists the fields that it uses.
"""

import ctypes
from ctypes import Structure, c_bool, c_double, c_int64, c_uint64
from typing import Any, NamedTuple

from rbstorage import kernel
from rbstorage.format.schema import MAX_COLUMNS
from rbstorage.format.state import Fills, Tally
from rbstorage.system import io, mmap
from rbstorage.units import round_up


class LockPart(Structure):
    """Owned by `StoreLock`."""

    _fields_ = (
        # A change is under way, or was cut off.
        ("dirty", c_bool),
        ("closed", c_bool),
    )


class DirectoryPart(Structure):
    """Owned by `ScratchDirectory`."""

    _fields_ = (
        ("claimed", c_bool),
        # The device and inode of the lock file in the directory that was claimed.
        ("lock_identity", c_uint64 * 2),
    )


class LeasePart(Structure):
    """Owned by `Lease`."""

    _fields_ = (
        # A digest of the name of the run that the lock file should name, and that file's size.
        ("holder", c_uint64),
        ("lock_bytes", c_int64),
        ("confirmed_at", c_double),
        ("is_taken_over", c_bool),
    )


class CatalogPart(Structure):
    """Owned by `Catalog`."""

    _fields_ = (
        # Manifests follow the header. The low bit of `generation` picks the place of the current.
        ("generation", c_int64),
        ("text_offsets", c_int64 * 2),
        ("text_sizes", c_int64 * 2),
        ("fills", Fills),
        # Shards with lower serials may be linked into a checkpoint.
        ("linked_below", c_int64),
        # The arena below this offset holds a store that has been set aside.
        ("arena_floor", c_int64),
        # Changes when the small files are moved away, so that no process goes on writing to them.
        ("files_epoch", c_int64),
        # The serial of the shard that compaction is taking out of the rows, or 0.
        ("leaving", c_int64),
        # The latest manifest on disk: its generation, which file has it, and its digest.
        ("written_generation", c_int64),
        ("slot", c_uint64),
        ("digest", c_uint64),
        # Whether there is a state file, which manifest file it names, and whether it is behind.
        ("has_state", c_bool),
        ("named_slot", c_uint64),
        ("is_behind", c_bool),
        ("file_bytes", c_int64 * 2),
        ("clean", c_bool),
        # Whether the schema file is that of the current manifest.
        ("has_schema_file", c_bool),
    )


class NoticesPart(Structure):
    """Which warnings have been given."""

    _fields_ = (("gap", c_bool), ("metadata", c_bool), ("missing", c_bool * MAX_COLUMNS))


class TablePart(Structure):
    """Owned by `Table`."""

    _fields_ = (
        ("tally", Tally),
        # Changes whenever mappings of columns may be out of date.
        ("epoch", c_int64),
        ("revision", c_int64),
        ("times_emptied", c_int64),
        ("notices", NoticesPart),
    )


class JournalPart(Structure):
    """Owned by `Journal`."""

    _fields_ = (
        # Where the record of the change under way is: nowhere (0), on disk or in RAM.
        ("place", c_int64),
        ("file_bytes", c_int64),
        ("in_doubt", c_bool),
        ("stays_in_doubt", c_bool),
    )


class ReplacementPart(Structure):
    """Owned by `Replacement`."""

    _fields_ = (
        # What kind of store is being replaced, or 0; and whether the new one is about to be kept.
        ("previous", c_int64),
        ("is_ending", c_bool),
        # Of this run's own store, for putting it back.
        ("manifest_bytes", c_int64),
        ("tally", Tally),
        ("fills", Fills),
    )


class BudgetPart(Structure):
    """Owned by `Budget`."""

    _fields_ = (
        # For each tier, the bytes that may be taken without a new probe, and until when.
        ("credits", c_int64 * 2),
        ("credits_expire", c_double),
    )


class ReservationPart(Structure):
    """Owned by `Reservation`."""

    _fields_ = (("planned_bytes", c_int64), ("file_bytes", c_int64))


class MaintenancePart(Structure):
    """Owned by `Maintenance`."""

    _fields_ = (
        # New planes go to RAM.
        ("spilled", c_bool),
        ("warned_of_spill", c_bool),
        ("may_have_garbage", c_bool),
        # Raw bytes stored since the last sweep, and the amount at which the next is due.
        ("grown_bytes", c_int64),
        ("sweep_after_bytes", c_int64),
        ("rows_until_due", c_int64),
        # The stored bytes of the planes that the last sweep found in use.
        ("live_bytes", c_int64),
        # Names the latest work on the round under way, or is 0 if there is no round.
        ("round_stamp", c_uint64),
        # The `grown_bytes` past which more work is due, and that by which the round must be over.
        ("due_bytes", c_int64),
        ("deadline_bytes", c_int64),
    )


class BarriersPart(Structure):
    """Owned by `Barriers`."""

    _fields_ = (
        # Rows with write numbers up to this one are promised to survive a power cut.
        ("promised_rows", c_int64),
        # How often compaction has replaced ids, and how many of those times are synced.
        ("moves", c_int64),
        ("synced_moves", c_int64),
    )


class Totals(Structure):
    """What all the writes so far have added. The bytes include the planes' entries."""

    _fields_ = tuple((name, c_int64) for name in ("rows", "planes", "raw_bytes", "stored_bytes"))


MARKS = 4


class GrowthPart(Structure):
    """Owned by `Growth`."""

    _fields_ = (
        ("now", Totals),
        ("marks", Totals * MARKS),
        ("mark_count", c_int64),
        # The totals at which the next mark is due.
        ("due_rows", c_int64),
        ("due_bytes", c_int64),
        ("room_bytes", c_int64),
        ("largest_batch", c_int64),
    )


class PreflightPart(Structure):
    """Owned by `Preflight`."""

    _fields_ = (
        # The largest size of the full ring's frames that has been looked at.
        ("largest_bytes", c_int64),
        # The last look found ample room, so only a larger ring is looked at before so many rows.
        ("ample_until_rows", c_int64),
        # The last look found a shortfall, which was too doubtful to tell.
        ("is_in_doubt", c_bool),
        # The ring was let through once, so later verdicts are warnings at most.
        ("passed", c_bool),
        ("warned_of_ram", c_bool),
        ("warned_of_no_fit", c_bool),
        ("has_checked_sharing", c_bool),
    )


class Header(Structure):
    _fields_ = (
        ("lock", LockPart),
        ("directory", DirectoryPart),
        ("lease", LeasePart),
        ("catalog", CatalogPart),
        ("table", TablePart),
        ("journal", JournalPart),
        ("replacement", ReplacementPart),
        ("budget", BudgetPart),
        ("reservation", ReservationPart),
        ("maintenance", MaintenancePart),
        ("barriers", BarriersPart),
        ("growth", GrowthPart),
        ("preflight", PreflightPart),
    )


HEADER_BYTES = round_up(ctypes.sizeof(Header), mmap.PAGE_BYTES)
# By "part.name", the offset and size of each field.
_PLACES = {
    f"{part}.{name}": (getattr(Header, part).offset + field.offset, field.size)
    for part, kind, *_ in Header._fields_
    for name, field in vars(kind).items()
    if hasattr(field, "offset")
}


def clear(part: Structure) -> None:
    ctypes.memset(ctypes.addressof(part), 0, ctypes.sizeof(part))


class SharedFiles(NamedTuple):
    """The descriptors of the nameless files."""

    control: int
    digests: int
    arena: int
    journal: int
    hidden_rows: int
    previous_manifest: int


class Control:
    """One for each storage in a process: closing any descriptor of a file drops its record lock."""

    def __init__(self, inherited: SharedFiles | None = None) -> None:
        fds = inherited or map(io.memory_file, SharedFiles._fields)
        self._open_files = [io.OpenFile(int, fd) for fd in fds]
        self.files = SharedFiles(*(file.fd for file in self._open_files))
        if inherited is None:
            io.allocate(self.files.control, 0, HEADER_BYTES)
        memory: Any = mmap.map_range(self.files.control, 0, HEADER_BYTES, writable=True)
        self.header = Header.from_buffer(memory)
        self.header_for_kernel = kernel.HeaderPlaces(memory, _PLACES)
        self.is_open = True
        self._kept: set[int] = set()

    def keep_open(self, fd: int) -> None:
        """Have `close` leave this file, which then stays open for as long as this object lives."""
        self._kept.add(fd)

    def close(self) -> None:
        """The header stays mapped, and can still be read."""
        self.is_open = False
        for file in self._open_files:
            if file.fd not in self._kept:
                file.close()
