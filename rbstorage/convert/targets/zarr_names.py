"""The names of the arrays and of their dimensions, in a Zarr group that xarray is to open."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from rbstorage.format.paths import STOCK_METADATA, ZARR_METADATA
from rbstorage.format.schema import Field, Key

_UNSAFE = re.compile(r"[/\\%\x00-\x1f\x7f\ud800-\udfff]|^\.|^_(?=_)")
# The array for rows that are one bare tensor.
_BARE = "data"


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
