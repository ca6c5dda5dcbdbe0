"""Write stores for another machine, and check and go on with those that another one wrote."""

import argparse
import mmap
import platform
from pathlib import Path

import rbstorage
from rbstorage import kernel
from rbstorage.format.manifest import FORMAT_VERSION
from rbstorage.snapshot import Snapshot, verify
from tests.buffers import ON_DISK, rows_of
from tests.format.samples import (
    MAX_SIZE,
    WRITTEN,
    expected_rows,
    filled,
    plain,
    sample_buffer,
    sample_rows,
)
from tests.oracle import CONFIGS


def stored_planes(root):
    """The bytes of every shard after its table."""
    shards = Snapshot.open(root).manifest.shards
    return b"".join(
        (root / each.name).read_bytes()[each.data_offset : each.size] for each in shards
    )


def check(theirs, ours, options):
    verify(Snapshot.open(theirs))
    if options.get("compression") == "delta":
        assert stored_planes(theirs) == stored_planes(ours)
    with rbstorage.open(theirs).storage as storage:
        assert plain(storage[:].clone()) == expected_rows(WRITTEN, FORMAT_VERSION)
    rb = sample_buffer(theirs, **options)
    with rb.storage:
        assert rbstorage.resume(rb) == MAX_SIZE
        rb.extend(sample_rows(WRITTEN, WRITTEN + 7, FORMAT_VERSION))
        assert plain(rows_of(rb)) == expected_rows(WRITTEN + 7, FORMAT_VERSION)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--read", type=Path, help="the target of the other machine")
    arguments = parser.parse_args()
    for name in ON_DISK:
        filled(arguments.target / name, FORMAT_VERSION, **CONFIGS[name]).storage.close()
        if arguments.read:
            check(arguments.read / name, arguments.target / name, CONFIGS[name])
    print(
        f"{platform.machine()}, {kernel.selected()}, pages of {mmap.PAGESIZE:,} bytes: wrote "
        f"{', '.join(ON_DISK)}" + f", and read those in {arguments.read}" * bool(arguments.read)
    )
