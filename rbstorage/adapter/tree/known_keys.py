"""The usual write, quickly: a plain tensordict of tensors with known keys, shapes and dtypes."""

import functools
from typing import Any

import torch
from tensordict import TensorDict

from rbstorage.adapter.compat import tensordicts
from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.tensors import TORCH_DTYPES
from rbstorage.format.schema import Batch, Leaf
from rbstorage.store import Schema

# By name: another such tree, or a leaf's field, its dtype, and its shape in a write.
_Tree = dict[str, Any]
# What `Leaf(...)` does, without its call of Python code.
_new_leaf = functools.partial(tuple.__new__, Leaf)


@functools.lru_cache(maxsize=64)
def _tree(schema: Schema, lead: Shape) -> _Tree:
    root: _Tree = {}
    for field in (column.field for column in schema.with_values if column.field.key):
        node = root
        for name in field.key[:-1]:
            node = node.setdefault(name, {})
        node[field.key[-1]] = (field, TORCH_DTYPES.get(field.dtype), lead + field.shape)
    return root


def flatten_if_known(data: Any, schema: Schema, lead: Shape) -> Batch | None:
    """What `Flattener` would give; None for any data that needs it."""
    batch: Batch = {}
    try:
        return batch if _take(data, _tree(schema, lead), batch) else None
    except (RuntimeError, TypeError):
        return None  # A tensor needs grad, is on a device, or has a type that numpy lacks.


def _take(node: Any, tree: _Tree | None, batch: Batch) -> bool:
    if type(node) is not TensorDict or type(tree) is not dict:
        return False
    entries = tensordicts.entries(node)
    for name, value in entries.items():
        known = tree.get(name)
        if type(value) is torch.Tensor and type(known) is tuple:
            (field, dtype, shape), array = known, value.numpy()
            if value.dtype is not dtype or array.shape != shape:
                return False
            batch[field.key] = _new_leaf((field, array))
        elif not _take(value, known, batch):
            return False
    return bool(entries)
