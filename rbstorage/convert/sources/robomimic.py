"""robomimic's HDF5 files, whose layout MimicGen, RoboCasa and LIBERO have too."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from rbstorage.convert.source import ConvertError, reading
from rbstorage.convert.sources.episode_list import (
    INSTRUCTION,
    NEXT_REWARD,
    Episode,
    EpisodeList,
    constant,
)
from rbstorage.convert.sources.hdf5 import datasets_below, open_hdf5, series_of
from rbstorage.errors import CorruptStoreError
from rbstorage.format.schema import Key

# The attributes whose JSON may have the task in words, and under which name.
_LANGUAGE = {"ep_meta": "lang", "problem_info": "language_instruction"}
_COUNTS = ("total", "num_demos", "num_samples")


class Robomimic(EpisodeList):
    """Its "dones" keep their name: they may mark every step of success, or only the last step."""

    RENAMES: ClassVar[dict[Key, Key]] = {("next_obs",): ("next", "obs"), ("rewards",): NEXT_REWARD}

    def __init__(self, path: Path, files: contextlib.ExitStack) -> None:
        file = open_hdf5(path, "robomimic", files)
        with reading(path):
            self._data = data = file.get("data")
            names = list(data) if hasattr(data, "keys") else []
            if not names or not all(re.fullmatch(r"demo_\d+", name) for name in names):
                raise ConvertError(
                    f"{path} is HDF5, but not in robomimic's layout of data/demo_0, data/demo_1 "
                    "and so on. For Minari, give the data set's folder. Write any other layout "
                    "as Zarr, with data/KEY and meta/episode_ends."
                )
            self._demos = sorted((int(name.removeprefix("demo_")), name) for name in names)
            masks = datasets_below(file.get("mask", {}), ("mask",))
            self._masks = {key: set(mask.asstr()[()]) for key, mask in masks}
            self._common = dict(data.attrs)
        super().__init__(path, len(names))
        if (total := self._common.get("total", self.steps)) != self.steps:
            raise CorruptStoreError(
                f'{path} has {self.steps:,} steps, but the attribute "total" of its group "data" '
                f"says {total}. If you removed or added demos, correct that attribute."
            )

    def open_episode(self, number: int) -> Episode:
        demo_id, name = self._demos[number]
        demo = self._data[name]
        attributes = self._common | dict(demo.attrs)
        length = int(
            attributes["num_samples"] if "num_samples" in attributes else len(demo["actions"])
        )
        values: dict[Key, Any] = {
            (n,): value for n, value in attributes.items() if n not in _COUNTS
        }
        values |= _language(attributes) | {key: name in mask for key, mask in self._masks.items()}
        series = {key: series_of(dataset, length) for key, dataset in datasets_below(demo)}
        constants = {key: constant(value, length) for key, value in values.items()}
        return Episode(f"{demo.file.filename}/data/{name}", demo_id, length, constants | series)


def _language(attributes: Mapping[str, Any]) -> dict[Key, Any]:
    for attribute, name in _LANGUAGE.items():
        with contextlib.suppress(LookupError, TypeError, ValueError):
            return {INSTRUCTION: json.loads(attributes[attribute])[name]}
    return {}
