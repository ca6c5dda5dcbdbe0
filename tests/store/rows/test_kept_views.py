"""Views that are kept across `loads` and `close`, in the run's own process and in a worker."""

import os

import pytest
import torch
from tensordict import TensorDict

import rbstorage
from tests.buffers import buffer, exit_code, fork

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning"),
]
ROWS = 2000


def filled(rb, **values):
    rb.extend(TensorDict({key: torch.full([ROWS], v) for key, v in values.items()}, [ROWS]))
    return rb


def assert_values(rb, **values):
    assert {key: rb[:][key].unique().tolist() for key in values} == {
        key: [value] for key, value in values.items()
    }


def in_a_worker(action):
    """Fork now, and return a function that has the worker run `action` and waits for it."""
    (ready, say_ready), (go, say_go) = os.pipe(), os.pipe()
    pid = fork(lambda: (os.write(say_ready, b"!"), os.read(go, 1), action()))
    os.read(ready, 1)
    return lambda: os.write(say_go, b"!") and exit_code(pid)


def assert_refuses_edits(view):
    with pytest.raises(RuntimeError, match=r"emptied or loaded|is closed"):
        view.fill_(-1)


@pytest.mark.parametrize("config", ["raw", "zarr-raw", "ram-raw"])
@pytest.mark.parametrize("has_worker", [False, True])
def test_a_load_gives_no_view_another_keys_values(has_worker, config, tmp_path):
    rbstorage.save(filled(buffer(ROWS), action=7.0, reward=2.0), tmp_path / "saved")
    rb = filled(buffer(ROWS, config), reward=1.0, action=5.0)
    reward = rb[:]["reward"]

    def use_view():
        with pytest.raises(RuntimeError, match="emptied or loaded"):
            reward.unique()
        assert_refuses_edits(reward)

    finish = in_a_worker(use_view) if has_worker else lambda: 0
    rb.loads(tmp_path / "saved")
    assert reward.unique().tolist() == [1.0]
    assert finish() == 0
    assert_refuses_edits(reward)
    assert_values(rb, action=7.0, reward=2.0)


@pytest.mark.parametrize("config", ["raw", "zarr-raw"])
@pytest.mark.parametrize("has_worker", [False, True])
def test_no_view_changes_a_closed_store(has_worker, config, tmp_path):
    rb = filled(buffer(ROWS, config, scratch_dir=tmp_path), reward=1.0)
    earlier = rb[:]["reward"]
    later = filled(rb, reward=1.0, action=5.0)[:]["action"]
    finish = in_a_worker(lambda: assert_refuses_edits(earlier)) if has_worker else lambda: 0
    rb.storage.close()
    assert finish() == 0
    assert_refuses_edits(later)
    rbstorage.resume(rb := buffer(ROWS, config, scratch_dir=tmp_path))
    assert_values(rb, reward=1.0, action=5.0)
    filled(rb, reward=3.0, action=3.0)
    assert (earlier.unique().tolist(), later.unique().tolist()) == ([1.0], [5.0])


def test_a_worker_that_has_closed_keeps_its_view_apart(tmp_path):
    rbstorage.save(filled(buffer(ROWS), action=7.0, reward=2.0), tmp_path / "saved")
    rb = filled(buffer(ROWS, "ram-raw"), reward=1.0, action=5.0)
    (closed, say_closed), (loaded, say_loaded) = os.pipe(), os.pipe()

    def worker():
        reward = rb[:]["reward"]
        rb.storage.close()
        os.write(say_closed, b"!"), os.read(loaded, 1)
        assert reward.unique().tolist() == [1.0]
        assert_refuses_edits(reward)

    pid = fork(worker)
    os.read(closed, 1)
    rb.loads(tmp_path / "saved")
    os.write(say_loaded, b"!")
    assert exit_code(pid) == 0
    assert_values(rb, action=7.0, reward=2.0)
