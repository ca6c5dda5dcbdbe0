"""A system call that does a part of its work, or is interrupted, is no failure."""

import ctypes
import errno
import os
import resource
import types

import numpy as np
import pytest
from torchrl.data import TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage
from rbstorage.system import io, libc
from tests.injection import InPieces, inject
from tests.oracle import assert_same, steps


@pytest.fixture
def fd(tmp_path):
    file = io.OpenFile(os.open, tmp_path / "file", os.O_RDWR | os.O_CREAT)
    yield file.fd
    file.close()


@pytest.mark.parametrize("most", [1, 3, 4, 9])
def test_short_writes_and_reads_are_finished(fd, most, monkeypatch):
    inject(monkeypatch, InPieces(most))
    io.append(fd, b"start")
    io.write_at(fd, 5, [b"", b"abc", np.frombuffer(b"defgh", np.uint8), b"", memoryview(b"ij")])
    assert io.read_at(fd, 0, 100) == os.pread(fd, 100, 0) == b"startabcdefghij"


def test_a_write_that_takes_nothing_is_not_repeated_for_ever(fd, monkeypatch):
    inject(monkeypatch, InPieces(0))
    with pytest.raises(OSError, match="Short write"):
        io.write_at(fd, 0, [b"abc"])
    with pytest.raises(OSError, match="Short write"):
        io.append(fd, b"abc")


def test_a_write_that_runs_into_a_limit_raises_the_true_cause(fd):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, before[1]))
    try:
        with pytest.raises(OSError) as caught:
            io.write_at(fd, 0, [bytes(20)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG


@pytest.mark.filterwarnings("error::rbstorage.StorageWarning")
@pytest.mark.parametrize("backend", ["memmap", "zarr"])
def test_a_run_whose_writes_are_all_short_stays_on_disk(backend, tmp_path, monkeypatch):
    inject(monkeypatch, InPieces(100))
    with SafeMemmapStorage(10, scratch_dir=tmp_path / "run", backend=backend) as storage:
        rb = TensorDictReplayBuffer(storage=storage)
        rb.extend(steps(0, 10))
        rb.extend(steps(10, 20))
        rbstorage.save(rb, tmp_path / "saved")
        assert storage.stats().ram_bytes == 0
    for name in ("run", "saved"):
        with (opened := rbstorage.open(tmp_path / name)).storage:
            assert_same(opened[np.arange(10)].exclude("index"), steps(10, 20))


def test_an_interrupted_call_of_the_c_library_is_made_again(monkeypatch):
    codes = [errno.EINTR, errno.EINTR, 0, errno.EINTR, errno.EIO]

    def fallocate():
        ctypes.set_errno(code := codes.pop(0))
        return -1 if code else 0

    monkeypatch.setattr(libc, "_LIBRARY", types.SimpleNamespace(fallocate=fallocate))
    call = libc._bind("fallocate")
    assert call() == 0
    with pytest.raises(OSError, match="Input/output error"):
        call()
