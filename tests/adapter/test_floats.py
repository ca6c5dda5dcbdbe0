"""A float goes into a key of any floats. It is rounded, and refused only if it overflows."""

import itertools
import math

import numpy as np
import pytest
import torch
from torchrl.data import ReplayBuffer

from rbstorage import SafeMemmapStorage, SchemaError

REAL = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
COMPLEX = [torch.complex128, torch.complex64]


@pytest.fixture
def rb():
    with SafeMemmapStorage(10) as storage:
        yield ReplayBuffer(storage=storage)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        *itertools.permutations(REAL, 2),
        *itertools.permutations(COMPLEX, 2),
        (torch.float64, torch.complex64),
        (torch.float32, torch.float8_e5m2),
    ],
)
def test_it_is_rounded_as_torch_rounds(rb, given, stored):
    values = [0.1, -1 / 3, 1e-7, 1e-42, 1e-300, -0.0, 1234.567, math.inf, -math.inf, math.nan]
    values = torch.tensor(values, dtype=given)
    rb.add(torch.zeros(len(values)).to(stored))
    rb.add(values)
    assert torch.equal(rb[1].view(torch.uint8), values.to(stored).view(torch.uint8))


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        *itertools.product(
            [0.1, np.float64(0.1), np.float32(0.1), np.array([0.1]), np.array(0.1, ">f8")],
            [torch.float32, torch.float16, torch.complex64],
        ),
        (0.1 + 0.2j, torch.complex64),
        (65519.0, torch.float16),
    ],
)
def test_python_and_numpy_numbers_are_rounded_too(rb, value, stored):
    rb.add({"value": torch.zeros((), dtype=stored)})
    rb.add({"value": value})
    assert rb[1]["value"] == torch.tensor(np.asarray(value).item(), dtype=stored)


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (-1e39, torch.float32),
        (np.float64(1e39), torch.bfloat16),
        (np.float32(65520), torch.float16),
        (complex(1, 1e39), torch.complex64),
        (complex(math.inf, 1e39), torch.complex64),
        (1000.0, torch.float8_e4m3fn),
        (math.inf, torch.float8_e4m3fn),
        (0.7, torch.int64),
        (2**24 + 1, torch.complex64),
    ],
)
def test_any_greater_change_is_refused(rb, value, stored):
    rb.add({"value": torch.zeros(()).to(stored)})
    with pytest.raises(SchemaError, match=r'"value" holds .* would become'):
        rb.add({"value": value})
    assert len(rb) == 1


def test_the_first_item_of_a_first_list_gives_the_dtype(rb):
    rb.extend([np.float32(0.5), np.float64(0.1)])
    assert torch.equal(rb[torch.arange(2)], torch.tensor([0.5, 0.1]))


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="it is float64 here")
def test_a_float_that_torch_lacks_is_named(rb):
    with pytest.raises(SchemaError, match=r'"value" is of numpy\'s float128.*float64'):
        rb.add({"value": np.longdouble(0.1)})
