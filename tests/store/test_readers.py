"""Reads decode outside the lock, and still return their rows whatever is written meanwhile."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rbstorage
from rbstorage.pool.reader import KindReader
from rbstorage.store import readers
from tests.buffers import ON_DISK, assert_holds, buffer, exit_code, fork, ring, shard_files, write
from tests.oracle import assert_same, steps

ROWS, TIMEOUT = 64, 30
pytestmark = pytest.mark.filterwarnings("ignore:.*to RAM:rbstorage.StorageWarning")


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(readers, "_LONGEST_WAIT_SECONDS", 0.01)


def before_next_decoding(monkeypatch, action):
    gather = KindReader.gather

    def once(*arguments):
        monkeypatch.setattr(KindReader, "gather", gather)
        action()
        gather(*arguments)

    monkeypatch.setattr(KindReader, "gather", once)


def read_first_lap(rb):
    assert_same(rb.storage[torch.arange(ROWS)].exclude("index"), steps(0, ROWS))


def turn_until_the_first_shards_are_gone(rb, root):
    first = shard_files(root)
    write(rb, ROWS, 20 * ROWS)
    assert first and not any(path.exists() for path in first)
    assert_holds(rb, ring(20 * ROWS))


@pytest.mark.parametrize("config", ON_DISK)
def test_a_thread_that_is_decoding_blocks_nobody(config, tmp_path, monkeypatch):
    rb = write(buffer(ROWS, config, scratch_dir=tmp_path), 0, ROWS)
    paused, go_on = threading.Event(), threading.Event()
    before_next_decoding(monkeypatch, lambda: (paused.set(), go_on.wait(TIMEOUT)))
    with rb.storage, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_first_lap, rb)
        assert paused.wait(TIMEOUT)
        turn_until_the_first_shards_are_gone(rb, tmp_path)
        assert not reading.done()
        go_on.set()
        reading.result()


def paused_process(rb, monkeypatch):
    """A child that has taken its rows, and decodes them once something is sent to it."""
    here, there = multiprocessing.Pipe()

    def read():
        before_next_decoding(monkeypatch, lambda: (there.send(None), there.poll(TIMEOUT)))
        read_first_lap(rb)

    pid = fork(read)
    assert here.poll(TIMEOUT)
    return pid, here


@pytest.mark.parametrize("config", ON_DISK)
def test_a_process_that_is_decoding_blocks_nobody(config, tmp_path, monkeypatch):
    rb = write(buffer(ROWS, config, scratch_dir=tmp_path), 0, ROWS)
    with rb.storage:
        pid, child = paused_process(rb, monkeypatch)
        turn_until_the_first_shards_are_gone(rb, tmp_path)
        child.send(None)
        assert exit_code(pid) == 0


@pytest.mark.parametrize("ending", ["finishes", "is killed"])
def test_shards_are_emptied_again_once_the_reader(ending, tmp_path, monkeypatch):
    rb = write(buffer(ROWS, scratch_dir=tmp_path), 0, ROWS)
    with rb.storage, shard_files(tmp_path)[0].open("rb") as shard:
        pid, child = paused_process(rb, monkeypatch)
        if ending == "finishes":
            child.send(None)
        else:
            os.kill(pid, signal.SIGKILL)
        exit_code(pid)
        read_first_lap(rb)
        rb.empty()
        assert os.fstat(shard.fileno()).st_size == 0


def test_a_stopped_reader_is_waited_for_once_and_not_for_each_shard(tmp_path, monkeypatch):
    rb, pauses = write(buffer(ROWS, scratch_dir=tmp_path), 0, ROWS, shape=(128, 128)), []
    here, there = multiprocessing.Pipe()

    def read():
        before_next_decoding(monkeypatch, lambda: (there.send(None), there.poll(TIMEOUT)))
        rb.sample()

    with rb.storage:
        pid, sleep = fork(read), time.sleep
        assert here.poll(TIMEOUT) and len(shard_files(tmp_path)) > 4
        monkeypatch.setattr(time, "sleep", lambda seconds: pauses.append(sleep(0.02)))
        rb.empty()
        here.send(None)
        assert exit_code(pid) == 0 and len(pauses) <= 1


def test_a_worker_that_closes_in_mid_read_is_still_seen_reading(tmp_path, monkeypatch):
    rb = write(buffer(ROWS, "delta", scratch_dir=tmp_path), 0, ROWS)
    here, there = multiprocessing.Pipe()

    def read():
        pause = lambda: (rb.storage.close(), there.send(None), there.poll(TIMEOUT))  # noqa: E731
        before_next_decoding(monkeypatch, pause)
        read_first_lap(rb)

    with rb.storage:
        pid = fork(read)
        assert here.poll(TIMEOUT)
        rb.empty()
        here.send(None)
        assert exit_code(pid) == 0


def test_closing_waits_for_other_threads(monkeypatch):
    rb, events, paused = write(buffer(ROWS, "delta"), 0, ROWS), [], threading.Event()
    before_next_decoding(
        monkeypatch, lambda: (paused.set(), time.sleep(0.2), events.append("read"))
    )
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_first_lap, rb)
        assert paused.wait(TIMEOUT)
        rb.storage.close()
        assert events == ["read"]
        reading.result()


def test_a_signal_handler_is_refused_in_mid_read(tmp_path, monkeypatch):
    rb = write(buffer(ROWS, "delta", scratch_dir=tmp_path / "store"), 0, ROWS)
    calls = [
        read_first_lap,
        lambda rb: write(rb, 0, 5),
        lambda rb: rbstorage.save(rb, tmp_path / "s"),
    ]

    def handler():
        while calls:
            with pytest.raises(RuntimeError, match="from inside one of its own calls"):
                calls.pop()(rb)

    with rb.storage:
        before_next_decoding(monkeypatch, handler)
        read_first_lap(rb)
        assert not calls


def test_a_signal_handler_cannot_close_under_a_read_that_holds_the_lock(monkeypatch):
    rb = write(buffer(ROWS, "ram-zstd"), 0, ROWS)
    with rb.storage:
        before_next_decoding(monkeypatch, rb.storage.close)
        with pytest.raises(RuntimeError, match="cannot be closed from inside"):
            read_first_lap(rb)
        read_first_lap(rb)


def test_a_read_of_frames_in_ram_keeps_writers_out(monkeypatch):
    """Their place in RAM would be given to other frames."""
    rb, writes = write(buffer(ROWS, "ram-zstd"), 0, ROWS), []
    with rb.storage, ThreadPoolExecutor(1) as pool:

        def start_writing():
            writes.append(pool.submit(rb.storage.set, torch.arange(ROWS), rows))
            threading.Event().wait(0.2)
            assert not writes[0].done()

        rows = steps(ROWS, 2 * ROWS).set("index", torch.arange(ROWS))
        before_next_decoding(monkeypatch, start_writing)
        read_first_lap(rb)
        writes[0].result()


@pytest.mark.parametrize("config", ["delta", "zstd"])
def test_threads_read_whole_rows_while_the_ring_turns(config):
    rb, source, stop = write(buffer(ROWS, config), 0, ROWS), steps(0, 10 * ROWS), threading.Event()

    def read():
        while not stop.is_set():
            rows = rb.storage[torch.arange(ROWS)].exclude("index")
            assert_same(rows, source[rows["step"]])

    with rb.storage, ThreadPoolExecutor(3) as pool:
        reads = [pool.submit(read) for _ in range(3)]
        try:
            write(rb, ROWS, 10 * ROWS, batch=16)
        finally:
            stop.set()
        for each in reads:
            each.result()
