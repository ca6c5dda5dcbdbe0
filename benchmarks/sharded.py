"""Two shards on a local Ray, against two `RayReplayBuffer`s on the stock storage asked in turn."""

from __future__ import annotations

import argparse
import contextlib
import functools
import time
from pathlib import Path

import ray
import torch
from torchrl.data import LazyMemmapStorage, RayReplayBuffer, TensorDictReplayBuffer

from benchmarks import machine, results
from benchmarks.checks import check_rows
from benchmarks.recordings import CACHE_DIR, record
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.report import Report, Table, Target, number
from benchmarks.timing import Call, speedup, take_turns
from rbstorage.distributed import ShardedReplayBuffer
from rbstorage.units import format_size

_SCENES = {"pong": 30_000, "cartpole": 12_000}
_SHARDS, _SHARD_ROWS, _ROUNDS = 2, 4_000, 60
_OURS, _PEER = "sharded", "peer"
# So small that only the cost of the calls is left.
_TINY_BATCH = 8


def _peer(directory: Path) -> RayReplayBuffer:
    return RayReplayBuffer(
        replay_buffer_cls=TensorDictReplayBuffer,
        storage=functools.partial(LazyMemmapStorage, _SHARD_ROWS, scratch_dir=directory),
        remote_config={"num_cpus": 0},
    )


def _in_turn(peers: list[RayReplayBuffer], size: int) -> Call:
    """It knows that they are equally long, and so saves the call that would ask."""
    return lambda: torch.cat([peer.sample(size // len(peers)) for peer in peers])


def _processor_ms(call: Call) -> str:
    """Of this process, with all its threads."""
    started = time.process_time()
    for _ in range(_ROUNDS):
        call()
    return number(1000 * (time.process_time() - started) / _ROUNDS)


def _measure(scene: str, directory: Path) -> tuple[dict[str, str], float]:
    replay = Replay(record(scene, _SCENES[scene]))
    with contextlib.ExitStack() as stack:
        ours = ShardedReplayBuffer(_SHARDS, _SHARDS * _SHARD_ROWS, directory / "ours")
        stack.enter_context(ours)
        peers = [_peer(directory / f"peer-{at}") for at in range(_SHARDS)]
        for shard, peer in zip(ours.shards, peers, strict=True):
            stack.callback(peer.close)
            for _ in range(_SHARD_ROWS // BATCH_ROWS):
                shard.extend(rows := replay.take())
                peer.extend(rows)
        batch = ours.sample(256)
        for at, peer in enumerate(peers):
            own = batch[batch["index"] // _SHARD_ROWS == at]
            check_rows(_OURS, peer, own.pop("index") % _SHARD_ROWS, own)
        large = take_turns({_OURS: lambda: ours.sample(256), _PEER: _in_turn(peers, 256)}, _ROUNDS)
        tiny = take_turns({_OURS: lambda: ours.sample(_TINY_BATCH)}, _ROUNDS)
        writes = {_OURS: lambda: ours.shards[0].extend(rows), _PEER: lambda: peers[0].extend(rows)}
        stats = ours.stats()
        figures = {
            "Bytes of a batch of 256": format_size(batch.bytes()),
            "Bytes of a stored row": format_size(stats.logical_bytes / stats.saving / stats.rows),
            "`sample(256)`, ms": str(large[_OURS]),
            "The same from the peer, ms": str(large[_PEER]),
            "The trainer's processor time in `sample(256)`, ms": _processor_ms(
                lambda: ours.sample(256)
            ),
            f"`sample({_TINY_BATCH})`, ms": str(tiny[_OURS]),
            f"The trainer's processor time in `sample({_TINY_BATCH})`, ms": _processor_ms(
                lambda: ours.sample(_TINY_BATCH)
            ),
        }
        written = take_turns(writes, _ROUNDS // 3)
        figures["`extend` 250 of stored frames, ms"] = str(written[_OURS])
        figures["The same to the peer, ms"] = str(written[_PEER])
        return figures, speedup(large, _OURS, _PEER)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("--dir", type=Path, default=CACHE_DIR, help="where the buffers go")
    parent = parser.parse_args().dir
    results.clean_up_on_sigterm()
    ray.init(address="local", include_dashboard=False, object_store_memory=400 * 2**20)
    columns, targets = {}, []
    for scene in _SCENES:
        with machine.scratch(parent) as directory:
            columns[scene], ratio = _measure(scene, directory)
        targets.append(Target("`sample(256)`: speed over the peer", ratio, "at least", 1.5, scene))
    ray.shutdown()
    rows = [[name, *(each[name] for each in columns.values())] for name in columns["pong"]]
    report = Report([Table("Two shards", ["", *_SCENES], rows)], targets)
    results.publish("sharded", report, "benchmarks.sharded", parent, trial=False)


if __name__ == "__main__":
    main()
