"""From whatever torchrl writes to a batch of leaves that matches the stored schema.

It runs before the store is locked, so data that is refused here has changed nothing. A leaf is
reshaped or cast to suit its column only if no value changes.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection, is_tensorclass
from tensordict.utils import is_non_tensor

from rbstorage.adapter.compat import tensordicts
from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree import tensors
from rbstorage.adapter.tree.checks import unsound_container
from rbstorage.adapter.tree.containers import collection_tag, dict_tag, sequence_tag
from rbstorage.adapter.tree.json_values import encode_values
from rbstorage.errors import SchemaError
from rbstorage.format.manifest import Column
from rbstorage.format.schema import (
    JSON,
    MAX_DEPTH,
    Batch,
    Field,
    Key,
    Leaf,
    check_fields,
    mismatch,
    show_key,
    show_keys,
)
from rbstorage.geometry import find_layout

_NUMBERS = (bool, int, float, complex, np.ndarray, np.number, np.bool_)


class _UnevenItems(SchemaError, RuntimeError):
    """The stock storage raises a RuntimeError for these, which callers may catch."""


class Flattener:
    """Flattens data whose first axes are `lead`. A patch may also broadcast to them."""

    def __init__(self, columns: Mapping[Key, Column], ndim: int, *, is_patch: bool) -> None:
        self._columns, self._ndim, self._is_patch = columns, ndim, is_patch
        # The float keys into which integer images were cast.
        self.integer_images: list[Key] = []

    def flatten(self, data: Any, lead: Shape, *, as_items: bool) -> Batch:
        """With `as_items`, a list holds one item for each index of the first axis."""
        batch: Batch = {}
        if as_items and isinstance(data, list):
            if len(data) != lead[0]:
                raise SchemaError(f"Received a list of {len(data):,} items for {lead[0]:,} rows.")
            batch = _stack([self.flatten(item, lead[1:], as_items=False) for item in data], 0)
        else:
            self._walk(data, (), (), lead, batch)
        if not batch.keys() <= self._columns.keys():
            self._check_structure(batch)
        return batch

    def _check_structure(self, batch: Batch) -> None:
        new = [leaf.field for key, leaf in batch.items() if key not in self._columns]
        fields = [*(column.field for column in self._columns.values()), *new]
        check_fields(fields)
        key = unsound_container(fields, self._ndim)
        if key is not None:
            inside = show_keys(field.key for field in new if field.key[: len(key)] == key)
            raise SchemaError(
                f"{show_key(key)} cannot also hold {inside}: its type or batch size differs from "
                "that of earlier rows. Nothing was written. Give every write the same structure."
            )

    def _walk(self, node: Any, key: Key, tags: tuple[str, ...], lead: Shape, batch: Batch) -> None:
        if isinstance(node, torch.Tensor):
            batch[key] = self._tensor(node, key, tags, lead)
        elif len(key) > MAX_DEPTH:
            raise SchemaError(f"{show_key(key)} is nested past the limit of {MAX_DEPTH} levels.")
        elif type(node) is not TensorDict and is_non_tensor(node):
            batch[key] = self._non_tensor(node, key, tags, lead)
        elif is_tensor_collection(node):
            self._collection(node, key, tags, lead, batch)
        elif isinstance(node, Mapping) and node:
            for name, value in node.items():
                self._walk(value, (*key, str(name)), (*tags, dict_tag(node, name)), lead, batch)
        elif isinstance(node, Mapping):
            self._children(iter(()), key, (*tags, dict_tag(node)), lead, batch)
        elif isinstance(node, list | tuple):
            items = ((str(place), value) for place, value in enumerate(node))
            self._children(items, key, (*tags, sequence_tag(node)), lead, batch)
        elif isinstance(node, _NUMBERS) and np.asarray(node).dtype.kind in "biufc":
            batch[key] = self._tensor(self._number(node, key), key, tags, lead)
        else:
            batch[key] = self._json(key, tags, encode_values(key, [node], lead))

    def _number(self, value: Any, key: Key) -> torch.Tensor:
        stored = self._columns.get(key)
        dtype = tensors.TORCH_DTYPES.get(stored.field.dtype) if stored else None
        if type(value) is float and dtype is not None and dtype.is_floating_point:
            rounded = torch.tensor(value, dtype=dtype)
            # A literal such as 0.1 is rounded in any dtype, but it must not overflow.
            if rounded.isfinite():
                return rounded
        if type(value) is int and not -(2**63) <= value < 2**63:
            raise SchemaError(f"{show_key(key)} is {value}, which is past int64. Store it as text.")
        return torch.as_tensor(np.array(value))

    def _children(
        self, items: Iterator[tuple[str, Any]], key: Key, tags: Key, lead: Shape, batch: Batch
    ) -> None:
        count = len(batch)
        for name, value in items:
            self._walk(value, (*key, name), tags, lead, batch)
        if len(batch) == count:
            batch[key] = Leaf(Field(key, "bool", (0,), tags), np.zeros((*lead, 0), bool))

    def _collection(self, node: Any, key: Key, tags: Key, lead: Shape, batch: Batch) -> None:
        if self._is_patch and node.ndim < len(lead):
            node = node.expand(lead)
        if isinstance(node, LazyStackedTensorDict):
            if node.stack_dim < len(lead):
                self._lazy_rows(node, key, tags, lead, batch)
                return
            if not self._keeps_members(node, key):
                node = node.to_tensordict()
        names = None
        if not key and not self._columns and tensordicts.has_names(node):
            # Like the stock storage, drop the name of the axis that the ring runs along.
            names = [None, *node.names[len(lead) - self._ndim + 1 :]]
            names = names if any(names) and len(lead) >= self._ndim - 1 else None
        tags = (*tags, collection_tag(node, tuple(node.shape[len(lead) :]), names))
        if isinstance(node, LazyStackedTensorDict):
            items = ((str(place), member) for place, member in enumerate(node.tensordicts))
        elif is_tensorclass(node):
            items = iter(tensordicts.unwrap_tensorclass(node).items())
        else:
            items = iter(node.items())
        self._children(items, key, tags, lead, batch)

    def _keeps_members(self, node: LazyStackedTensorDict, key: Key) -> bool:
        """A stack within a row, of agents for instance, stays one if its members differ."""
        for stored, column in self._columns.items():
            if stored[: len(key)] == key and len(column.field.containers) > len(key):
                return '"stack"' in column.field.containers[len(key)]
        shapes = [
            {name: getattr(leaf, "shape", None) for name, leaf in member.items(True, True)}
            for member in node.tensordicts
        ]
        return any(each != shapes[0] for each in shapes)

    def _lazy_rows(self, node: Any, key: Key, tags: Key, lead: Shape, batch: Batch) -> None:
        axis = node.stack_dim
        if len(node.tensordicts) != lead[axis]:
            raise _wrong_lead(key, node.shape, lead)
        members: list[Batch] = [{} for _ in node.tensordicts]
        for member, leaves in zip(node.tensordicts, members, strict=True):
            self._walk(member, key, tags, lead[:axis] + lead[axis + 1 :], leaves)
        batch.update(_stack(members, axis))

    def _tensor(self, tensor: torch.Tensor, key: Key, tags: Key, lead: Shape) -> Leaf:
        dtype, column = tensors.dtype_name(key, tensor), self._columns.get(key)
        shape = tuple(tensor.shape)
        if column is None:
            if shape[: len(lead)] != lead:
                raise _wrong_lead(key, shape, lead)
            return Leaf(Field(key, dtype, shape[len(lead) :], tags), tensors.to_array(tensor))
        field = column.field
        if dtype != field.dtype:
            tensor = tensors.cast(tensor, field, shape[len(lead) :])
            if "int" in dtype and tensor.is_floating_point() and _is_image(field, shape):
                self.integer_images.append(key)
        array = tensors.to_array(tensor)
        if shape != lead + field.shape:
            array = self._reshaped(array, field, lead)
        return Leaf(field, array)

    def _reshaped(self, array: np.ndarray, field: Field, lead: Shape) -> np.ndarray:
        wanted = lead + field.shape
        has_lead = array.shape[: len(lead)] == lead
        if has_lead and _squeezed(array.shape[len(lead) :]) == _squeezed(field.shape):
            return array.reshape(wanted)
        if self._is_patch and _squeezed(array.shape) in ((), _squeezed(field.shape)):
            return np.broadcast_to(array.reshape(field.shape if array.size != 1 else ()), wanted)
        if not has_lead:
            raise _wrong_lead(field.key, array.shape, lead)
        raise mismatch(field, field.dtype, array.shape[len(lead) :])

    def _non_tensor(self, node: Any, key: Key, tags: Key, lead: Shape) -> Leaf:
        extra = tuple(node.shape[len(lead) :])
        if not isinstance(node, LazyStackedTensorDict) and not extra:
            return self._json(key, tags, encode_values(key, [node.data], lead))
        if tuple(node.shape[: len(lead)]) != lead:
            raise _wrong_lead(key, node.shape, lead)
        values = [node.tolist()]
        for _ in lead:
            values = [value for part in values for value in part]
        return self._json(key, tags, encode_values(key, values, lead))

    def _json(self, key: Key, tags: Key, texts: np.ndarray) -> Leaf:
        column = self._columns.get(key)
        return Leaf(
            column.field if column and column.field.dtype == JSON else Field(key, JSON, (), tags),
            texts,
        )


def _is_image(field: Field, given: Shape) -> bool:
    """A single number that fills a patch is none."""
    return bool(_squeezed(given)) and find_layout(field, None, find_images=True) is not None


def _squeezed(shape: Shape) -> Shape:
    return tuple(side for side in shape if side != 1)


def _wrong_lead(key: Key, shape: Any, lead: Shape) -> SchemaError:
    return SchemaError(
        f"{show_key(key)} has shape {tuple(shape)}, but the write is for {lead} rows, so its shape "
        "must start with that. Nothing was written."
    )


def _stack(members: list[Batch], axis: int) -> Batch:
    """One batch from its slices along `axis`. A key that some of them lack is zero there."""
    fields: dict[Key, Field] = {}
    for member in members:
        for key, (field, _) in member.items():
            first = fields.setdefault(key, field)
            if (first.dtype, first.shape) != (field.dtype, field.shape):
                raise _UnevenItems(
                    f"Stacking the elements of the list resulted in an error: {show_key(key)} is "
                    f"{first.dtype} of shape {first.shape} in one and {field.dtype} of shape "
                    f"{field.shape} in another. Nothing was written. Give them all one shape."
                )
    batch = {}
    for key, field in fields.items():
        example = next(member[key].values for member in members if key in member)
        blank = np.full((), b"", object) if field.dtype == JSON else np.zeros((), example.dtype)
        blank = np.broadcast_to(blank, example.shape)
        values = np.stack([each[key].values if key in each else blank for each in members], axis)
        batch[key] = Leaf(field, values)
    return batch
