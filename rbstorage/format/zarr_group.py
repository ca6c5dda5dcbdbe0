"""The metadata that makes a directory of shards and columns a Zarr v3 group.

It is written without zarr-python, whose event loop cannot be used from a finalizer or at exit.

xarray asks more of it than Zarr does. Axes of the same name must have the same length, so arrays
share only "row". And no attribute may have a name by which xarray decodes values: with a "dtype" of
"bool", it would cast the ids of a mask's planes to bool.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rbstorage.format.ids import SLOT_BITS
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.paths import ZARR_METADATA, planes_array
from rbstorage.format.schema import CARRIERS
from rbstorage.format.shards.codecs import ZSTD_LEVEL
from rbstorage.format.shards.zarr_index import column_chunks
from rbstorage.format.state import Tally

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ZSTD = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}
_ZEROS = {"b": False, "f": 0.0, "c": [0.0, 0.0]}
# Well below what `files.is_our_group` reads. Only very long keys come near it.
_LONGEST_CONSOLIDATED_BYTES = 2**21


def _array(
    shape: Sequence[int],
    dtype: np.dtype,
    lengths: tuple[int, int],
    names: Sequence[str],
    attributes: dict[str, Any],
    *,
    zstd: bool = False,
) -> dict[str, Any]:
    """`lengths` are those of a chunk and of a shard along the first axis."""
    chunk, shard = ([length, *shape[1:]] for length in lengths)
    sharding = {
        "chunk_shape": chunk,
        "codecs": [_BYTES, _ZSTD] if zstd else [_BYTES],
        "index_codecs": [_BYTES],
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.name,
        "fill_value": _ZEROS.get(dtype.kind, 0),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "dimension_names": names,
        "attributes": attributes,
    }


def _describe(column: Column) -> dict[str, Any]:
    field, layout = column.field, column.layout
    description = {
        "key": list(field.key),
        "value_dtype": field.dtype,
        "shape": list(field.shape),
    }
    if layout is not None and column.kind is not None:
        planes = planes_array(column.kind)
        return {**description, "planes": planes, "view": layout.view, "order": layout.order}
    return description


def group_files(manifest: Manifest, tally: Tally) -> dict[str, bytes]:
    """Every zarr.json, the group's last: without that one the directory is no group."""
    documents, keys = {}, []
    for number, kind in enumerate(manifest.kinds):
        if kind.chunk_planes:
            # The name of a shard's file has three coordinates, whatever the shape of a plane.
            image = (math.prod(kind.shape[:-1]), kind.shape[-1])
            name = planes_array(number)
            documents[name] = _array(
                (manifest.next_serial * kind.slots, *image),
                CARRIERS[kind.dtype],
                (kind.chunk_planes, kind.slots),
                [f"{name}_{axis}" for axis in ("plane", "y", "x")],
                {"value_dtype": kind.dtype, "slots": kind.slots, "slot_bits": SLOT_BITS},
                zstd=kind.chunk_zstd,
            )
    for column in (column for column in manifest.columns if column.row_bytes):
        chunk_rows, chunks = column_chunks(column.rows, column.row_bytes)
        name = column.name.partition("/")[0]
        axes = [f"axis_{axis}" for axis in range(len(column.row_shape))]
        documents[name] = _array(
            (tally.length, *column.row_shape),
            column.dtype,
            (chunk_rows, chunk_rows * chunks),
            ["row", *(f"{name}_{axis}" for axis in (axes if column.kind is None else ["id"]))],
            _describe(column),
        )
        keys.append({"key": list(column.field.key), "array": name})
    facts = {
        "version": manifest.version,
        "shape": manifest.shape,
        "rows": tally.length,
        "last_step": tally.last_step,
        "keys": keys,
    }
    arrays = {
        f"{name}/{ZARR_METADATA}": json.dumps(document, indent=2).encode()
        for name, document in documents.items()
    }
    return {**arrays, ZARR_METADATA: _group(facts, documents)}


def _group(facts: dict[str, Any], arrays: dict[str, dict[str, Any]]) -> bytes:
    """With a copy of the arrays' metadata, readers need not list the directory.

    zarr-python would warn of our folder that is no array, and xarray of the missing copy.
    """
    group = {"zarr_format": 3, "node_type": "group", "attributes": {"rbstorage": facts}}
    copy = {"kind": "inline", "must_understand": False, "metadata": arrays}
    text = json.dumps({**group, "consolidated_metadata": copy}, separators=(",", ":"))
    return (text if len(text) <= _LONGEST_CONSOLIDATED_BYTES else json.dumps(group)).encode()
