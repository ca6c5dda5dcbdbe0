"""How `TensorDict.memmap` names its files, and orders the rows in them."""

import re

import numpy as np

from rbstorage.adapter.indexing import Shape

METADATA = "meta.json"
# The metadata lists its keys beside these, so no key can have such a name.
RESERVED_NAMES = ("shape", "device", "_type")
# Every release of `convert` starts its metadata with these, whereas tensordict starts with the
# keys. So they show that a directory is no stock scratch_dir.
OUR_FIRST_NAMES = ["_type", "shape", "device"]
_ESCAPED = re.compile(r'[/<>:"|?*\\ %\x00-\x1f\x7f]')


def file_stem(name: str) -> str:
    """The folder of one part of a key, or its file without ".memmap"."""
    if name in ("", ".", ".."):
        return "%2E" * len(name) or "%"
    return _ESCAPED.sub(lambda found: f"%{ord(found[0]):02X}", name)


def swap_time(shape: Shape) -> Shape:
    """A storage has time as its first axis, and a tensordict as its last. torchrl swaps the two."""
    return (shape[-1], *shape[1:-1], shape[0]) if len(shape) > 1 else shape


def env_places(shape: Shape) -> np.ndarray:
    """For each environment of a storage of `shape`, its place among those of the tensordict."""
    places = np.arange(np.prod(shape[1:], dtype=np.int64)).reshape(*swap_time(shape)[:-1], 1)
    return places.swapaxes(0, -1).reshape(-1)
