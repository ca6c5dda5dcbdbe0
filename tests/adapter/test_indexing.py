"""Any index gives the rows that torch would pick, at a cost that follows their number."""

import itertools

import numpy as np
import pytest
import torch

from rbstorage.adapter.indexing import any_rows

SHAPE = (5, 3, 3)
PARTS = [
    slice(None),
    slice(1, 99, 2),
    slice(-2, None),
    slice(2, 1),
    slice(None, None, -1),
    -1,
    4,
    None,
    True,
    ...,
    torch.tensor(1),
    torch.tensor([2, -1, 0]),
    torch.tensor([[0], [1]]),
    np.array([1, 0, 1]),
    torch.tensor([True, False, True]),
    torch.eye(3, dtype=torch.bool),
]


def test_every_mix_of_parts_agrees_with_torch():
    numbered = torch.arange(45).view(SHAPE)
    for index in itertools.product(PARTS, repeat=3):
        if sum(part is ... for part in index) > 1:
            continue
        try:
            expected = numbered[index]
        except (IndexError, ValueError):
            with pytest.raises((IndexError, ValueError)):
                any_rows(index, SHAPE)
        else:
            assert np.array_equal(any_rows(index, SHAPE), expected.numpy()), index


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (slice(3, 5), [[6, 7], [8, 9]]),
        (range(3, 5), [[6, 7], [8, 9]]),
        ((slice(-1, None), 1), [2**56 - 1]),
        (([7, 2], slice(1, None)), [[15], [5]]),
        ((None, 4, ...), [[8, 9]]),
    ],
)
def test_an_axis_too_long_for_any_memory_is_not_listed(index, rows):
    assert any_rows(index, (2**55, 2)).tolist() == rows
