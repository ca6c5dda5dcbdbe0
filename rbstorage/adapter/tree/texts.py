"""Between values that are not tensors and the JSON texts that the store keeps for them.

None is the empty text, which is also what a row holds for a key that it was written without.
"""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import NonTensorData, NonTensorStack

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.containers import Container
from rbstorage.errors import SchemaError
from rbstorage.format.schema import MAX_DEPTH, Key, check_value_bytes, show_key


def _is_json(value: Any, depth: int = 0) -> bool:
    if depth > MAX_DEPTH:
        return False
    if isinstance(value, list):
        return all(_is_json(item, depth + 1) for item in value)
    if isinstance(value, dict):
        return all(type(name) is str and _is_json(item, depth + 1) for name, item in value.items())
    if isinstance(value, np.generic):
        value = value.item()
    return value is None or type(value) in (str, bool, int, float)


def encode_values(key: Key, values: list[Any], shape: Shape) -> np.ndarray:
    """JSON texts as an array of `shape`; a single value stands for all."""
    texts = []
    for value in values:
        if not _is_json(value):
            raise SchemaError(
                f"{show_key(key)} holds a {type(value).__name__} that is not made of str, int, "
                "float, bool, None, lists and dicts with str keys, so it cannot be stored without "
                "pickle. Convert it, or drop the key with an inverse ExcludeTransform."
            )
        texts.append(b"" if value is None else json.dumps(value, default=np.generic.item).encode())
        check_value_bytes(key, len(texts[-1]))
    array = np.array(texts, object)
    return array.reshape(shape) if len(texts) == math.prod(shape) else np.broadcast_to(array, shape)


def _decode(text: bytes) -> Any:
    return json.loads(text) if text else None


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


def decode_values(texts: np.ndarray, parent: Container | None, *, is_view: bool) -> Any:
    """`texts` as the non-tensor data that `parent` would hold.

    A batch has one object for each row, even if they are equal. A view covers the whole ring, so
    rows with equal texts share an object.
    """
    extra = parent.extra_shape if parent else ()
    if not texts.size:
        return NonTensorData(data=None, batch_size=(*texts.shape, *extra), device="cpu")
    first = texts.flat[0]
    is_uniform = not extra and len(set(texts.flat)) == 1
    if parent is None or not parent.is_collection:
        if not texts.ndim or (is_uniform and not first):
            return _decode(first)
    elif is_uniform and (is_view or parent.is_tensorclass):
        return NonTensorData(data=_decode(first), batch_size=texts.shape, device="cpu")

    def make(text: bytes) -> Any:
        return _nest(_decode(text), extra)

    return _stack(texts, functools.cache(make) if is_view else make)
