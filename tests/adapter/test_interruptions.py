"""Views that outlive what they show, and writes that are cut off outside the storage."""

import gc
import linecache
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torchrl.data import TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage
from rbstorage.pool import Pool
from rbstorage.store.lifecycle.close import Closer
from rbstorage.store.rows.table import Table
from tests.injection import before_next_write
from tests.oracle import assert_same, assert_same_rows, reference, steps


def buffer(max_size=50, **options):
    return TensorDictReplayBuffer(storage=SafeMemmapStorage(max_size, **options))


def test_frames_of_a_view_are_an_error_after_empty_and_not_zeros():
    rb = buffer()
    rb.extend(steps(0, 10))
    view = rb[:]
    rb.empty()
    with pytest.raises(RuntimeError, match="emptied or loaded"):
        rb.extend(view[5:].clone(False))
    assert len(rb) == 0


@pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_view_written_back_with_a_new_key_keeps_its_rows_whole(shuffled):
    rb = buffer(100)
    rb.extend(steps(0, 130).set("state", torch.randn(130, 200)))
    view = rb[:].select("pixels", "state").clone(False).set("advantage", torch.ones(100))
    expected = view.clone()
    if shuffled:
        index = torch.randperm(100)
        rb[index] = view
    else:
        index = rb.extend(view)
    assert_same(rb[index].select(*expected.keys()), expected)


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("count", [3, 60])
def test_ctrl_c_before_the_storage_is_reached_leaves_no_gap(monkeypatch, ndim, count):
    def rows(start, stop):
        data = steps(start, stop)
        return data if ndim == 1 else torch.stack([data, steps(start + 500, stop + 500)])

    def interrupt(*args):
        raise KeyboardInterrupt

    rb, dense = buffer(ndim=ndim), reference(50, ndim=ndim)
    for each in (rb, dense):
        each.extend(rows(0, 5))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SafeMemmapStorage, "set", interrupt)
        rb.extend(rows(100, 107))
    assert torch.equal(*(each.extend(rows(5, 5 + count)) for each in (rb, dense)))
    assert_same_rows(rb, dense)
    assert (rb.writer._cursor, rb.write_count) == (dense.writer._cursor, dense.write_count)


@pytest.mark.parametrize("action", ["saved", "closed"])
def test_a_signal_handler_cannot_save_half_a_write(tmp_path, monkeypatch, action):
    rb, refusals = buffer(), []
    rb.extend(steps(0, 50))

    def handler():
        with pytest.raises(RuntimeError, match="from inside one of its own calls") as caught:
            rbstorage.save(rb, tmp_path / "torn") if action == "saved" else rb.storage.close()
        refusals.append(caught.value)

    before_next_write(monkeypatch, "redo", handler)
    rb.extend(steps(50, 100))
    assert refusals
    assert_same(rb[:].exclude("index"), steps(50, 100))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", [(Closer, "finish"), (Closer, "leave"), (Pool, "unmap")])
def test_a_close_inside_a_close_lets_the_first_finish(tmp_path, monkeypatch, stage):
    """A finalizer or a signal handler can run at any point."""
    rb, original, nested = buffer(scratch_dir=tmp_path), getattr(*stage), []
    rb.extend(steps(0, 20))

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(*stage, original)
        nested.append(rb.storage.close())
        return original(*args, **kwargs)

    monkeypatch.setattr(*stage, interrupted)
    rb.storage.close()
    assert nested
    rb = buffer(scratch_dir=tmp_path)
    with rb.storage:
        assert rbstorage.resume(rb) == 20
        assert_same(rb[:].exclude("index"), steps(0, 20))


def test_a_ring_that_is_not_full_resumes_at_its_end(tmp_path):
    rb = buffer(scratch_dir=tmp_path)
    rb.extend(steps(0, 20))
    rb.storage.set(5, rb[5])
    rb.storage.close()
    rb = buffer(scratch_dir=tmp_path)
    assert rbstorage.resume(rb) == 20
    assert rb.add(steps(20, 21)[0]) == 20
    rb.storage.close()


def test_no_finalizer_of_a_turning_ring_can_swallow_ctrl_c():
    """Python ignores what a finalizer raises, so none may run Python code during writes."""
    rb, data, finalizers = buffer(), steps(0, 400), []

    def note(frame, event, argument):
        code, caller = frame.f_code, frame.f_back
        is_finalize = code is weakref.finalize.__call__.__code__
        is_called = is_finalize and "close()" in linecache.getline(
            caller.f_code.co_filename, caller.f_lineno
        )
        if event == "call" and (code.co_name == "__del__" or (is_finalize and not is_called)):
            finalizers.append(caller.f_code.co_name)

    with rb.storage:
        rb.extend(data[:20])
        gc.collect()
        sys.setprofile(note)
        try:
            for rows in data[20:].split(20):
                rb.extend(rows)
        finally:
            sys.setprofile(None)
    assert finalizers == []


def test_a_read_in_another_thread_waits_for_a_load(tmp_path, monkeypatch):
    rb, add_columns, reads = buffer(), Table.add_columns, []
    rb.extend(steps(0, 50))
    rb.dumps(tmp_path)
    with rb.storage, ThreadPoolExecutor(1) as pool:

        def with_a_read(*arguments):
            reads.append(pool.submit(rb.storage.get, torch.arange(50)))
            wait(reads, timeout=0.1)
            add_columns(*arguments)

        monkeypatch.setattr(Table, "add_columns", with_a_read)
        rb.loads(tmp_path)
        assert_same(reads[0].result().exclude("index"), steps(0, 50))
