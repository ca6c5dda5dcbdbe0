"""Which keys are drawn, and which are written in the captions."""

from collections.abc import Sequence

from rbstorage.boundaries import END_FLAGS
from rbstorage.cli import values
from rbstorage.cli.output import UsageError
from rbstorage.cli.values import dotted
from rbstorage.format.manifest import Column
from rbstorage.format.planes import Layout
from rbstorage.format.schema import JSON, is_next, is_next_of, show_key
from rbstorage.geometry import find_layout

_MOST_UNASKED = 6


def _is_readable(column: Column) -> bool:
    """numpy has only the bits of the other dtypes."""
    return not column.field.dtype.startswith(("complex32", "float8"))


def image_layout(column: Column) -> Layout | None:
    """How a key is cut into planes, even if it is stored in full. None if it holds no images."""
    if not _is_readable(column) or column.field.dtype.startswith("complex"):
        return None
    layout = column.layout or find_layout(column.field, None, find_images=True)
    return layout if layout and layout.plane_ndim == 2 else None


def _named(text: str, columns: Sequence[Column]) -> list[Column]:
    keys = values.keys(text, "--key", [column.field.key for column in columns])
    return [column for column in columns if column.field.key in keys]


def choose(
    columns: Sequence[Column], typed: Sequence[str], *, with_next: bool
) -> tuple[list[Column], list[Column]]:
    """The columns to draw, and those for the captions.

    Unless `typed` names images, all are drawn: `with_next`, even their twins under "next".
    """
    columns = [column for column in columns if column.row_bytes]
    asked = list({c.number: c for text in typed for c in _named(text, columns)}.values())
    for column in asked:
        if not _is_readable(column):
            field = column.field
            raise UsageError(f"{show_key(field.key)} holds {field.dtype}, which cannot be shown.")
    images = [column for column in asked if image_layout(column)]
    if not images:
        images = sorted(filter(image_layout, columns), key=lambda c: is_next(c.field.key))
        images = images if with_next else _without_twins(images)
    if not images:
        raise UsageError("There is nothing to draw: no key of this store holds images.")

    plain = [column for column in columns if _is_readable(column) and not image_layout(column)]
    # A step's own outcome is under "next". The same names outside it are of the step before.
    keys = {column.field.key for column in plain}
    outcomes = [column for column in plain if ("next", *column.field.key) not in keys]
    usual = (
        [column for column in outcomes if column.field.key[-1:] in (("reward",), ("rewards",))],
        [column for column in outcomes if dotted(column.field.key[-1:]) in END_FLAGS],
        _without_twins([column for column in plain if column.field.dtype == JSON]),
    )
    captions = [column for group in usual for column in group[:_MOST_UNASKED]]
    return images, captions + [c for c in asked if c in plain and c not in captions]


def _without_twins(columns: list[Column]) -> list[Column]:
    keys = {column.field.key for column in columns}
    return [column for column in columns if not is_next_of(column.field.key, keys)]
