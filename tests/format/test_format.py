"""The files are what docs/internals/format.md says, and what earlier releases wrote still opens."""

import shutil

import numpy as np
import pytest

import rbstorage
from rbstorage.format.manifest import FORMAT_VERSION
from rbstorage.snapshot import Snapshot
from tests.buffers import ON_DISK, SNAPSHOT, die, killed_after, rows_of
from tests.format import plain_reader
from tests.format.samples import (
    FIXTURES,
    MAX_SIZE,
    WRITTEN,
    expected_rows,
    filled,
    plain,
    sample_buffer,
    sample_rows,
    wide_values,
)
from tests.injection import when_column_is_written
from tests.oracle import CONFIGS

pytestmark = pytest.mark.usefixtures("cleaned_up")


@pytest.mark.parametrize("config", ON_DISK)
def test_another_reader_reads_a_checkpoint_and_a_closed_store(config, tmp_path):
    rb = filled(tmp_path / "run", FORMAT_VERSION, **CONFIGS[config])
    rbstorage.save(rb, tmp_path / "saved")
    rb.storage.close()
    for root in (tmp_path / "run", tmp_path / "saved" / SNAPSHOT):
        assert plain(plain_reader.read(root)) == expected_rows(version=FORMAT_VERSION)


@pytest.mark.parametrize("config", ON_DISK)
def test_another_reader_finishes_a_write_that_a_kill_cut_off(config, tmp_path):
    def script():
        rb = filled(tmp_path, **CONFIGS[config])
        when_column_is_written(rb, -2, die)
        rb.extend(sample_rows(WRITTEN, WRITTEN + 3))

    killed_after(script)
    assert plain(plain_reader.read(tmp_path)) == expected_rows(WRITTEN + 3)


@pytest.mark.parametrize("backend", ["memmap", "zarr"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_version_still_opens(version, backend, tmp_path):
    shutil.unpack_archive(FIXTURES / f"version-{version}-{backend}.zip", tmp_path)
    assert plain(plain_reader.read(tmp_path / "store")) == expected_rows(WRITTEN, version)
    rb = sample_buffer(tmp_path / "store", backend=backend)
    assert rbstorage.resume(rb) == MAX_SIZE
    assert plain(rows_of(rb)) == expected_rows(WRITTEN, version)
    rb.extend(sample_rows(WRITTEN, WRITTEN + 7, version))
    assert plain(rows_of(rb)) == expected_rows(WRITTEN + 7, version)
    rb.storage.close()
    assert plain(plain_reader.read(tmp_path / "store")) == expected_rows(WRITTEN + 7, version)
    for other in ("memmap", "zarr"):
        rb = sample_buffer(backend=other)
        rb.storage.loads(tmp_path / "checkpoint")
        assert plain(rows_of(rb)) == expected_rows(WRITTEN, version)


def delta_heads(root):
    """The first byte of each delta in a store: its form, and its scale of levels."""
    heads = set()
    for record in Snapshot.open(root).manifest.shards:
        data = (root / record.name).read_bytes()
        table = np.frombuffer(data, rbstorage.kernel.ENTRY, record.planes, record.table_offset)
        heads |= {data[offset] for _, offset, size in table.tolist() if size >> 30 == 3}
    return heads


def test_the_fixture_of_version_3_has_all_that_it_adds(tmp_path):
    shutil.unpack_archive(FIXTURES / "version-3-memmap.zip", tmp_path)
    heads = delta_heads(tmp_path / "store")
    assert {head & 15 for head in heads} >= {4, 5, 6}
    assert {head >> 4 for head in heads} == {0, 1, 2, 3}


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_store_takes_wide_values_and_then_says_that_it_is_newer(version, tmp_path):
    shutil.unpack_archive(FIXTURES / f"version-{version}-memmap.zip", tmp_path)
    rb = sample_buffer(root := tmp_path / "store")
    rbstorage.resume(rb)
    rows = rb.extend(sample_rows(WRITTEN, WRITTEN + 3, 3))
    # An older release must refuse the store at once, even after a kill or a power cut.
    assert b'"version":3' in (root / "rbstore/schema").read_bytes().replace(b" ", b"")
    assert plain_reader.STATE.unpack_from((root / "rbstore/state").read_bytes())[1] == 3
    rb.storage.close()
    assert 5 in delta_heads(root)
    found = plain_reader.read(root)
    for key, values in wide_values(WRITTEN, WRITTEN + 3).items():
        assert found[key,][rows].tobytes() == values.numpy().tobytes()
    assert (
        plain(found).items()
        >= {k: v for k, v in expected_rows(WRITTEN + 3).items() if k != ("task",)}.items()
    )
