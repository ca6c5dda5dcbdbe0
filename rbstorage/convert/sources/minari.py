"""Minari's data sets, in its HDF5, Arrow and Parquet storages."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rbstorage.adapter.indexing import Shape
from rbstorage.boundaries import NEXT_TRUNCATED
from rbstorage.convert.source import ConvertError, reading, require
from rbstorage.convert.sources.episode_list import (
    NEXT_REWARD,
    NEXT_TERMINATED,
    Episode,
    EpisodeList,
    Series,
    constant,
    decoded_images,
)
from rbstorage.convert.sources.hdf5 import datasets_below, open_hdf5, series_of
from rbstorage.errors import CorruptStoreError
from rbstorage.format.schema import Key

_METADATA, _HDF5_FILE = "metadata.json", "main_data.hdf5"
_SPACES = {"observations": "observation_space", "actions": "action_space"}
# These have a value before the first step too.
_WITH_RESET = ("observations", "infos")


def minari_folder(path: Path) -> Path | None:
    """Return the folder of the files, if `path` is a data set's folder or that one itself."""
    for folder in (path / "data", path):
        has_episodes = os.path.isfile(folder / _HDF5_FILE) or os.path.isdir(folder / "0")
        if os.path.isfile(folder / _METADATA) and (has_episodes or folder.name == "data"):
            return folder
    return None


class Minari(EpisodeList):
    RENAMES: ClassVar[dict[Key, Key]] = {
        ("rewards",): NEXT_REWARD,
        ("terminations",): NEXT_TERMINATED,
        ("truncations",): NEXT_TRUNCATED,
    }

    def __init__(self, path: Path, folder: Path, files: contextlib.ExitStack) -> None:
        self._folder = folder
        with reading(folder / _METADATA):
            metadata = json.loads((folder / _METADATA).read_bytes())
            self._format = metadata.get("data_format", "hdf5")
            if self._format not in ("hdf5", "arrow", "parquet") or "total_steps" not in metadata:
                raise ConvertError(
                    f"{folder / _METADATA} is not that of Minari's hdf5, arrow or parquet storage. "
                    "Write the data set again with one of those."
                )
            count, total = int(metadata["total_episodes"]), int(metadata["total_steps"])
            spaces = {key: json.loads(metadata[n]) for key, n in _SPACES.items() if n in metadata}
            self._shapes = dict(_shapes({"subspaces": spaces}))
        if self._format == "hdf5":
            self._file = open_hdf5(folder / _HDF5_FILE, "minari", files)
        else:
            require("pyarrow", "minari", path)
        super().__init__(path, count)
        if total != self.steps:
            raise CorruptStoreError(
                f"{folder / _METADATA} counts {total:,} steps, but the episodes have "
                f"{self.steps:,}."
            )

    def open_episode(self, number: int) -> Episode:
        read = self._from_hdf5 if self._format == "hdf5" else self._from_arrow
        label, length, stored, values = read(number)
        series = {
            tuple(name.split("/")): constant(value, length)
            for name, value in _flattened(values)
            if name not in ("id", "total_steps")
        }
        for key, each in stored.items():
            if key[0] in _WITH_RESET and each.length == length + 1:
                later = ("next", *key)
                series[later], each = each.part(1, length), each.part(0, length)
            series[key] = each
        return Episode(label, number, length, series)

    def _from_hdf5(self, number: int) -> tuple[Path, int, dict[Key, Series], Mapping[str, Any]]:
        label = self._folder / _HDF5_FILE / f"episode_{number}"
        if label.name not in self._file:
            raise CorruptStoreError(f"{label} is missing.")
        group = self._file[label.name]
        length, stored = len(group["rewards"]), {}
        for names, dataset in datasets_below(group):
            key = tuple(re.sub(r"^_index_(\d+)$", r"\1", name) for name in names)
            stored[key] = each = series_of(dataset, length)
            # JPEG files that happen to have one length are an ordinary array of bytes.
            if len(shape := self._shapes.get(key, ())) > 1 and len(each.shape) <= 1:
                stored[key] = _from_jpeg(each, shape)
        return label, length, stored, group.attrs

    def _from_arrow(self, number: int) -> tuple[Path, int, dict[Key, Series], Mapping[str, Any]]:
        from rbstorage.convert.sources.arrow import Table

        label = self._folder / str(number)
        table = Table(label / f"part-0.{self._format}")
        with reading(label / _METADATA):
            values = json.loads((label / _METADATA).read_bytes())
        length, stored = table.length - 1, {}
        for key, column in table.columns.items():
            shape = self._shapes[key] if key in self._shapes else _info_shape(column)
            if column.type == "binary" and shape:
                each = table.images(key, shape)
            else:
                each = table.series(key, shape)
            # The other columns are padded to the length of the observations.
            stored[key] = each if key[0] in _WITH_RESET else each.part(0, length)
        return label, length, stored, values


def _from_jpeg(files: Series, shape: Shape) -> Series:
    return Series(files.length, "uint8", shape, lambda at: decoded_images(list(files.read(at))))


def _shapes(space: Mapping[str, Any], key: Key = ()) -> Iterator[tuple[Key, Shape]]:
    """Yield the shape of each key of a Gymnasium space, given as Minari's JSON."""
    if (inner := space.get("subspaces")) is not None:
        for name, each in inner.items() if isinstance(inner, dict) else enumerate(inner):
            yield from _shapes(each, (*key, str(name)))
    elif space["type"] == "MultiBinary":
        yield key, tuple(np.atleast_1d(space["n"]).tolist())
    else:
        yield key, tuple(space.get("shape", np.shape(space.get("nvec", 0))))


def _info_shape(column: Any) -> Shape:
    return tuple(map(int, re.findall(rb"\d+", (column.metadata or {}).get(b"shape", b""))))


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested values under names such as "options/goal", as the HDF5 storage has them."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value
