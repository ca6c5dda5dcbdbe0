"""LeRobot's data sets. Version 2 has files for each episode, and version 3 joins them."""

import contextlib
import functools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow.parquet as pq

from rbstorage.adapter.indexing import Shape
from rbstorage.boundaries import NEXT_DONE
from rbstorage.convert.source import ConvertError, reading, require
from rbstorage.convert.sources.arrow import Table
from rbstorage.convert.sources.episode_list import (
    INSTRUCTION,
    Episode,
    EpisodeList,
    Series,
    as_texts,
    constant,
)
from rbstorage.errors import CorruptStoreError
from rbstorage.format.schema import JSON, Key

# What an episode's record has besides the values that belong to the episode.
_BOOKKEEPING = ("episode_index", "length", "tasks", "dataset_from_index", "dataset_to_index")
_BOOKKEEPING_GROUPS = ("data/", "videos/", "meta/", "stats/")


class LeRobot(EpisodeList):
    """Frames are channels first, and have torchrl's keys."""

    RENAMES: ClassVar[dict[Key, Key]] = {
        ("observation", "images"): ("observation", "image"),
        ("task",): INSTRUCTION,
        # It may be true at several steps of an episode, or at none.
        NEXT_DONE: ("lerobot", "done"),
    }

    def __init__(
        self, path: Path, size: tuple[int, int] | None, files: contextlib.ExitStack
    ) -> None:
        self._size, self._files, self._cameras = size, files, dict[str, Any]()
        self._table = functools.lru_cache(1)(Table)
        files.callback(self._table.cache_clear)
        with reading(path / "meta/info.json"):
            self._info = info = json.loads((path / "meta/info.json").read_bytes())
            if (version := info.get("codebase_version")) not in ("v2.0", "v2.1", "v3.0"):
                raise ConvertError(
                    f"{path} is in version {version} of LeRobot's format, but v2.0, v2.1 and v3.0 "
                    "can be read. Bring it to one of those with LeRobot's own scripts."
                )
            self._is_joined, self._features = version == "v3.0", dict(info["features"])
            self._splits = {
                name: _episodes_in(text) for name, text in info.get("splits", {}).items()
            }
            counted = int(info["total_episodes"]), int(info["total_frames"])
        with reading(path / "meta"):
            self._tasks = {
                row["task_index"]: row["task" if "task" in row else "__index_level_0__"]
                for row in self._records(path, "tasks", "tasks.parquet")
            }
            records = self._records(path, "episodes", "episodes/*/*.parquet")
            self._episodes = sorted(records, key=lambda record: record["episode_index"])
            found = len(self._episodes), sum(record["length"] for record in self._episodes)
        if found != counted:
            raise CorruptStoreError(
                f"{path / 'meta/info.json'} counts {counted[0]:,} episodes of {counted[1]:,} "
                f"steps, but its list of episodes has {found[0]:,} of {found[1]:,}."
            )
        super().__init__(path, len(self._episodes))
        keys = (_key(n, self._features) for n, f in self._features.items() if f["dtype"] == "video")
        self.videos = {self.renamed.get(key, key) for key in keys}

    def _records(self, path: Path, name: str, pattern: str) -> Iterator[dict[str, Any]]:
        if not self._is_joined:
            with reading(file := path / "meta" / f"{name}.jsonl"):
                lines = file.read_bytes().splitlines()
                yield from (json.loads(line) for line in lines if line.strip())
            return
        if not (files := sorted((path / "meta").glob(pattern))):
            raise CorruptStoreError(f"{path / 'meta' / pattern} is missing.")
        for file in files:
            with reading(file), pq.ParquetFile(file) as table:
                names = [n for n in table.schema_arrow.names if not n.startswith("stats/")]
                yield from table.read(names).to_pylist()

    def _file(self, record: dict[str, Any], camera: str | None = None) -> Path:
        template = self._info["video_path" if camera else "data_path"]
        group, episode = f"videos/{camera}" if camera else "data", record["episode_index"]
        if self._is_joined:
            place = {name: record[f"{group}/{name}"] for name in ("chunk_index", "file_index")}
        else:
            place = {
                "episode_index": episode,
                "episode_chunk": episode // self._info["chunks_size"],
            }
        return self._path / template.format(video_key=camera, **place)

    def open_episode(self, number: int) -> Episode:
        record = self._episodes[number]
        episode, length = record["episode_index"], record["length"]
        table = self._table(self._file(record))
        own = table.where(("episode_index",), episode)
        if len(own) != length:
            raise CorruptStoreError(
                f"{table.path} has {len(own):,} steps of episode {episode} in a row, but should "
                f"have {length:,}."
            )
        series = {
            _key(name, self._features): self._column(table, name, feature).part(own.start, length)
            for name, feature in self._features.items()
            if feature["dtype"] != "video"
        }
        for name, feature in self._features.items():
            if feature["dtype"] == "video":
                series[_key(name, self._features)] = self._video(record, name, series["timestamp",])
        tasks = series["task_index",]
        texts = Series(
            length, JSON, (), lambda at: as_texts([self._tasks[i] for i in tasks.read(at)])
        )
        values: dict[Key, Any] = {
            ("splits", n): episode in each for n, each in self._splits.items()
        }
        for name, value in record.items():
            if name not in _BOOKKEEPING and not name.startswith(_BOOKKEEPING_GROUPS):
                values["meta", name] = value
        series |= {key: constant(value, length) for key, value in values.items()}
        return Episode(
            f"episode {episode} of {self._path}", episode, length, {("task",): texts} | series
        )

    def _column(self, table: Table, name: str, feature: dict[str, Any]) -> Series:
        if not any(key[0] == name for key in table.columns):
            raise CorruptStoreError(f"{table.path} lacks the column {name}.")
        if feature["dtype"] == "image":
            return _channels_first(table.images((name, "bytes"), _image_shape(feature)))
        shape = tuple(feature["shape"])
        is_list = table.columns[name,].type.num_fields
        return table.series((name,), shape if is_list or shape != (1,) else ())

    def _video(self, record: dict[str, Any], name: str, timestamps: Series) -> Series:
        def read(steps: range) -> np.ndarray:
            start = record.get(f"videos/{name}/from_timestamp", 0)
            times = start + timestamps.read(steps).reshape(-1).astype(float)
            return self._camera(name).read(self._file(record, name), times.tolist())

        shape = (*(self._size or _image_shape(self._features[name])[:2]), 3)
        return _channels_first(Series(record["length"], "uint8", shape, read))

    def _camera(self, name: str) -> Any:
        if name not in self._cameras:
            require("av", "lerobot", f"The video {name} of {self._path}")
            from rbstorage.convert.sources.video import Camera

            camera = Camera(self._info["fps"], self._size)
            self._cameras[name] = self._files.enter_context(contextlib.closing(camera))
        return self._cameras[name]


def _episodes_in(split: str) -> range:
    start, _, stop = split.partition(":")
    return range(int(start), int(stop))


def _key(name: str, names: Collection[str]) -> Key:
    """Dots nest keys, except where a name such as "action.gripper" continues another feature's."""
    parts = name.split(".")
    depth = next(at for at in range(len(parts)) if ".".join(parts[: at + 1]) in names)
    return (*parts[:depth], ".".join(parts[depth:]))


def _image_shape(feature: dict[str, Any]) -> Shape:
    """Return the height, width and channels. Data sets list them in either order."""
    first, second, third = feature["shape"]
    return (second, third, first) if first <= 4 < third else (first, second, third)


def _channels_first(images: Series) -> Series:
    def read(steps: range) -> np.ndarray:
        pixels = images.read(steps)
        return np.moveaxis(pixels.reshape(*pixels.shape[:3], -1), -1, 1)

    return images._replace(shape=(images.shape[2], *images.shape[:2]), read=read)
