"""`ShardedReplayBuffer` with its real actors in this process. tests/setups runs it on Ray."""

import pickle
from types import SimpleNamespace

import pytest

pytest.importorskip("ray")

from rbstorage.distributed import batches, buffer
from rbstorage.distributed.actor import Restart, ShardActor, Sharing
from rbstorage.distributed.placement import Node, shards_in
from rbstorage.distributed.shard import Shard


class LocalShard(Shard):
    def __init__(self, supervisor, number):
        self._supervisor, self._number = supervisor, number

    def submit(self, method, *arguments):
        return SimpleNamespace(
            result=lambda: self._supervisor.call(self._number, method, arguments)
        )


class LocalSupervisor:
    def __init__(self, config, remote_config, timeout):
        self._config, self.serving = config, list(range(config.shard_count))
        self.checkpoint, self.has_resumed, self.highest_priority = None, False, None
        self.earlier_shards, self.is_closed = shards_in(config.scratch_dir), False
        self.actors = [self._start(number, None) for number in self.serving]
        self.shards = [LocalShard(self, number) for number in self.serving]

    def _start(self, number, restart):
        return ShardActor(self._config, number, Node("id", "here"), restart)

    def restart(self, number, *, has_moved=False):
        """It leaves the write log, as a kill does."""
        self.actors[number].storage.close()
        restart = Restart(
            self.checkpoint, self.has_resumed, has_moved, Sharing(), self.highest_priority
        )
        self.actors[number] = self._start(number, restart)
        return self.actors[number].report()

    def call(self, number, method, arguments):
        answer = getattr(self.actors[number], method)(*pickle.loads(pickle.dumps(arguments)))
        return pickle.loads(pickle.dumps(answer))

    def ask(self, method, arguments, patience):
        return {n: self.call(n, method, arguments[n]) for n in self.serving if n in arguments}

    def give_warnings(self):
        pass

    def close(self):
        for actor in self.actors:
            actor.close_storage()


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(buffer, "Supervisor", LocalSupervisor)
    monkeypatch.setattr(buffer.ray, "is_initialized", lambda: True)
    made = []

    def make(shard_count=2, max_size=200, folder="run", **options):
        made.append(buffer.ShardedReplayBuffer(shard_count, max_size, tmp_path / folder, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def write_with_token():
    def write(rb, number, token, rows):
        arguments = (token.ljust(16), "extend", batches.pack(rows), {})
        return batches.unpack(rb.shards[number].submit("write_once", *arguments).result())

    return write
