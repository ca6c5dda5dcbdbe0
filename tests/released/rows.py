"""The rows that the fixtures hold. Never change them: the fixtures cannot be made again.

They are drawn from SHAKE-128, because numpy and torch may change their random streams.
"""

import hashlib
import math
from pathlib import Path

import torch
from tensordict import NonTensorStack, TensorDict

from rbstorage import FrameStack

FIXTURES = Path(__file__).with_name("fixtures")
MAX_SIZE = 12
# Every fixture's ring has turned. The write that a kill cut off wraps around its end.
WRITTEN, CUT_OFF = 21, 26
FRAMES = {"state": FrameStack(n=3, dim=-1)}


def _seeded(name, start, stop, shape):
    size = math.prod(shape)
    data = b"".join(
        hashlib.shake_128(f"{name} {n}".encode()).digest(size) for n in range(start, stop)
    )
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(-1, *shape)


def transitions(start, stop):
    """Steps with a stack of images, a stack of vectors, text and dense keys."""
    count, numbers = stop - start, torch.arange(start, stop)
    # Four grey levels, so that zstd has something to gain.
    frames = _seeded("pixels", start, stop + 2, (16, 18)) // 64 * 85
    pixels = frames.unfold(0, 2, 1).movedim(-1, 1)
    vectors = _seeded("state", start, stop + 3, (5,)) / 8
    states = vectors.unfold(0, 3, 1).mT.flatten(1)
    data = {
        "pixels": pixels[:-1],
        "state": states[:-1],
        "step": numbers,
        "task": NonTensorStack(*(f"tâche {n // 3}" for n in range(start, stop))),
        "next": {
            "pixels": pixels[1:],
            "state": states[1:],
            "reward": _seeded("reward", start, stop, (1,)) / 4,
            "done": numbers[:, None] % 7 == 6,
        },
    }
    return TensorDict(data, [count]).clone()


def ring(written):
    """The step in each row, once `written` steps have gone through a round-robin writer."""
    return sorted(range(max(written - MAX_SIZE, 0), written), key=lambda step: step % MAX_SIZE)


def priorities():
    """Of each row of the prioritized checkpoint."""
    return torch.arange(1.0, MAX_SIZE + 1)
