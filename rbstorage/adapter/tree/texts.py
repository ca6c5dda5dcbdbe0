"""From stored JSON texts to the non-tensor data of a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import NonTensorData, NonTensorStack

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.containers import Container
from rbstorage.adapter.tree.json_values import decode_value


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


def decode_values(texts: np.ndarray, parent: Container | None) -> Any:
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
