"""A replay buffer of numpy arrays, on a store. Nothing here imports torch.

- `nesting`: nested dicts to the store's columns, and back.
- `windows`: which runs of steps may be sampled.
- `saving`: the buffer's part of a checkpoint, and of `resume`.
- `buffer`: `ArrayBuffer`.
"""

from rbstorage.arrays.buffer import ArrayBuffer

__all__ = ["ArrayBuffer"]
