"""Reading a store from its files alone, without trusting or changing them.

That store is a checkpoint, what a run left behind, or even what a live run is writing.
"""

from rbstorage.snapshot.damage import bytes_to_check, rows_in_ram, verify
from rbstorage.snapshot.discover import is_held, open_live, read_live, status_of, stores_below
from rbstorage.snapshot.live_damage import Finding, findings
from rbstorage.snapshot.metadata import manifest_in, read_metadata
from rbstorage.snapshot.snapshot import Snapshot
from rbstorage.snapshot.sources import Folder
from rbstorage.snapshot.stats import Stats, pinned_bytes, stats_of

__all__ = [
    "Finding",
    "Folder",
    "Snapshot",
    "Stats",
    "bytes_to_check",
    "findings",
    "is_held",
    "manifest_in",
    "open_live",
    "pinned_bytes",
    "read_live",
    "read_metadata",
    "rows_in_ram",
    "stats_of",
    "status_of",
    "stores_below",
    "verify",
]
