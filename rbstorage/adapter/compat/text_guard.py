"""A view that refuses to have its text changed in place.

`rb.set_`, `rb.set_at_` and `rb.update_` call the method of that name on `storage[:]`. Tensors in
that view share the store's memory, but text is a decoded copy, so a write to it would be lost.
Each tensordict of the view that has text anywhere below it is therefore a `TextGuard`. That also
covers a tensorclass, which hands these three methods to the tensordict inside it.

Whatever is made from a guard (a clone, a slice, a pickle) is a plain `TensorDict`.
"""

import copyreg
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch.utils import _pytree

from rbstorage.adapter.compat.tensordicts import CPU
from rbstorage.errors import SchemaError
from rbstorage.format.schema import Key, show_key


class TextGuard(TensorDict):
    # From each text's key within this tensordict to its key within the row.
    _texts: Mapping[Key, Key] = {}

    @classmethod
    def from_entries(
        cls, items: dict[str, Any], batch_size: torch.Size, texts: Mapping[Key, Key]
    ) -> "TextGuard":
        guard = super()._new_unsafe(items, batch_size=batch_size, device=CPU, nested=False)
        guard._texts = texts
        return guard

    def set_(self, key: Any, item: Any, **kwargs: Any) -> Any:
        self._refuse_text([key])
        if isinstance(item, dict | TensorDict):
            # A nested guard would refuse too, but tensordict turns its error into another.
            self._refuse_text(self._texts_in({key: item}))
        return super().set_(key, item, **kwargs)

    def set_at_(self, key: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_text([key])
        return super().set_at_(key, *args, **kwargs)

    def update_(self, input_dict_or_td: Any = None, *args: Any, **kwargs: Any) -> Any:
        keys = kwargs.get("keys_to_update")
        if keys is None and input_dict_or_td is not None:
            keys = self._texts_in(input_dict_or_td)
        self._refuse_text(keys or ())
        return super().update_(input_dict_or_td, *args, **kwargs)

    def _texts_in(self, source: Any) -> list[Key]:
        source = TensorDict(source) if isinstance(source, dict) else source
        return [key for key in self._texts if source.get(key, None) is not None]

    def _refuse_text(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if text := self._texts.get((key,) if isinstance(key, str) else key):
                raise SchemaError(
                    f"{show_key(text)} is text, which set_, set_at_ and update_ cannot change. "
                    "Nothing was written. Leave that key out, or write it with "
                    "rb[index] = TensorDict(...)."
                )

    # tensordict makes every derived tensordict with this.
    _new_unsafe = TensorDict._new_unsafe

    def _as_plain(self) -> TensorDict:
        plain = TensorDict.__new__(TensorDict)
        vars(plain).update({name: each for name, each in vars(self).items() if name != "_texts"})
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg.dispatch_table[TensorDict](self._as_plain())


# `consolidate` and `repr` go by the name of the class, and pytrees by its exact type.
TextGuard.__name__ = TensorDict.__name__
_PLAIN_NODE = _pytree.SUPPORTED_NODES[TensorDict]
_pytree.register_pytree_node(
    TextGuard,
    lambda guard: _PLAIN_NODE.flatten_fn(guard._as_plain()),
    _PLAIN_NODE.unflatten_fn,
    flatten_with_keys_fn=lambda guard: _PLAIN_NODE.flatten_with_keys_fn(guard._as_plain()),
)
