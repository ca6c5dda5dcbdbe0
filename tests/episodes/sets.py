"""Small data sets, and the episodes that they should have."""

import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import ReplayBuffer

import rbstorage


def steps_of(lengths, first=0):
    """Return episodes end to end. "step" counts through them, and shows in every other key."""
    lengths = torch.tensor(lengths)
    episode = torch.arange(len(lengths)).repeat_interleave(lengths)
    step = torch.arange(len(episode)) + first
    pixels = (step[:, None] + torch.arange(32 * 32 * 3) // 7).to(torch.uint8)
    return TensorDict(
        {
            "step": step,
            "episode": episode,
            "action": torch.stack([step / 2, -step.float()], 1),
            "obs": {"pixels": pixels.view(-1, 32, 32, 3), "state": step.to(torch.bfloat16)},
            "task": NonTensorStack(*(f"task {each}" for each in episode.tolist())),
            "next": {"done": (step - first + 1)[:, None].eq(lengths.cumsum(0)).any(1, True)},
        },
        [len(step)],
    )


def write(path, steps, size=None, **options):
    with rbstorage.SafeMemmapStorage(size or steps.numel(), ndim=steps.ndim, **options) as storage:
        rb = ReplayBuffer(storage=storage)
        rb.extend(steps)
        rbstorage.save(rb, path)
    return path


def plain(value):
    """Return nested dicts and lists, which `==` can compare, with the dtype of each tensor."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, NonTensorStack):
        return value.tolist()
    if hasattr(value, "items"):
        return {name: plain(each) for name, each in value.items()}
    return value
