"""What a few rows would add to a store, found by cutting and compressing them in memory."""

from collections.abc import Mapping

import numpy as np

from rbstorage.format.manifest import Manifest
from rbstorage.format.schema import Batch, Key, is_next_of
from rbstorage.format.shards.codecs import trial_ratio
from rbstorage.format.shards.record import ENTRY
from rbstorage.kernel import find_distinct
from rbstorage.space.forecast import Rate

MOST_BYTES = 2**26
FEWEST_ROWS_TO_MEASURE = 16
_MOST_PLANES_COMPRESSED = 256

# By key, arrays with one axis for the rows.
Rows = Mapping[Key, np.ndarray]


def first_rows(batch: Batch) -> Rows:
    """Of a batch's tensors, as many rows as a trial takes."""
    leaves = [leaf for leaf in batch.values() if leaf.field.row_bytes]
    most_rows = MOST_BYTES // max(sum(leaf.field.row_bytes for leaf in leaves), 1) + 1
    rows = {}
    for field, values in leaves:
        lead = values.shape[: values.ndim - len(field.shape)]
        values = values[: most_rows // max(int(np.prod(lead[1:])), 1) + 1] if lead else values
        rows[field.key] = values.reshape(-1, *field.shape)
    return rows


def trial_rate(manifest: Manifest, rows: Rows, codec: str, *, trusts_next: bool = False) -> Rate:
    """For the images of `manifest`. The first half of the rows only warms the store up.

    A few rows cannot show that the next step repeats what is under "next". If the caller
    `trusts_next`, that is assumed.
    """
    rate = Rate()
    for number, kind in enumerate(manifest.kinds):
        columns = [c for c in manifest.columns if c.kind == number and c.field.key in rows]
        count = min((len(rows[column.field.key]) for column in columns), default=0)
        if not count or not kind.plane_bytes:
            continue
        is_few = count < FEWEST_ROWS_TO_MEASURE
        if is_few and trusts_next:
            columns = [column for column in columns if not is_next_of(column.field.key, rows)]
        arrays = [
            c.layout.arrange(rows[c.field.key], len(c.field.shape)) for c in columns if c.layout
        ]
        lags = np.zeros(sum(column.row_shape[0] for column in columns), np.int64)
        found = find_distinct(arrays, count, (len(kind.shape), kind.plane_bytes), lags)
        start = 0 if is_few else count // 2
        planes = (len(found.planes) - found.which[:start].max(initial=-1) - 1) / (count - start)
        tried = list(found.planes[-_MOST_PLANES_COMPRESSED:])
        ratio = min(trial_ratio(tried, kind, codec, max(round(planes), 1)), 1)
        sizes = (share * kind.plane_bytes + ENTRY.itemsize for share in (1, ratio))
        rate = rate.plus(Rate(1, *sizes).times(float(planes)))
    return rate
