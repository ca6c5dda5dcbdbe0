"""The parts of docs/internals/format.md that show what a fixture holds.

It shares no code with rbstorage.
"""

import json
import math
import re
import struct
from collections import namedtuple
from pathlib import Path

import psutil
import xxhash

# The fills follow, and then the digest.
_STATE_HEAD = struct.Struct("<8s5Q6q")
_STATE_BYTES, _REDO_HEAD_BYTES, _MANIFEST_DIGEST_AT = 352, 16, 24
State = namedtuple(
    "State",
    "magic version manifest_slot manifest_digest clean in_doubt "
    "columns length high last_step rows_written commits fills",
)
Redo = namedtuple("Redo", "state rows values")


def _state(data):
    return State(*_STATE_HEAD.unpack_from(data), struct.unpack_from("<32Q", data, _STATE_HEAD.size))


def read_state(root):
    return _state((root / "rbstore/state").read_bytes())


def _manifest_path(root):
    return root / f"rbstore/manifest-{read_state(root).manifest_slot}.json"


def read_manifest(root):
    return json.loads(_manifest_path(root).read_bytes())


def shard_encodings(root, shard):
    """The encodings that the planes of a shard have. It must not be a Zarr shard."""
    data = (root / f"rbstore/{shard['serial']}.shard").read_bytes()
    planes = shard["planes"] if shard["sealed"] else read_state(root).fills[shard["kind"]] >> 32
    table = data[shard["table_offset"] :][: 24 * planes]
    return {size >> 30 for _, _, size in struct.iter_unpack("<16sII", table)}


def stored_rows(root, column):
    """The bytes of each row, as the column's file has them."""
    words = re.sub("[^a-z0-9]+", "_", "_".join(column["field"]["key"]).lower())
    stem = f"{column['number']}_{words[:40]}"
    (path,) = root.glob(f"rb_{stem}/c.*" if column["is_zarr"] else f"rbstore/{stem}.column")
    return _cut(path.read_bytes(), column["rows"], _row_bytes(column))


def _cut(data, rows, row_bytes):
    return [data[row * row_bytes :][:row_bytes] for row in range(rows)]


def _row_bytes(column):
    field, layout = column["field"], column.get("layout")
    if column.get("kind") is None:
        size, sides = {"bool": 1, "float32": 4, "int64": 8}[field["dtype"]], field["shape"]
    else:
        outer_axes = layout["order"][: -layout["plane_ndim"]] if layout else []
        size, sides = 8, [layout["view"][axis] for axis in outer_axes]
    return size * math.prod(sides)


def _redo_body(root):
    """What the redo record's digest covers; None if there is no whole record."""
    path = root / "rbstore/redo"
    data = path.read_bytes() if path.exists() else b""
    body = data[_REDO_HEAD_BYTES:][: int.from_bytes(data[8:_REDO_HEAD_BYTES], "little")]
    return body if xxhash.xxh3_64_digest(body) == data[:8] else None


def pending_redo(root):
    """The redo record if it applies, with the bytes of each row by column number; else None."""
    body, state = _redo_body(root), read_state(root)
    if body is None:
        return None
    after = _state(body)
    if (after.commits, after.manifest_digest) != (state.commits + 1, state.manifest_digest):
        return None
    row_count, column_count = struct.unpack_from("<2Q", body, _STATE_BYTES)
    numbers = struct.unpack_from(f"<{column_count + row_count}q", body, _STATE_BYTES + 24)
    offset, values = _STATE_BYTES + 24 + 8 * len(numbers), {}
    columns = read_manifest(root)["columns"]
    for number in numbers[:column_count]:
        row_bytes = _row_bytes(columns[number])
        values[number] = _cut(body[offset:], row_count, row_bytes)
        offset += row_count * row_bytes
    return Redo(after, list(numbers[column_count:]), values)


def _this_boot():
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else str(round(psutil.boot_time()))


def _overwrite(path, data):
    with open(path, "r+b") as file:
        file.write(data)


def _with_manifest_digest(data, digest):
    changed = bytearray(data)
    struct.pack_into("<Q", changed, _MANIFEST_DIGEST_AT, digest)
    return changed


def move_to_this_boot(root):
    """Make a killed store look as if this boot had written it, since no other is trusted."""
    path, old_digest = _manifest_path(root), read_state(root).manifest_digest
    padded, old_boot = path.read_bytes(), read_manifest(root)["boot_id"]
    text = padded.rstrip(b" ").replace(old_boot.encode(), _this_boot().encode())
    path.write_bytes(text.ljust(len(padded)))
    digest = xxhash.xxh3_64_intdigest(text)

    state = _with_manifest_digest((root / "rbstore/state").read_bytes()[:_STATE_BYTES], digest)
    _overwrite(root / "rbstore/state", state + xxhash.xxh3_64_digest(state))

    body = _redo_body(root)
    if body is not None and _state(body).manifest_digest == old_digest:
        body = _with_manifest_digest(body, digest)
        head = xxhash.xxh3_64_digest(body) + struct.pack("<Q", len(body))
        _overwrite(root / "rbstore/redo", head + body)
