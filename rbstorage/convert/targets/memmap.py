"""Writing what `TensorDict.load_memmap` reads.

tensordict itself would write through mappings, where a full disk is SIGBUS. These files are written
with pwrite, where it is an error.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.containers import TENSORDICT
from rbstorage.convert.memmap_layout import (
    METADATA,
    OUR_FIRST_NAMES,
    RESERVED_NAMES,
    env_places,
    file_stem,
    swap_time,
)
from rbstorage.convert.source import ConvertError, Progress, Source
from rbstorage.format.manifest import as_bytes
from rbstorage.format.paths import STOCK_METADATA
from rbstorage.format.schema import JSON, Field, Key, show_key
from rbstorage.system import io, paths
from rbstorage.system.directory import Directory

# The key for rows that are one bare tensor.
_BARE = ("data",)


class MemmapTarget:
    def __init__(self, source: Source) -> None:
        self._source, self._batch = source, swap_time(source.shape)
        # The metadata of each tensordict, and the file of each value, by key.
        self._folders: dict[Key, dict[str, Any]] = {}
        self._files: dict[Key, Path] = {}
        self._taken: set[Path] = set()
        for key, field in source.fields.items():
            self._add(key, field if key else replace(field, key=_BARE, containers=(TENSORDICT,)))

    def _add(self, source_key: Key, field: Field) -> None:
        key = field.key
        for depth, tag in enumerate(field.containers):
            if key[:depth] not in self._folders:
                self._folders[key[:depth]] = metadata = _collection(tag, self._batch)
                if depth:
                    kind = "TensorDict" if "shape" in metadata else "LazyStackedTensorDict"
                    self._list(key[:depth], "", {"type": kind})
        if field.is_empty_container:
            return
        if field.dtype == JSON:
            self._files[source_key] = self._list(key, "", {"type": "NonTensorStack"}) / METADATA
            return
        shape, dtype = self._batch + field.shape, f"torch.{field.dtype}"
        entry = {"device": "cpu", "shape": shape, "dtype": dtype, "is_nested": False}
        self._files[source_key] = self._list(key, ".memmap", entry)

    def _list(self, key: Key, suffix: str, entry: dict[str, Any]) -> Path:
        """Enter `key` in the metadata of its parent, and return its path."""
        path = _folder(key[:-1]) / (file_stem(key[-1]) + suffix)
        is_reserved = key[-1] in RESERVED_NAMES or path.name in (METADATA, STOCK_METADATA)
        if is_reserved or path in self._taken:
            raise ConvertError(
                f"A TensorDict.memmap directory cannot hold the key {show_key(key)}, since it "
                "uses that name for something else. Use --to zarr."
            )
        self._taken.add(path)
        if "shape" in (parent := self._folders[key[:-1]]):
            parent[key[-1]] = entry
        return path

    def least_bytes(self) -> int:
        return self._source.rows * sum(field.row_bytes for field in self._source.fields.values())

    def expected_bytes(self, directory: Path) -> int:
        return self.least_bytes()

    def write(self, directory: Path, progress: Progress) -> None:
        source, files = self._source, Directory(directory)
        for key, metadata in self._folders.items():
            paths.make_directories(directory / _folder(key))
            files.create(str(_folder(key) / METADATA), [(0, [json.dumps(metadata).encode()])])
        tensors = [key for key in self._files if source.fields[key].row_bytes]
        for key in tensors:
            size = source.rows * source.fields[key].row_bytes
            files.create_allocated(str(self._files[key]), size)
        places = env_places(source.shape).tolist()
        for steps, values in source.batches(tensors) if tensors else ():
            for key, array in values.items():
                by_env = array.reshape(len(steps), source.width, -1).swapaxes(0, 1)
                size = source.fields[key].row_bytes
                pieces = (
                    ((place * source.steps + steps.start) * size, [_bytes_of(rows)])
                    for place, rows in zip(places, by_env, strict=True)
                )
                files.write(str(self._files[key]), pieces)
            progress(steps.stop / source.steps)
        for key, file in self._files.items():
            if source.fields[key].dtype == JSON:
                files.create(str(file), _end_to_end(self._text_stack(key)))

    def _text_stack(self, key: Key) -> Iterator[bytes]:
        head = json.dumps({"_type": str(NonTensorStack), "stack_dim": 0, "device": "cpu"})
        envs = np.argsort(env_places(self._source.shape)).reshape(self._batch[:-1])
        yield head.removesuffix("}").encode() + b', "data": '
        yield from self._text_lists(key, envs)
        yield b"}"

    def _text_lists(self, key: Key, envs: np.ndarray) -> Iterator[bytes]:
        """Nested JSON lists, with an innermost one for each of `envs`."""
        yield b"["
        if envs.ndim:
            for place, inner in enumerate(envs):
                yield b"," * bool(place)
                yield from self._text_lists(key, inner)
        else:
            for steps, values in self._source.batches([key], int(envs)):
                yield b"," * bool(steps.start) + b",".join(text or b"null" for text in values[key])
        yield b"]"


def _folder(key: Key) -> Path:
    return Path(*map(file_stem, key))


def _bytes_of(rows: np.ndarray) -> memoryview:
    return as_bytes(np.ascontiguousarray(rows)).data


def _collection(tag: str, batch: Shape) -> dict[str, Any]:
    """The metadata for a container. A dict, list or tuple becomes a tensordict."""
    details = json.loads(tag.partition(" ")[2] or "{}")
    if "stack" in details:
        return {"_type": str(LazyStackedTensorDict), "stack_dim": len(batch) + details["stack"]}
    shape = [*batch, *details.get("batch", ())]
    return dict(zip(OUR_FIRST_NAMES, (str(TensorDict), shape, "cpu"), strict=True))


def _end_to_end(parts: Iterator[bytes]) -> Iterator[io.Piece]:
    offset = 0
    for part in parts:
        yield offset, [part]
        offset += len(part)
