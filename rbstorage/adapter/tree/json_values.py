"""Between values that are not tensors and the JSON texts that the store keeps for them.

None is the empty text, which is also what a row holds for a key that it was written without.

A tuple is a JSON array with a tab after its opening bracket. `json.dumps` writes no tab, even in a
string, so no other text can be mistaken for one, and any JSON parser reads it as a list.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rbstorage.adapter.indexing import Shape
from rbstorage.errors import SchemaError
from rbstorage.format.schema import MAX_DEPTH, Key, check_value_bytes, show_key

_TUPLE_START = b"[\t"
# Strings are matched so that the brackets inside them are passed over.
_STRING_OR_ARRAY_START = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|(\[\t?)')


class _NotJson(Exception):
    """Its argument says what was found."""


def _has_tuples(value: Any, depth: int = 0) -> bool:
    """Raises `_NotJson` for a value that would not read back as it is."""
    if depth > MAX_DEPTH:
        raise _NotJson(f"a value nested past the limit of {MAX_DEPTH} levels")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (str, bool, int, float):
        return False
    if isinstance(value, dict):
        for name in value:
            if type(name) is not str:
                raise _NotJson(f"a dict with a key of type {type(name).__name__}")
    elif not isinstance(value, list) and type(value) is not tuple:
        raise _NotJson(f"a {type(value).__name__}")
    found = type(value) is tuple
    for item in value.values() if isinstance(value, dict) else value:
        found |= _has_tuples(item, depth + 1)
    return found


def _plain_json(value: Any) -> str:
    return json.dumps(value, default=np.generic.item)


def _marked_json(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{json.dumps(name)}: {_marked_json(item)}" for name, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list | tuple):
        start = "[" if isinstance(value, list) else _TUPLE_START.decode()
        return start + ", ".join(map(_marked_json, value)) + "]"
    return _plain_json(value)


def encode_values(key: Key, values: list[Any], shape: Shape) -> np.ndarray:
    """JSON texts as an array of `shape`; a single value stands for all."""
    texts = []
    for value in values:
        try:
            encode = _marked_json if _has_tuples(value) else _plain_json
        except _NotJson as found:
            raise SchemaError(
                f"{show_key(key)} holds {found}, which cannot be stored without pickle. Convert "
                "it to str, int, float, bool, None, lists, plain tuples and dicts with str keys, "
                "or drop the key with an inverse ExcludeTransform."
            ) from None
        texts.append(b"" if value is None else encode(value).encode())
        check_value_bytes(key, len(texts[-1]))
    array = np.array(texts, object)
    return array.reshape(shape) if len(texts) == math.prod(shape) else np.broadcast_to(array, shape)


def decode_value(text: bytes) -> Any:
    value = json.loads(text) if text else None
    if _TUPLE_START not in text:
        return value
    return _with_tuples(value, filter(None, _STRING_OR_ARRAY_START.findall(text)))


def _with_tuples(value: Any, starts: Iterator[bytes]) -> Any:
    """`starts` has the opening of each array, in the order of the text."""
    if isinstance(value, dict):
        return {name: _with_tuples(item, starts) for name, item in value.items()}
    if isinstance(value, list):
        kind = tuple if next(starts) == _TUPLE_START else list
        return kind([_with_tuples(item, starts) for item in value])
    return value
