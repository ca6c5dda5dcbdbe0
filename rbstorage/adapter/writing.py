"""From the arguments of `storage.set` to the one `Write` that the store takes, all or none.

Nothing here changes the store. Before the first write there is no ring yet, so its shape is worked
out from `max_size` and the data's batch shape.
"""

import functools
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.overrides import has_torch_function_unary

from rbstorage.adapter.compat import tensordicts
from rbstorage.adapter.indexing import Shape, any_rows, is_integer, lead_shape
from rbstorage.adapter.tree import TORCH_DTYPES, Flattener, GivenClasses
from rbstorage.errors import SchemaError
from rbstorage.geometry import ring_shape
from rbstorage.options import Options
from rbstorage.store import Schema, Write

# By name: more of the same, or a key's column number, its dtype, its shape in a write, and
# whether the bytes of a contiguous tensor are as the kernel takes them.
_KnownKeys = dict[str, Any]
_ANY_TENSOR = torch.empty(0, device="cpu")


def prepare_write(
    schema: Schema, options: Options, cursor: Any, data: Any, is_whole: bool, classes: GivenClasses
) -> Write:
    """Return the write that puts `data` at `cursor`, and add its classes to `classes`.

    Unless it `is_whole`, the write is a patch, which leaves alone the keys that it lacks.
    """
    shape, ndim, is_first = schema.shape, options.ndim, not schema.columns
    if ndim > 1 and (is_whole or is_first) and not isinstance(cursor, tuple):
        step_shape = _step_shape(data, ndim, is_integer(cursor))
        shape = ring_shape(options.max_size, step_shape) if is_first else (shape[0], *step_shape)
    elif is_first:
        shape = (options.max_size, *[1] * (ndim - 1))
    rows, lead = _rows_at(cursor, shape)
    # Under a mode of torch's, such as `set_default_device`, only `Flattener` can take addresses.
    if shape == schema.shape and not has_torch_function_unary(_ANY_TENSOR):
        values: list[Any] = [None] * len(schema.columns)
        addresses: list[Any] = []
        if _take_values(data, _known_keys(schema, lead), values, addresses):
            return Write(rows, values, shape[1:], is_whole, schema, addresses)
    flattener = Flattener(schema.by_key, ndim, is_patch=not is_whole)
    batch = flattener.flatten(data, lead, as_items=bool(lead) and not is_integer(cursor))
    _note_classes(classes, flattener.classes, is_first=is_first)
    return Write(rows, batch, shape[1:], is_whole, addresses=flattener.addresses)


def _rows_at(cursor: Any, shape: Shape) -> tuple[np.ndarray | int, Shape]:
    """Return the rows of `any_rows`, and their shape. The usual one row stays a plain number."""
    is_tensor = type(cursor) is Tensor and cursor.dtype is torch.int64 and cursor.shape == (1,)
    row = cursor.tolist()[0] if is_tensor else cursor
    if type(row) is int and len(shape) == 1 and 0 <= row < shape[0]:
        return row, (1,) * is_tensor
    rows = any_rows(cursor, shape)
    return rows, rows.shape


@functools.lru_cache(maxsize=64)
def _known_keys(schema: Schema, lead: Shape) -> _KnownKeys:
    root: _KnownKeys = {}
    for column in (column for column in schema.columns if column.field.key):
        node, field = root, column.field
        for name in field.key[:-1]:
            node = node.setdefault(name, {})
        dtype = None if field.is_empty_container else TORCH_DTYPES.get(field.dtype)
        # A complex tensor may be a lazy conjugate.
        is_in_order = column.number not in schema.rearranged and "complex" not in field.dtype
        node[field.key[-1]] = (column.number, dtype, lead + field.shape, is_in_order)
    return root


def _take_values(node: Any, known: Any, values: list[Any], addresses: list[Any]) -> bool:
    """Fill in `values` by column number. False if the data needs any of the work of `Flattener`.

    It needs none if it is a plain tensordict with exactly the stored keys, shapes and dtypes. A
    contiguous tensor is given by its address: making arrays would take as long as the commit.
    """
    if type(node) is not TensorDict or type(known) is not dict:
        return False
    entries = tensordicts.entries(node)
    try:
        for name, value in entries.items():
            expected = known[name]
            if type(value) is not Tensor or type(expected) is not tuple:
                if not _take_values(value, expected, values, addresses):
                    return False
                continue
            number, dtype, shape, is_in_order = expected
            if value.dtype is not dtype or value.shape != shape or not value.is_cpu:
                return False
            is_plain = is_in_order and value.is_contiguous() and not value.is_neg()
            addresses += [value.data_ptr, address := value.data_ptr()]
            values[number] = (is_plain and address) or value.numpy()
    except (KeyError, RuntimeError, TypeError):
        return False  # A key is new, or a tensor is one that `tensors.to_array` must see to.
    return 0 < len(entries) == len(known)


def _note_classes(classes: GivenClasses, found: GivenClasses, *, is_first: bool) -> None:
    """As in the stock storage, rows come back in the class of the first write.

    The classes are noted before the write, so that no reader sees its rows without them.
    """
    if is_first:
        classes.clear()  # Any that are here came with a first write that the store refused.
    for place, kind in found.items():
        if classes.get(place) is None:
            classes[place] = kind


def _step_shape(data: Any, ndim: int, is_one_step: bool) -> Shape:
    """The batch shape of one time step of `data`."""
    is_list = isinstance(data, list) and not is_one_step
    count = ndim - 1 if is_one_step or is_list else ndim
    step_shape = lead_shape(data[0] if is_list else data, count)[count - ndim + 1 :]
    if len(step_shape) != ndim - 1 or 0 in step_shape:
        raise SchemaError(
            f"With ndim={ndim}, each time step must have {ndim - 1} more batch "
            f"dimensions, but the data has the batch shape {lead_shape(data, ndim)}."
        )
    return step_shape


def prepare_schema_write(schema: Schema, ndim: int, step: Any, classes: GivenClasses) -> Write:
    """A write of no rows, which adds the keys of one time `step`."""
    step_shape = lead_shape(step, ndim - 1)
    flattener = Flattener(schema.by_key, ndim, is_patch=False)
    batch = flattener.flatten(step, step_shape, as_items=False)
    _note_classes(classes, flattener.classes, is_first=not schema.columns)
    for key, leaf in batch.items():
        batch[key] = leaf._replace(values=np.zeros((0, *leaf.field.shape), leaf.values.dtype))
    return Write(np.zeros(0, np.int64), batch, step_shape, whole=False)
