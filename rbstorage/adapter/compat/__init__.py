"""Every private name of torchrl (0.13 to 0.15) and tensordict that the adapter relies on.

A new version of either should need changes only here, unless it changes what the stock storage
saves (`adapter/stock.py` and `adapter/state_dicts.py`).

- `tensordicts`: building and taking apart tensordicts.
- `text`: the tensordicts and non-tensor data of a view that has text.
- `buffers`, `locks`: a replay buffer's parts, and its locks.
- `storage_attrs`, `flat_storage`: the private attributes that torchrl expects of a storage.
- `samplers`, `writers`, `restore`: keeping those in step with the rows after a failed write, a load
  or a resume.
- `sharding`: sampling several buffers as one, and a handle on a Ray actor.
- `buffer_methods`: the methods of buffers and writers that are wrapped.
"""
