"""The text of a view, which is read from the store each time it is used, and only for those rows.

An *element* is one value as tensordict sees it. A row has one for each key, unless the key's
tensordict has batch dimensions of its own, such as one for agents. A *position* numbers the
elements of a key through the whole ring. Positions are a lazy tensor, so torch does the indexing.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack
from tensordict.utils import is_non_tensor

from rbstorage.adapter.compat.text.leaves import Names, ReadOnlyStack, named, read_only, stack_of
from rbstorage.adapter.compat.text.view import Text
from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.json_values import decode_value, encode_values
from rbstorage.adapter.view.lazy_rows import LazyRows, lazy_rows
from rbstorage.adapter.view.windows import RowSource
from rbstorage.errors import SchemaError
from rbstorage.format.schema import Key, show_key


class TextSource(Protocol):
    """The JSON texts of one key, one for each flat row number."""

    key: Key

    def read(self, rows: np.ndarray) -> np.ndarray: ...

    def write(self, rows: np.ndarray, texts: np.ndarray) -> None: ...

    def version(self) -> int:
        """It changes with every write."""

    def edit(self, action: Callable[[], None]) -> None:
        """As `RowSource.edit`."""


def lazy_text(source: TextSource, lead: Shape, extra: Shape, is_field: bool = False) -> "LazyText":
    """The text of a tensordict whose batch size is `lead` for the rows, and `extra` within one.

    If it `is_field` of a tensorclass, rows that all have one value give that value, and no list.
    """
    elements = _Elements(source, extra, is_field)
    return LazyText(elements, lazy_rows(_Positions(source.key, extra), lead))


def pytree_text(source: TextSource, lead: Shape) -> Any:
    """A dict or tuple cannot read on demand, so here the leaf itself does."""
    if not math.prod(lead):
        return NonTensorData(data=None, batch_size=lead, device="cpu")
    if not any(source.read(np.arange(count)).any() for count in (1, math.prod(lead))):
        return None
    return ReadOnlyStack.of(lazy_text(source, lead, ()))


class _Positions(RowSource):
    """The source whose every element holds its own position."""

    dtype = torch.int64

    def __init__(self, key: Key, extra: Shape) -> None:
        self.key, self.row_shape = show_key(key), extra

    def read(self, rows: np.ndarray) -> torch.Tensor:
        count = math.prod(self.row_shape)
        positions = np.add.outer(rows * count, np.arange(count))
        return torch.from_numpy(positions.reshape(len(rows), *self.row_shape))


class _Elements:
    """A source by position: it splits the text of a row into its elements, and joins them."""

    def __init__(self, source: TextSource, extra: Shape, is_field: bool) -> None:
        self.source, self.extra, self._count = source, extra, math.prod(extra)
        self.is_field = is_field

    def read(self, positions: np.ndarray) -> np.ndarray:
        if not self.extra:
            return self.source.read(positions)
        rows, places = np.unique(positions // self._count, return_inverse=True)
        return self._split(rows)[places, positions % self._count]

    def write(self, positions: np.ndarray, texts: np.ndarray) -> None:
        if not self.extra:
            self.source.write(positions, texts)
            return
        rows, places = np.unique(positions // self._count, return_inverse=True)
        elements = self._split(rows)
        elements[places, positions % self._count] = texts
        values = _decode(elements.reshape(len(rows), *self.extra))
        self.source.write(rows, encode_values(self.source.key, values, rows.shape))

    def _split(self, rows: np.ndarray) -> np.ndarray:
        values = _decode(self.source.read(rows))
        for size in self.extra:
            values = [
                part
                for each in values
                for part in (
                    each if isinstance(each, list) and len(each) == size else [each] * size
                )
            ]
        return encode_values(self.source.key, values, (len(rows), self._count)).copy()


class LazyText(Text):
    """With `texts` it is a copy instead, and its positions are indices of that array."""

    def __init__(
        self, elements: _Elements, positions: torch.Tensor, texts: np.ndarray | None = None
    ) -> None:
        self._elements, self.positions, self._texts = elements, positions, texts
        self._source = elements.source

    @property
    def shape(self) -> torch.Size:
        return self.positions.shape

    def version(self) -> int:
        return self._source.version() if self._texts is None else 0

    def _read(self, positions: torch.Tensor) -> np.ndarray:
        flat = positions.numpy().reshape(-1)
        texts = self._elements.read(flat) if self._texts is None else self._texts[flat]
        return texts.reshape(positions.shape)

    def _single(self, texts: np.ndarray) -> NonTensorData | None:
        """One object for all of `texts`, where a sample of the same rows would have one."""
        is_uniform = self._elements.is_field and texts.size and len(set(texts.flat)) == 1
        if texts.ndim and not is_uniform:
            return None
        return NonTensorData(data=decode_value(texts.flat[0]), batch_size=texts.shape, device="cpu")

    def at(self, positions: torch.Tensor, names: Names) -> Any:
        if isinstance(positions, LazyRows):
            return LazyText(self._elements, positions)
        texts = self._read(positions)
        single = self._single(texts)
        return named(stack_of(_decode(texts), texts.shape) if single is None else single, names)

    def leaf(self, names: Names) -> Any:
        texts = self._read(self.positions)
        places = torch.arange(texts.size, device="cpu").view(texts.shape)
        values, single = LazyText(self._elements, places, texts.reshape(-1)), self._single(texts)
        if single is None:
            return ReadOnlyStack.of(values, names)
        return read_only(single, values, names)

    def tolist(self) -> Any:
        return _decode(self._read(self.positions))

    def pick(self, index: Any) -> Any:
        picked = LazyText(self._elements, self.positions[index], self._texts)
        parts = index if isinstance(index, tuple) else (index,)
        if not all(each is None or each is ... or type(each) in (int, slice) for each in parts):
            return stack_of(picked.tolist(), picked.shape)
        if picked.shape:
            return ReadOnlyStack.of(picked)
        return read_only(stack_of(picked.tolist(), ()), picked)

    def refuse(self) -> NoReturn:
        raise SchemaError(
            f"{show_key(self._source.key)} is text that was taken out of a view, so a change to it "
            "could not reach the storage. Store text with rb.set_at_(key, value, index) or "
            "rb[index] = ..., or change a copy: list(text) or .clone()."
        )

    def prepare_write(self, index: Any, value: Any) -> Callable[[], None]:
        positions = self.positions[index].numpy()
        texts = _encode(self._source.key, value, positions.shape)

        def write() -> None:
            if positions.size:
                self._source.edit(
                    lambda: self._elements.write(positions.flatten(), texts.flatten())
                )

        return write


def _decode(texts: np.ndarray) -> Any:
    """Nested lists of values."""
    if texts.ndim > 1:
        return list(map(_decode, texts))
    return list(map(decode_value, texts)) if texts.ndim else decode_value(texts.item())


def _encode(key: Key, value: Any, shape: Shape) -> np.ndarray:
    """A stack or a list has a value for each element, and anything else is one value for all."""
    if isinstance(value, NonTensorStack):
        given, values = tuple(value.shape), [value.tolist()]
        for _ in given:
            values = [each for part in values for each in part]
        texts = encode_values(key, values, given)
    elif isinstance(value, list) and shape:
        parts = [_encode(key, each, shape[1:]) for each in value]
        texts = np.stack(parts) if parts else np.empty((0, *shape[1:]), object)
    else:
        texts = encode_values(key, [value.data if is_non_tensor(value) else value], ())
    try:
        return np.broadcast_to(texts, shape)
    except ValueError:
        raise SchemaError(
            f"{show_key(key)} was given text of shape {texts.shape} for rows of shape {shape}. "
            "Nothing was written. Give a value for each row, or one NonTensorData for all."
        ) from None
