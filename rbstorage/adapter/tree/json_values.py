"""Between values that are not tensors and the JSON texts that the store keeps for them.

None is the empty text, which is also what a row holds for a key that it was written without.
"""

import json
import math
from typing import Any

import numpy as np

from rbstorage.adapter.indexing import Shape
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


def decode_value(text: bytes) -> Any:
    return json.loads(text) if text else None
