"""From whatever torchrl writes to a batch of leaves that matches the stored schema.

It runs before the store is locked, so data that is refused here has changed nothing. A leaf is
reshaped to suit its column only if no value changes its place, and cast only as `tensors.cast`
allows.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    TensorDict,
    is_leaf_nontensor,
    is_tensor_collection,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor

from rbstorage.adapter.compat import tensordicts
from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree import tensors
from rbstorage.adapter.tree.checks import unsound_container
from rbstorage.adapter.tree.classes import GivenClasses, class_label, have_other_fields
from rbstorage.adapter.tree.containers import (
    TENSORDICT,
    Container,
    collection_tag,
    dict_tag,
    sequence_tag,
)
from rbstorage.adapter.tree.json_values import encode_values
from rbstorage.errors import SchemaError
from rbstorage.format.manifest import Column
from rbstorage.format.schema import (
    CARRIERS,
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
    squeezed,
    wrong_lead,
)

_NUMBERS = (bool, int, float, complex, np.ndarray, np.number, np.bool_)


class Flattener:
    """Flattens data whose first axes are `lead`. A patch may also broadcast to them."""

    def __init__(self, columns: Mapping[Key, Column], ndim: int, *, is_patch: bool) -> None:
        self._columns, self._ndim, self._is_patch = columns, ndim, is_patch
        # Each new key as it first came, since the items of a list come one by one.
        self._new_fields: dict[Key, Field] = {}
        # The tensorclasses and named tuples that the data has.
        self.classes: GivenClasses = {}
        # As a `Write` takes them.
        self.addresses: list[Any] = []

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
            if hasattr(node, "_fields"):
                self._named_tuple(type(node), key)
            items = ((str(place), value) for place, value in enumerate(node))
            self._children(items, key, (*tags, sequence_tag(node)), lead, batch)
        elif isinstance(node, _NUMBERS) and np.asarray(node).dtype.kind in "biufc":
            batch[key] = self._tensor(_number(node, key), key, tags, lead)
        else:
            batch[key] = self._json(key, tags, encode_values(key, [node], lead))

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
        inner = tensordicts.unwrap_tensorclass(node) if is_tensorclass(node) else node
        if isinstance(inner, LazyStackedTensorDict):
            if inner.stack_dim < len(lead):
                self._lazy_rows(node, inner.stack_dim, key, tags, lead, batch)
                return
            if inner is not node or not self._keeps_members(inner, key):
                inner = _dense_stack(inner, key)
                node = node if is_tensorclass(node) else inner
        names = None
        if not key and not self._columns and tensordicts.has_names(node):
            # Like the stock storage, drop the name of the axis that the ring runs along.
            names = [None, *node.names[len(lead) - self._ndim + 1 :]]
            names = names if any(names) and len(lead) >= self._ndim - 1 else None
        tags = (*tags, collection_tag(node, tuple(node.shape[len(lead) :]), names))
        items: Iterator[tuple[str, Any]]
        if isinstance(node, LazyStackedTensorDict):
            items = ((str(place), member) for place, member in enumerate(node.tensordicts))
        elif is_tensorclass(node):
            self.classes.setdefault((key, class_label(type(node))), type(node))
            items = iter([*tensordicts.entries_outside(node).items(), *inner.items()])
        else:
            items = iter(node.items())
        self._children(items, key, tags, lead, batch)

    def _named_tuple(self, kind: Any, key: Key) -> None:
        """Its entries are stored by position, so other fields would read back under wrong names."""
        label, tag = class_label(kind), self._stored_tag(key)
        first_given = next((each for at, each in self.classes if at == key), label)
        first = first_given if tag is None else Container(tag, self._ndim).class_label
        if have_other_fields(first, label):
            raise SchemaError(
                f"{show_key(key)} is a named tuple with the fields {kind._fields}, but in earlier "
                "rows it had other fields, or had them in another order. Nothing was written. "
                "Give every write the same structure."
            )
        self.classes.setdefault((key, label), kind)

    def _stored_tag(self, key: Key) -> str | None:
        """Return the tag of the container that earlier rows have at `key`, if they have one."""
        for stored, column in self._columns.items():
            if stored[: len(key)] == key and len(column.field.containers) > len(key):
                return column.field.containers[len(key)]
        return None

    def _keeps_members(self, node: LazyStackedTensorDict, key: Key) -> bool:
        """A stack within a row, of agents for instance, stays one if its members differ."""
        if (tag := self._stored_tag(key)) is not None:
            return '"stack"' in tag
        return _members_differ(node)

    def _lazy_rows(
        self, node: Any, axis: int, key: Key, tags: Key, lead: Shape, batch: Batch
    ) -> None:
        if node.shape[axis] != lead[axis]:
            raise wrong_lead(key, node.shape, lead)
        members: list[Batch] = [{} for _ in range(lead[axis])]
        for member, leaves in zip(node.unbind(axis), members, strict=True):
            self._walk(member, key, tags, lead[:axis] + lead[axis + 1 :], leaves)
        batch.update(_stack(members, axis))

    def _tensor(self, tensor: torch.Tensor, key: Key, tags: Key, lead: Shape) -> Leaf:
        dtype, column = tensors.dtype_name(key, tensor), self._columns.get(key)
        shape, row_shape = tuple(tensor.shape), tuple(tensor.shape[len(lead) :])
        if address := tensors.address_method(tensor):
            self.addresses += [address, address()]
        if column is None:
            if shape[: len(lead)] != lead:
                raise wrong_lead(key, shape, lead)
            given = Field(key, dtype, row_shape, tags)
            field = self._new_fields.setdefault(key, given)
            if field.shape != row_shape:
                return Leaf(given, tensors.to_array(tensor))  # `_stack` refuses it.
        else:
            field = column.field
        array = tensors.to_array(tensors.cast(tensor, field, row_shape))
        if shape != lead + field.shape:
            array = self._reshaped(array, field, tags, lead)
        return Leaf(field, array)

    def _reshaped(self, array: np.ndarray, field: Field, tags: Key, lead: Shape) -> np.ndarray:
        wanted = lead + field.shape
        has_lead = array.shape[: len(lead)] == lead
        if has_lead and squeezed(array.shape[len(lead) :]) == squeezed(field.shape):
            return array.reshape(wanted)
        if self._is_patch and _is_for_every_row(array.shape, field, tags, lead):
            return np.broadcast_to(array.reshape(field.shape if array.size != 1 else ()), wanted)
        if not has_lead:
            raise wrong_lead(field.key, array.shape, lead)
        raise mismatch(field, field.dtype, array.shape[len(lead) :])

    def _non_tensor(self, node: Any, key: Key, tags: Key, lead: Shape) -> Leaf:
        extra = tuple(node.shape[len(lead) :])
        if not isinstance(node, LazyStackedTensorDict) and not extra:
            return self._json(key, tags, encode_values(key, [node.data], lead))
        if tuple(node.shape[: len(lead)]) != lead:
            raise wrong_lead(key, node.shape, lead)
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


def _number(value: Any, key: Key) -> torch.Tensor:
    """Return a Python or numpy number, or an array of them, as a tensor of the same precision."""
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise SchemaError(f"{show_key(key)} is {value}, which is past int64. Store it as text.")
    array = np.asarray(value)
    if array.dtype.name not in CARRIERS:
        raise SchemaError(
            f"{show_key(key)} is of numpy's {array.dtype.name}, which torch lacks. Nothing was "
            "written. Convert it to float64 or complex128."
        )
    return torch.from_numpy(np.array(array, CARRIERS[array.dtype.name]))


def _members_differ(stack: LazyStackedTensorDict) -> bool:
    leaves = (member.items(True, True, is_leaf_nontensor) for member in stack.tensordicts)
    shapes = [{name: getattr(leaf, "shape", None) for name, leaf in each} for each in leaves]
    return any(each != shapes[0] for each in shapes)


def _dense_stack(stack: LazyStackedTensorDict, key: Key) -> TensorDict:
    """tensordict would drop, without a word, a key that only some of the members have."""
    if _members_differ(stack):
        raise SchemaError(
            f"{show_key(key)} is a stack whose members differ in their keys or shapes. They may "
            "only if they are plain tensordicts, and differed in the first write too. Nothing was "
            "written. Give all the members the same keys and shapes."
        )
    return stack.to_tensordict()


def _is_for_every_row(shape: Shape, field: Field, tags: Key, lead: Shape) -> bool:
    """Return whether a patch's value is one number, or one row, that all its rows are to get.

    Four numbers for four rows are not a row of four. They are told from one by the batch size of
    their tensordict or, outside any, by not having exactly a row's shape.
    """
    if squeezed(shape) not in ((), squeezed(field.shape)):
        return False
    if tags and tags[-1].startswith(TENSORDICT):
        return not squeezed(shape[: len(lead)])
    return shape == field.shape or shape[: len(lead)] != lead or not squeezed(lead)


def _stack(members: list[Batch], axis: int) -> Batch:
    """One batch from its slices along `axis`. A key that some of them lack is zero there."""
    fields: dict[Key, Field] = {}
    for member in members:
        for key, (field, _) in member.items():
            first = fields.setdefault(key, field)
            if (first.dtype, first.shape) != (field.dtype, field.shape):
                raise SchemaError(
                    f"The items of the list cannot be stacked: {show_key(key)} is "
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
