"""State dicts, in one of two layouts.

A tensor or a TensorDict with no frames and no text has the stock layout, so that any other storage
can load it. Everything else has the files of a checkpoint as tensors of bytes, in which frames
stay shared and compressed. Either is a copy taken between two writes.
"""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection

from rbstorage.adapter.checkpointer import load_snapshot
from rbstorage.adapter.compat.caller import calling_buffer, is_in_distributed_checkpoint
from rbstorage.adapter.compat.storage_attrs import StoreBacked
from rbstorage.adapter.stock import Position, load_dense
from rbstorage.adapter.view import RowReader
from rbstorage.snapshot import Snapshot
from rbstorage.store import View, closed_error

_FILES = "rbstorage_files"
# Trainers turn a state dict into a TensorDict and save each entry under its name.
_SLASH, _DOT = "--", "-_"
_LEAVE_OUT = (
    "Leave the buffer out of that checkpoint, and use rbstorage.save(rb, path) and rb.loads(path)."
)


def state_dict(storage: StoreBacked, reader: RowReader) -> dict[str, Any]:
    store = storage._store
    if store.is_closed:
        raise closed_error()
    if not storage.initialized:
        return {"_storage": {}, "initialized": False, "_len": 0}
    # Asked of the rows in place first, which copies nothing if the answer is no.
    if _as_stock(store.view(), reader) is not None:
        copy = store.view(copy=True)
        if (data := _as_stock(copy, reader)) is not None:
            saved = data if isinstance(data, torch.Tensor) else data.state_dict()
            length = copy.length - copy.length % copy.schema.width
            return {"_storage": saved, "initialized": True, "_len": length}
    if is_in_distributed_checkpoint():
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


def _as_stock(view: View, reader: RowReader) -> Any:
    """The whole ring as a stock storage would hold it; None if its state dict could not."""
    if any(column.kind is not None for column in view.schema.columns):
        return None
    data = reader.build_view(view, whole_ring=True)
    return data if isinstance(data, torch.Tensor) or type(data) is TensorDict else None


def load_state_dict(storage: StoreBacked, state: Mapping[str, Any]) -> None:
    if _FILES in state:
        contents = {
            name.replace(_DOT, ".").replace(_SLASH, "/"): data.cpu().numpy()
            for name, data in state[_FILES].items()
        }
        load_snapshot(storage, Snapshot.from_memory(contents), "load_state_dict")
        return
    data = state["_storage"]
    if not state["initialized"]:
        storage._store.empty()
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
    call = calling_buffer(storage, "load_state_dict")
    writer = {} if call is None else call.writer_state
    position = Position(int(writer.get("_cursor", 0)), int(writer.get("_write_count", 0)))
    load_dense(storage, data, int(state["_len"]), position, "load_state_dict")
