"""A finished store as a sequence of episodes. `boundaries/` says which rows make each one.

From the bottom, where each part imports only those before it:

- `steps`: the keys of a step, and an episode as a tensordict.
- `sending`, `batches`: how a batch of windows gets out of a worker, and past a collate function.
- `statistics`, `saving`, `windows`: what the methods of those names do.
- `sequence`: `Episodes`.
"""

import multiprocessing

# Importing torchrl makes spawn the default, and each epoch of a plain DataLoader would then start
# with seconds of imports. That is left to programs that import torchrl themselves.
_start_method = multiprocessing.get_start_method(allow_none=True)
from rbstorage.episodes.sequence import Episodes  # noqa: E402

multiprocessing.set_start_method(_start_method, force=True)

__all__ = ["Episodes"]
