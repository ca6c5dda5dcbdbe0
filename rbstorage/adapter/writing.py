"""From the arguments of `storage.set` to the one `Write` that the store takes, all or none.

Nothing here changes the store. Before the first write there is no ring yet, so its shape is worked
out from `max_size` and the data's batch shape.
"""

from typing import Any

import numpy as np

from rbstorage.adapter.indexing import Shape, any_rows, is_integer, lead_shape
from rbstorage.adapter.tree import Flattener, GivenClasses, flatten_if_known
from rbstorage.errors import SchemaError
from rbstorage.geometry import ring_shape
from rbstorage.options import Options
from rbstorage.store import Schema, Write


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
    rows = any_rows(cursor, shape)
    batch = flatten_if_known(data, schema, rows.shape)
    if batch is None:
        flattener = Flattener(schema.by_key, ndim, is_patch=not is_whole)
        as_items = not is_integer(cursor) and rows.ndim > 0
        batch = flattener.flatten(data, rows.shape, as_items=as_items)
        _note_classes(classes, flattener.classes, is_first=is_first)
    return Write(rows, batch, shape[1:], is_whole)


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
