"""What the formats in HDF5 files share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rbstorage.convert.source import ConvertError, reading, require
from rbstorage.convert.sources.episode_list import Series, as_texts, constant
from rbstorage.format.schema import JSON, Key

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_hdf5(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE or path.suffix in (".hdf5", ".h5")


def open_hdf5(path: Path, extra: str, files: contextlib.ExitStack) -> Any:
    require("h5py", extra, path)
    import h5py

    with reading(path):
        try:
            return files.enter_context(h5py.File(path, "r", locking="best-effort"))
        except BlockingIOError:
            raise ConvertError(
                f"{path} is open for writing. Convert it once it is closed."
            ) from None


def datasets_below(group: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """`visititems` would pass over links, and over a data set that has two names."""
    for name in group:
        if hasattr(node := group[name], "shape"):
            yield (*key, name), node
        else:
            yield from datasets_below(node, (*key, name))


def series_of(dataset: Any, length: int) -> Series:
    """Return the steps of a data set. One without axes belongs to the whole episode."""
    import h5py

    if not dataset.shape:
        return constant(None if dataset.shape is None else dataset[()], length)
    if h5py.check_string_dtype(dataset.dtype):
        return Series(len(dataset), JSON, (), lambda at: as_texts(dataset[at.start : at.stop]))
    shape = dataset.shape[1:]
    return Series(len(dataset), dataset.dtype.name, shape, lambda at: dataset[at.start : at.stop])
