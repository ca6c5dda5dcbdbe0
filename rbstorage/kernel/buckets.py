"""The digest index as the kernel takes it. pool/index.py explains it."""

from typing import Any

import numpy as np

_WAYS = 8
BUCKET = np.dtype([("ids", "<i8", _WAYS), ("tags", "<u4", _WAYS)])
# A tag is the 32 bits of a key above those that even the smallest index uses.
TAG_SHIFT = 8

# The bytes of the buckets, how many are in use, and the number of the planes' kind: planes of two
# kinds can have the same bytes.
Buckets = tuple[Any, int, int]
