"""Putting a store in order after a change was cut off.

Afterwards the change has happened wholly or not at all, and nothing that it began is left. What a
change can leave behind, and what is done about it:

- Half a replacement. The previous store is put back.
- A whole redo record. The write was certain to land, so it is made again from the record.
- Columns that the tally does not count. They were for the new keys of a write that did not land,
  and are unlisted. If they were the first, the store starts afresh.
- A schema file that is ahead of the manifest. It is written again.
- Files, or parts of the arena, that the manifest does not list. They are removed.
- Planes that no row uses. The next sweep finds them.

Each step can be repeated, so recovery itself may be cut off and run again.
"""

import contextlib

from rbstorage.pool import Tiers
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.replacement import Replacement
from rbstorage.store.rows.table import Table
from rbstorage.store.scratch.directory import ScratchDirectory


class Recovery:
    """Callers hold the lock. It keeps no state of its own."""

    def __init__(
        self,
        scratch: ScratchDirectory,
        catalog: Catalog,
        table: Table,
        space: SpaceManager,
        tiers: Tiers,
        replacement: Replacement,
    ) -> None:
        self._scratch, self._catalog, self._tiers = scratch, catalog, tiers
        self._table, self._space, self._replacement = table, space, replacement

    def recover(self) -> None:
        self._replacement.end()
        self._table.finish_recorded_change()
        if self._scratch.is_claimed:
            if self._table.tally.columns:
                self._table.end_cut_off_write()
            elif self._catalog.manifest.columns:
                self._replacement.start_afresh()
            self._catalog.mend_schema_file()
            self._space.expect_garbage()
            with contextlib.suppress(OSError):
                self._tiers.remove_unlisted()
        self._table.refresh()
