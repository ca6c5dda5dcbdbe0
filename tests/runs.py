"""A buffer and its dense reference, written side by side."""

import contextlib
import functools
import mmap
import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage, StorageFullError, StorageWarning
from tests.oracle import CONFIGS, assert_same_rows, reference

ON_DISK = {name: options for name, options in CONFIGS.items() if "disk_budget" not in options}
THOROUGH = False  # conftest.py sets it from --thorough, before any test is collected.
SIDE = 64
FRAME_BYTES = SIDE * SIDE


def cases(always, *, thorough):
    """Parameters for every run, or the larger set under --thorough."""
    return list(thorough if THOROUGH else always)


# With larger pages, a store's fixed costs alone take a few megabytes.
needs_small_pages = pytest.mark.skipif(
    mmap.PAGESIZE > 4096, reason="its budget of a few megabytes is reckoned in pages of 4 KiB"
)


@functools.cache
def _random_bytes():
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, 2**25, np.uint8))


def random_frames(numbers, side=SIDE):
    """Incompressible, and each marked with its number, so that no two are the same."""
    windows = _random_bytes().unfold(0, side * side, side * side)
    frames = windows[numbers % len(windows)]
    frames[:, :8] = numbers[:, None].clone().view(torch.uint8)
    return frames.reshape(-1, side, side)


def stacked(frames, start):
    """The transitions of stacks of four, from step `start`."""
    stacks = frames.unfold(0, 4, 1).movedim(-1, 1)
    numbers = torch.arange(start, start + len(stacks) - 1)
    rows = {"pixels": stacks[:-1], "step": numbers, "next": {"pixels": stacks[1:]}}
    return TensorDict(rows, [len(numbers)])


def noise(start, stop, side=SIDE):
    return stacked(random_frames(torch.arange(start, stop + 4), side), start)


def compressible(start, stop):
    frames = random_frames(torch.arange(start, stop + 4))
    frames[:, 4:] = torch.arange(SIDE)
    return stacked(frames, start)


def states(start, stop):
    numbers = torch.arange(start, stop)
    state = numbers[:, None] + torch.arange(128) / 128
    return TensorDict({"state": state, "next": {"state": state + 1}}, [stop - start])


def episodes(start, stop, length=23, side=SIDE):
    """Noise, but each episode opens with the same screen, and two others come back now and then."""
    numbers = torch.arange(start, stop + 4)
    for screen, period in enumerate((length, 7 * length + 1, 19 * length + 2)):
        numbers[torch.arange(start, stop + 4) % period == 0] = 10**9 + screen
    return stacked(random_frames(numbers, side), start)


class Run:
    """Collects the text of each StorageWarning in `warnings`, and cleans up on exit.

    For a large ring that is only begun, the reference `keeps` fewer rows than `max_size`.
    """

    def __init__(self, max_size, scratch_dir, source=noise, *, keeps=None, **options):
        self.storage = SafeMemmapStorage(max_size, scratch_dir=scratch_dir, **options)
        self.rb = TensorDictReplayBuffer(storage=self.storage, batch_size=16)
        self.expected, self.source = reference(keeps or max_size), source
        self.step, self.warnings = 0, []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.storage.cleanup()

    @contextlib.contextmanager
    def listening(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StorageWarning)
            try:
                yield
            finally:
                self.warnings += [str(w.message) for w in caught if w.category is StorageWarning]

    def write(self, rows, batch=50):
        stop = self.step + rows
        while self.step < stop:
            data = self.source(self.step, min(self.step + batch, stop))
            with self.listening():
                self.rb.extend(data.copy())
            self.accept(data)

    def accept(self, data):
        self.expected.extend(data)
        self.step += len(data)

    def write_until_refused(self, most_rows, batch=50):
        try:
            self.write(most_rows, batch)
        except StorageFullError as error:
            return str(error)
        raise AssertionError(f"{most_rows:,} rows were all accepted")

    def check(self):
        assert_same_rows(self.rb, self.expected)
        assert self.rb.writer._cursor == self.expected.writer._cursor
        assert self.rb.write_count == self.expected.write_count

    @property
    def ram_bytes(self):
        return self.storage.stats().ram_bytes
