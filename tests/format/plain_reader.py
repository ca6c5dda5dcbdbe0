"""A reader written from docs/internals/format.md alone. It shares no code with rbstorage."""

import io
import json
import json.scanner
import math
import re
import struct
from pathlib import Path

import numpy as np
import xxhash
import zstandard

STATE = struct.Struct("<8s5Q6q32Q")
GOLDEN = 0x9E3779B97F4A7C15


def carrier(dtype):
    stand_ins = {"bfloat16": "uint16", "complex32": "uint32"}
    return np.dtype("uint8" if dtype.startswith("float8") else stand_ins.get(dtype, dtype))


def bits_of(data):
    return [at for at in range(8 * len(data)) if data[at // 8] >> at % 8 & 1]


def read_sparse(body, plane):
    start = len(body) - 2 - 3 * int.from_bytes(body[-2:], "little")
    values, group = io.BytesIO(body[:start]), 0
    for record in range(start, len(body) - 2, 3):
        group += body[record]
        for at in bits_of(body[record + 1 : record + 3]):
            (plane[16 * group + at],) = values.read(1)
    assert not values.read()


def difference_of(code):
    return -(code + 1) // 2 if code % 2 else code // 2


def read_differences(body, groups):
    widths, rest = body[:groups], io.BytesIO(body[groups:])
    for half in range(2 * groups):
        bits = rest.read(widths[half // 2] >> 4 * (half % 2) & 15)
        for place in range(8):
            code = sum((byte >> place & 1) << bit for bit, byte in enumerate(bits))
            yield difference_of(code)
    assert not rest.read()


def read_wide(body, base, row_bytes, size):
    blocks, count, row = -(-len(base) // 32), 32 // size, row_bytes // size
    rest, values = io.BytesIO(body[blocks:]), []
    for block, head in enumerate(body[:blocks]):
        predictor, width = divmod(head, 64)
        bits = int.from_bytes(rest.read(width * count // 8), "little")
        for at in range(block * count, (block + 1) * count):
            bits, code = divmod(bits, 2**width)
            left = values[-1] if at else 0
            above, corner = (values[-row], values[-row - 1]) if block * count > row else (0, 0)
            earlier = int.from_bytes(base[at * size : (at + 1) * size], "little")
            guess = (earlier, above, left, left + above - corner)[predictor]
            values.append((guess + difference_of(code)) % 256**size)
    assert not rest.read()
    return b"".join(value.to_bytes(size, "little") for value in values)


def read_delta(stored, coded, plane_bytes, row_bytes, size):
    """Return the plane, and what it is as a base. `coded` has the latter for the earlier slots."""
    (scale, form), distance = divmod(stored[0], 16), int.from_bytes(stored[1:4], "little")
    if scale:
        plane_bytes, row_bytes = plane_bytes // size, row_bytes // size
    body, groups = stored[4:], -(-plane_bytes // 16)
    plane = bytearray((coded[-distance] if distance else b"").ljust(16 * groups, b"\0"))
    if form == 0:
        read_sparse(body, plane)
    elif form <= 3:
        differences = list(read_differences(body, groups))
        for at in range(len(plane)):
            if form >= 2 and at >= row_bytes:
                differences[at] += differences[at - row_bytes]
            plane[at] = (plane[at] + differences[at]) % 256
    else:
        plane = body if form == 6 else read_wide(body, plane, row_bytes, size)
    plane = bytes(plane[:plane_bytes])
    if not scale:
        return plane, plane
    number = np.float64 if size == 8 else np.float32
    levels = np.frombuffer(plane, "uint8").astype(number)
    values = (levels, levels / number(255), levels * (number(1) / number(255)))[scale - 1]
    return values.astype(f"f{size}").tobytes(), plane


def read_shard(root, shard, kind, fill):
    """The bytes of each plane."""
    zarr_name = f"rb_planes_{shard['kind']}/c.{shard['serial']}.0.0"
    name = zarr_name if shard["is_zarr"] else f"rbstore/{shard['serial']}.shard"
    data = (root / name).read_bytes()
    magic, serial, _, plane_bytes, chunk_planes, _, size, digest = struct.unpack_from("<8s7Q", data)
    reference = data[64 : 64 + size]
    assert (magic, serial) == (b"RBSHARD1", shard["serial"])
    assert xxhash.xxh3_64_intdigest(reference) == digest
    dictionary = None
    if reference:
        content = zstandard.decompress(reference)
        dictionary = zstandard.ZstdCompressionDict(content, zstandard.DICT_TYPE_RAWCONTENT)
    decompress, planes, coded = zstandard.ZstdDecompressor(dictionary).decompress, [], []
    for slot in range(shard["planes"] if shard["sealed"] else fill >> 32):
        digest, offset, size = struct.unpack_from("<16sII", data, shard["table_offset"] + 24 * slot)
        encoding, plane = size >> 30, data[offset : offset + size % 2**30]
        as_base = plane
        if encoding == 3:
            item = carrier(kind["dtype"]).itemsize
            plane, as_base = read_delta(plane, coded, plane_bytes, kind["shape"][-1] * item, item)
        elif encoding:
            plane = decompress(plane)
        if encoding == 2:
            plane = (np.frombuffer(plane, "uint8").astype(kind["dtype"]) / 255).tobytes()
        if chunk_planes:
            plane = plane[slot % chunk_planes * plane_bytes :][:plane_bytes]
        assert xxhash.xxh3_128_digest(plane) == digest
        planes.append(plane)
        coded.append(as_base)
    return planes


def read_redo(root, state, columns):
    """The state after the write that was cut off, its rows, and their bytes by column."""
    path = root / "rbstore/redo"
    data = path.read_bytes() if path.exists() else b""
    body = data[16 : 16 + int.from_bytes(data[8:16], "little")]
    if xxhash.xxh3_64_digest(body) != data[:8]:
        return state, [], {}
    after = STATE.unpack_from(body)
    if (after[3], after[11]) != (state[3], state[11] + 1):
        return state, [], {}
    row_count, column_count, _ = struct.unpack_from("<3Q", body, STATE.size)
    numbers = np.frombuffer(body, "<i8", column_count + row_count, STATE.size + 24)
    offset, values = STATE.size + 24 + numbers.nbytes, {}
    for number in numbers[:column_count]:
        dtype, shape = stored_row(columns[number]) if number >= 0 else (np.dtype("<u8"), [2])
        values[number] = np.frombuffer(body, dtype, row_count * math.prod(shape), offset)
        offset += values[number].nbytes
    return after, numbers[column_count:], values


def stored_row(column):
    field, layout = column["field"], column.get("layout")
    if column.get("kind") is None:
        return carrier(field["dtype"]), field["shape"]
    outer = (
        [layout["view"][axis] for axis in layout["order"][: -layout["plane_ndim"]]]
        if layout
        else []
    )
    return np.dtype("<i8"), [math.prod(outer)]


def read_column(root, column, rows):
    dtype, shape = stored_row(column)
    if not rows * math.prod(shape):
        return np.zeros((rows, *shape), dtype)
    words = re.sub("[^a-z0-9]+", "_", "_".join(column["field"]["key"]).lower())
    stem = f"{column['number']}_{words[:40]}"
    name = f"rb_{stem}/c.0" + ".0" * len(shape) if column["is_zarr"] else f"rbstore/{stem}.column"
    return np.fromfile(root / name, dtype, rows * math.prod(shape)).reshape(rows, *shape)


def mix(word):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        word = (word % 2**64 ^ word % 2**64 >> shift) * factor % 2**64
    return word


def value_sum(field, data):
    name = json.dumps([field["key"], field["dtype"], field["shape"]], separators=(",", ":"))
    seed, total = xxhash.xxh3_64_intdigest(name.encode()), 0
    for place, at in enumerate(range(0, len(data), 8)):
        word, key = int.from_bytes(data[at : at + 8], "little"), mix((place % 512 + 1) * GOLDEN)
        term = math.prod(divmod(word ^ key, 2**32)) - math.prod(divmod(key, 2**32)) + word
        total += term * (mix(seed + place // 512) | 1)
    return total


def read_value(plane):
    def parse_array(place, scan):
        text, after_bracket = place
        items, end = json.decoder.JSONArray(place, scan)
        return tuple(items) if text[after_bracket] == "\t" else items, end

    decoder = json.JSONDecoder()
    decoder.parse_array = parse_array
    decoder.scan_once = json.scanner.py_make_scanner(decoder)
    return decoder.decode(plane.decode("ascii"))


def read(root):
    """Each key's values for the written rows: an array, or a list of JSON values."""
    root = Path(root)
    packed = (root / "rbstore/state").read_bytes()[: STATE.size + 8]
    state = STATE.unpack_from(packed)
    assert state[0] == b"RBSTATE\n" and state[1] in (1, 2, 3)
    assert xxhash.xxh3_64_digest(packed[:-8]) == packed[-8:]
    text = (root / f"rbstore/manifest-{state[2]}.json").read_bytes().rstrip(b" ")
    assert xxhash.xxh3_64_intdigest(text) == state[3]
    manifest = json.loads(text)
    state, redone_rows, redone = read_redo(root, state, manifest["columns"])
    width, planes, result = math.prod(manifest["shape"][1:]), {}, {}
    length = state[7] // width * width
    sums = [0] * length
    for shard in manifest["shards"]:
        found = read_shard(root, shard, manifest["kinds"][shard["kind"]], state[12 + shard["kind"]])
        planes.update(enumerate(found, shard["serial"] << 24))
    for column in manifest["columns"][: state[6]]:
        field, layout = column["field"], column.get("layout")
        values = read_column(root, column, column["rows"])
        if column["number"] in redone:
            values[redone_rows] = redone[column["number"]].reshape(-1, *values.shape[1:])
        assert column.get("digest") in (
            None,
            xxhash.xxh3_128_hexdigest(values[: state[7]].tobytes()),
        )
        values = values[:length]
        for row, stored in enumerate(values):
            data = stored.tobytes()
            if column.get("kind") is not None:
                digests = (xxhash.xxh3_128_digest(planes[id]) if id else bytes(8) for id in stored)
                data = b"".join(digest[:8] for digest in digests)
            sums[row] += value_sum(field, data)
        if field["dtype"] == "json":
            values = [read_value(planes[id]) if id else None for id in values.flat]
        elif layout:
            dtype, arranged = carrier(field["dtype"]), [layout["view"][a] for a in layout["order"]]
            zeros = bytes(math.prod(arranged[-layout["plane_ndim"] :]) * dtype.itemsize)
            joined = b"".join(planes[id] if id else zeros for id in values.flat)
            values = np.frombuffer(joined, dtype).reshape(length, *arranged)
            values = values.transpose(0, *1 + np.argsort(layout["order"]))
            values = values.reshape(length, *field["shape"])
        if len(field["containers"]) == len(field["key"]):
            result[tuple(field["key"])] = values
    if manifest.get("checksums") and length:
        records = np.fromfile(root / "rbstore/checksums", "<u8").reshape(-1, 2)
        if -1 in redone:
            records[redone_rows] = redone[-1].reshape(-1, 2)
        for (number, checksum), total in zip(records[:length].tolist(), sums, strict=True):
            assert number and checksum == mix(total + number * GOLDEN)
    return result
