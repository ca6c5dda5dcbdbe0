"""The files of the keys in a `TensorDict.memmap` directory.

`load_memmap` is not used. It leaves out a key whose file is missing, may unpickle, and maps its
files, so that the memory in use would grow with every row that is read.
"""

import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.stock import check_size, parsing, pytree_leaf
from rbstorage.adapter.tree.containers import TENSORDICT
from rbstorage.adapter.tree.json_values import encode_values
from rbstorage.convert.memmap_layout import METADATA, RESERVED_NAMES, file_stem
from rbstorage.convert.source import ConvertError
from rbstorage.convert.sources.text_stack import TextStack
from rbstorage.errors import CorruptStoreError
from rbstorage.format.paths import STOCK_METADATA
from rbstorage.format.schema import CARRIERS, JSON, MAX_DEPTH, Field, Key, show_key
from rbstorage.system import io, paths
from rbstorage.system.directory import Directory

_PICKLES = ("pickle.pkl", "other.pickle")
_TENSORCLASS_FOLDER = "_tensordict"


class KeyFile(NamedTuple):
    field: Field
    # From flat row numbers in the file to their values.
    read: Callable[[np.ndarray], np.ndarray]


def _metadata(folder: Path) -> dict[str, Any]:
    with parsing(folder / METADATA) as metadata:
        return {**metadata, "_type": metadata["_type"].removesuffix("'>").rpartition(".")[2]}


def batch_size(folder: Path) -> Shape:
    metadata = _metadata(folder)
    if _is_tensorclass(folder, metadata):
        return batch_size(folder / _TENSORCLASS_FOLDER)
    try:
        if "stack_dim" in metadata and "shape" not in metadata:
            member, axis = batch_size(folder / "0"), metadata["stack_dim"]
            return (*member[:axis], len(_members(folder)), *member[axis:])
        return _shape(metadata["shape"])
    except (KeyError, TypeError, ValueError):
        raise ConvertError(f"{folder / METADATA} does not describe a tensordict.") from None


def _shape(sides: Any) -> Shape:
    if not all(type(side) is int and side >= 0 for side in sides):
        raise ValueError(f"{sides} is no shape")
    return tuple(sides)


def _is_tensorclass(folder: Path, metadata: dict[str, Any]) -> bool:
    is_key = _TENSORCLASS_FOLDER in metadata
    return not is_key and os.path.isdir(folder / _TENSORCLASS_FOLDER)


def _members(folder: Path) -> list[str]:
    """Of a lazy stack. One that is missing from the middle is reported when it is read."""
    return [str(place) for place in range(sum(map(str.isdigit, os.listdir(folder))))]


def _refuse_pickles(folder: Path) -> None:
    for file in (folder / name for name in _PICKLES):
        if os.path.isfile(file):
            raise ConvertError(
                f"{file} is a pickle, which could run code, so it is not read. If you trust it, "
                "load it in Python, and save it again without that key."
            )


def _within_row(file: Path, key: Key, shape: Shape, lead: Shape) -> Shape:
    if shape[: len(lead)] != lead:
        raise ConvertError(
            f"{file} gives {show_key(key)} the shape {shape}, which does not start with {lead}."
        )
    return shape[len(lead) :]


def of_tensordict(folder: Path, lead: Shape, key: Key = (), tags: Key = ()) -> Iterator[KeyFile]:
    """Every key at or below `folder`, whose rows lie along the axes `lead`."""
    if len(key) > MAX_DEPTH:
        raise ConvertError(f"{folder} is nested past the limit of {MAX_DEPTH} levels.")
    _refuse_pickles(folder)
    metadata = _metadata(folder)
    extra = _within_row(folder / METADATA, key, batch_size(folder), lead)
    details: dict[str, Any] = {"batch": extra} if extra else {}
    if _is_tensorclass(folder, metadata):
        yield from of_tensordict(folder / _TENSORCLASS_FOLDER, lead, key, tags)
        for name, value in metadata.items():
            if value is not None and not name.startswith("_"):
                yield _constant(Field((*key, name), JSON, (), (*tags, _tag(details))), value, extra)
        return
    if "shape" in metadata:
        entries = {name: entry for name, entry in metadata.items() if isinstance(entry, dict)}
    elif metadata["stack_dim"] >= len(lead):
        details["stack"] = metadata["stack_dim"] - len(lead)
        entries = {name: {"type": "TensorDict"} for name in _members(folder)}
    else:
        raise ConvertError(f"{folder} is a lazy stack of rows. Call contiguous() before memmap().")
    tags = (*tags, _tag(details))
    for name in RESERVED_NAMES:
        if os.path.isfile(file := folder / f"{name}.memmap"):
            raise ConvertError(f"tensordict kept no dtype or shape for {file}. Rename that key.")
    if not entries and key:
        yield KeyFile(Field(key, "bool", (0,), tags), lambda rows: np.zeros((len(rows), 0), bool))
    for name, entry in entries.items():
        inner = (*key, name)
        if "type" not in entry:
            file = _path_of(folder, name, ".memmap")
            yield _tensor(file, folder / METADATA, entry, inner, tags, lead)
        elif entry["type"] == "NonTensorStack":
            _refuse_pickles(place := _path_of(folder, name))
            yield KeyFile(Field(inner, JSON, (), tags), TextStack(place / METADATA, lead).read)
        elif entry["type"] in ("NonTensorData", "MetaData"):
            yield _constant(Field(inner, JSON, (), tags), _value_in(_path_of(folder, name)), extra)
        else:
            yield from of_tensordict(_path_of(folder, name), lead, inner, tags)


def of_pytree(folder: Path, entries: dict[str, Any], lead: Shape) -> Iterator[KeyFile]:
    """Stock files do not say what held each tensor, so each container is taken for a dict."""
    for name, entry in entries.items():
        key, file = pytree_leaf(folder, name)
        if not file.is_relative_to(folder):
            raise ConvertError(f"{folder / STOCK_METADATA} names {file}, which is outside it.")
        yield _tensor(file, folder / STOCK_METADATA, entry, key, ("dict",) * len(key), lead)


def _path_of(folder: Path, name: str, suffix: str = "") -> Path:
    """Older versions of tensordict did not escape names."""
    escaped, plain = folder / (file_stem(name) + suffix), folder / (name + suffix)
    is_child = "/" not in name and name not in ("", ".", "..")
    return plain if is_child and not os.path.exists(escaped) and os.path.exists(plain) else escaped


def _tag(details: dict[str, Any]) -> str:
    return f"{TENSORDICT} {json.dumps(details)}" if details else TENSORDICT


def _value_in(folder: Path) -> Any:
    _refuse_pickles(folder)
    with parsing(folder / METADATA) as metadata:
        return metadata["data"]


def _constant(field: Field, value: Any, extra: Shape) -> KeyFile:
    """One value for every row, and for every place along the `extra` axes of its tensordict."""
    for side in reversed(extra):
        value = [value] * side
    return KeyFile(field, lambda rows: encode_values(field.key, [value], rows.shape))


def _tensor(file: Path, listed_in: Path, entry: Any, key: Key, tags: Key, lead: Shape) -> KeyFile:
    try:
        dtype, shape = entry["dtype"].removeprefix("torch."), _shape(entry["shape"])
    except (KeyError, TypeError, ValueError, AttributeError):
        raise CorruptStoreError(f"{listed_in} has a damaged entry for {show_key(key)}.") from None
    if entry.get("is_nested") or dtype not in CARRIERS:
        what = "nested" if entry.get("is_nested") else dtype
        raise ConvertError(f"{file} holds a {what} tensor, which cannot be stored.")
    field = Field(key, dtype, _within_row(listed_in, key, shape, lead), tags)
    check_size(file, entry)
    if paths.file_bytes(file) > (wanted := math.prod(lead) * field.row_bytes) > 0:
        raise CorruptStoreError(
            f"{file} has {paths.file_bytes(file):,} bytes, but {listed_in} describes {wanted:,}."
        )
    return KeyFile(field, lambda rows: _read_rows(file, field, rows))


def _read_rows(file: Path, field: Field, rows: np.ndarray) -> np.ndarray:
    size, data = field.row_bytes, b""
    if size:
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        runs = zip(rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True)
        opened = Directory(file.parent).open_to_read(file.name)
        data = b"".join([io.read_at(opened.fd, row * size, count * size) for row, count in runs])
        opened.close()
    if len(data) < len(rows) * size:
        raise CorruptStoreError(f"{file} was cut short while it was being read.")
    return np.frombuffer(data, CARRIERS[field.dtype]).reshape(len(rows), *field.shape)
