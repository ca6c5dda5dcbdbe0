"""The storage that torchrl sees, on top of a store, which knows only numpy arrays.

From the bottom, where each part imports only those before it:

- `indexing`: torch's indices as row numbers.
- `compat`: every private name of torchrl and tensordict. Start here for a new version of either.
- `tree`: nested data to flat columns and back.
- `view`: what reads return, including the lazy tensors that stand for frames.
- `writing`: what `set` hands to the store.
- `stock`, `checkpointer`, `state_dicts`: saving and loading.
- `storage`, `read_only`: `SafeMemmapStorage`, and the storage that only reads.
- `restart`, `api`: `save`, `resume` and `open`.
"""

from rbstorage.adapter.api import open, resume_buffer, save_buffer
from rbstorage.adapter.indexing import lead_shape
from rbstorage.adapter.storage import SafeMemmapStorage
from rbstorage.adapter.tree import Flattener

__all__ = ["Flattener", "SafeMemmapStorage", "lead_shape", "open", "resume_buffer", "save_buffer"]
