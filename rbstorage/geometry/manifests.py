"""The columns and the kinds of planes that a set of keys gets."""

from collections.abc import Sequence
from dataclasses import replace

from rbstorage.errors import SchemaError
from rbstorage.format.backends import BACKENDS
from rbstorage.format.manifest import MAX_KINDS, Manifest, checksums_column
from rbstorage.format.planes import PlaneKind
from rbstorage.format.schema import JSON, Batch, Field, check_fields, show_key
from rbstorage.geometry.layouts import choose_layouts
from rbstorage.geometry.sizes import planes_per_row, sized
from rbstorage.options import Options


def sharing_all(options: Options) -> Options:
    """As if the user had passed `frames="all"`."""
    return replace(options, find_images=True, shares_all=True, stacks={})


def with_all_frames(manifest: Manifest, options: Options) -> Manifest:
    """The manifest that `frames="all"` would have given; the same if that has too many kinds."""
    fields = [column.field for column in manifest.columns]
    blank = replace(manifest, kinds=(), shards=()).with_columns(())
    try:
        return with_fields(blank, fields, sharing_all(options), {})
    except SchemaError:
        return manifest


def with_fields(
    manifest: Manifest, fields: Sequence[Field], options: Options, batch: Batch
) -> Manifest:
    """`manifest` with a column for each of the new `fields`, all of them on disk.

    `batch` has their first rows, if there are any.
    """
    check_fields([*(column.field for column in manifest.columns), *fields])
    numbers = {(kind.dtype, kind.shape): number for number, kind in enumerate(manifest.kinds)}
    backend, columns = BACKENDS[manifest.backend], list(manifest.columns)
    layouts = choose_layouts(fields, numbers, options, batch)
    for field, layout in zip(fields, layouts, strict=True):
        kind = None
        if layout is not None or field.dtype == JSON:
            shape = layout.plane_shape if layout else ()
            kind = numbers.setdefault((field.dtype, shape), len(numbers))
        if len(numbers) > MAX_KINDS:
            raise SchemaError(
                f"{show_key(field.key)} would make {len(numbers)} different sizes or dtypes of "
                f"image, counting text as one, but the limit is {MAX_KINDS}. Use frames=None, or "
                "drop some keys."
            )
        columns.append(backend.new_column(len(columns), field, layout, kind, manifest.max_rows))
    kinds = list(manifest.kinds)
    for dtype, shape in list(numbers)[len(kinds) :]:
        row_planes = planes_per_row(columns, len(kinds))
        new = backend.new_kind(PlaneKind(dtype, shape, 1), row_planes, options.codec)
        kinds.append(sized(new, row_planes, manifest.max_rows))
    checksums = manifest.checksums or checksums_column(manifest.max_rows)
    return replace(manifest, kinds=tuple(kinds), columns=tuple(columns), checksums=checksums)
