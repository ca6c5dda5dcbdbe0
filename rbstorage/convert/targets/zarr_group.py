"""Writing a Zarr group of ordinary dense arrays, one for each key.

zarr-python encodes into a store in memory, from which each chunk is moved to its file. Its own
threads would go on writing files after an error or Ctrl-C, while the target is being removed.
"""

import functools
import json
import math
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np
import zarr
import zstandard

from rbstorage.adapter.indexing import Shape
from rbstorage.convert.source import Progress, Source
from rbstorage.convert.zarr_layout import ATTRIBUTE, Description, Entry
from rbstorage.format.paths import STOCK_METADATA, ZARR_METADATA
from rbstorage.format.schema import CARRIERS, JSON, Field, Key
from rbstorage.system import paths
from rbstorage.system.directory import Directory

_CHUNK_BYTES = 2**22
# Each array holds back one chunk until it is full, so with many keys the chunks are smaller.
_ALL_CHUNKS_BYTES = 2**26
_ZSTD_LEVEL = 1
_UNSAFE = re.compile(r"[/\\%\x00-\x1f\x7f\ud800-\udfff]|^\.|^_(?=_)")
# The array for rows that are one bare tensor.
_BARE = "data"


class _ChunkWriter:
    """Takes time steps in order, and gives the array whole chunks, so that none is rewritten."""

    def __init__(self, array: Any, entry: Entry) -> None:
        self._array, self._entry = array, entry
        self._held = np.empty((array.chunks[0], *array.shape[1:]), array.dtype)
        self._written = self._count = 0

    def append(self, values: np.ndarray) -> None:
        if self._entry.field.dtype == JSON:
            decode = json.loads if self._entry.is_plain_text else bytes.decode
            values = np.array([decode(text or b"null") for text in values], self._held.dtype)
        values = values.reshape(-1, *self._held.shape[1:])
        while len(values):
            taken, values = np.split(values, [len(self._held) - self._count])
            self._held[self._count : self._count + len(taken)] = taken
            self._count += len(taken)
            stop = self._written + self._count
            if self._count == len(self._held) or stop == self._array.shape[0]:
                self._array[self._written : stop] = self._held[: self._count]
                self._written, self._count = stop, 0


class ZarrTarget:
    def __init__(self, source: Source) -> None:
        self._source = source

    def expected_bytes(self, directory: Path) -> int:
        return int(np.mean(self._trial_sizes))

    def least_bytes(self) -> int:
        return min(self._trial_sizes) // 2

    @functools.cached_property
    def _trial_sizes(self) -> list[int]:
        """The sizes that it would have if all rows compressed as each of a few samples does."""
        source, compress = self._source, zstandard.ZstdCompressor(_ZSTD_LEVEL).compress
        keys = [key for key, field in source.fields.items() if field.row_bytes]
        sizes = []
        for sample in source.samples(keys):
            steps, values = next(source.batches(keys, within=sample))
            size = sum(len(compress(each.tobytes())) for each in values.values())
            sizes.append(size * source.steps // len(steps))
        return sizes

    def write(self, directory: Path, progress: Progress) -> None:
        source, encoded = self._source, dict[str, Any]()
        store = zarr.storage.MemoryStore(encoded)
        with warnings.catch_warnings():
            # xarray warns without consolidated metadata, and zarr-python that it is no standard.
            warnings.filterwarnings("ignore", ".*not part in the Zarr format 3 specification")
            writers = self._create_arrays(store)
            zarr.consolidate_metadata(store)
        for steps, values in source.batches(list(writers)):
            for key, writer in writers.items():
                writer.append(values[key])
            _move_to_files(
                encoded, directory, [n for n in encoded if Path(n).name != ZARR_METADATA]
            )
            progress(steps.stop / source.steps)
        _move_to_files(encoded, directory, list(encoded))

    def _create_arrays(self, store: Any) -> dict[Key, _ChunkWriter]:
        source, fields = self._source, self._source.fields.values()
        entries = {array_path(each.key): Entry(each, self._is_plain_text(each)) for each in fields}
        description = json.loads(
            json.dumps(msgspec.to_builtins(Description(source.shape, entries)))
        )
        root = zarr.create_group(store, zarr_format=3, attributes={ATTRIBUTE: description})
        dimensions, writers = dimension_names(fields, len(source.shape)), {}
        chunk_bytes = min(_CHUNK_BYTES, _ALL_CHUNKS_BYTES // len(entries))
        for path, entry in entries.items():
            field = entry.field
            if field.is_empty_container:
                root.require_group(path)
                continue
            size = source.row_bytes(field.key)
            array = root.create_array(
                path,
                shape=source.shape + field.shape,
                dtype=str if field.dtype == JSON else CARRIERS[field.dtype],
                chunks=_chunk_shape(source.shape, field, chunk_bytes // max(size, 1)),
                compressors=[zarr.codecs.ZstdCodec(level=_ZSTD_LEVEL, checksum=True)],
                # With "/" between its numbers, each chunk would take folders of its own.
                chunk_key_encoding={"name": "default", "separator": "."},
                dimension_names=dimensions[field.key],
                attributes=_attributes(entry),
                # So that a chunk without a file is known to be lost.
                config={"write_empty_chunks": True},
            )
            if size:
                writers[field.key] = _ChunkWriter(array, entry)
        return writers

    def _is_plain_text(self, field: Field) -> bool:
        """Whether every value is a string that Zarr can hold as it is."""
        return field.dtype == JSON and all(
            _is_plain(text)
            for _, values in self._source.batches([field.key])
            for text in set(values[field.key])
        )


def _is_plain(text: bytes) -> bool:
    if not text.startswith(b'"'):
        return False
    value = json.loads(text)
    # UTF-8 has no lone surrogates, and numpy drops NULs from the end of a string.
    return "\0" not in value and value.encode(errors="ignore").decode() == value


def _attributes(entry: Entry) -> dict[str, str]:
    """For people and other programs: how to read values that Zarr has no dtype for."""
    dtype = entry.field.dtype
    if dtype == JSON:
        return {} if entry.is_plain_text else {"text_format": "json"}
    return {} if CARRIERS[dtype].name == dtype else {"torch_dtype": dtype}


def _chunk_shape(lead: Shape, field: Field, rows: int) -> Shape:
    """Whole rows, and whole time steps unless one is larger than a chunk."""
    sides = [
        min(max(rows // math.prod(lead[axis + 1 :]), 1), side) for axis, side in enumerate(lead)
    ]
    return (*sides, *(max(side, 1) for side in field.shape))


def _move_to_files(encoded: dict[str, Any], directory: Path, names: list[str]) -> None:
    for name in names:
        paths.make_directories((directory / name).parent)
        Directory(directory).create(name, [(0, [encoded.pop(name).to_bytes()])])


def _name(part: str) -> str:
    if part in (ZARR_METADATA, STOCK_METADATA):
        return part.replace(".", "%2E")
    escaped = _UNSAFE.sub(
        lambda found: (
            f"%{ord(found[0]):02X}"
            if found[0].isascii()
            else quote(found[0], errors="surrogatepass")
        ),
        part,
    )
    return escaped or "%"


def array_path(key: Key) -> str:
    """No two keys share a path, and no path leaves the group or names one of Zarr's own files."""
    return "/".join(map(_name, key)) or _BARE


def dimension_names(fields: Iterable[Field], ndim: int) -> dict[Key, list[str]]:
    """xarray needs one length for each name, and takes an array of that name for its coordinate.

    A key and its twin under "next" share their names, so that the two can be subtracted.
    """
    fields = list(fields)
    taken = {part for field in fields for part in array_path(field.key).split("/")}

    def unused(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    envs = ["env"] if ndim == 2 else [f"env_{axis}" for axis in range(ndim - 1)]
    lead = [unused(name) for name in ("time" if envs else "row", *envs)]
    shared: dict[tuple[Key, tuple[int, ...]], list[str]] = {}
    names = {}
    for field in fields:
        own = field.key[1:] if field.key[:1] == ("next",) and field.key[1:] else field.key
        if (own, field.shape) not in shared:
            stem = array_path(own).replace("/", "_")
            shared[own, field.shape] = [unused(f"{stem}_{at}") for at in range(len(field.shape))]
        names[field.key] = lead + shared[own, field.shape]
    return names
