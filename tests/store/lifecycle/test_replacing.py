"""A store is given up only once what replaces it is whole."""

import contextlib
import errno
import fcntl
import itertools
import shutil
import signal

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import FlatStorageCheckpointer, PrioritizedSampler, TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage, SchemaError, StorageFullError
from tests.buffers import assert_holds, buffer, contents, exit_code, fork, ring, rows_of, write
from tests.injection import FailsOnce, inject, real
from tests.oracle import assert_same, steps
from tests.runs import THOROUGH
from tests.store.lifecycle.test_resume import DiesAtCall
from tests.volumes import MB, fill, free, volume

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning"),
]


class RealCalls:
    __getattr__ = staticmethod(real)


def states(count, value=0.0):
    return TensorDict(state=torch.full([count, 250], value), batch_size=[count])


def steps_in(path, config="raw"):
    with (rb := buffer(config=config, scratch_dir=path)).storage:
        rbstorage.resume(rb)
        rows = rows_of(rb)
        assert not list(path.glob("rbprevious*"))
    assert_same(rows.exclude("index"), steps(0, 100)[rows["step"]])
    return rows["step"].tolist()


@pytest.mark.parametrize("config", ["raw", "zarr-raw"])
@pytest.mark.parametrize(
    ("rows", "options", "error"),
    [
        (
            lambda: steps(0, 40, noise=True),
            {"disk_budget": "50kB", "ram_budget": 0},
            StorageFullError,
        ),
        (lambda: steps(0, 4), {"frames": {"step": {"n": 3}}}, SchemaError),
        (lambda: steps(0, 4)[:0], {}, None),
        (
            lambda: steps(0, 3).set("td_error", torch.ones(3, 2)),
            {"sampler": PrioritizedSampler(64, 1, 1)},
            RuntimeError,
        ),
    ],
    ids=["no room", "bad data", "no rows", "refused by torchrl"],
)
def test_a_first_write_that_stores_nothing_keeps_the_earlier_store(
    rows, options, error, config, tmp_path
):
    write(buffer(config=config, scratch_dir=tmp_path), 0, 40).storage.close()
    before = contents(tmp_path)
    rb = buffer(config=config, scratch_dir=tmp_path, existsok=True, **options)
    with pytest.raises(error) if error else contextlib.nullcontext():
        rb.extend(rows())
    assert contents(tmp_path) == before
    rb.storage.close()
    assert_holds(rbstorage.open(tmp_path), range(40))


def test_a_first_write_takes_the_earlier_stores_room_only_if_it_then_fits():
    with volume(size=6 * MB) as root:
        with (rb := buffer(4000, scratch_dir=root)).storage:
            rb.extend(states(4000))
        with pytest.raises(StorageFullError):
            buffer(8000, scratch_dir=root, existsok=True, ram_budget=0).extend(states(5))
        with rbstorage.open(root).storage as earlier:
            assert len(earlier) == 4000
        with (rb := buffer(4000, scratch_dir=root, existsok=True)).storage:
            rb.extend(states(5))
            assert rb.storage.stats().ram_bytes == 0


def test_a_load_that_has_no_room_beside_the_present_rows_says_so(tmp_path):
    (saved := buffer(4000)).extend(states(4000, 1.0))
    rbstorage.save(saved, tmp_path / "saved")
    with volume(size=6 * MB) as root, (rb := buffer(4000, scratch_dir=root)).storage:
        rb.extend(states(10))
        with pytest.raises(StorageFullError, match=r"Nothing was changed.*rb\.empty\(\)"):
            rb.loads(tmp_path / "saved")
        assert len(rb) == 10
        rb.empty()
        rb.loads(tmp_path / "saved")
        assert (len(rb), rb.storage.stats().ram_bytes) == (4000, 0)


REPLACEMENTS = {
    "first write": lambda run, saved: (
        buffer(scratch_dir=run, existsok=True),
        lambda rb: write(rb, 0, 10),
    ),
    "load": lambda run, saved: (resumed(run), lambda rb: rb.loads(saved)),
}


def resumed(path):
    rbstorage.resume(rb := buffer(scratch_dir=path))
    return rb


@pytest.fixture
def old_and_new(tmp_path):
    write(buffer(scratch_dir=tmp_path / "old"), 0, 100).storage.close()
    rbstorage.save(write(buffer(), 0, 10), tmp_path / "saved")
    return ring(100), list(range(10))


@pytest.mark.parametrize("way", REPLACEMENTS)
def test_a_kill_leaves_the_old_store_or_the_new(way, old_and_new, tmp_path, monkeypatch):
    def script():
        rb, replace = REPLACEMENTS[way](run, tmp_path / "saved")
        inject(monkeypatch, DiesAtCall(number))
        replace(rb)

    seen = []
    for number in itertools.count(1, 1 if THOROUGH else 5):
        run = shutil.copytree(tmp_path / "old", tmp_path / str(number))
        code = exit_code(fork(script))
        assert code in (0, -signal.SIGKILL)
        seen.append(old_and_new.index(steps_in(run)))
        assert [each.name for each in run.iterdir()] == ["rbstore"]
        if not code:
            break
    assert seen == sorted(seen) and set(seen) == {0, 1}


@pytest.mark.parametrize("way", REPLACEMENTS)
def test_a_failed_system_call_leaves_the_old_store_or_the_new(
    way, old_and_new, tmp_path, monkeypatch
):
    for number in itertools.count(1, 1 if THOROUGH else 23):
        run = shutil.copytree(tmp_path / "old", tmp_path / str(number))
        rb, replace = REPLACEMENTS[way](run, tmp_path / "saved")
        with monkeypatch.context() as patch:
            inject(patch, failing := FailsOnce(number, errno.EIO, RealCalls()))
            try:
                replace(rb)
                has_failed = False
            except (OSError, RuntimeError):
                has_failed = True
        held = rows_of(rb)["step"].tolist() if len(rb) else old_and_new[0]
        assert held == old_and_new[1] or (has_failed and held == old_and_new[0])
        assert rb.writer._cursor == {64: 36, 10: 10, 0: 0}[len(rb)]
        rb.storage.close()
        assert steps_in(run) == held
        if failing.calls < number:
            break


def test_a_failed_load_with_torchrls_checkpointer_keeps_the_rows(tmp_path):
    def flat_buffer():
        checkpointer = FlatStorageCheckpointer()
        return TensorDictReplayBuffer(storage=SafeMemmapStorage(64), checkpointer=checkpointer)

    def episodes(start, stop):
        rows = steps(start, stop)
        return rows.update(rows["next"].select("done", "terminated", "truncated", strict=False))

    (saved := flat_buffer()).extend(episodes(0, 10))
    saved.dumps(tmp_path)
    (tmp_path / "rbchecksums.json").unlink()
    (tmp_path / "writer" / "metadata.json").write_text("{}")
    (rb := flat_buffer()).extend(episodes(100, 160))
    before = rows_of(rb)
    with pytest.raises(KeyError, match="cursor"):
        rb.loads(tmp_path)
    assert_same(rows_of(rb), before)


def test_without_locks_and_room_resume_does_not_change_a_readers_rows(monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, "no locks")

    with volume(size=6 * MB) as root:
        with (rb := buffer(4000, scratch_dir=root)).storage:
            rb.extend(states(4000))
        monkeypatch.setattr(fcntl, "flock", no_locks)
        with pytest.raises(StorageFullError, match="no locks to tell"):
            rbstorage.resume(buffer(4000, scratch_dir=root))


@pytest.mark.parametrize("then", ["frees disk", "saves", "closes again"])
def test_closing_refuses_once_to_lose_rows_that_are_in_ram(then, tmp_path):
    with volume(size=8 * MB) as root:
        rb = write(buffer(400, scratch_dir=root / "run", preflight="off"), 0, 10, noise=True)
        fill(root)
        write(rb, 10, 400, noise=True)
        with pytest.raises(StorageFullError, match="Closing would lose rows"):
            rb.storage.close()
        assert_holds(rb, range(400), noise=True)
        if then == "frees disk":
            free(root)
        elif then == "saves":
            rbstorage.save(rb, tmp_path / "saved")
        rb.storage.close()
        if then != "closes again":
            kept = rbstorage.open(root / "run" if then == "frees disk" else tmp_path / "saved")
            assert_holds(kept, range(400), noise=True)
            kept.storage.close()
