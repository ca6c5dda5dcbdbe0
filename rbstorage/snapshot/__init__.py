"""Reading a store from its files alone, without trusting or changing them.

That store is a checkpoint, what a run left behind, or even what a live run is writing.
"""

from rbstorage.snapshot.buffer_files import (
    begin_buffer_files,
    check_buffer_files,
    damaged_buffer_files,
    record_buffer_files,
)
from rbstorage.snapshot.copied_files import CopiedFiles
from rbstorage.snapshot.damage import bytes_to_check, rows_in_ram, verify
from rbstorage.snapshot.discover import (
    ChangedError,
    Contents,
    contents_of,
    has_store_files,
    is_held,
    no_checkpoint_error,
    open_live,
    read_live,
    saved_rows_below,
    status_of,
    stores_below,
)
from rbstorage.snapshot.finished import Finished, check_still_finished
from rbstorage.snapshot.keys import keys_named, keys_under
from rbstorage.snapshot.live import ChooseColumns, UnreadableRunError
from rbstorage.snapshot.live_damage import Finding, findings
from rbstorage.snapshot.metadata import manifest_in, read_digests
from rbstorage.snapshot.row_checks import has_checksums, stored_records, true_records
from rbstorage.snapshot.snapshot import Snapshot
from rbstorage.snapshot.sources import FileView, Folder
from rbstorage.snapshot.stats import PinnedShards, Stats, stats_of
from rbstorage.snapshot.survivors import Left, LostStoreError, Survivors, is_blank

__all__ = [
    "ChangedError",
    "ChooseColumns",
    "Contents",
    "CopiedFiles",
    "FileView",
    "Finding",
    "Finished",
    "Folder",
    "Left",
    "LostStoreError",
    "PinnedShards",
    "Snapshot",
    "Stats",
    "Survivors",
    "UnreadableRunError",
    "begin_buffer_files",
    "bytes_to_check",
    "check_buffer_files",
    "check_still_finished",
    "contents_of",
    "damaged_buffer_files",
    "findings",
    "has_checksums",
    "has_store_files",
    "is_blank",
    "is_held",
    "keys_named",
    "keys_under",
    "manifest_in",
    "no_checkpoint_error",
    "open_live",
    "read_digests",
    "read_live",
    "record_buffer_files",
    "rows_in_ram",
    "saved_rows_below",
    "stats_of",
    "status_of",
    "stored_records",
    "stores_below",
    "true_records",
    "verify",
]
