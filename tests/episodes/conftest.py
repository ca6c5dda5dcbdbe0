import pytest

from rbstorage import Episodes
from rbstorage.pool.reader import KindReader
from tests.episodes.sets import steps_of, write

LENGTHS = [3, 1, 5, 2]


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    with Episodes(write(tmp_path_factory.mktemp("demos") / "set", steps_of(LENGTHS))) as episodes:
        yield episodes


@pytest.fixture
def decoded(monkeypatch):
    """The number of frames that each read decodes."""
    counts, gather = [], KindReader.gather

    def counting(self, ids, *arguments):
        counts.append(len(ids) // 3)
        return gather(self, ids, *arguments)

    monkeypatch.setattr(KindReader, "gather", counting)
    return counts
