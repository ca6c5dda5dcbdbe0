"""One array of a Zarr source: its rows, and the damage that zarr-python would pass over."""

import asyncio
import json
import math
import re
from typing import Any

import numpy as np
from zarr.abc.store import RangeByteRequest
from zarr.buffer import default_buffer_prototype

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.json_values import encode_values
from rbstorage.convert.source import ConvertError, reading, require
from rbstorage.convert.sources.xarray_coding import TIME_KINDS, decoded
from rbstorage.convert.zarr_layout import Entry
from rbstorage.errors import CorruptStoreError
from rbstorage.format.schema import CARRIERS, JSON

_BLOSC_HEADER_BYTES, _BLOSC_SIZE_AT = 16, 12
# diffusion_policy and UMI use the first two for cameras.
_IMAGE_CODECS = [f"imagecodecs_{name}" for name in ("jpeg2k", "jpegxl", "jpeg", "png", "webp")]


def open_node(group: Any, name: str, label: object) -> Any:
    """Return the array or group of that name, or None if it has no metadata."""
    with reading(label):
        try:
            return group.get(name)
        except ValueError as error:
            if "data type" in str(error) or "dtype" in str(error):
                raise ConvertError(f"{label} has a dtype that cannot be stored.") from None
            # numcodecs and later versions of zarr each have a class of this name.
            if type(error).__name__ != "UnknownCodecError":
                raise
            codec = next(iter(re.findall(r"'([^']+)'", str(error))), "")
        if codec not in _IMAGE_CODECS:
            raise ConvertError(f"{label} has the unknown codec {codec}. Write it again with zstd.")
        require("imagecodecs", "umi", label)
        from imagecodecs.numcodecs import register_codecs

        register_codecs([codec], force=True, verbose=False)
        return group.get(name)


def _codec_names(node: Any) -> list[str]:
    """In the order in which they encode, with those inside a shard before "sharding_indexed"."""
    if isinstance(node, list | tuple):
        return [name for item in node for name in _codec_names(item)]
    if not isinstance(node, dict):
        return []
    inner = _codec_names(list(node.values()))
    name = node.get("id", node.get("name"))
    return [*inner, name.removeprefix("numcodecs.")] if isinstance(name, str) else inner


def codecs_of(array: Any) -> list[str]:
    metadata = array.metadata
    if metadata.zarr_format == 3:
        return _codec_names([codec.to_dict() for codec in metadata.codecs])
    codecs = [*(metadata.filters or ()), metadata.compressor]
    return _codec_names([codec.get_config() for codec in codecs if codec is not None])


def dtype_of(array: Any, label: object) -> str:
    """That of the values which xarray would give, as a field names it."""
    if "pickle" in codecs_of(array):
        raise ConvertError(f"{label} is pickled, which could run code, so it is not read.")
    variable = decoded(array, label)
    if (array if variable is None else variable).dtype.kind in TIME_KINDS:
        return "int64"
    if variable is not None:
        return str(variable.dtype.name)
    if array.dtype.kind in "UT" or "vlen-utf8" in codecs_of(array):
        return JSON
    if array.dtype.name not in CARRIERS:
        raise ConvertError(f"{label} has the dtype {array.dtype}, which cannot be stored.")
    return str(array.dtype.name)


class ZarrArray:
    """Its first axes are `lead`: time, and those of the environments."""

    def __init__(self, array: Any, label: object, entry: Entry, lead: Shape) -> None:
        self._array, self.label, self._entry, self.lead = array, label, entry, lead
        self.field, self._decoded = entry.field, decoded(array, label)
        # As its source's reader gives it, so that a date has its unit.
        self.dtype = (array if self._decoded is None else self._decoded).dtype
        self._latest: tuple[range, int | None, np.ndarray] | None = None

    def read(self, steps: range, env: int | None) -> np.ndarray:
        field, rows = self.field, len(steps) * (math.prod(self.lead[1:]) if env is None else 1)
        if field.dtype != JSON:
            values = self._stored(steps, env).astype(CARRIERS[field.dtype], order="C", copy=False)
            return values.reshape(rows, *field.shape)
        strings = self._stored(steps, env)
        texts = strings.reshape(rows, *self._array.shape[len(self.lead) :]).tolist()
        if self._entry.is_plain_text:
            return encode_values(field.key, texts, (rows,))
        with reading(self.label):
            return np.array([b"" if json.loads(t) is None else t.encode() for t in texts], object)

    def _stored(self, steps: range, env: int | None) -> np.ndarray:
        """It keeps the rest of the last chunk, which the next call would otherwise decode again."""
        held, held_env, values = self._latest or (range(0), None, np.zeros(0))
        if held_env != env or steps.start not in held:
            return self._decode(steps, env)
        kept = values[steps.start - held.start : steps.stop - held.start]
        if steps.stop <= held.stop:
            return kept
        return np.concatenate([kept, self._decode(range(held.stop, steps.stop), env)])

    def _decode(self, steps: range, env: int | None) -> np.ndarray:
        stop = min(steps.stop + -steps.stop % self._array.chunks[0], self.lead[0])
        envs = () if env is None else map(int, np.unravel_index(env, self.lead[1:] or (1,)))
        index = (slice(steps.start, stop), *envs)[: len(self.lead)]
        with reading(self.label):
            values = self._array[index] if self._decoded is None else self._decoded[index].values
        self._latest = (range(steps.start, stop), env, values) if stop > steps.stop else None
        return values[: len(steps)]

    def absent_chunks(self) -> tuple[int, str]:
        """How many chunks have no file, and the first of them. Raises for one that is cut short."""
        with reading(self.label):
            return asyncio.run(self._absent_chunks())

    async def _absent_chunks(self) -> tuple[int, str]:
        array, count, first = self._array, 0, ""
        sides = zip(array.shape, array.shards or array.chunks, strict=True)
        is_blosc = codecs_of(array)[-1:] == ["blosc"]
        for place in np.ndindex(*(-(-side // max(chunk, 1)) for side, chunk in sides)):
            name = array.metadata.encode_chunk_key(place)
            if not await array.store.exists(f"{array.path}/{name}"):
                count, first = count + 1, first or name
            elif is_blosc:
                await self._check_blosc(name)
        return count, first

    async def _check_blosc(self, name: str) -> None:
        """Blosc trusts the size in its header, and would decode the memory past a short chunk."""
        store, key = self._array.store, f"{self._array.path}/{name}"
        part = RangeByteRequest(0, _BLOSC_HEADER_BYTES)
        header = (await store.get(key, default_buffer_prototype(), part)).to_bytes()
        wanted = max(int.from_bytes(header[_BLOSC_SIZE_AT:], "little"), _BLOSC_HEADER_BYTES)
        if (size := await store.getsize(key)) < wanted:
            raise CorruptStoreError(f"{self.label}/{name} is cut short, at {size:,} bytes.")
