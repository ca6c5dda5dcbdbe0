"""Keeping the trajectory ids of merged sources apart, by adding a number to each source's."""

from collections.abc import Mapping

import numpy as np

from rbstorage.convert.source import ConvertError, Source
from rbstorage.format.schema import CARRIERS, Field, Key, show_key

# SliceSampler looks for the first two, and `split_trajectories` for the third.
_ID_KEYS = (("collector", "traj_ids"), ("episode",), ("traj_ids",))


def shifted(ids: np.ndarray, offset: int) -> np.ndarray:
    """Negative ids stay as they are, because they mark padding."""
    return np.where(ids >= 0, ids + ids.dtype.type(offset), ids) if offset else ids


def _largest_id(dtype: str) -> int:
    """The end of the whole numbers that `dtype` can tell apart; -1 if it does not count."""
    carrier = CARRIERS[dtype]
    if carrier.name != dtype or carrier.kind not in "iuf":
        return -1
    return 2 ** np.finfo(carrier).nmant if carrier.kind == "f" else int(np.iinfo(carrier).max)


class IdShifter:
    """Give it the sources in order. A key and its twin under "next" move together."""

    def __init__(self, fields: Mapping[Key, Field]) -> None:
        self._fields, self._unused = fields, dict.fromkeys(_ID_KEYS, 0)
        self._twins = {
            key: [
                each for each in (key, ("next", *key)) if each in fields and fields[each].row_bytes
            ]
            for key in _ID_KEYS
        }
        self.has_keys = any(self._twins.values())

    def offsets(self, source: Source, env: int | None) -> dict[Key, int]:
        """What to add to each key, so that its ids lie above those of the sources before."""
        offsets: dict[Key, int] = {}
        for name, keys in self._twins.items():
            if not keys or not (bounds := _bounds(source, keys, env)):
                continue
            offset = max(self._unused[name] - min(bounds), 0)
            self._unused[name] = max(bounds) + offset + 1
            for key in keys:
                dtype = self._fields[key].dtype
                if offset and max(bounds) + offset > _largest_id(dtype):
                    raise ConvertError(
                        f"{show_key(key)} of {source.path} must go up to {max(bounds) + offset:,} "
                        f"to differ from the earlier sources' ids, which {dtype} cannot hold. "
                        "Store the ids as int64."
                    )
                offsets[key] = offset
        return offsets


def _bounds(source: Source, keys: list[Key], env: int | None) -> list[int]:
    """The least and the greatest id that is not negative, if there is any."""
    bounds: list[int] = []
    for _, values in source.batches(keys, env):
        for key, array in values.items():
            ids = array[array >= 0]
            if ids.dtype.kind == "c" or (ids.dtype.kind == "f" and (np.modf(ids)[0] != 0).any()):
                raise ConvertError(
                    f"{show_key(key)} of {source.path} is taken for trajectory ids, but does not "
                    "hold whole numbers. Rename the key before merging."
                )
            if ids.size:
                bounds += [int(ids.min()), int(ids.max())]
                bounds = [min(bounds), max(bounds)]
    return bounds
