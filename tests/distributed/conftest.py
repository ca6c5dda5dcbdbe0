"""`ShardedReplayBuffer` with its real actors in this process. tests/setups runs it on Ray."""

import warnings
from types import SimpleNamespace

import pytest

ray = pytest.importorskip("ray")

from rbstorage import StorageWarning  # noqa: E402
from rbstorage.distributed import ShardedReplayBuffer, supervisor  # noqa: E402
from tests.distributed.fake_ray import FakeRay, handle_of, pass_time  # noqa: E402


@pytest.fixture
def cluster(monkeypatch):
    fake = FakeRay()
    for name in FakeRay.REPLACED.split():
        monkeypatch.setattr(ray, name, getattr(fake, name))
    watcher = SimpleNamespace(stop=lambda: None, is_this_thread=False)
    monkeypatch.setattr(supervisor, "Periodic", lambda *_: watcher)
    return fake


@pytest.fixture
def sharded(tmp_path, cluster):
    made = []

    def make(shard_count=2, max_size=200, folder="run", **options):
        made.append(ShardedReplayBuffer(shard_count, max_size, tmp_path / folder, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def warnings_of():
    def collect(rb):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StorageWarning)
            len(rb)
        return [str(each.message) for each in caught]

    return collect


@pytest.fixture
def restart(cluster, warnings_of):
    def kill_and_wait(rb, number, meanwhile=lambda: None):
        """Returns the warnings after that of the death."""
        pass_time(rb)
        cluster.kill(handle_of(rb, number))
        meanwhile()
        pass_time(rb)
        died, *others = warnings_of(rb)
        assert f"Shard {number} on" in died and "has died" in died
        return others

    return kill_and_wait
