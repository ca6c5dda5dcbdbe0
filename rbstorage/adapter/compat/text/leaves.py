"""The non-tensor data that a view hands out for a text key, which refuses to be changed.

tensordict passes non-tensor data by reference into copies such as `torch.stack([view, view])`. A
leaf that wrote to the store would let such a copy change the buffer, and one that took the write
itself would lose it. Whatever is made from a leaf (a clone, a pickle) is ordinary and writable.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from tensordict import NonTensorData, NonTensorStack
from tensordict.utils import LinkedList

from rbstorage.adapter.compat.tensordicts import CPU

Names = list[str | None] | None


class StackedValues(Protocol):
    """The values under a `ReadOnlyStack`. Each call decodes them anew."""

    @property
    def shape(self) -> torch.Size: ...

    def version(self) -> int:
        """It changes whenever the values may have."""

    def tolist(self) -> Any: ...

    def pick(self, index: Any) -> Any:
        """The non-tensor data at `index`."""

    def refuse(self) -> NoReturn:
        """Raise the error for a write."""


def stack_of(values: Any, shape: tuple[int, ...]) -> Any:
    """Ordinary non-tensor data, with an object for each element of the nested lists."""
    if not shape:
        return NonTensorData(data=values, batch_size=(), device=CPU)
    if not values:
        return NonTensorStack._new_lazy_unsafe(stack_dim=0, device=CPU, batch_size=shape[1:])
    return NonTensorStack(*(stack_of(each, shape[1:]) for each in values))


def named(data: Any, names: Names) -> Any:
    if names and data.numel():
        data.names = names
    return data


class _ReadOnlyFields(dict[str, Any]):
    refuse: Callable[[], NoReturn]

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "data":
            self.refuse()
        super().__setitem__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


def read_only(data: NonTensorData, values: StackedValues, names: Names = None) -> NonTensorData:
    """`data`, which is the one value that all of `values` have."""
    fields = vars(data)["_non_tensordict"] = _ReadOnlyFields(data._non_tensordict)
    fields.refuse = values.refuse
    if values.shape:
        # `set_at_` writes to what this returns.
        vars(data)["maybe_to_stack"] = lambda: ReadOnlyStack.of(values, names)
    return named(data, names)


class ReadOnlyStack(NonTensorStack):
    """It makes its members, which take far longer than their values, only when they are needed."""

    _values: StackedValues
    _names: Names
    _members: tuple[Any, list[Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """tensordict makes derived stacks with `type(self)(...)`."""
        return NonTensorStack(*args, **kwargs)

    _new_lazy_unsafe = NonTensorStack._new_lazy_unsafe

    @classmethod
    def of(cls, values: StackedValues, names: Names = None) -> "ReadOnlyStack":
        stack = object.__new__(cls)
        # An empty stack has the attributes that this version of tensordict expects.
        stack.__dict__.update(vars(stack_of([], (0, *values.shape[1:]))))
        stack._batch_size, stack._td_dim_name = values.shape, names[0] if names else None
        stack._values, stack._names, stack._members = values, names, (None, [])
        return stack

    def _plain(self) -> Any:
        return named(stack_of(self.tolist(), self.batch_size), self._names)

    @property
    def tensordicts(self) -> list[Any]:  # type: ignore[override]
        version = self._values.version()
        if self._members[0] != version:
            self._members = (version, self._plain().tensordicts)
        return self._members[1]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return CPU

    def tolist(self, *, as_linked_list: bool = False, **options: Any) -> Any:
        values = self._values.tolist()
        return self._linked(values, self.ndim) if as_linked_list else values

    def _linked(self, values: list[Any], depth: int) -> LinkedList:
        parts = [self._linked(each, depth - 1) for each in values] if depth > 1 else values
        linked = LinkedList(parts, td=self)
        # The usual reference is weak, and without its stack the list would take writes.
        linked._td = lambda: self
        return linked

    def __getitem__(self, index: Any) -> Any:
        first = index[0] if isinstance(index, tuple) and index else index
        if isinstance(first, str) or self._names:
            return super().__getitem__(index)
        return self._values.pick(index)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._values.refuse()

    __setitem__ = _update = update_at_ = _set_str = _set_at_str = _refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(out := (kwargs or {}).get("out"), cls):
            out._refuse()
        return NonTensorStack.__torch_function__(func, types, args, kwargs)

    def maybe_to_stack(self) -> "ReadOnlyStack":
        return self

    def _memmap_(self, **options: Any) -> Any:
        return self._plain()._memmap_(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # pickle would not take the plain stack's own recipe, which names another class.
        return operator.getitem, ([self._plain()], 0)


# `consolidate`, `memmap` and `repr` go by the name of the class.
ReadOnlyStack.__name__ = NonTensorStack.__name__
