"""What a row is made of, and the batches that are written and read."""

import json
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rbstorage.errors import SchemaError
from rbstorage.units import format_size

Key = tuple[str, ...]

# torchrl's writers keep their cursor in a C int.
MAX_ROWS = 2**31 - 1
MAX_NDIM = 8
MAX_KEYS = 1024
# torchrl's writers add this key to each row, so it does not count as one of the user's.
INDEX_KEY = ("index",)
# An `ArrayBuffer` adds this one once a second process or thread writes. It is zero for the first.
WRITER_KEY = ("rbstorage_writer",)
_NEXT_PREFIX = "next_"
MAX_COLUMNS = MAX_KEYS + 1
MAX_DEPTH = 16
MAX_AXES = 20
MAX_NAME_LENGTH = 1024
MAX_VALUE_BYTES = 2**28

_NUMPY_DTYPES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# The numpy type that carries each type's bits.
CARRIERS: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in _NUMPY_DTYPES.split()},
    **{f"float8_{name}": np.dtype("uint8") for name in _FLOAT8},
    "bfloat16": np.dtype("uint16"),
    "complex32": np.dtype("uint32"),
}
# The dtype of values that are stored as JSON text, each of its own length.
JSON = "json"


def dense_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    """As an array would hold it; 0 for JSON."""
    return 0 if dtype == JSON else CARRIERS[dtype].itemsize * math.prod(shape)


@dataclass(frozen=True)
class Field:
    """One key of a row. `containers` names what holds each part of the key, for the adapter.

    An empty container is a field of no bytes, with one more container than its key has parts.
    """

    key: Key
    dtype: str
    shape: tuple[int, ...]
    containers: tuple[str, ...]

    @cached_property
    def row_bytes(self) -> int:
        return dense_bytes(self.dtype, self.shape)

    @property
    def is_empty_container(self) -> bool:
        return len(self.containers) > len(self.key)

    @property
    def may_be_missing(self) -> bool:
        """Whether a write may lack it, or be the first to have it, without a warning."""
        return self.is_empty_container or self.key == WRITER_KEY


class Leaf(NamedTuple):
    """`values` is an array of shape `(*lead, *field.shape)`, in the dtype's carrier.

    For JSON it is an object array of UTF-8 texts, where b"" stands for null.
    """

    field: Field
    values: Any


Batch = dict[Key, Leaf]


def is_next(key: Key) -> bool:
    """torchrl keeps the outcome of a step under "next", and other loops in keys like "next_obs"."""
    return key[:1] == ("next",) or (bool(key) and key[0].startswith(_NEXT_PREFIX))


def without_next(key: Key) -> Key:
    if not is_next(key):
        return key
    return key[1:] if key[0] == "next" else (key[0].removeprefix(_NEXT_PREFIX), *key[1:])


def next_key(key: Key, keys: Container[Key]) -> Key:
    """Return the key that has the same value a step later: one of `keys`, if it is among them."""
    prefixed = (_NEXT_PREFIX + key[0], *key[1:]) if key else key
    return prefixed if key and prefixed in keys else ("next", *key)


def is_next_of(key: Key, keys: Container[Key]) -> bool:
    """Whether it is one of `keys`, a step later."""
    return is_next(key) and without_next(key) in keys


def show_key(key: Key) -> str:
    """A key as users type it."""
    parts = [json.dumps(part, ensure_ascii=not part.isprintable()) for part in key]
    if len(parts) > 1:
        return f"({', '.join(parts)})"
    return parts[0] if parts else "the data"


def show_keys(keys: Iterable[Key], most: int = 4) -> str:
    shown = [show_key(key) for key in keys]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def mismatch(stored: Field, dtype: str, shape: Iterable[int]) -> SchemaError:
    return SchemaError(
        f"{show_key(stored.key)} holds {stored.dtype} of shape {stored.shape} in each row, but "
        f"received {dtype} of shape {tuple(shape)}. Nothing was written. Convert it to match "
        "the first write, or store it under another key."
    )


def wrong_lead(key: Key, shape: Iterable[int], lead: tuple[int, ...]) -> SchemaError:
    return SchemaError(
        f"{show_key(key)} has shape {tuple(shape)}, but the write is for {lead} rows, so its shape "
        "must start with that. Nothing was written."
    )


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def check_fields(fields: list[Field]) -> None:
    """Refuse a schema that is past the limits, or that uses one key as a value and a container."""
    if (count := sum(field.key != INDEX_KEY for field in fields)) > MAX_KEYS:
        raise SchemaError(
            f"A row may have {MAX_KEYS:,} keys, but this has {count:,}. "
            "Stack similar keys into one tensor."
        )
    values = {field.key for field in fields if not field.is_empty_container}
    for field in fields:
        name = show_key(field.key)[:200]
        limits = (
            ("levels of nesting", len(field.key), MAX_DEPTH),
            ("axes", len(field.shape), MAX_AXES),
            ("characters in a name", max(map(len, field.key), default=0), MAX_NAME_LENGTH),
        )
        for what, count, most in limits:
            if count > most:
                raise SchemaError(f"{name} has {count:,} {what}, but the limit is {most:,}.")
        check_value_bytes(field.key, field.row_bytes)
        for length in range(len(field.key)):
            if field.key[:length] in values:
                raise SchemaError(
                    f"{show_key(field.key[:length])} is a value in some rows, but holds {name} in "
                    "others. Nothing was written. Give every write the same structure."
                )


def check_value_bytes(key: Key, size: int) -> None:
    if size > MAX_VALUE_BYTES:
        raise SchemaError(
            f"{show_key(key)} takes {format_size(size, beside=MAX_VALUE_BYTES)} in each row, but "
            f"the limit is {format_size(MAX_VALUE_BYTES, beside=size)}. If this is a batch, use "
            "extend(), not add()."
        )
