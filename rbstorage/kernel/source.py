"""A shard as the kernel takes it."""

from typing import Any, NamedTuple

import numpy as np

DIGEST_BYTES = 16
# One slot of a shard's table. `size` holds the encoding in its top two bits.
ENTRY = np.dtype([("digest", "<u8", 2), ("offset", "<u4"), ("size", "<u4")])
ENCODING_SHIFT = 30
SIZE_MASK = (1 << ENCODING_SHIFT) - 1


class Source(NamedTuple):
    """The ids of its `planes` follow from `first_id`, and `table` has the bytes of their entries.

    Unless it `has_patches`, `data` is raw planes end to end, and `table` may be None.
    """

    first_id: int
    planes: int
    data: Any
    table: Any
    has_patches: bool
