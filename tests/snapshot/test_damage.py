"""Whatever happens to the files, loading gives the right rows or an error that names one."""

import json
import os
import random
import re
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
import xxhash

import rbstorage
from rbstorage import CorruptStoreError, StorageFullError
from rbstorage.snapshot import Snapshot
from rbstorage.snapshot.damage import find_damage
from tests.buffers import ON_DISK, contents, rows_of, shard_files
from tests.format import plain_reader
from tests.format.samples import (
    WRITTEN,
    expected_rows,
    filled,
    plain,
    sample_buffer,
    sample_rows,
)
from tests.oracle import CONFIGS
from tests.runs import cases

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning"),
]
BUDGETS = {"disk_budget": "50MB", "ram_budget": "50MB"}
TAGS = [
    *("", "list", "tuple", "dict", "ordereddict", "tensordict", "set", "tensordict []", "list {"),
    *(
        f"{kind} {json.dumps(details)}"
        for kind in ("tensordict", "tuple", "dict")
        for details in (
            *({"batch": batch} for batch in ([3], [2], [-1], [2**70], [3, 1], ["3"], 3, [[]])),
            *({"names": names} for names in (["time"], ["a", "a"], [1], "t", [], [None])),
            *({"class": name} for name in ("os:stat_result", "builtins:tuple", "os:system", "", 7)),
            *({"stack": axis, "batch": [3]} for axis in (0, 5, -1, None)),
            {"class": "tests.snapshot.test_damage:NoSuchClass"},
            {"class": "decimal:DecimalTuple"},
            {"key": "int"},
        )
    ),
]
VALUES = [
    *(None, True, False, -1, 0, 1, 2, 3, 12, 64, 2**24, 2**31 - 1, 2**32, 2**63, 1.5, [], {}, [[]]),
    *("", "../../outside", "/", "json", "uint8", "bool", "float64", "zarr", "memmap", "store"),
    *([0], [1], [2**20, 2**20], ["next"], ["\ud800"], "x" * 2000),
]


@pytest.fixture
def rounds(request):
    return 40 if request.config.getoption("--thorough") else 1


def saved(tmp_path, config):
    filled(**CONFIGS[config]).storage.dumps(tmp_path)
    shutil.copytree(tmp_path / "rbsnapshot", tmp_path / "unlinked")
    shutil.rmtree(tmp_path / "rbsnapshot")
    return (tmp_path / "unlinked").rename(tmp_path / "rbsnapshot")


def replace_file(path, content):
    """Never in place: a storage that has loaded the checkpoint shares its shards."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)


@pytest.mark.parametrize("config", ON_DISK)
@pytest.mark.parametrize("harm", ["missing", "empty", "cut", "altered"])
def test_damage_to_any_file_is_named_and_changes_nothing(harm, config, tmp_path):
    root, rb = saved(tmp_path, config), sample_buffer(**CONFIGS[config])
    rb.extend(sample_rows(0, 3))
    before = plain(rows_of(rb))
    for name, content in contents(root).items():
        if name.endswith("zarr.json"):
            continue
        altered = content[:-1] + bytes([content[-1] ^ 1])
        replace_file(root / name, {"cut": content[:-1], "altered": altered}.get(harm, b""))
        if harm == "missing":
            (root / name).unlink()
        with pytest.raises(CorruptStoreError, match=re.escape(str(root / name))):
            rb.storage.loads(tmp_path)
        replace_file(root / name, content)
    assert plain(rows_of(rb)) == before


@pytest.mark.parametrize("config", ON_DISK)
def test_altered_bytes_give_an_error_or_the_right_rows(config, rounds, tmp_path):
    root, rb, rng = saved(tmp_path, config), sample_buffer(**CONFIGS[config]), random.Random(0)
    files, expected, refused = contents(root), expected_rows(), 0
    names = [*map(str, shard_files(root)), *["rbstore/state", "rbstore/manifest-0.json"] * 3]
    for _ in range(60 * rounds):
        path = root / rng.choice(names)
        content = bytearray(original := files[str(path.relative_to(root))])
        at = rng.randrange(min(len(content), rng.choice([64, 400, len(content)])))
        size = len(content[at : at + rng.choice([1, 1, 4, 8])])
        content[at : at + size] = rng.choice([bytes(size), b"\xff" * size, rng.randbytes(size)])
        replace_file(path, content)
        try:
            rb.storage.loads(tmp_path)
        except CorruptStoreError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            assert plain(rows_of(rb)) == expected
        replace_file(path, original)
    assert refused > 24 * rounds


def rewrite(root, manifest, state):
    """With checksums that match, as a faulty writer would leave them."""
    text = json.dumps(manifest).encode()
    replace_file(root / f"rbstore/manifest-{state[2] & 1}.json", text)
    body = plain_reader.STATE.pack(*state[:3], xxhash.xxh3_64_intdigest(text), *state[4:])
    replace_file(root / "rbstore/state", body + xxhash.xxh3_64_digest(body))


def record_of(root):
    state = list(plain_reader.STATE.unpack_from((root / "rbstore/state").read_bytes()))
    return json.loads((root / f"rbstore/manifest-{state[2]}.json").read_bytes()), state


def places(node):
    for name in range(len(node)) if isinstance(node, list) else node:
        yield node, name
        if isinstance(node[name], list | dict):
            yield from places(node[name])


def mutate(root, rng):
    manifest, state = record_of(root)
    target = rng.choice(["anything", "anything", "anything", "tag", "top", "state", "header"])
    if target == "state":
        at = rng.randrange(1, 13)
        state[at] = rng.choice([0, 1, 2, 13, 2**31, 2**62, max(state[at] - 1, 0)])
    elif target == "tag":
        depth, tag = rng.randrange(2), rng.choice(TAGS)
        for column in manifest["columns"][rng.choice([0, 0, 6]) :]:
            tags = column["field"]["containers"]
            tags[min(depth, len(tags) - 1)] = tag
    elif target == "header":
        path = rng.choice(shard_files(root))
        content = bytearray(path.read_bytes())
        at = rng.choice([*range(8, 56, 8), 64, 72])
        struct.pack_into("<Q", content, at, rng.choice([0, 1, 7, 2**20, 2**63]))
        reference = content[64 : 64 + struct.unpack_from("<Q", content, 48)[0]]
        struct.pack_into("<Q", content, 56, xxhash.xxh3_64_intdigest(reference))
        replace_file(path, content)
    else:
        top = [(manifest, name) for name in manifest] + list(places(manifest["shape"]))
        node, name = rng.choice(top if target == "top" else list(places(manifest)))
        value, how = node[name], rng.randrange(6)
        if how == 0:
            del node[name]
        elif how == 1 and isinstance(node, list):
            node.insert(rng.randrange(len(node)), value)
        elif how <= 3 and isinstance(value, int):
            node[name] = not value if isinstance(value, bool) else value + rng.choice([-1, 1])
        else:
            node[name] = rng.choice(VALUES)
    rewrite(root, manifest, state)


def by_column(storage):
    """What the storage holds, whatever containers the manifest has put it in."""
    store = storage._store
    columns = store.schema.with_values
    arrays = store.read(np.arange(len(storage)), columns)
    return {
        column.field.key: [json.loads(text or "null") for text in array]
        if array.dtype == object
        else array
        for column, array in zip(columns, arrays, strict=True)
    }


@pytest.mark.parametrize("config", cases(["delta"], thorough=["zstd", "delta", "zarr-raw"]))
@pytest.mark.parametrize("way", ["loads", "loads into the other backend", "resume"])
def test_a_wrong_manifest_with_right_checksums_gives_an_error_or_the_rows_it_describes(
    way, config, rounds, tmp_path
):
    root, options = tmp_path / "rbsnapshot", {**CONFIGS[config], **BUDGETS}
    if way == "resume":
        filled(root, **options).storage.close()
    else:
        saved(tmp_path, config)
    if way.endswith("backend"):
        options["backend"] = "memmap" if config == "zarr-raw" else "zarr"
        options["compression"] = options["compression"].replace("delta", "auto")
    files, accepted = contents(root), 0
    for seed in range(70 * rounds):
        mutate(root, random.Random(f"{way} {config} {seed}"))
        was_in_ram = any(re.search(rb'"ram_offset": \d', text) for text in contents(root).values())
        rb = sample_buffer(root if way == "resume" else None, **options)
        try:
            described = plain(plain_reader.read(root))
        except Exception:
            described = None
        try:
            rbstorage.resume(rb) if way == "resume" else rb.storage.loads(tmp_path)
        except (CorruptStoreError, StorageFullError):
            assert len(rb) == 0
        except ValueError as error:
            assert re.search("max_size|ndim|backend", str(error))
        else:
            if was_in_ram:
                assert_whole_rows(rb)
            elif len(rb):
                accepted += 1
                assert_as_described(rb, described, seed)
        rb.storage.cleanup()
        for name, content in files.items():
            if not (root / name).exists() or (root / name).read_bytes() != content:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                replace_file(root / name, content)
    assert 3 * rounds < accepted < 35 * rounds


def assert_whole_rows(rb):
    """Rows have been dropped, and the cuts marked."""
    if len(rb):
        rows = rows_of(rb).exclude("index", ("next", "done"))
        assert plain(rows) == plain(sample_rows(0, WRITTEN).exclude(("next", "done"))[rows["step"]])


def assert_as_described(rb, described, seed):
    held = plain(by_column(rb.storage))
    assert held.keys() == described.keys(), seed
    assert all(held[key] == described[key] for key in held if key != ("index",)), seed
    rows_of(rb), rb.storage[0], rb.storage[:]


@pytest.mark.parametrize("place", ["state", "manifest"])
def test_a_newer_format_says_to_upgrade(place, tmp_path):
    root = saved(tmp_path, "raw")
    manifest, state = record_of(root)
    manifest["version"], state[1] = (3, 4) if place == "state" else (4, 3)
    rewrite(root, manifest, state)
    with pytest.raises(CorruptStoreError, match=r"format version 4.*Upgrade"):
        sample_buffer().storage.loads(tmp_path)


def test_a_key_cannot_point_outside_the_directory(tmp_path):
    rb = sample_buffer(tmp_path / "run")
    rb.extend(sample_rows(0, 3).set("../../../step", sample_rows(0, 3)["step"]))
    rb.storage.dumps(tmp_path / "saved")
    rb.storage.loads(tmp_path / "saved")
    assert rb[:]["../../../step"].tolist() == [0, 1, 2]
    assert {os.path.dirname(name) for name in contents(tmp_path)} == {
        "run/rbstore",
        "saved/rbsnapshot/rbstore",
    }


def test_huge_counts_in_a_manifest_allocate_nothing(tmp_path):
    root = saved(tmp_path, "zstd")
    manifest, state = record_of(root)
    manifest["shape"][0] = state[7] = 2**28
    for column in (*manifest["columns"], manifest["checksums"]):
        column["rows"] = 2**28
    rewrite(root, manifest, state)
    tracemalloc.start()
    try:
        with pytest.raises(CorruptStoreError, match="too short"):
            list(find_damage(Snapshot.open(root)))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
