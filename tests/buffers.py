"""Small buffers with frames, text and dense keys, and ways to compare them and their files."""

import contextlib
import os
import signal
import subprocess
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from tensordict import NonTensorStack
from torchrl.data import TensorDictReplayBuffer, Writer

from rbstorage import SafeMemmapStorage
from tests.oracle import CONFIGS, assert_same, steps

ON_DISK = [name for name, options in CONFIGS.items() if "disk_budget" not in options]
SNAPSHOT = Path("storage", "rbsnapshot")


def buffer(max_size=64, config="raw", *, sampler=None, writer=None, generator=None, **options):
    storage = SafeMemmapStorage(max_size, **{**CONFIGS[config], **options})
    return TensorDictReplayBuffer(
        storage=storage, sampler=sampler, writer=writer, generator=generator, batch_size=8
    )


def with_text(start, stop, **options):
    data = steps(start, stop, **options)
    data["task"] = NonTensorStack(*(f"tâche {step // 3}" for step in range(start, stop)))
    return data


def write(rb, start, stop, source=steps, batch=25, **options):
    for at in range(start, stop, batch):
        rb.extend(source(at, min(at + batch, stop), **options))
    return rb


def rows_of(rb):
    return rb.storage[torch.arange(rb.storage.shape[0] if rb.storage.ndim > 1 else len(rb))]


def assert_holds(rb, numbers, source=steps, **options):
    """The buffer's rows are the transitions `numbers`, in that order."""
    numbers = torch.as_tensor(list(numbers))
    assert len(rb) == len(numbers)
    first = int(numbers.min())
    rows, expected = rows_of(rb), source(first, int(numbers.max()) + 1, **options)[numbers - first]
    assert rows.pop("index").tolist() == list(range(len(rb)))
    if "task" in expected:
        assert rows.pop("task").tolist() == expected.pop("task").tolist()
    assert_same(rows, expected)


def ring(written, max_size=64):
    """The transition in each row, once `written` have gone through a round-robin writer."""
    return sorted(range(max(written - max_size, 0), written), key=lambda step: step % max_size)


def contents(root):
    files = (path for path in Path(root).rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def shard_files(root):
    return sorted([*Path(root).rglob("*.shard"), *Path(root).rglob("rb_planes_*/c.*")])


def fork(action):
    """Run `action` in a copy of this process, which is far quicker to start than a new one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait.
        action()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_after(action):
    """`action` returns its buffer, so that nothing closes it before the kill."""
    assert exit_code(fork(lambda: (action(), die()))) == -signal.SIGKILL


@contextlib.contextmanager
def read_only(source, target):
    """A second view of a directory that not even root can write to."""
    target.mkdir()
    done = subprocess.run(["mount", "-o", "bind,ro", source, target], capture_output=True)
    if done.returncode:
        pytest.skip(f"cannot mount: {done.stderr.decode().strip()}")
    try:
        yield target
    finally:
        subprocess.run(["umount", "--lazy", target], check=True)


class OwnWriter(Writer):
    """A user's writer, whose state is not in the store."""

    def __init__(self):
        super().__init__()
        self.written = 0

    def extend(self, data):
        index = torch.arange(self.written, self.written + len(data)) % self._storage.max_size
        self._storage.set(index, data)
        self.written += len(data)
        return index

    def dumps(self, path):
        path.write_text(str(self.written))

    def loads(self, path):
        self.written = int(path.read_text())

    add = _empty = state_dict = load_state_dict = None
