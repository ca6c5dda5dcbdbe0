"""What a Zarr group that we write says about itself, so that it reads back exactly."""

import importlib.util

import msgspec

from rbstorage.convert.source import ConvertError
from rbstorage.format.schema import Field

# The attribute of the root group that holds a `Description`.
ATTRIBUTE = "rbstorage_convert"


class Entry(msgspec.Struct):
    field: Field
    # Whether a text key's strings are its values themselves, and not their JSON.
    is_plain_text: bool = False


class Description(msgspec.Struct):
    shape: tuple[int, ...]
    # By the path of the array, or of the group for an empty container.
    entries: dict[str, Entry]


def require_zarr() -> None:
    if importlib.util.find_spec("zarr") is None:
        raise ConvertError(
            "Zarr needs zarr-python 3, which needs Python 3.11 or later: pip install 'zarr>=3.1.3'."
        )
