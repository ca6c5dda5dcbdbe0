"""The tensordict of a view that has text anywhere below it.

It holds each text key as a `Text`, which has read nothing. Asking for the key gives the rows' text
as it is at that moment, and the in-place methods store what they are given. That also covers a
tensorclass, which hands its methods to the tensordict inside it.

Indexing and reshaping are left to tensordict, which is shown each text's tensor of positions in
its place. Where tensors come out as views, so do the positions, and the text stays in the store.
Where tensors are copied, the text is copied with them, and the result is a plain `TensorDict`.
"""

import copyreg
import functools
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection, is_tensorclass
from tensordict.utils import is_non_tensor, unravel_key
from torch.utils import _pytree

from rbstorage.adapter.compat.tensordicts import from_entries, unwrap_tensorclass
from rbstorage.adapter.compat.text.leaves import Names
from rbstorage.format.schema import Key

# Their results have the same keys, or some of them.
_DERIVING = (
    *("_index_tensordict", "_unbind", "split", "chunk", "_select", "_exclude"),
    *("_view", "reshape", "flatten", "unflatten", "expand", "_squeeze", "_unsqueeze"),
    *("_permute", "_transpose", "movedim", "tensor_split", "detach", "_data"),
    *("_clone", "contiguous", "to_tensordict"),
)
# They visit every value, but have no use for text.
_BOOKKEEPING = (
    *("_propagate_lock", "_propagate_unlock", "_rename_subtds", "_collect_subtd_names"),
    *("_erase_names", "is_empty", "share_memory_"),
)


class Text:
    """Some elements of one text key, which are still in the store."""

    positions: torch.Tensor
    """Where each element is in the store."""

    def at(self, positions: torch.Tensor, names: Names) -> Any:
        """Another `Text` for a view of `self.positions`, and ordinary data for a copy."""
        raise NotImplementedError

    def leaf(self, names: Names) -> Any:
        """The values of this moment, as non-tensor data that refuses writes."""
        raise NotImplementedError

    def prepare_write(self, index: Any, value: Any) -> Callable[[], None]:
        """Check and encode `value`, and return the function that stores it."""
        raise NotImplementedError


class _Entries(MutableMapping[str, Any]):
    """Takes the place of a tensordict's dict of values, so that no `Text` gets out."""

    def __init__(self, held: dict[str, Any], names: Names) -> None:
        self.held, self.names = held, names
        # The threads that are shown positions in place of text.
        self.shown_to: set[int] = set()

    @property
    def shows_positions(self) -> bool:
        return threading.get_ident() in self.shown_to

    def subtree(self, path: Key = ()) -> Iterator[tuple[Key, "_Entries"]]:
        """Those of the tensordicts below, which tensordict's methods reach into, and then these."""
        for name, value in self.held.items():
            if isinstance(value, TextView) and isinstance(value._tensordict, _Entries):
                yield from value._tensordict.subtree((*path, name))
        yield path, self

    def __getitem__(self, name: str) -> Any:
        value = self.held[name]
        if not isinstance(value, Text):
            return uncached(value) if type(value) is LazyStackedTensorDict else value
        return value.positions if self.shows_positions else value.leaf(self.names)

    def __setitem__(self, name: str, value: Any) -> None:
        self.held[name] = value

    def __delitem__(self, name: str) -> None:
        del self.held[name]

    def __contains__(self, name: object) -> bool:
        return name in self.held

    def __iter__(self) -> Iterator[str]:
        return iter(self.held)

    def __len__(self) -> int:
        return len(self.held)


class _NoCache(dict[str, Any]):
    def __missing__(self, name: str) -> dict[Any, Any]:
        return {}


def uncached(stack: LazyStackedTensorDict) -> LazyStackedTensorDict:
    """A locked stack would go on giving the text that it first got from its members."""
    stack._cache = _NoCache()
    return stack


def _held(data: Any) -> dict[str, Any]:
    entries = data._tensordict
    return entries.held if isinstance(entries, _Entries) else entries


def _inner(data: Any) -> Any:
    return unwrap_tensorclass(data) if is_tensorclass(data) and not is_non_tensor(data) else data


def _has_text(value: Any) -> bool:
    value = _inner(value)
    if type(value) is LazyStackedTensorDict:
        return any(map(_has_text, value.tensordicts))
    return isinstance(value, Text | TextView)


def with_text(data: TensorDict) -> TensorDict:
    """Turn `data` into a `TextView`, if there is a `Text` in or below it."""
    held = _held(data)
    if not isinstance(data._tensordict, _Entries) and any(map(_has_text, held.values())):
        data.__class__ = TextView
        data._tensordict = _Entries(held, data._td_dim_names)
    return data


def _text_updates(target: Any, source: Any, key: Key = ()) -> Iterator[tuple[Key, Text, Any]]:
    """Each text in `target` that `source` has a value for, with its key and that value."""
    target, source = _inner(target), _inner(source)
    if isinstance(target, Text):
        yield key, target, source
    elif not is_tensor_collection(source) or is_non_tensor(source):
        return
    elif isinstance(target, TextView):
        for name, value in _held(target).items():
            if _has_text(value) and name in source.keys():  # noqa: SIM118
                yield from _text_updates(value, source.get(name), (*key, name))
    elif _has_text(target):
        for member, part in zip(target.tensordicts, source.unbind(target.stack_dim), strict=True):
            yield from _text_updates(member, part, key)


def _without_text(value: Any) -> Any:
    """The same tensors in the same structure."""
    if not _has_text(value):
        return value
    data = _inner(value)
    if isinstance(data, LazyStackedTensorDict):
        members = map(_without_text, data.tensordicts)
        return LazyStackedTensorDict(*members, stack_dim=data.stack_dim)
    items = _held(data).items()
    rest = {name: _without_text(each) for name, each in items if not isinstance(each, Text)}
    return from_entries(rest, data.batch_size)


def _as_key(key: Any) -> Key:
    key = unravel_key(key)
    return (key,) if isinstance(key, str) else key


class TextView(TensorDict):
    # tensordict makes every derived tensordict with this.
    _new_unsafe = TensorDict._new_unsafe
    # A locked tensordict would keep results that hold the text of an earlier moment.
    _cache = property(lambda self: None, lambda self, cache: None)

    @property  # type: ignore[override]
    def _td_dim_names(self) -> Names:
        return vars(self).get("_td_dim_names")

    @_td_dim_names.setter
    def _td_dim_names(self, names: Names) -> None:
        self.__dict__["_td_dim_names"] = names
        if isinstance(self._tensordict, _Entries):
            self._tensordict.names = names

    def _set_str(self, key: str, value: Any, *, inplace: Any, **options: Any) -> Any:
        target: Any = _held(self).get(key)
        if inplace is False or not _has_text(target):
            return super()._set_str(key, value, inplace=inplace, **options)
        if isinstance(target, Text):
            target.prepare_write(..., value)()
        elif inplace is True:
            # tensordict would turn an error from below into one that names no cause.
            self.update_(TensorDict({key: value}))
        else:
            target.update(value, inplace=True)
        return self

    def _set_at_str(self, key: str, value: Any, idx: Any, **options: Any) -> Any:
        target: Any = _held(self).get(key)
        if not isinstance(target, Text):
            return super()._set_at_str(key, value, idx, **options)
        target.prepare_write(idx, value)()
        return self

    def update_(
        self,
        input_dict_or_td: Any = None,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Any = None,
        **more: Any,
    ) -> Any:
        """tensordict's own may pass over non-tensor data, if there are tensors to copy."""
        if more:
            self.update_(input_dict_or_td, keys_to_update=keys_to_update)
            input_dict_or_td = more
        if input_dict_or_td is None or input_dict_or_td is self:
            return self
        source = _inner(input_dict_or_td)
        source = source if is_tensor_collection(source) else TensorDict(source)
        wanted = None if keys_to_update is None else list(map(_as_key, keys_to_update))
        updates = list(_text_updates(self, source))
        writes = [
            text.prepare_write(..., value)
            for key, text, value in updates
            if wanted is None or any(key[: len(each)] == each for each in wanted)
        ]
        if keys := {key for key, _, _ in updates}:
            if not isinstance(source, TensorDict | LazyStackedTensorDict):
                source = source.to_tensordict()  # One in an HDF5 file cannot leave keys out.
            source = source.exclude(*keys)
            wanted = wanted and [key for key in wanted if key not in keys]
        if not source.is_empty():
            rest = _without_text(self)
            rest.update_(source, clone, non_blocking=non_blocking, keys_to_update=wanted)
        for write in writes:
            write()
        return self

    def _stack_onto_(self, list_item: list[Any], dim: int) -> Any:
        """For `torch.stack(out=view)`, where tensordict would replace the text, not write to it."""
        return self.update_(torch.stack(list_item, dim))

    def flatten_keys(self, separator: str = ".", *args: Any, **kwargs: Any) -> Any:
        def texts(data: TextView, prefix: str) -> Iterator[tuple[str, Text]]:
            for name, value in _held(data).items():
                if isinstance(value, Text):
                    yield prefix + name, value
                elif isinstance(inner := _inner(value), TextView):
                    yield from texts(inner, prefix + name + separator)

        flat_texts = dict(texts(self, ""))
        flat = super().flatten_keys(separator, *args, **kwargs)
        held = _held(flat)
        held.update({name: text for name, text in flat_texts.items() if name in held})
        return with_text(flat)

    def _as_plain(self) -> TensorDict:
        plain = TensorDict.__new__(TensorDict)
        vars(plain).update(vars(self), _tensordict=dict(self._tensordict))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg.dispatch_table[TensorDict](self._as_plain())


def _on_positions(method: Callable[..., Any], *, derives: bool) -> Callable[..., Any]:
    """`method`, shown the positions of each text in its place."""

    @functools.wraps(method)
    def run(self: TextView, *args: Any, **kwargs: Any) -> Any:
        entries = self._tensordict
        if not isinstance(entries, _Entries) or entries.shows_positions:
            return method(self, *args, **kwargs)
        shown = dict(entries.subtree())
        try:
            for each in shown.values():
                each.shown_to.add(threading.get_ident())
            result = method(self, *args, **kwargs)
        finally:
            for each in shown.values():
                each.shown_to.discard(threading.get_ident())
        if derives:
            for part in result if isinstance(result, list | tuple) else (result,):
                for path, origin in shown.items():
                    _restore_text(part, path, origin)
        return result

    return run


def _restore_text(data: TensorDict, path: Key, origin: _Entries) -> None:
    for name in path:
        if name not in _held(data):
            return
        data = _held(data)[name]
    held = _held(data)
    for name, text in origin.held.items():
        if isinstance(text, Text) and isinstance(held.get(name), torch.Tensor):
            held[name] = text.at(held[name], data._td_dim_names)
    with_text(data)


for _name in (*_DERIVING, *_BOOKKEEPING):
    if _method := getattr(TensorDict, _name, None):
        setattr(TextView, _name, _on_positions(_method, derives=_name in _DERIVING))

# `consolidate` and `repr` go by the name of the class, and pytrees by its exact type.
TextView.__name__ = TensorDict.__name__
_PLAIN_NODE = _pytree.SUPPORTED_NODES[TensorDict]
_pytree.register_pytree_node(
    TextView,
    lambda view: _PLAIN_NODE.flatten_fn(view._as_plain()),
    _PLAIN_NODE.unflatten_fn,
    flatten_with_keys_fn=lambda view: _PLAIN_NODE.flatten_with_keys_fn(view._as_plain()),
)
