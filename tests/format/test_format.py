"""The files are what docs/format.md says, and what earlier releases wrote still opens."""

import shutil

import pytest

import rbstorage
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
)
from tests.injection import when_column_is_written
from tests.oracle import CONFIGS

pytestmark = pytest.mark.usefixtures("cleaned_up")


@pytest.mark.parametrize("config", ON_DISK)
def test_another_reader_reads_a_checkpoint_and_a_closed_store(config, tmp_path):
    rb = filled(tmp_path / "run", **CONFIGS[config])
    rbstorage.save(rb, tmp_path / "saved")
    rb.storage.close()
    for root in (tmp_path / "run", tmp_path / "saved" / SNAPSHOT):
        assert plain(plain_reader.read(root)) == expected_rows()


@pytest.mark.parametrize("config", ON_DISK)
def test_another_reader_finishes_a_write_that_a_kill_cut_off(config, tmp_path):
    def script():
        rb = filled(tmp_path, **CONFIGS[config])
        when_column_is_written(rb, -2, die)
        rb.extend(sample_rows(WRITTEN, WRITTEN + 3))

    killed_after(script)
    assert plain(plain_reader.read(tmp_path)) == expected_rows(WRITTEN + 3)


@pytest.mark.parametrize("backend", ["memmap", "zarr"])
@pytest.mark.parametrize("version", [1, 2])
def test_every_version_still_opens(version, backend, tmp_path):
    shutil.unpack_archive(FIXTURES / f"version-{version}-{backend}.zip", tmp_path)
    assert plain(plain_reader.read(tmp_path / "store")) == expected_rows()
    rb = sample_buffer(tmp_path / "store", backend=backend)
    assert rbstorage.resume(rb) == MAX_SIZE
    assert plain(rows_of(rb)) == expected_rows()
    rb.extend(sample_rows(WRITTEN, WRITTEN + 7))
    assert plain(rows_of(rb)) == expected_rows(WRITTEN + 7)
    rb.storage.close()
    assert plain(plain_reader.read(tmp_path / "store")) == expected_rows(WRITTEN + 7)
    for other in ("memmap", "zarr"):
        rb = sample_buffer(backend=other)
        rb.storage.loads(tmp_path / "checkpoint")
        assert plain(rows_of(rb)) == expected_rows()
