"""Reading a Zarr array as xarray does: its attributes may say that it stores values in a code.

xarray itself undoes the code, so the two cannot disagree. Other arrays are read without it.
"""

import importlib.util
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from rbstorage.convert.source import ConvertError
from rbstorage.format.schema import CARRIERS

# Dates and time spans, as numpy tells them.
TIME_KINDS = "Mm"
_CODING_ATTRIBUTES = ("scale_factor", "add_offset", "missing_value", "_Unsigned")
# NaN, as xarray writes it into the attributes of every float array of Zarr 3. It masks nothing.
_NAN_FILL = "AAAAAAAA+H8="


def _dimensions(array: Any) -> tuple[str | None, ...]:
    """The names of the axes; none if xarray would not open the array."""
    names = getattr(array.metadata, "dimension_names", None)
    return tuple(names or array.attrs.get("_ARRAY_DIMENSIONS") or ())


def check_same_axes(path: Path, arrays: Mapping[str, Any], ndim: int) -> None:
    """Raise unless the first `ndim` axes, along which the rows lie, have the same names."""
    for axis in range(ndim):
        holders: dict[tuple[str | None, ...], str] = {}
        for name, array in arrays.items():
            if any(dimension := _dimensions(array)[axis : axis + 1]):
                holders.setdefault(dimension, name)
        if len(holders) > 1:
            one, other, *_ = holders.values()
            raise ConvertError(
                f"{path / one} has the dimensions {_dimensions(arrays[one])}, but {path / other} "
                f"has {_dimensions(arrays[other])}. All must start with those of the rows. In "
                'xarray, use transpose("time", ...), and drop the variables that lack them.'
            )


def other_coordinates(arrays: Mapping[str, Any]) -> set[str]:
    """Return the arrays that only label another axis than the rows', such as names of joints."""
    labels = set()
    for name, array in arrays.items():
        parent = PurePosixPath(name).parent
        listed = str(array.attrs.get("coordinates", "")).split()
        labels |= {str(parent / each) for each in (*listed, *_dimensions(array)) if each}
    axes = {_dimensions(array)[:1] for name, array in arrays.items() if name not in labels}
    rows = {axis for first in axes for axis in first}
    named = labels & arrays.keys() if rows else ()
    return {name for name in named if rows.isdisjoint(_dimensions(arrays[name]))}


def _mask(array: Any) -> Any:
    """The stored value that xarray reads as NaN, or None."""
    if array.metadata.zarr_format == 2 and _dimensions(array) and array.fill_value is not None:
        # Zarr 2's own fill value stands for the attribute.
        return None if array.fill_value != array.fill_value else array.fill_value
    fill = array.attrs.get("_FillValue")
    return None if fill == _NAN_FILL else fill


def _coding(array: Any) -> list[str]:
    """The attributes that make xarray's values differ from the stored ones."""
    names = [name for name in _CODING_ATTRIBUTES if name in array.attrs]
    if _mask(array) is not None:
        names.append("_FillValue")
    if _dimensions(array):
        if "since" in str(array.attrs.get("units")):
            names.append("units")
        if str(array.attrs.get("dtype")).startswith(("bool", "timedelta64")):
            names.append("dtype")
    return names


def decoded(array: Any, label: object) -> Any | None:
    """A lazy `xarray.Variable` of the values that `array` stands for; None if it has no code."""
    if not (names := _coding(array)):
        return None
    coded = f"{label} is encoded with {' and '.join(names)}"
    if array.metadata.zarr_format == 2 and _mask(array) is not None and not _mask(array):
        raise ConvertError(
            f"{label} has the fill_value {array.fill_value}, so xarray reads each such value as "
            "missing, although it is also Zarr's default. If they are real values, set fill_value "
            "to null in its .zarray. If they are missing, write the group with zarr_format=3."
        )
    if not _dimensions(array):
        raise ConvertError(
            f"{coded}, but has no dimension names, without which xarray cannot decode it. Name "
            "its dimensions, or delete those attributes to copy the stored values."
        )
    if importlib.util.find_spec("xarray") is None:
        raise ConvertError(f"{coded}, which takes xarray to decode: pip install xarray.")
    import xarray

    parent, _, name = array.path.rpartition("/")
    try:
        group = xarray.backends.ZarrStore.open_group(
            array.store, mode="r", group=parent or None, consolidated=False
        )
        # Under its own name, a coordinate would be read whole.
        key = "_".join(("values", *map(str, _dimensions(array))))
        stored = xarray.Dataset({key: group.open_store_variable(name)})
        variable = xarray.decode_cf(stored, decode_coords=False).variables[key]
    except (ValueError, TypeError, LookupError, OverflowError, ImportError) as error:
        raise ConvertError(f"{coded}, which xarray cannot decode: {str(error)[:200]}") from None
    if np.dtype(variable.dtype).name not in CARRIERS and variable.dtype.kind not in TIME_KINDS:
        raise ConvertError(
            f"{coded}, and xarray reads it as {variable.dtype}, which cannot be stored. In xarray, "
            "turn it into numbers or drop it, and write the group again."
        )
    return variable
