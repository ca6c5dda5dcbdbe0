"""A Zarr group: one that we wrote, one in the layout of robot learning, or any arrays of rows."""

import asyncio
import collections
import contextlib
import os
import posixpath
import re
import zipfile
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import zarr

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree.containers import TENSORDICT
from rbstorage.boundaries import NEXT_DONE
from rbstorage.convert.source import ConvertError, Progress, Source, Values, reading
from rbstorage.convert.sources.episode_list import Episode, EpisodeList, Series
from rbstorage.convert.sources.xarray_coding import TIME_KINDS, check_same_axes, other_coordinates
from rbstorage.convert.sources.zarr_array import ZarrArray, dtype_of, open_node
from rbstorage.convert.zarr_layout import ATTRIBUTE, Description, Entry
from rbstorage.errors import CorruptStoreError
from rbstorage.format.paths import ZARR_METADATA
from rbstorage.format.schema import CARRIERS, JSON, MAX_DEPTH, Field, Key

_EPISODE_ENDS, _DATA, _META = "meta/episode_ends", "data/", "meta/"
_METADATA_NAMES = (ZARR_METADATA, ".zgroup", ".zattrs", ".zmetadata")
# The files that show a folder without metadata to have been an array or a group.
_ZARR_FILE = re.compile(r"(^|/)(c|(c\.)?[\d.]+|\.zarray|zarr\.json)$")


class _Contents:
    """What lies in a group, by its path below the group."""

    def __init__(self, root: Any, path: Path) -> None:
        self.path, self.arrays = path, dict[str, Any]()
        # Why some arrays cannot be opened.
        self.faults: dict[str, Exception] = {}
        # What is no key of the rows.
        self.left_out: list[str] = []
        self._add(root, "")

    def _add(self, group: Any, prefix: str) -> None:
        """`group.members()` would pass over an array that has lost its metadata."""
        if prefix.count("/") > MAX_DEPTH:
            raise ConvertError(
                f"{self.path / prefix} is nested past the limit of {MAX_DEPTH} levels."
            )
        for name in _listed(group.store.list_dir(group.path)):
            if not name or name in _METADATA_NAMES:
                continue
            try:
                node = open_node(group, name, label := self.path / prefix / name)
            except (ConvertError, CorruptStoreError) as fault:
                self.faults[prefix + name] = fault
                continue
            if isinstance(node, zarr.Group):
                self._add(node, f"{prefix}{name}/")
            elif node is not None:
                self.arrays[prefix + name] = node
            elif not name.startswith("."):
                files = _listed(group.store.list_prefix(f"{group.path}/{name}/".lstrip("/")))
                if any(map(_ZARR_FILE.search, files)):
                    raise CorruptStoreError(f"{label} is in a Zarr group, but has no metadata.")
                self.left_out += [prefix + name] * bool(files)

    def leave_out(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.left_out.append(name)
            self.arrays.pop(name, None)
            self.faults.pop(name, None)


class _Group(Source):
    def __init__(
        self, path: Path, shape: Shape, arrays: list[ZarrArray], fields: list[Field]
    ) -> None:
        """`fields` may include empty containers, which have no array."""
        super().__init__(path, shape, fields)
        self.arrays = {each.field.key: each for each in arrays}
        # The keys whose every chunk is known to have been written.
        self.whole_keys: set[Key] = set()

    def check(self, progress: Progress) -> None:
        chosen = {key: array for key, array in self.arrays.items() if key in self.fields}
        for number, (key, array) in enumerate(chosen.items(), 1):
            count, first = array.absent_chunks()
            if count and key in self.whole_keys:
                raise CorruptStoreError(f"{array.label}/{first} is missing.")
            if count:
                self.notes.append(
                    f"{array.label} has no file for {count:,} of its chunks, such as {first}, so "
                    "they read as its fill value. Zarr leaves such chunks out, but so does a copy "
                    "that was cut off."
                )
            if array.dtype.kind in TIME_KINDS:
                self.notes.append(f"{array.label} is {array.dtype}, and is stored as its int64.")
            progress(number / len(chosen))

    def read(self, steps: range, keys: Sequence[Key], env: int | None = None) -> Values:
        return {key: self._read_key(key, steps, env) for key in keys}

    def _read_key(self, key: Key, steps: range, env: int | None) -> np.ndarray:
        if key in self.arrays:
            return self.arrays[key].read(steps, env)
        return np.zeros((len(steps) * (self.width if env is None else 1), 0), bool)


class _ZarrEpisodes(EpisodeList):
    """The rows of a group, cut at `ends`. `values` have one item for each episode."""

    def __init__(self, rows: _Group, ends: list[int], values: dict[Key, ZarrArray]) -> None:
        self._rows, self._bounds, self._values = rows, [0, *ends], values
        super().__init__(rows.path, len(ends))
        self.faults, self.notes = self.faults | rows.faults, rows.notes

    def open_episode(self, number: int) -> Episode:
        start, stop = self._bounds[number : number + 2]
        series = {
            key: _series(array).part(start, stop - start)
            for key, array in self._rows.arrays.items()
        }
        for key, array in self._values.items():
            series[key] = _series(array).part(number, 1).repeated(stop - start)
        return Episode(f"episode {number} of {self._path}", number, stop - start, series)

    def check(self, progress: Progress) -> None:
        self._rows.choose(self.fields)
        self._rows.check(progress)
        for key in self._values.keys() & self.fields.keys():
            self._values[key].absent_chunks()


def _series(array: ZarrArray) -> Series:
    field = array.field
    return Series(array.lead[0], field.dtype, field.shape, lambda steps: array.read(steps, None))


def open_zarr(path: Path, files: contextlib.ExitStack) -> Source:
    with reading(path):
        root = _open_root(path, files)
        contents = _Contents(root, path)
        found = contents.arrays.keys() | contents.faults.keys()
        if missing := sorted(_consolidated_arrays(root) - found):
            raise CorruptStoreError(f"{path / missing[0]} is missing.")
        attribute = root.attrs.get(ATTRIBUTE)
        description = None if attribute is None else msgspec.convert(attribute, Description)
    if description is not None:
        for fault in contents.faults.values():
            raise fault
        source: Source = _ours(path, contents.arrays, description)
    else:
        source = _episodes(contents) if _EPISODE_ENDS in found else _plain(contents)
    if contents.left_out:
        names = ", ".join(sorted(contents.left_out))
        source.notes.append(f"Left out of {path}, as they are no arrays of its rows: {names}.")
    return source


def _open_root(path: Path, files: contextlib.ExitStack) -> Any:
    if os.path.isfile(path):
        store = zarr.storage.ZipStore(path, mode="r")
        # An archive may hold the group's folder, and the folders around that.
        with zipfile.ZipFile(path) as archive:
            names = [name.rpartition("/") for name in archive.namelist()]
        groups = {folder for folder, _, name in names if name in (ZARR_METADATA, ".zgroup")}
        top = common if (common := posixpath.commonpath(groups or {""})) in groups else ""
    else:
        store, top = zarr.storage.LocalStore(path, read_only=True), ""
    try:
        root = zarr.open_group(store, path=top, mode="r", use_consolidated=False)
    except (FileNotFoundError, zarr.errors.ContainsArrayError, zarr.errors.NodeTypeValidationError):
        store.close()
        raise ConvertError(f"{path} has no Zarr group at its top.") from None
    files.callback(store.close)
    return root


def _listed(names: AsyncIterator[str]) -> list[str]:
    async def listed() -> list[str]:
        return sorted([name async for name in names])

    return asyncio.run(listed())


def _consolidated_arrays(root: Any) -> set[str]:
    """The arrays that the group lists, if it has such a list."""
    with contextlib.suppress(ValueError):
        listing = zarr.open_consolidated(root.store, path=root.path, mode="r")
        return {name for name, node in listing.members(None) if isinstance(node, zarr.Array)}
    return set()


def _key(name: str, prefix: str) -> Key:
    return tuple(name.removeprefix(prefix).split("/"))


def _foreign(path: Path, name: str, array: Any, lead: Shape, prefix: str = "") -> ZarrArray:
    key, dtype = _key(name, prefix), dtype_of(array, path / name)
    if array.shape[: len(lead)] != lead:
        raise ConvertError(
            f"{path / name} has the shape {array.shape}, but the other arrays have "
            f"{' x '.join(f'{side:,}' for side in lead)} rows. All must share their first axis."
        )
    shape = () if dtype == JSON else array.shape[len(lead) :]
    entry = Entry(Field(key, dtype, shape, (TENSORDICT,) * len(key)), is_plain_text=True)
    return ZarrArray(array, path / name, entry, lead)


def _plain(contents: _Contents, prefix: str = "") -> _Group:
    contents.leave_out(other_coordinates(contents.arrays))
    path, arrays, found = contents.path, contents.arrays, []
    faults = {_key(name, prefix): fault for name, fault in contents.faults.items()}
    lengths = collections.Counter(array.shape[:1] for array in arrays.values() if array.shape)
    lead = max(lengths, key=lengths.__getitem__, default=(0,))
    check_same_axes(path, arrays, 1)
    for name, array in arrays.items():
        try:
            found.append(_foreign(path, name, array, lead, prefix))
        except ConvertError as fault:
            faults[_key(name, prefix)] = fault
    if not found:
        raise next(iter(faults.values()), ConvertError(f"{path / prefix} holds no arrays of rows."))
    source = _Group(path, lead, found, [each.field for each in found])
    source.faults = faults
    return source


def _episodes(contents: _Contents) -> Source:
    path, arrays, label = contents.path, contents.arrays, contents.path / _EPISODE_ENDS
    if (own := _DATA + "/".join(NEXT_DONE)) in arrays:
        raise ConvertError(f"{path / own} and {label} both say where episodes end. Remove one.")
    if _EPISODE_ENDS in contents.faults:
        raise contents.faults[_EPISODE_ENDS]
    array = arrays.pop(_EPISODE_ENDS)
    if "int" not in dtype_of(array, label) or array.ndim != 1 or not array.size:
        raise ConvertError(f"{label} must list integers, but is {array.dtype} of {array.shape}.")
    reader = _foreign(path, _EPISODE_ENDS, array, array.shape)
    reader.absent_chunks()
    ends = reader.read(range(array.size), None).astype(np.int64)
    if (np.diff(ends, prepend=0) < 0).any():
        raise ConvertError(f"{label} must be in ascending order, and not negative.")
    values = {}
    for name in [name for name in arrays if name.startswith(_META)]:
        # Unless it has one storable value for each episode, it is left out below.
        with contextlib.suppress(ConvertError):
            values[_key(name, "")] = _foreign(path, name, arrays[name], ends.shape)
            del arrays[name]
    contents.leave_out(name for name in (*arrays, *contents.faults) if not name.startswith(_DATA))
    rows = _plain(contents, _DATA)
    if ends[-1] != rows.steps:
        raise ConvertError(
            f"{label} ends at {ends[-1]:,}, but the arrays in {path / _DATA} have "
            f"{rows.steps:,} rows."
        )
    return _ZarrEpisodes(rows, ends.tolist(), values)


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
