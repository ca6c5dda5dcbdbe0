"""Two machines on one file system, whose locks each hold on one machine only, or not at all."""

import contextlib
import errno
import os
import signal
import socket
import time

import pytest

import rbstorage
from rbstorage.format import owners
from rbstorage.snapshot import is_held
from rbstorage.system import process
from tests.buffers import assert_holds, buffer, contents, die, exit_code, fork, ring, write
from tests.injection import failure

pytestmark = pytest.mark.usefixtures("cleaned_up")


@pytest.fixture(autouse=True, params=["local", "missing"])
def locks(request, monkeypatch):
    def flock(fd, operation):
        if request.param == "missing":
            raise failure(errno.ENOSYS)

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(owners, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(owners, "SILENCE_SECONDS", 0.3)


@contextlib.contextmanager
def on_another_node(root, afterwards=lambda rb: None, **options):
    """A run of 70 steps, which goes on with `afterwards` at the end of the block."""
    (ready, say_ready), (go_on, say_go_on) = os.pipe(), os.pipe()

    def run():
        process.boot_id, socket.gethostname = lambda: "its boot", lambda: "node17"
        rb = write(buffer(scratch_dir=root, **options), 0, 70)
        os.write(say_ready, b"!")
        os.read(go_on, 1)
        afterwards(rb)

    pid = fork(run)
    os.close(say_ready)
    try:
        os.read(ready, 1)
        yield pid
    finally:
        os.write(say_go_on, b"!")
        os.kill(pid, signal.SIGCONT)
        assert exit_code(pid) in (0, -signal.SIGKILL)
        for fd in (ready, go_on, say_go_on):
            os.close(fd)


def test_an_idle_run_on_another_node_is_not_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(owners, "SILENCE_SECONDS", 30)
    with on_another_node(tmp_path, lambda rb: assert_holds(write(rb, 70, 80), ring(80))):
        before = contents(tmp_path)
        for take_over in (rbstorage.resume, lambda rb: write(rb, 0, 1)):
            with pytest.raises(RuntimeError, match=r"held by a live storage.* on node17"):
                take_over(buffer(scratch_dir=tmp_path, existsok=True))
        assert is_held(tmp_path)
        assert contents(tmp_path) == before


def test_a_run_that_was_killed_on_another_node_is_resumed_whole(tmp_path):
    with on_another_node(tmp_path, lambda rb: die()):
        pass
    rb = buffer(scratch_dir=tmp_path)
    assert rbstorage.resume(rb) == 64
    assert_holds(write(rb, 70, 80), ring(80))


def test_a_heartbeat_of_long_ago_needs_no_wait(tmp_path, monkeypatch):
    with on_another_node(tmp_path, lambda rb: die()):
        pass
    os.utime(tmp_path / "rbstore" / "lock", (0, time.time() - 3600))
    assert not is_held(tmp_path)
    monkeypatch.setattr(owners, "SILENCE_SECONDS", 3000)
    assert rbstorage.resume(buffer(scratch_dir=tmp_path)) == 64


@pytest.mark.parametrize("has_closed", [False, True])
@pytest.mark.parametrize("how", ["silence", "removing the lock"])
def test_a_run_that_wakes_up_taken_over_changes_nothing(how, has_closed, tmp_path):
    def wake_up(rb):
        before = contents(tmp_path / "run")
        for use in (lambda: write(rb, 70, 80), rb.sample, rb.empty, rb.storage.sync):
            with pytest.raises(RuntimeError, match="Another run has taken over"):
                use()
        assert not rb.storage.cleanup()
        assert contents(tmp_path / "run") == before

    with on_another_node(tmp_path / "run", wake_up) as pid:
        os.kill(pid, signal.SIGSTOP)
        if how == "removing the lock":
            (tmp_path / "run" / "rbstore" / "lock").unlink()
        rbstorage.resume(rb := buffer(scratch_dir=tmp_path / "run"))
        write(rb, 70, 75)
        if has_closed:
            rb.storage.close()
    rb.storage.close()
    rbstorage.resume(rb := buffer(scratch_dir=tmp_path / "run"))
    assert_holds(rb, ring(75))


def test_of_two_runs_that_find_the_same_store_only_the_first_takes_it(tmp_path):
    write(buffer(scratch_dir=tmp_path), 0, 10).storage.close()
    first, second = (buffer(scratch_dir=tmp_path) for _ in range(2))
    store = second.storage._store
    assert store.find_survivors().kept_rows == 10
    with pytest.raises(RuntimeError, match="held by a live storage"):
        rbstorage.resume(first)  # Without locks, the second is the holder already.
        store._scratch.location.take()
