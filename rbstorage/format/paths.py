"""The names of a store's files, relative to its directory."""

import re

PRIVATE_DIR = "rbstore"
STATE_FILE = f"{PRIVATE_DIR}/state"
REDO_FILE = f"{PRIVATE_DIR}/redo"
CHECKSUMS_FILE = f"{PRIVATE_DIR}/checksums"
SCHEMA_FILE, NEW_SCHEMA_FILE = f"{PRIVATE_DIR}/schema", f"{PRIVATE_DIR}/schema.new"
DIGESTS_FILE = f"{PRIVATE_DIR}/digests"
RESERVATION_FILE = f"{PRIVATE_DIR}/ballast"
LOCK_FILE = f"{PRIVATE_DIR}/lock"
MANIFEST_FILES = (f"{PRIVATE_DIR}/manifest-0.json", f"{PRIVATE_DIR}/manifest-1.json")
ZARR_METADATA = "zarr.json"
# The files of a store that is being replaced: all of them; some, while they are moved in or out;
# and those that are no longer needed.
PREVIOUS_DIR, MOVING_DIR, GIVEN_UP_DIR = "rbprevious", "rbprevious.moving", "rbprevious.given-up"
# Where `storage.dumps(path)` writes, inside `path`.
SNAPSHOT_DIR = "rbsnapshot"
# What the stock storage writes there instead, among its arrays.
STOCK_METADATA = "storage_metadata.json"
# What `rb.dumps(path)` writes in `path`, and our checksums for it.
BUFFER_METADATA = "buffer_metadata.json"
TORCHRL_ENTRIES = frozenset(
    {"storage", "sampler", "writer", "rng_state", "transform.t", "prefetch", "prefetch.pkl"}
    | {BUFFER_METADATA}
)
BUFFER_DIGESTS_FILE = "rbchecksums.json"
# Beside that, while `rb.dumps` writes over the checkpoint.
UNFINISHED_FILE = "rbunfinished"
# Beside the store of each shard of a `ShardedReplayBuffer`, while that runs.
WRITE_LOG_FILE = "rbwrites"
# In the checkpoint of each shard.
SAVED_BY_FILE = "rbsavedby"

FOLDER = re.compile(rf"{PRIVATE_DIR}|rb_planes_\d+|rb_\d+_[a-z0-9_]*")
SHARD = re.compile(rf"{PRIVATE_DIR}/\d+\.shard|rb_planes_\d+/c(\.\d+)+")
SHARD_OR_COLUMN = re.compile(
    rf"{PRIVATE_DIR}/(\d+\.shard|\d+_[a-z0-9_]*\.column|checksums)|rb_\w+/c(\.\d+)+"
)
METADATA = re.compile(
    rf"{PRIVATE_DIR}/(state|redo|ballast|digests|schema(\.new)?|manifest-[01]\.json)"
    r"|rb_\w+/zarr\.json"
)


def planes_array(kind: int) -> str:
    return f"rb_planes_{kind}"


def shard_file(serial: int, kind: int, is_zarr: bool) -> str:
    return f"{planes_array(kind)}/c.{serial}.0.0" if is_zarr else f"{PRIVATE_DIR}/{serial}.shard"


def serial_in(name: str) -> int | None:
    """The serial of the shard that a file holds; None if it is no shard's."""
    found = re.search(r"/(?:c\.)?(\d+)\.", name) if SHARD.fullmatch(name) else None
    return int(found[1]) if found else None


def column_file(number: int, key: tuple[str, ...], row_ndim: int, is_zarr: bool) -> str:
    # The number makes the name unique; the rest is for people.
    stem = f"{number}_" + re.sub("[^a-z0-9]+", "_", "_".join(key).lower())[:40]
    return f"rb_{stem}/c.0" + ".0" * row_ndim if is_zarr else f"{PRIVATE_DIR}/{stem}.column"
