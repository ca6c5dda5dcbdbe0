"""The tags under which a manifest records containers, and making the containers again.

A tag is a kind, then details as JSON if there are any: `list`, or `tensordict {"batch": [2]}`.
Tags are part of the format on disk. `classes.py` says which class a tag stands for.
"""

import collections
import json
from collections.abc import Collection, Mapping
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, is_tensorclass

from rbstorage.adapter.compat import tensordicts
from rbstorage.adapter.compat.text.view import uncached, with_text
from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.classes import GivenClasses, class_label, find_class
from rbstorage.errors import SchemaError
from rbstorage.format.schema import Key

TENSORDICT = "tensordict"
INT_KEY = ' {"key": "int"}'


def collection_tag(data: Any, extra_shape: Shape, names: list[Any] | None) -> str:
    """`extra_shape` is the part of its batch size that lies within a row."""
    details: dict[str, Any] = {"batch": extra_shape} if extra_shape else {}
    if names:
        details["names"] = names
    if is_tensorclass(data):
        details["class"] = class_label(type(data))
    elif isinstance(data, LazyStackedTensorDict):
        details["stack"] = data.stack_dim - (data.ndim - len(extra_shape))
    return f"{TENSORDICT} {json.dumps(details)}" if details else TENSORDICT


def dict_tag(data: Mapping[Any, Any], name: Any = "") -> str:
    """The tag of a dict as the holder of one of its keys."""
    if not isinstance(name, str) and (type(name) is not int or str(name) in data):
        raise SchemaError(
            f"A dict has the key {name!r}, but keys must be str or int, and differ as text."
        )
    kind = "ordereddict" if isinstance(data, collections.OrderedDict) else "dict"
    return kind if isinstance(name, str) else kind + INT_KEY


def sequence_tag(data: list[Any] | tuple[Any, ...]) -> str:
    if hasattr(data, "_fields"):
        return f"tuple {json.dumps({'class': class_label(type(data))})}"
    return "list" if isinstance(data, list) else "tuple"


class Container:
    """Makes one container of a row's structure."""

    def __init__(self, tag: str, ndim: int) -> None:
        self.kind, _, text = tag.partition(" ")
        self._details = details = json.loads(text) if text else {}
        self._ndim = ndim
        self.is_collection = self.kind == TENSORDICT
        self.extra_shape = tuple(details.get("batch", ()))
        self.class_label: str = details.get("class", "")
        self._class: type | None = None

    @property
    def is_tensorclass(self) -> bool:
        return self.is_collection and self._class is not None

    def choose_class(self, key: Key, entries: Collection[str], given: GivenClasses) -> None:
        """Find the class that the tag names, now that the container's `entries` are known."""
        if self.class_label:
            is_tuple = not self.is_collection
            self._class = find_class(self.class_label, key, entries, given, is_tuple=is_tuple)

    def make(self, items: dict[Any, Any], lead: Shape, own_axes: int, has_lazy_text: bool) -> Any:
        """The last `own_axes` of `lead` are the storage's own, and keep their names.

        A tensordict with lazy text in or below `items` becomes a `TextView`.
        """
        if self.is_collection:
            return self._make_collection(items, lead, own_axes, has_lazy_text)
        if self.kind in ("list", "tuple"):
            values = [items[name] for name in sorted(items, key=int)]
            if self._class is not None:
                return self._class(*values)
            return values if self.kind == "list" else tuple(values)
        return collections.OrderedDict(items) if self.kind == "ordereddict" else items

    def _make_collection(
        self, items: dict[str, Any], lead: Shape, own_axes: int, has_lazy_text: bool
    ) -> Any:
        size = torch.Size((*lead, *self.extra_shape))
        if "stack" in self._details:
            members = (items[name] for name in sorted(items, key=int))
            stack = LazyStackedTensorDict(*members, stack_dim=len(lead) + self._details["stack"])
            return uncached(stack) if has_lazy_text else stack
        names = self._details.get("names")
        if names is not None:
            names = [*[None] * (len(lead) - own_axes), *names[self._ndim - own_axes :]]
        data = tensordicts.from_entries(items, size)
        if names is not None and any(names):
            data.names = names
        if has_lazy_text:
            data = with_text(data)
        if self._class is not None:
            return tensordicts.wrap_in_tensorclass(self._class, data)
        return data
