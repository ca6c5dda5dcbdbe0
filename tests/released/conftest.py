import contextlib
import shutil

import pytest

from tests.released.rows import FIXTURES


@pytest.fixture
def unpacked(tmp_path):
    """Gives a copy of a zipped fixture, which the test may change."""

    def unpack(name):
        shutil.unpack_archive(FIXTURES / f"{name}.zip", tmp_path / name)
        return tmp_path / name

    return unpack


@pytest.fixture
def closing():
    """A storage left to the garbage collector would close during some later test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
