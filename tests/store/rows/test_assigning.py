"""Columns on a full btrfs are written an element at a time."""

import numpy as np
import pytest

from rbstorage.store.capacity.budget import Budget
from rbstorage.store.rows import assigning
from rbstorage.store.rows.assigning import assign_singly
from tests.buffers import assert_holds, buffer, ring, write


@pytest.mark.parametrize("row_shape", [(), (0,), (1,), (2,), (3, 5)], ids=str)
@pytest.mark.parametrize("where", [slice(2, 7), slice(3, 3), np.array([8, 0, 4])], ids=str)
def test_it_is_the_same_as_assigning(row_shape, where):
    found, expected = np.ones((2, 9, *row_shape), np.int16)
    values = np.random.default_rng(0).integers(2, 99, expected[where].shape[::-1], np.int16).T
    for given in (values, 0):
        assign_singly(found, where, given)
        expected[where] = given
        assert np.array_equal(found, expected)


def test_writes_use_it_only_while_the_disk_is_full(monkeypatch):
    rb, calls = buffer(), []
    monkeypatch.setattr(
        assigning, "assign_singly", lambda *given: calls.append(assign_singly(*given))
    )
    with rb.storage:
        monkeypatch.setattr(Budget, "is_full_and_copies_on_write", lambda self: False)
        write(rb, 0, 50)
        assert not calls
        monkeypatch.setattr(Budget, "is_full_and_copies_on_write", lambda self: True)
        assert_holds(write(rb, 50, 200), ring(200))
        assert calls
