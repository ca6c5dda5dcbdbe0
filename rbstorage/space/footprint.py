"""Upper bounds on the space that the files of a manifest take, and the digest index."""

from rbstorage.format.backends import BACKENDS
from rbstorage.format.durability.sync_files import pack_schema
from rbstorage.format.manifest import Manifest
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.versions import dump_manifest
from rbstorage.kernel import BUCKET_BYTES, FEWEST_BUCKETS
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.units import round_up

# What the shards of one kind take in the manifest of a full ring.
LISTED_BYTES_PER_KIND = 24_000
# An ext4 inode lists this many extents itself.
_BLOCKS_WITHOUT_EXTENT_BLOCK = 4
_BLOCKS_OF_SMALL_FILES = 7

# Fuller than this, the buckets of the digest index would drop over 0.5% of the planes.
_MOST_PLANES_PER_BUCKET = 24


def manifest_file_bytes(manifest: Manifest) -> int:
    """Enough for the shards of a full ring, so that the file need not grow on a full disk."""
    text_bytes = len(dump_manifest(manifest))
    listed_bytes = max(LISTED_BYTES_PER_KIND * len(manifest.kinds), text_bytes // 2)
    return round_up(text_bytes + listed_bytes, PAGE_BYTES)


def bookkeeping_bytes(manifest: Manifest, block_bytes: int) -> int:
    """Folders, manifests, the schema and its replacement, and the backend's metadata."""
    blocks = _BLOCKS_OF_SMALL_FILES + BACKENDS[manifest.backend].metadata_blocks(manifest)
    schema_bytes = round_up(len(pack_schema(manifest)), block_bytes)
    return 2 * (manifest_file_bytes(manifest) + schema_bytes) + blocks * block_bytes


def buckets_for(planes: int) -> int:
    buckets = FEWEST_BUCKETS
    while buckets * _MOST_PLANES_PER_BUCKET < planes:
        buckets *= 2
    return buckets


def index_bytes(planes: int) -> int:
    """The RAM that an index of so many planes takes."""
    return index_file_bytes(buckets_for(planes))


def index_file_bytes(buckets: int) -> int:
    """The file starts with a head that is as large as a bucket."""
    return (1 + buckets) * BUCKET_BYTES


def _sealed_bytes(record: ShardRecord, block_bytes: int) -> int:
    unit = PAGE_BYTES if record.in_ram else block_bytes
    hole_bytes = record.data_offset // unit * unit - round_up(record.table_end, unit)
    size = round_up(record.size, unit) - max(hole_bytes, 0)
    return size if record.in_ram or size <= _BLOCKS_WITHOUT_EXTENT_BLOCK * unit else size + unit


class Footprint:
    """Sums over everything but the open shards. Lists are indexed by tier."""

    def __init__(self, manifest: Manifest, block_bytes: int) -> None:
        self.manifest = manifest
        self.open_shards = [record for record in manifest.shards if not record.sealed]
        self.fixed_bytes = [bookkeeping_bytes(manifest, block_bytes), 0]
        self.largest_shard_bytes = largest = [0, 0]
        for column in manifest.all_columns:
            self.fixed_bytes[column.tier] += round_up(column.size, block_bytes)
        for record in manifest.shards:
            if record.sealed:
                tier, size = record.tier, _sealed_bytes(record, block_bytes)
                self.fixed_bytes[tier] += size
                # Its copy is counted generously while it is open.
                largest[tier] = max(largest[tier], size + 3 * block_bytes)
