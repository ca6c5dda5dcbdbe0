"""Where rewriting a column may need new space, it is written a page at a time."""

from types import SimpleNamespace

import numpy as np
import pytest

from rbstorage.store.rows.assigning import assign
from rbstorage.system import disk
from tests.buffers import assert_holds, buffer, ring, write
from tests.injection import replace_kernel_call


@pytest.mark.parametrize("row_shape", [(), (0,), (1,), (2,), (3, 5), (3001,)], ids=str)
@pytest.mark.parametrize("where", [slice(2, 7), slice(3, 3), np.array([8, 0, 4])], ids=str)
def test_it_is_the_same_as_assigning(row_shape, where):
    found, expected = np.ones((2, 9, *row_shape), np.int16)
    values = np.random.default_rng(0).integers(2, 99, expected[where].shape[::-1], np.int16).T
    for given in (values, 0):
        assign(found, where, given, SimpleNamespace(rewrites_in_place=False))
        expected[where] = given
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_write_makes_sure_of_its_pages_only_there(in_place, monkeypatch):
    calls = []
    monkeypatch.setattr(disk.FileSystem, "rewrites_in_place", in_place)
    replace_kernel_call(monkeypatch, "populate", lambda *arguments: calls.append(arguments))
    with (rb := buffer()).storage:
        assert_holds(write(rb, 0, 200), ring(200))
    assert bool(calls) != in_place
