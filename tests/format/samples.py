"""Rows that use every part of the format. `python -m tests.format.samples` makes fixtures.

The rows are plain arithmetic, so that they never change: the committed fixtures hold them.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import TensorDictReplayBuffer

from rbstorage import FrameStack, SafeMemmapStorage
from rbstorage.format.manifest import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "released" / "fixtures"
MAX_SIZE, WRITTEN = 12, 17
FRAMES = {"state": FrameStack(n=2, dim=-1)}


def wide_values(start, stop):
    """Keys that get each form and scale which version 3 adds. Half of a surface stands still."""
    steps, y, x = (
        torch.arange(start, stop).view(-1, 1, 1),
        torch.arange(16)[:, None],
        torch.arange(18),
    )
    surface = 3000 + 170 * y + x * (y % 3) + (y * x * 7919) % 23 + (y > 7) * 300 * steps
    noise = (surface * surface * (steps + 3)) % 65521 % 256
    return {
        "millimetres": surface.short(),
        "metres": (surface / 1024).masked_fill((y == 3) & (x == 4), torch.nan),
        "bytes": torch.where(steps % 2 == 0, noise.double(), noise.double() * (1 / 255)),
    }


def sample_rows(start, stop, version=2):
    count, numbers = stop - start, torch.arange(start, stop + 2)
    frames = (torch.arange(16 * 18).view(16, 18) // 18 * numbers.view(-1, 1, 1) % 251).byte()
    frames[numbers % 5 == 0] = 0
    stacks = frames.unfold(0, 2, 1)
    tasks = (None if n % 4 == 0 else f"tâche {n // 3}" for n in range(start, stop))
    data = {
        "pixels": stacks[:-1],
        "depth": frames[:count, None] / 255,
        "state": (numbers[:, None] + torch.arange(3)).short().unfold(0, 2, 1)[:count].mT.flatten(1),
        "step": numbers[:count],
        "task": NonTensorStack(*tasks),
        "team": TensorDict({"score": frames[:count, 1, :3].bfloat16()}, [count, 3]),
        "next": {"pixels": stacks[1:], "done": numbers[:count, None] % 5 == 3},
    }
    data |= wide_values(start, stop) if version >= 3 else {}
    return TensorDict(data, [count]).clone()


def sample_buffer(root=None, **options):
    storage = SafeMemmapStorage(MAX_SIZE, scratch_dir=root, frames=FRAMES, **options)
    return TensorDictReplayBuffer(storage=storage)


def filled(root=None, version=2, **options):
    rb = sample_buffer(root, **options)
    for start, stop in ((0, 9), (9, WRITTEN)):
        rb.extend(sample_rows(start, stop, version))
    return rb


def plain(rows):
    """By key: the bytes and shape of each tensor, and the values of anything else."""
    result = {}
    for key, value in rows.items():
        if isinstance(value, torch.Tensor):
            result[key,] = (value.flatten().view(torch.uint8).numpy().tobytes(), tuple(value.shape))
        elif isinstance(value, np.ndarray):
            result[key] = (value.tobytes(), value.shape)
        elif isinstance(value, TensorDict):
            result.update({(key, *inner): each for inner, each in plain(value).items()})
        else:
            result.update({key: value} if isinstance(value, list) else {(key,): value.tolist()})
    return result


def expected_rows(written=WRITTEN, version=2):
    numbers = sorted(range(written - MAX_SIZE, written), key=lambda step: step % MAX_SIZE)
    return plain(sample_rows(0, written, version)[numbers].set("index", torch.arange(MAX_SIZE)))


def make_fixture(backend):
    with tempfile.TemporaryDirectory() as root:
        rb = filled(Path(root, "store"), FORMAT_VERSION, backend=backend)
        rb.storage.dumps(Path(root, "checkpoint"))
        rb.storage.close()
        target = FIXTURES / f"version-{FORMAT_VERSION}-{backend}"
        if not target.with_suffix(".zip").exists():
            shutil.make_archive(target, "zip", root)


if __name__ == "__main__":
    for backend in ("memmap", "zarr"):
        make_fixture(backend)
