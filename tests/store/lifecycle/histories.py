"""Numbered transitions, so that any row of any survivor can be checked against its source."""

import functools

import torch
from torchrl.data import SliceSampler

import rbstorage
from tests.buffers import rows_of
from tests.oracle import assert_same, steps

PERIOD = 1999
FLAGS = (("next", "done"), ("next", "truncated"))


@functools.cache
def recording():
    """A few screens recur. They keep old shards alive, which calls for compaction."""
    data = steps(0, PERIOD)
    data["pixels"][::9, 0] = data["pixels"][torch.arange(0, PERIOD, 9) % 333, 0]
    return data


def transitions(numbers):
    numbers = torch.as_tensor(list(numbers), dtype=torch.int64)
    return recording()[numbers % PERIOD].set("step", numbers)


def between(start, stop):
    return transitions(range(start, stop))


def resume_for_slices(rb, truncate=False):
    """Resume with a sampler that reads episodes, for which the gaps are marked."""
    rb.set_sampler(SliceSampler(slice_len=2))
    return rbstorage.resume(rb, truncate=truncate)


def checked_steps(rb):
    """The steps that a buffer holds, oldest first. Each row is right, and each gap is marked."""
    if not len(rb):
        return []
    rows = rows_of(rb)
    assert rows.pop("index").tolist() == list(range(len(rb)))
    assert_same(rows.exclude(*FLAGS), transitions(rows["step"]).exclude(*FLAGS))
    rows = rows[torch.arange(len(rb)).roll(-rb.writer._cursor)]
    gaps = rows["step"].diff()
    assert (gaps > 0).all()
    for key in FLAGS:
        assert rows[key][:-1, 0][gaps > 1].all()
    return rows["step"].tolist()
