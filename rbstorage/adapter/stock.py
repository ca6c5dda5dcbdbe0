"""Taking in the dense arrays that a stock storage saved.

They may be far larger than memory, so the files are mapped and the store reads them a few time
steps at a time. Their sizes are checked first, because tensordict takes a short file for zeros.
"""

import contextlib
import inspect
import json
import math
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from torch.utils._pytree import tree_leaves, tree_map

from rbstorage.adapter.compat.restore import load_rows
from rbstorage.adapter.compat.storage_attrs import StoreBacked
from rbstorage.adapter.indexing import Shape, lead_shape
from rbstorage.adapter.tree import TORCH_DTYPES, Flattener, Unflattener, to_tensor
from rbstorage.errors import damage_error
from rbstorage.format.durability.checksums import numbers_in_ring_order
from rbstorage.format.manifest import Column
from rbstorage.format.paths import SNAPSHOT_DIR, STOCK_METADATA
from rbstorage.format.schema import CARRIERS, MAX_NDIM, Batch, Key
from rbstorage.system import paths

_BARE_TENSOR = "_-single-tensor-_"
COMPACTED = (
    "was saved with FlatStorageCheckpointer or NestedStorageCheckpointer. Load it with rb.loads "
    "into a buffer that has the same checkpointer"
)


class Position(NamedTuple):
    """Where the saved writer stood, in time steps."""

    cursor: int = 0
    write_count: int = 0


class _StockRows:
    """The first `length` rows of `data`, as the `DenseRows` that a store loads."""

    def __init__(self, data: Any, shape: Shape, length: int, position: Position) -> None:
        self._data, self.shape, self.length = data, shape, length
        width = math.prod(shape[1:])
        steps = length // max(width, 1)
        self.last_step = (position.cursor if 0 < position.cursor <= steps else steps) - 1
        self.rows_written = max(position.write_count * width, length)
        leaves = data.values(True, True) if is_tensor_collection(data) else tree_leaves(data)
        total_bytes = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
        self.step_bytes = max(total_bytes // max(shape[0], 1), 1) if shape else 1

    def batch(self, steps: slice, columns: Mapping[Key, Column]) -> Batch:
        data = self._data
        piece = data[steps] if is_tensor_collection(data) else tree_map(lambda x: x[steps], data)
        lead = (steps.stop - steps.start, *self.shape[1:])
        flattener = Flattener(columns, len(self.shape), is_patch=False)
        return {
            key: leaf._replace(values=leaf.values.reshape(math.prod(lead), *leaf.field.shape))
            for key, leaf in flattener.flatten(piece, lead, as_items=False).items()
        }


def load_dense(storage: StoreBacked, data: Any, length: int, position: Position) -> None:
    """Replace the rows with the first `length` of `data`."""
    if not length:
        if storage.initialized:
            storage._store.load_no_rows()
        return
    if is_tensor_collection(data) and is_compacted(data.keys()):
        raise ValueError(f"This checkpoint {COMPACTED}.")
    saved_shape = lead_shape(data, storage.ndim)
    if not 0 < length <= math.prod(saved_shape):
        raise ValueError(
            f"The saved storage has {length:,} rows and the shape {lead_shape(data, MAX_NDIM)}, "
            f"which does not suit ndim={storage.ndim}. Pass the ndim that it was saved with."
        )
    rows = _StockRows(data, saved_shape, length, position)
    load_rows(storage, lambda keep: storage._store.load_dense(rows, keep_order=keep))


@contextlib.contextmanager
def parsing(file: Path) -> Iterator[Any]:
    """Yield a JSON document. Whatever the block cannot find in it counts as damage to the file."""
    try:
        yield json.loads(paths.read_text(file))
    except FileNotFoundError:
        raise damage_error(f"{file} is missing.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damage_error(f"{file} is damaged: {error!r}.") from None


def read_counts(path: Path) -> tuple[int, Position]:
    """The length, and the writer's position if the storage was saved with its buffer."""
    with parsing(path / STOCK_METADATA) as metadata:
        length = int(metadata["len"])
    writer_file = path.parent / "writer" / "metadata.json"
    if not paths.is_present(writer_file):
        return length, Position()
    with parsing(writer_file) as writer:
        return length, Position(*(int(writer.get(name, 0)) for name in Position._fields))


def is_compacted(keys: Container[str]) -> bool:
    """Whether these keys are those that torchrl's flat and nested checkpointers write."""
    return "_storage_shape" in keys


def stock_numbers(path: Path, width: int) -> np.ndarray:
    """The write number of each row of a stock checkpoint, if a round-robin writer wrote them."""
    length, position = read_counts(path)
    return numbers_in_ring_order(length, position.cursor * width, position.write_count * width)


def read_stock(path: Path, storage: StoreBacked) -> tuple[Any, int, Position]:
    """The arrays, the length and the writer's position of a stock checkpoint."""
    length, position = read_counts(path)
    with parsing(path / STOCK_METADATA) as metadata:
        is_pytree, entries = metadata["is_pytree"], metadata["metadata"]
    if not length:
        return None, 0, position
    if is_pytree:
        return _read_pytree(path, entries, storage), length, position
    _check_sizes(path)
    # As torchrl does: a stock checkpoint may keep its non-tensor data in a pickle.
    asks = "allow_pickle" in inspect.signature(TensorDict.load_memmap).parameters
    return (
        TensorDict.load_memmap(path, **({"allow_pickle": True} if asks else {})),
        length,
        position,
    )


def _stored_bytes(description: dict[str, Any]) -> int:
    dtype = TORCH_DTYPES[description["dtype"].removeprefix("torch.")]
    return int(math.prod(description["shape"]) * dtype.itemsize)


def check_size(file: Path, description: dict[str, Any]) -> None:
    """Mapping a file that is missing or short would make it up with zeros."""
    wanted = _stored_bytes(description)
    size = paths.file_bytes(file)
    if size < wanted:
        raise damage_error(
            f"{file} is missing or cut short: it has {size:,} bytes, not {wanted:,}."
        )


def _check_sizes(path: Path) -> None:
    """tensordict leaves out, without a word, a key whose file or folder is missing."""
    inside = [path / name for name in os.listdir(path)] if os.path.isdir(path) else []
    sizes = [paths.file_bytes(each) for each in inside if each.name.endswith(".memmap")]
    folders = [each for each in inside if os.path.isdir(each) and each.name != SNAPSHOT_DIR]
    with parsing(path / "meta.json") as entries:
        # A tensorclass or a non-tensor keeps its own values here, which may look like anything.
        listed = entries.items() if entries["_type"].endswith(".TensorDict'>") else ()
        for name, entry in listed:
            if not isinstance(entry, dict) or entry.get("is_nested"):
                continue
            # tensordict escapes unusual keys in file names, by rules that differ between versions.
            is_plain = name.isascii() and name.replace("_", "").isalnum()
            file = path / f"{name}.memmap"
            if "dtype" not in entry:
                folders += [path / name] if is_plain and path / name not in folders else []
            elif is_plain or os.path.isfile(file) or _stored_bytes(entry) not in sizes:
                check_size(file, entry)
    for folder in folders:
        if folder.name in entries or paths.is_present(folder / "meta.json"):
            _check_sizes(folder)


def pytree_leaf(path: Path, name: str) -> tuple[Key, Path]:
    """The key and the file of an entry in the metadata of a pytree."""
    parts = () if name == _BARE_TENSOR else name.split(".")
    key = tuple(part.replace("_<dot>_", ".") for part in parts)
    return key, path / f"{name.replace('.', '/')}.memmap"


def _read_pytree(path: Path, entries: dict[str, Any], storage: StoreBacked) -> Any:
    """Stock files do not say what held each tensor, so the structure is the storage's own."""
    arrays = {}
    for name, entry in entries.items():
        key, file = pytree_leaf(path, name)
        check_size(file, entry)
        dtype = entry["dtype"].removeprefix("torch.")
        data = np.memmap(file, CARRIERS[dtype], "c", shape=tuple(entry["shape"]))
        arrays[key] = to_tensor(data, dtype)
    if () in arrays:
        return arrays[()]
    if not storage.initialized:
        raise RuntimeError(
            "Cannot fill a non-initialized pytree-based TensorStorage: a stock checkpoint does "
            "not record the structure. Write one item of that structure first."
        )
    return Unflattener(storage._store.schema, storage._classes).shaped_like(arrays)
