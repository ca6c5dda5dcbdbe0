"""File systems where `flock` is missing, or fails."""

import errno
import json
import os
import shutil
import signal

import pytest

import rbstorage
from rbstorage.snapshot import is_held
from tests.buffers import assert_holds, buffer, exit_code, fork, killed_after, write
from tests.injection import failure

pytestmark = pytest.mark.usefixtures("cleaned_up")
CRAY_DVS = 524


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EINVAL, CRAY_DVS], autouse=True)
def no_flock(request, monkeypatch):
    def refuse(fd, operation):
        raise failure(request.param)

    monkeypatch.setattr("fcntl.flock", refuse)


def test_a_second_run_is_refused_until_the_first_closes(tmp_path):
    first = write(buffer(scratch_dir=tmp_path), 0, 10)
    second = buffer(scratch_dir=tmp_path, existsok=True)
    for take_over in (rbstorage.resume, lambda rb: write(rb, 0, 1)):
        with pytest.raises(RuntimeError, match=f"held by a live storage.*process {os.getpid()} on"):
            take_over(second)
    buffer(scratch_dir=tmp_path).storage.cleanup()
    assert is_held(tmp_path)
    rbstorage.save(write(first, 10, 20), tmp_path / "saved")
    first.storage.close()
    assert not is_held(tmp_path)
    assert rbstorage.resume(second) == 20
    assert_holds(second, range(20))


def test_a_killed_run_and_a_copy_of_a_live_one_hold_nothing(tmp_path):
    killed_after(lambda: write(buffer(scratch_dir=tmp_path / "run"), 0, 10))
    assert rbstorage.resume(live := buffer(scratch_dir=tmp_path / "run")) == 10
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert rbstorage.resume(buffer(scratch_dir=tmp_path / "copy")) == len(live)


def test_a_worker_that_outlives_its_run_holds_the_directory(tmp_path):
    (ready, say_ready), (finish, say_finish) = os.pipe(), os.pipe()

    def worker(rb):
        write(rb, 10, 20)
        os.write(say_ready, b"!")
        os.read(finish, 1)

    def run():
        rb = write(buffer(scratch_dir=tmp_path), 0, 10)
        fork(lambda: worker(rb))
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_code(fork(run)) == -signal.SIGKILL
    try:
        os.read(ready, 1)
        with pytest.raises(RuntimeError, match="held by a live storage"):
            rbstorage.resume(buffer(scratch_dir=tmp_path))
    finally:
        os.write(say_finish, b"!")


def test_an_owner_from_before_a_reboot_holds_nothing(tmp_path):
    killed_after(lambda: write(buffer(scratch_dir=tmp_path), 0, 10))
    lock = tmp_path / "rbstore" / "lock"
    lock.write_text(json.dumps(json.loads(lock.read_text()) | {"boot": "another"}))
    assert not is_held(tmp_path)
    assert_holds(write(buffer(scratch_dir=tmp_path, existsok=True), 0, 5), range(5))


def test_a_run_whose_only_writer_has_ended_still_holds_the_directory(tmp_path):
    rb = buffer(scratch_dir=tmp_path, shared_init=True)
    assert exit_code(fork(lambda: write(rb, 0, 10))) == 0
    with pytest.raises(RuntimeError, match="held by a live storage"):
        write(buffer(scratch_dir=tmp_path, existsok=True), 50, 60)
    assert_holds(rb, range(10))
