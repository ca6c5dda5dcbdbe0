"""From arrays, one for each column, back to the structure that was written."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.classes import GivenClasses
from rbstorage.adapter.tree.containers import INT_KEY, Container
from rbstorage.adapter.tree.json_values import decode_value
from rbstorage.adapter.tree.tensors import is_numpy_dtype, to_tensor
from rbstorage.format.manifest import Column
from rbstorage.format.schema import JSON, Key
from rbstorage.store import Schema


class _Node:
    def __init__(self, container: Container) -> None:
        self.container = container
        # A leaf is its column's number.
        self.children: dict[Any, _Node | int] = {}
        self.has_text = False


class Unflattener:
    """Builds the rows of one schema. `lead` is the batch shape, and leaves go by column number."""

    def __init__(self, schema: Schema, classes: GivenClasses) -> None:
        self.schema, self.classes = schema, classes.copy()
        # The container of each column, by its number.
        self.parents: dict[int, Container | None] = {}
        top = _Node(Container("dict", 0))
        for column in schema.columns:
            field = column.field
            pairs = zip(field.key, field.containers, strict=False)
            node = top
            names = ["", *(int(name) if tag.endswith(INT_KEY) else name for name, tag in pairs)]
            for name, tag in zip(names, field.containers, strict=False):
                if name not in node.children:
                    node.children[name] = _Node(Container(tag, len(schema.shape)))
                node = node.children[name]  # type: ignore[assignment]
                node.has_text |= field.dtype == JSON
            if not field.is_empty_container:
                node.children[names[-1]] = column.number
                self.parents[column.number] = None if node is top else node.container
        self._root = top.children[""]
        _choose_classes(self._root, (), self.classes)
        self._numbers = [column.number for column in schema.with_values]
        self._are_plain = all(is_numpy_dtype(each.field.dtype) for each in schema.with_values)

    def rows(self, arrays: Sequence[np.ndarray], lead: Shape, own_axes: int) -> Any:
        """From an array for each column that has values."""
        if self._are_plain and len(lead) == 1:
            leaves = dict(zip(self._numbers, map(torch.from_numpy, arrays), strict=True))
        else:
            leaves = self.leaves(self.schema.with_values, arrays, lead)
        return self.build(leaves, lead, own_axes)

    def leaves(
        self, columns: Sequence[Column], arrays: Sequence[np.ndarray], lead: Shape
    ) -> dict[int, Any]:
        """Tensors that share the memory of `arrays`, which are flat along rows, and texts."""
        leaves: dict[int, Any] = {}
        for column, array in zip(columns, arrays, strict=True):
            field, number = column.field, column.number
            if len(lead) != 1:
                array = array.reshape(lead + field.shape)
            if field.dtype == JSON:
                leaves[number] = _decode_texts(array, self.parents[number])
            else:
                leaves[number] = to_tensor(array, field.dtype)
        return leaves

    def build(
        self, leaves: Mapping[int, Any], lead: Shape, own_axes: int, *, is_view: bool = False
    ) -> Any:
        """The last `own_axes` of `lead` are the storage's own, and keep their names."""
        if isinstance(self._root, int):
            return leaves[self._root]
        return _build(self._root, leaves, lead, own_axes, is_view)

    def shaped_like(self, tensors: Mapping[Key, torch.Tensor]) -> Any:
        """Other tensors in this structure."""
        columns = self.schema.with_values
        return self.build({column.number: tensors[column.field.key] for column in columns}, (), 0)


def _choose_classes(node: _Node | int, key: Key, classes: GivenClasses) -> None:
    if isinstance(node, _Node):
        node.container.choose_class(key, node.children, classes)
        for name, child in node.children.items():
            _choose_classes(child, (*key, str(name)), classes)


def _build(
    node: _Node, leaves: Mapping[int, Any], lead: Shape, own_axes: int, is_view: bool
) -> Any:
    items = {}
    for name, child in node.children.items():
        if isinstance(child, int):
            items[name] = leaves[child]
        else:
            items[name] = _build(child, leaves, lead, own_axes, is_view)
    return node.container.make(items, lead, own_axes, is_view and node.has_text)


def _nest(value: Any, shape: Shape) -> Any:
    if not shape or not isinstance(value, list) or len(value) != shape[0]:
        return NonTensorData(data=value, batch_size=shape, device="cpu")
    return NonTensorStack(*(_nest(item, shape[1:]) for item in value))


def _stack(texts: Any, make: Callable[[bytes], Any]) -> Any:
    if not isinstance(texts, np.ndarray):
        return make(texts)
    return (
        NonTensorStack(*(_stack(each, make) for each in texts))
        if texts.ndim
        else make(texts.item())
    )


def _decode_texts(texts: np.ndarray, parent: Container | None) -> Any:
    """`texts` as the non-tensor data that `parent` would hold."""
    extra = parent.extra_shape if parent else ()
    if not texts.size:
        return NonTensorData(data=None, batch_size=(*texts.shape, *extra), device="cpu")
    first = texts.flat[0]
    is_uniform = not extra and len(set(texts.flat)) == 1
    if parent is None or not parent.is_collection:
        if not texts.ndim or (is_uniform and not first):
            return decode_value(first)
    elif is_uniform and parent.is_tensorclass:
        return NonTensorData(data=decode_value(first), batch_size=texts.shape, device="cpu")

    def make(text: bytes) -> Any:
        return _nest(decode_value(text), extra)

    return _stack(texts, make)
