"""Checkpoints of the stock storage load, a piece at a time."""

import os
import re
from pathlib import Path

import pytest
import torch
from torchrl.data import (
    FlatStorageCheckpointer,
    LazyMemmapStorage,
    PrioritizedSampler,
    ReplayBuffer,
    TensorDictReplayBuffer,
)

import rbstorage
from rbstorage import CorruptStoreError, SafeMemmapStorage
from rbstorage.store.lifecycle import load
from rbstorage.store.writer import Writer
from tests.buffers import (
    assert_holds,
    buffer,
    contents,
    read_only,
    ring,
    rows_of,
    with_text,
    write,
)
from tests.oracle import assert_same, assert_same_rows, reference, skip_on_torchrl_0_13, steps

pytestmark = pytest.mark.usefixtures("cleaned_up")


@pytest.fixture
def stock(tmp_path_factory):
    def make(max_size=64, ndim=1, kind=TensorDictReplayBuffer, **options):
        root = tmp_path_factory.mktemp("stock")
        return kind(storage=LazyMemmapStorage(max_size, scratch_dir=root, ndim=ndim), **options)

    return make


@pytest.mark.parametrize("config", ["raw", "zarr-zstd"])
@pytest.mark.parametrize("written", [40, 100])
def test_a_stock_checkpoint_is_deduplicated(written, config, stock, tmp_path):
    write(stock(), 0, written).dumps(tmp_path)
    before, rb = contents(tmp_path), buffer(config=config)
    rb.loads(tmp_path)
    assert rb.storage.stats().planes == len(rb) + 4
    assert_holds(write(rb, written, written + 10), ring(written + 10))
    assert contents(tmp_path) == before


@skip_on_torchrl_0_13("does not save the write count")
def test_a_stock_run_resumes_with_its_write_count(stock, tmp_path):
    write(stock(), 0, 100).dumps(tmp_path / "saved")
    with SafeMemmapStorage(64, scratch_dir=tmp_path / "run") as storage:
        TensorDictReplayBuffer(storage=storage).loads(tmp_path / "saved")
    rb = buffer(scratch_dir=tmp_path / "run")
    rbstorage.resume(rb)
    assert (rb.write_count, rb.writer._cursor) == (100, 36)


@pytest.mark.parametrize("by_state_dict", [False, True])
def test_into_a_larger_capacity_with_priorities(by_state_dict, stock, tmp_path):
    source = write(stock(sampler=PrioritizedSampler(64, 1, 1)), 0, 100)
    source.update_priority(torch.arange(64), (rows_of(source)["step"] == 70) * 1e6)
    rb = buffer(90, sampler=PrioritizedSampler(90, 1, 1))
    if by_state_dict:
        rb.load_state_dict(source.state_dict())
    else:
        source.dumps(tmp_path)
        rb.loads(tmp_path)
    assert rb.sample(50)["step"].unique().tolist() == [70]
    assert_holds(write(rb, 100, 110), range(36, 110))


def test_into_a_smaller_capacity(stock, tmp_path):
    write(stock(), 0, 40).dumps(tmp_path)
    with pytest.raises(ValueError, match="max_size=40 or more"):
        buffer(39).loads(tmp_path)


def test_two_dimensions(stock, tmp_path):
    def by_envs(start, stop):
        return torch.stack([steps(start + shift, stop + shift) for shift in (0, 1000)])

    write(stock(40, 2), 0, 27, by_envs, 9).dumps(tmp_path)
    rb = buffer(40, ndim=2)
    rb.loads(tmp_path)
    assert_same_rows(write(rb, 27, 36, by_envs), write(reference(40, 2), 0, 36, by_envs, 9))
    with pytest.raises(ValueError, match="ndim"):
        buffer(40).loads(tmp_path)


def test_text_and_odd_keys(stock, tmp_path):
    source = write(stock(), 0, 10, lambda *span: with_text(*span).set("a b/c", torch.ones(10)))
    source.dumps(tmp_path)
    rb = buffer()
    rb.loads(tmp_path)
    rows, expected = rows_of(rb), rows_of(source)
    assert rows.pop("task").tolist() == expected.pop("task").tolist()
    assert_same(rows, expected)


def test_a_tensor_and_a_pytree(stock, tmp_path):
    pixels = steps(0, 10)["pixels"]
    for name, data in (("tensor", pixels), ("tree", {"a": pixels, "b": (pixels.sum(1),)})):
        source, rb = stock(kind=ReplayBuffer), ReplayBuffer(storage=SafeMemmapStorage(64))
        source.extend(data)
        source.dumps(tmp_path / name)
        if name == "tree":
            with pytest.raises(RuntimeError, match="Write one item"):
                rb.loads(tmp_path / name)
            rb.add(source[3])
        rb.loads(tmp_path / name)
        torch.testing.assert_close(rows_of(rb), data, rtol=0, atol=0)


def test_a_read_only_one(stock, tmp_path):
    write(stock(), 0, 100).dumps(tmp_path / "saved")
    rb = buffer()
    with read_only(tmp_path / "saved", tmp_path / "view") as view:
        rb.loads(view)
    assert_holds(rb, ring(100))


def test_the_format_that_was_written_last_is_loaded(stock, tmp_path):
    sources = (buffer(), stock(), buffer(), stock())
    for count, source in enumerate(sources, 5):
        write(source, 0, count).dumps(tmp_path)
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, 0))
        rb = buffer()
        rb.loads(tmp_path)
        assert_holds(rb, range(count))


def test_a_flat_checkpointer_still_works(stock, tmp_path):
    data = steps(0, 20)
    data["next", "done"][-1] = data["next", "terminated"][-1] = True
    data.update(
        {key: torch.zeros(20, 1, dtype=torch.bool) for key in ("done", "terminated", "truncated")}
    )
    source, rb = buffer(20), buffer(20)
    source.storage.checkpointer, rb.storage.checkpointer = (FlatStorageCheckpointer() for _ in "ab")
    source.extend(data)
    source.dumps(tmp_path)
    rb.loads(tmp_path)
    assert_same_rows(rb, source)


@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)]
)
def test_a_missing_or_cut_file_is_named(harm, stock, tmp_path):
    write(stock(), 0, 100).dumps(tmp_path)
    rb = write(buffer(), 0, 5)
    for name, content in contents(tmp_path / "storage").items():
        path = tmp_path / "storage" / name
        harm(path)
        named = path.parent if name == "storage_metadata.json" else path
        with pytest.raises(CorruptStoreError, match=re.escape(str(named))):
            rb.loads(tmp_path)
        path.write_bytes(content)
    assert_holds(rb, range(5))


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
@pytest.mark.parametrize("is_stock", [True, False])
def test_memory_stays_bounded(is_stock, stock, tmp_path, monkeypatch):
    """Also from the other backend, which is decoded and encoded again."""
    source = stock(2000) if is_stock else buffer(2000, "zarr-zstd")
    write(source, 0, 2000, batch=100, shape=(84, 84)).dumps(tmp_path)
    rb, used, commit = buffer(2000), [anonymous_bytes()], Writer.write
    monkeypatch.setattr(load, "BATCH_BYTES", 2**21)
    monkeypatch.setattr(Writer, "write", lambda *a: (commit(*a), used.append(anonymous_bytes())))
    rb.loads(tmp_path)
    assert max(used[1:]) - used[0] < rb.storage.stats().logical_bytes / 5
    assert_same(rb[1990:].exclude("index").clone(), steps(1990, 2000, (84, 84)))
