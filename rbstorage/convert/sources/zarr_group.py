"""A Zarr group: one that we wrote, one in the layout of robot learning, or any arrays of rows."""

import asyncio
import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import zarr

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.containers import TENSORDICT
from rbstorage.convert.source import ConvertError, Progress, Source, Values, reading
from rbstorage.convert.sources.xarray_coding import check_same_axes
from rbstorage.convert.sources.zarr_array import ZarrArray, dtype_of
from rbstorage.convert.zarr_layout import ATTRIBUTE, Description, Entry
from rbstorage.errors import CorruptStoreError
from rbstorage.format.paths import ZARR_METADATA
from rbstorage.format.schema import CARRIERS, JSON, MAX_DEPTH, Field, Key

_EPISODE_ENDS, _DATA = "meta/episode_ends", "data/"
_DONE = Field(("next", "done"), "bool", (1,), (TENSORDICT, TENSORDICT))
_METADATA_NAMES = (ZARR_METADATA, ".zgroup", ".zattrs", ".zmetadata")


class _Group(Source):
    def __init__(
        self, path: Path, shape: Shape, arrays: list[ZarrArray], fields: list[Field]
    ) -> None:
        """`fields` may include some that have no array."""
        super().__init__(path, shape, fields)
        self._arrays = {each.field.key: each for each in arrays}
        # The keys whose every chunk is known to have been written.
        self.whole_keys: set[Key] = set()
        self.episode_ends = np.zeros(0, np.int64)

    def check(self, progress: Progress) -> None:
        for number, (key, array) in enumerate(self._arrays.items(), 1):
            count, first = array.absent_chunks()
            if count and key in self.whole_keys:
                raise CorruptStoreError(f"{array.label}/{first} is missing.")
            if count:
                self.notes.append(
                    f"{array.label} has no file for {count:,} of its chunks, such as {first}, so "
                    "they read as its fill value. Zarr leaves such chunks out, but so does a copy "
                    "that was cut off."
                )
            progress(number / len(self._arrays))

    def read(self, steps: range, keys: Sequence[Key], env: int | None = None) -> Values:
        return {key: self._read_key(key, steps, env) for key in keys}

    def _read_key(self, key: Key, steps: range, env: int | None) -> np.ndarray:
        if key in self._arrays:
            return self._arrays[key].read(steps, env)
        if self.fields[key].is_empty_container:
            return np.zeros((len(steps) * (self.width if env is None else 1), 0), bool)
        return np.isin(np.arange(steps.start, steps.stop) + 1, self.episode_ends)[:, None]


def open_zarr(path: Path) -> Source:
    with reading(path):
        if os.path.isfile(path):
            store = zarr.storage.ZipStore(path, mode="r")
        else:
            store = zarr.storage.LocalStore(path, read_only=True)
        root = _open_root(store, path)
        arrays = dict(_arrays_below(root, path))
        if missing := sorted(_consolidated_arrays(store) - arrays.keys()):
            raise CorruptStoreError(f"{path / missing[0]} is missing.")
        attribute = root.attrs.get(ATTRIBUTE)
        description = None if attribute is None else msgspec.convert(attribute, Description)
    if description is not None:
        return _ours(path, arrays, description)
    if _EPISODE_ENDS in arrays:
        return _episodes(path, arrays)
    return _plain(path, arrays)


def _open_root(store: Any, path: Path) -> Any:
    try:
        return zarr.open_group(store, mode="r", use_consolidated=False)
    except (FileNotFoundError, zarr.errors.ContainsArrayError, zarr.errors.NodeTypeValidationError):
        raise ConvertError(f"{path} has no Zarr group at its top.") from None


def _names_in(store: Any, prefix: str) -> list[str]:
    async def listed() -> list[str]:
        return sorted([name async for name in store.list_dir(prefix)])

    return [name for name in asyncio.run(listed()) if name and name not in _METADATA_NAMES]


def _arrays_below(group: Any, path: Path) -> Iterator[tuple[str, Any]]:
    """`group.members()` would pass over an array that has lost its metadata."""
    if group.path.count("/") > MAX_DEPTH:
        raise ConvertError(f"{path / group.path} is nested past the limit of {MAX_DEPTH} levels.")
    for name in _names_in(group.store, group.path):
        inner = f"{group.path}/{name}".lstrip("/")
        with reading(path / inner):
            node = group.get(name)
        if isinstance(node, zarr.Group):
            yield from _arrays_below(node, path)
        elif node is not None:
            yield inner, node
        elif not name.startswith(".") and _names_in(group.store, inner):
            raise CorruptStoreError(f"{path / inner} is in a Zarr group, but has no metadata.")


def _consolidated_arrays(store: Any) -> set[str]:
    """The arrays that the group lists, if it has such a list."""
    with contextlib.suppress(ValueError):
        members = zarr.open_consolidated(store, mode="r").members(max_depth=None)
        return {name for name, node in members if isinstance(node, zarr.Array)}
    return set()


def _foreign(path: Path, name: str, array: Any, lead: Shape, prefix: str = "") -> ZarrArray:
    key, dtype = tuple(name.removeprefix(prefix).split("/")), dtype_of(array, path / name)
    if array.shape[: len(lead)] != lead:
        raise ConvertError(
            f"{path / name} has the shape {array.shape}, but the other arrays have "
            f"{' x '.join(f'{side:,}' for side in lead)} rows. All must share their first axis."
        )
    shape = () if dtype == JSON else array.shape[len(lead) :]
    entry = Entry(Field(key, dtype, shape, (TENSORDICT,) * len(key)), is_plain_text=True)
    return ZarrArray(array, path / name, entry, lead)


def _plain(path: Path, arrays: dict[str, Any], prefix: str = "", *more: Field) -> _Group:
    lengths = collections.Counter(array.shape[:1] for array in arrays.values() if array.shape)
    if not lengths:
        raise ConvertError(f"{path / prefix} holds no arrays of rows.")
    check_same_axes(path, arrays, 1)
    lead = lengths.most_common(1)[0][0]
    found = [_foreign(path, name, array, lead, prefix) for name, array in arrays.items()]
    return _Group(path, lead, found, [*(each.field for each in found), *more])


def _episodes(path: Path, arrays: dict[str, Any]) -> Source:
    label, data = path / _EPISODE_ENDS, {n: a for n, a in arrays.items() if n.startswith(_DATA)}
    if (own := _DATA + "/".join(_DONE.key)) in data:
        raise ConvertError(f"{path / own} and {label} both say where episodes end. Remove one.")
    source, array = _plain(path, data, _DATA, _DONE), arrays[_EPISODE_ENDS]
    if "int" not in dtype_of(array, label) or array.ndim != 1 or not array.size:
        raise ConvertError(f"{label} must list integers, but is {array.dtype} of {array.shape}.")
    reader = _foreign(path, _EPISODE_ENDS, array, array.shape)
    reader.absent_chunks()
    ends = source.episode_ends = reader.read(range(array.size), None).astype(np.int64)
    if (np.diff(ends, prepend=0) < 0).any():
        raise ConvertError(f"{label} must be in ascending order, and not negative.")
    if ends[-1] != source.steps:
        raise ConvertError(
            f"{label} ends at {ends[-1]:,}, but the arrays in {path / _DATA} have "
            f"{source.steps:,} rows."
        )
    if others := sorted(arrays.keys() - data.keys() - {_EPISODE_ENDS}):
        source.notes.append(f"Left out of {path}, as not in data/: {', '.join(others)}.")
    return source


def _ours(path: Path, arrays: dict[str, Any], description: Description) -> Source:
    lead, entries, found = description.shape, description.entries, []
    if not lead:
        raise CorruptStoreError(f"{path / ZARR_METADATA} gives the rows no shape.")
    check_same_axes(path, arrays, len(lead))
    for name, entry in entries.items():
        field, label = entry.field, path / name
        if field.dtype not in (*CARRIERS, JSON) or len(field.containers) < len(field.key):
            raise CorruptStoreError(f"{path / ZARR_METADATA} has a damaged entry for {name}.")
        if field.is_empty_container:
            continue
        if name not in arrays:
            raise CorruptStoreError(
                f"{label} is missing. If you removed it, delete the group's attribute {ATTRIBUTE}."
            )
        actual = (dtype_of(arrays[name], label), arrays[name].shape)
        wanted = (JSON if field.dtype == JSON else CARRIERS[field.dtype].name, lead + field.shape)
        if actual != wanted:
            raise ConvertError(
                f"{label} is {actual[0]} of shape {actual[1]}, but was written as {wanted[0]} of "
                f"shape {wanted[1]}. If you changed it, delete the group's attribute {ATTRIBUTE}."
            )
        found.append(ZarrArray(arrays[name], label, entry, lead))
    added = [
        _foreign(path, name, each, lead) for name, each in arrays.items() if name not in entries
    ]
    fields = [each.field for each in entries.values()] + [each.field for each in added]
    source = _Group(path, lead, found + added, fields)
    source.whole_keys = {each.field.key for each in found}
    return source
