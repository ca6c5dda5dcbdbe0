"""Between nested dicts of arrays and the store's flat columns.

Nothing here changes the store, so data that is refused has changed nothing. `lead` is the shape of
the rows of a write or a read: each value has that shape, followed by the shape of one row.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rbstorage.casting import cast_array
from rbstorage.errors import SchemaError
from rbstorage.format.manifest import Column
from rbstorage.format.schema import (
    CARRIERS,
    INDEX_KEY,
    MAX_DEPTH,
    WRITER_KEY,
    Field,
    Key,
    Leaf,
    mismatch,
    show_key,
    show_keys,
    squeezed,
    wrong_lead,
)
from rbstorage.pool import RowDecoder
from rbstorage.store import Schema, Write, copy_of_tensor

Shape = tuple[int, ...]
Leaves = dict[Key, Any]

# Users neither give nor get these. Rows that torchrl wrote have an "index".
OWN_KEYS = (INDEX_KEY, WRITER_KEY)
# With this tag on its dicts, `rbstorage.open` gives the rows to torchrl's samplers as they expect.
_CONTAINER = "tensordict"


def leaves_of(data: Any) -> Leaves:
    """Return the values of a nested dict by their keys."""
    if not isinstance(data, Mapping):
        raise SchemaError(
            f"Rows must be a dict, not a {type(data).__name__}. Nothing was written. Give each "
            'value a name, as in {"obs": obs, "action": action}.'
        )
    leaves: Leaves = {}
    _add_leaves(data, (), leaves)
    if not leaves:
        raise SchemaError("The dict has no values, so nothing was written.")
    for key in OWN_KEYS:
        if key[0] in data:
            raise SchemaError(
                f"The key {show_key(key)} is the buffer's own. Nothing was written. Remove it from "
                "the dict, or give it another name."
            )
    return leaves


def _add_leaves(node: Mapping[Any, Any], parent: Key, leaves: Leaves) -> None:
    if len(parent) > MAX_DEPTH:
        raise SchemaError(f"{show_key(parent)} is nested past the limit of {MAX_DEPTH} levels.")
    for name, value in node.items():
        if not isinstance(name, str):
            raise SchemaError(f"A dict has the key {name!r}, but keys must be str.")
        key = (*parent, name)
        if type(value) is not np.ndarray and hasattr(value, "items"):
            _add_leaves(value, key, leaves)
        else:
            leaves[key] = value


def as_array(key: Key, value: Any) -> np.ndarray:
    """Return a number, a list or any library's array as an array of numbers."""
    try:
        if hasattr(value, "untyped_storage"):  # A tensor of torch's.
            array = copy_of_tensor(value.untyped_storage().data_ptr, lambda: np.asarray(value))
        else:
            array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SchemaError(
            f"{show_key(key)} is a {type(value).__name__} that numpy cannot make one array of: "
            f"{error} Nothing was written."
        ) from None
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        what = f"an array of {array.dtype}" if array.ndim else f"a {type(value).__name__}"
        raise SchemaError(
            f"{show_key(key)} is {what}, but only numpy's bools, integers and floats of up to 64 "
            "bits can be stored. Nothing was written. Convert it to those, or leave it out."
        )
    return array


def new_field(key: Key, dtype: np.dtype, shape: Shape) -> Field:
    return Field(key, dtype.name, shape, (_CONTAINER,) * len(key))


def matched(
    value: Any, field: Field, lead: Shape, *, is_patch: bool = False, checks_scale: bool = True
) -> np.ndarray:
    """Return `value` in the dtype of `field` and in the shape of `lead` rows of it.

    Axes of length 1 may be missing or extra. A patch may also be one number or one row, for all.
    """
    array = value if type(value) is np.ndarray else as_array(field.key, value)
    shape = lead + field.shape
    if array.dtype != CARRIERS[field.dtype]:
        row_shape = array.shape[len(lead) :]
        array = cast_array(as_array(field.key, array), field, row_shape, checks_scale=checks_scale)
    if array.shape == shape:
        return array
    has_lead = array.shape[: len(lead)] == lead
    if (has_lead or not squeezed(lead)) and squeezed(array.shape) == squeezed(shape):
        return array.reshape(shape)
    if is_patch and (array.shape == () or (array.shape == field.shape and not has_lead)):
        return np.broadcast_to(array, shape)
    if not has_lead:
        raise wrong_lead(field.key, array.shape, lead)
    raise mismatch(field, array.dtype.name, array.shape[len(lead) :])


def _new_leaf(key: Key, value: Any, lead: Shape) -> Leaf:
    array = as_array(key, value)
    if array.shape[: len(lead)] != lead:
        raise wrong_lead(key, array.shape, lead)
    field = new_field(key, array.dtype, array.shape[len(lead) :])
    return Leaf(field, matched(array, field, lead))


def _check_keys(schema: Schema, leaves: Leaves, *, is_patch: bool) -> None:
    """A key that is misspelt or forgotten would otherwise read as zero in some rows."""
    stored = [column.field.key for column in decoder_of(schema).columns]
    new = [key for key in leaves if key not in stored and key not in OWN_KEYS]
    missing = [] if is_patch else [key for key in stored if key not in leaves]
    faults = [
        f"{show_keys(keys)} is {what}"
        for keys, what in ((new, "new"), (missing, "missing"))
        if keys
    ]
    if faults:
        raise SchemaError(
            f"The rows have {show_keys(stored, 12)}, but {' and '.join(faults)}. Nothing was "
            "written. Give every step the same keys, from the first on."
        )


def write_of(
    schema: Schema,
    leaves: Leaves,
    rows: np.ndarray | int,
    lead: Shape,
    step_shape: Shape,
    *,
    is_patch: bool = False,
    declared: Mapping[Key, Field] | None = None,
) -> Write:
    """Return the write that puts `leaves` in `rows`. A patch leaves the other keys alone.

    The first write sets the keys, unless they are `declared`. Declared images have a known scale.
    """
    by_key, new = schema.by_key, {}
    values: list[Any] = [None] * len(by_key)
    for key, value in leaves.items():
        column = by_key.get(key)
        field = column.field if column else declared and declared.get(key)
        if field:
            value = matched(value, field, lead, is_patch=is_patch, checks_scale=declared is None)
        if column:
            values[column.number] = value
        else:
            new[key] = Leaf(field, value) if field else _new_leaf(key, value, lead)
    if not new and (is_patch or len(leaves) == len(values)):
        return Write(rows, values, step_shape, not is_patch, schema)
    if by_key and declared is None:
        _check_keys(schema, leaves, is_patch=is_patch)
    given = (column for column in schema.columns if values[column.number] is not None)
    batch = {column.field.key: Leaf(column.field, values[column.number]) for column in given}
    return Write(rows, batch | new, step_shape, not is_patch)


@functools.lru_cache(maxsize=256)
def decoder_of(schema: Schema, prefix: Key = ()) -> RowDecoder:
    """Return what reads the user's keys that start with `prefix`."""
    columns = (column for column in schema.with_values if column.field.key not in OWN_KEYS)
    return RowDecoder([each for each in columns if each.field.key[: len(prefix)] == prefix])


def nested(columns: Sequence[Column], arrays: Sequence[np.ndarray], lead: Shape) -> dict[str, Any]:
    """Return a nested dict of `arrays`, which are flat along their rows."""
    root: dict[str, Any] = {}
    for column, array in zip(columns, arrays, strict=True):
        node, key = root, column.field.key
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = array if len(lead) == 1 else array.reshape(lead + column.field.shape)
    return root
