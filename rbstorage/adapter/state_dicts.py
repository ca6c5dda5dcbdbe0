"""State dicts, in one of two layouts.

A tensor or a TensorDict with no frames and no text has the stock layout, so that any other storage
can load it. Everything else has the files of a checkpoint as tensors of bytes, in which frames
stay shared and compressed. Either is a copy taken between two writes.
"""

import sys
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection

from rbstorage.adapter.checkpointer import load_snapshot
from rbstorage.adapter.compat.restore import writer_state
from rbstorage.adapter.compat.storage_attrs import StoreBacked
from rbstorage.adapter.stock import Position, load_dense
from rbstorage.snapshot import Snapshot
from rbstorage.store import closed_error

_FILES = "rbstorage_files"
# Trainers turn a state dict into a TensorDict and save each entry under its name.
_SLASH, _DOT = "--", "-_"
_LEAVE_OUT = (
    "Leave the buffer out of that checkpoint, and use rbstorage.save(rb, path) and rb.loads(path)."
)


def state_dict(storage: StoreBacked) -> dict[str, Any]:
    store = storage._store
    if store.is_closed:
        raise closed_error()
    if not storage.initialized:
        return {"_storage": {}, "initialized": False, "_len": 0}
    if (state := store.exclusively(lambda: _as_stock(storage))) is not None:
        return state
    if _is_in_distributed_checkpoint():
        raise RuntimeError(
            "torch.distributed.checkpoint loads into tensors whose names and sizes it knows in "
            "advance, and those of a SafeMemmapStorage with frames, text, a tensorclass or a "
            f"pytree change as it is written. {_LEAVE_OUT}"
        )
    contents = {
        name.replace("/", _SLASH).replace(".", _DOT): torch.frombuffer(data, dtype=torch.uint8)
        for name, data in store.save_to_memory().items()
    }
    return {_FILES: contents, "initialized": True, "_len": len(storage)}


def _as_stock(storage: StoreBacked) -> dict[str, Any] | None:
    """The state dict of a stock storage with the same ring; None if it could not hold that."""
    if any(column.kind is not None for column in storage._store.schema.columns):
        return None
    data = storage._view_of_ring()
    if not isinstance(data, torch.Tensor) and type(data) is not TensorDict:
        return None
    saved = data.clone() if isinstance(data, torch.Tensor) else data.clone().state_dict()
    return {"_storage": saved, "initialized": True, "_len": len(storage)}


def _is_in_distributed_checkpoint() -> bool:
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(str(name).startswith("torch.distributed.checkpoint.") for name in modules)


def load_state_dict(storage: StoreBacked, state: Mapping[str, Any]) -> None:
    if _FILES in state:
        contents = {
            name.replace(_DOT, ".").replace(_SLASH, "/"): data.cpu().numpy()
            for name, data in state[_FILES].items()
        }
        load_snapshot(storage, Snapshot.from_memory(contents))
        return
    data = state["_storage"]
    if not state["initialized"]:
        load_dense(storage, None, 0, Position())
        return
    if isinstance(data, Mapping) and not is_tensor_collection(data):
        if not data:
            raise RuntimeError(
                f"The state dict counts {int(state['_len']):,} rows, but holds 0 keys. That is "
                "what torch.distributed.checkpoint makes of a storage that has not been written "
                f"to, since it loads only the keys that are there. {_LEAVE_OUT}"
            )
        data = TensorDict().load_state_dict(data, strict=False)
        if data.ndim < storage.ndim:
            data.auto_batch_size_(storage.ndim)
    elif not isinstance(data, torch.Tensor) and not is_tensor_collection(data):
        raise TypeError(f"A state dict whose storage is a {type(data).__name__} cannot be loaded.")
    writer = writer_state(storage)
    position = Position(int(writer.get("_cursor", 0)), int(writer.get("_write_count", 0)))
    load_dense(storage, data, int(state["_len"]), position)
