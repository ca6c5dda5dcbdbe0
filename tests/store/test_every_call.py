"""An error in each I/O call, and Ctrl-C at each point, of writes that use every mechanism."""

import errno
import functools
import inspect
import itertools
import os
import sys
from collections import Counter
from pathlib import Path

import pytest

import rbstorage
from rbstorage.pool import Pool
from rbstorage.store.capacity import maintenance
from tests.injection import FailsOnce, Quota, inject
from tests.runs import ON_DISK, THOROUGH, Run, cases, noise

ROWS, BATCH = 8, 5
SET = inspect.unwrap(rbstorage.SafeMemmapStorage.set).__code__
# For each write, whether the quota is exceeded.
SCENARIO = (False, False, False, True, False)


@functools.cache
def large_frames(start, stop):
    return noise(start, stop, side=96)


@pytest.fixture
def mechanisms(monkeypatch):
    """How often shards were sealed, compacted and moved to the disk."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            counts[name] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    for owner, name in (Pool, "seal"), (maintenance, "compact"), (maintenance, "finalize"):
        count(owner, name)
    return counts


def play_with_failure(root, config, number, code, monkeypatch):
    """Returns the calls that the scenario made, and its warnings."""
    quota = Quota(root)
    faulty = FailsOnce(number, code, quota)
    with Run(ROWS, root, large_frames, **ON_DISK[config]) as run:
        with monkeypatch.context() as patch:
            inject(patch, faulty)
            for quota.exceeded in SCENARIO:
                calls_before = faulty.calls
                try:
                    run.write(BATCH)
                except OSError:
                    run.check()
                    run.write(BATCH)
                if calls_before < number <= faulty.calls:
                    run.check()
                elif 0 < number <= calls_before and not THOROUGH:
                    break
        run.check()
        return faulty.calls, run.warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "name"),
    cases(
        [("delta", "ENOSPC")],
        thorough=itertools.product(ON_DISK, ["ENOSPC", "EIO"]),
    ),
)
def test_failing_each_call_in_turn(config, name, tmp_path, monkeypatch, mechanisms):
    code = getattr(errno, name)
    calls, warnings = play_with_failure(tmp_path / "rb", config, 0, code, monkeypatch)
    assert set(mechanisms) == {"seal", "compact", "finalize"}
    assert "so they go to RAM" in warnings[0]
    for number in range(1, calls + 1, 1 if THOROUGH else 3):
        try:
            play_with_failure(tmp_path / "rb", config, number, code, monkeypatch)
        except Exception as error:
            raise AssertionError(f"when call {number} of {calls} failed") from error
        assert not any(tmp_path.iterdir())


class Interrupter:
    """Raises KeyboardInterrupt at the first point of rbstorage's code where it has not yet.

    Python runs signal handlers as a function starts and after a call into C.
    """

    def __init__(self):
        self.visited, self.latest = set(), None
        self._package = f"{Path(rbstorage.__file__).parent}{os.sep}"

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if event not in ("call", "c_return") or not code.co_filename.startswith(self._package):
            return
        # Python drops what a finaliser raises, and `set` cannot guard its own entry.
        if code.co_name == "__del__" or (event, code.co_name) == ("call", "set"):
            return
        caller = (frame.f_back.f_code, frame.f_back.f_lasti) if THOROUGH else None
        point = (code, frame.f_lasti, caller)
        if point not in self.visited and self._inside_set(frame):
            self.visited.add(point)
            self.latest = f"{code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt

    def _inside_set(self, frame):
        while frame and frame.f_code is not SET:
            frame = frame.f_back
        return frame is not None


def interrupt_until_written(run, interrupter):
    data, before = run.source(run.step, run.step + BATCH), run.step
    while run.step == before:
        try:
            with run.listening():
                sys.setprofile(interrupter)
                try:
                    run.rb.extend(data.copy())
                finally:
                    sys.setprofile(None)
            run.accept(data)
        except KeyboardInterrupt:
            if len(run.rb) and before in run.storage[:]["step"]:
                run.accept(data)
        try:
            run.check()
        except Exception as error:
            raise AssertionError(f"after Ctrl-C at {interrupter.latest}") from error


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
@pytest.mark.parametrize("config", cases(["raw"], thorough=ON_DISK))
def test_ctrl_c_leaves_a_write_whole_or_absent(config, tmp_path, monkeypatch, mechanisms):
    interrupter, quota, known = Interrupter(), Quota(tmp_path), -1
    inject(monkeypatch, quota)
    # An interrupted write may leave work done, so its repetition skips points: play again.
    while len(interrupter.visited) > known:
        known = len(interrupter.visited)
        with Run(ROWS, tmp_path / "rb", large_frames, **ON_DISK[config]) as run:
            for quota.exceeded in SCENARIO:
                interrupt_until_written(run, interrupter)
    assert set(mechanisms) == {"seal", "compact", "finalize"}
    assert known > 300
