"""What the pool needs from the store above it."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from rbstorage.format.manifest import Manifest
from rbstorage.format.placement import Tier
from rbstorage.format.shards.record import ShardRecord
from rbstorage.threads import Job


class ShardCatalog(Protocol):
    """The shards of a store, as every process sees them."""

    # The kernel's descriptions of the store. It is emptied when the manifest changes.
    descriptions: dict[str, Any]

    @property
    def manifest(self) -> Manifest: ...

    def as_sealed(self, record: ShardRecord) -> ShardRecord:
        """The record that the shard would have if it were sealed now."""

    def set_fill(self, kind: int, planes: int, data_bytes: int) -> None: ...

    def publish_shards(self, shards: Iterable[ShardRecord]) -> None:
        """Replace the list of shards, in one step."""

    def persist(self) -> None:
        """Try to bring the manifest and state on disk up to date."""

    def require_persisted(self) -> None:
        """Raise unless what is on disk may now be changed without making it wrong."""

    def set_leaving(self, serial: int) -> None: ...

    def was_linked(self, serial: int) -> bool:
        """Whether a checkpoint may share the shard's file."""

    @property
    def arena_floor(self) -> int:
        """The arena below this offset is neither used nor freed."""


class SyncBarriers(Protocol):
    """The syncs that keep synced rows safe while their planes move. None stands for no need."""

    def for_shards(self, shards: Iterable[ShardRecord]) -> Job | None:
        """What must finish before rows depend on the latest bytes of these shards."""

    def note_moving_ids(self) -> None:
        """Call it before replacing ids in the columns."""

    def for_ids(self) -> Job | None:
        """What must finish before a shard is removed that replaced ids referred to."""

    def wait(self, barrier: Job | None) -> None:
        """Raises NoRoom, or OSError."""


class SpaceBudget(Protocol):
    """Permission to take space."""

    block_bytes: int

    def claim(
        self, tier: Tier, size: int, *, use_reserve: bool = False, unlisted_bytes: int = 0
    ) -> None:
        """Raise NoRoom unless `size` more bytes fit, beside the reserve for compaction.

        `unlisted_bytes` are in the tier already, but in no manifest yet.
        """

    def claim_addresses(self, tier: Tier, size: int, *, use_reserve: bool = False) -> None:
        """Raise NoRoom unless `size` more bytes can be mapped."""

    def shard_bytes(self, tier: Tier) -> int:
        """The most that a new shard should hold."""

    def before_writing(self, part: np.ndarray) -> None:
        """Raise NoRoom unless this contiguous part of a mapped column can be written."""
