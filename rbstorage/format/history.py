"""Where a store's rows come from, which tells `resume` whether a checkpoint lies in their past.

Write numbers alone cannot: they start again when a buffer is emptied, and two runs that go on from
one checkpoint both use the same ones.
"""

import time
import uuid
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class History:
    # Shared by all stores and checkpoints that descend from one new store, or from the shards of
    # one new ShardedReplayBuffer. "" if it is unknown.
    origin: str = ""
    # When the run that wrote this manifest took the rows up, in nanoseconds since 1970.
    started: int = 0
    times_emptied: int = 0
    # The write number of the last row before each restart that began new episodes.
    restarts: tuple[int, ...] = ()

    def continued(self) -> "History":
        """For a run that goes on from these rows. It counts as later even if its clock is slow."""
        started = max(time.time_ns(), self.started + 1)
        return replace(self, origin=self.origin or uuid.uuid4().hex, started=started)

    def emptied(self) -> "History":
        return replace(self, times_emptied=self.times_emptied + 1, restarts=())

    def supersedes(self, other: "History") -> bool:
        """Whether a later run, or this one after emptying the buffer, has left `other` behind."""
        is_later = (self.started, self.times_emptied) > (other.started, other.times_emptied)
        return bool(self.origin) and self.origin == other.origin and is_later
