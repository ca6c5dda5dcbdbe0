"""One replay buffer over several Ray actors, each of which is a *shard* with its own store.

From the bottom, where each module imports only those before it:

- `remote_config`, `placement`: which node gets which shard.
- `batches`: tensordicts as the arrays that Ray moves without pickling them.
- `streams`: what keeps several writers to one shard apart.
- `actor`: what runs on a shard's node.
- `shard`: the handle that collectors write to.
- `recovery`: what a new run resumes from, and what a restarted actor is told.
- `member`, `supervisor`: starting an actor and watching it, for one shard and for all.
- `sampling`, `writing`: which shards a batch is read from, and written to.
- `buffer`: `ShardedReplayBuffer`.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rbstorage.distributed.buffer import ShardedReplayBuffer

__all__ = ["ShardedReplayBuffer"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the tasks in `placement` start without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("ray") is None:
        raise ImportError(f"{name} needs Ray. Install it with `pip install ray`.")
    from rbstorage.distributed.buffer import ShardedReplayBuffer

    return ShardedReplayBuffer
