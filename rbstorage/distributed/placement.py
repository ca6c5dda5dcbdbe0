"""Which node gets which shard.

A shard's directory may be on its node's own disk, so the shard goes where its newest store is. Ray
cannot know that, and is told the node.
"""

import collections
import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rbstorage.distributed.remote_config import RemoteConfig
from rbstorage.format.history import History
from rbstorage.format.paths import SAVED_BY_FILE, SNAPSHOT_DIR
from rbstorage.snapshot import Folder, is_blank, manifest_in
from rbstorage.system import atomic_dir, paths
from rbstorage.system.directory import Directory

_SHARD_FOLDER = re.compile(r"shard-(0|[1-9][0-9]*)")


class Node(NamedTuple):
    id: str
    # For messages.
    name: str

    @property
    def strategy(self) -> NodeAffinitySchedulingStrategy:
        return NodeAffinitySchedulingStrategy(self.id, soft=False)


class Home(NamedTuple):
    """A shard's newest store, and the nodes that see it. On a shared file system, all do."""

    history: History
    nodes: list[Node]


class SavedPart(NamedTuple):
    """One shard's part of a checkpoint. Another run that saves there changes its history."""

    parent: str
    history: History | None


def shard_path(parent: str, number: int) -> Path:
    """On the calling node, whose home directory a leading `~` stands for."""
    return paths.expanded(parent) / f"shard-{number}"


def _shards_in(parent: str) -> list[int]:
    folder = paths.expanded(parent)
    names = os.listdir(folder) if os.path.isdir(folder) else ()
    matches = (_SHARD_FOLDER.fullmatch(atomic_dir.name_once_put_back(name)) for name in names)
    return sorted({int(match[1]) for match in matches if match})


def _histories(directories: Mapping[int, Path]) -> dict[int, History]:
    """Stores that were never written to are left out. A damaged one's history is unknown."""
    found = {}
    for number, path in directories.items():
        manifest = manifest_in(directory := Directory(path))
        if manifest.columns if manifest else not is_blank(directory):
            found[number] = manifest.history if manifest else History()
    return found


def _stores_in(scratch_dir: str) -> dict[int, History]:
    return _histories({n: shard_path(scratch_dir, n) for n in _shards_in(scratch_dir)})


def _saved_histories(parent: str, numbers: Iterable[int]) -> dict[int, History]:
    folders = {n: atomic_dir.whereabouts(shard_path(parent, n)) for n in numbers}
    return _histories({n: folder / "storage" / SNAPSHOT_DIR for n, folder in folders.items()})


def checkpoints_in(parent: str) -> dict[int, History]:
    return _saved_histories(parent, _shards_in(parent))


def saved_part(parent: str, number: int) -> SavedPart:
    return SavedPart(parent, _saved_histories(parent, [number]).get(number))


def mark_saved_by(run: bytes, checkpoint: Path) -> None:
    Directory(checkpoint).create(SAVED_BY_FILE, [(0, [_mark(run, checkpoint)])])


def is_saved_by(run: bytes, checkpoint: Path) -> bool:
    folder = atomic_dir.whereabouts(checkpoint)
    mark = _mark(run, folder)
    return Folder(Directory(folder)).read(SAVED_BY_FILE, 0, len(mark)) == mark


def _mark(run: bytes, checkpoint: Path) -> bytes:
    """It names the store's start too, since an ordinary buffer's save would keep the file."""
    manifest = manifest_in(Directory(checkpoint / "storage" / SNAPSHOT_DIR))
    return f"{run.hex()} {manifest.history.started if manifest else 0}\n".encode()


def find_homes(
    nodes: list[Node], scratch_dir: str, remote_config: RemoteConfig, timeout: float
) -> dict[int, Home]:
    """Look on every node, in the actors' runtime_env, which may be what provides this package."""
    environment = remote_config.options.get("runtime_env")
    task = ray.remote(num_cpus=0, runtime_env=environment)(_stores_in)
    tasks = {n: task.options(scheduling_strategy=n.strategy).remote(scratch_dir) for n in nodes}
    seen, deadline = {}, time.monotonic() + timeout
    for node, survey in tasks.items():
        try:
            seen[node] = ray.get(survey, timeout=max(deadline - time.monotonic(), 0))
        except GetTimeoutError:
            raise TimeoutError(
                f"{node.name} has not looked into {scratch_dir} in {timeout:g} s. If its "
                "runtime_env only needs more time, give the buffer a larger timeout."
            ) from None
        except RayError as error:
            raise RuntimeError(f"{node.name} could not look into {scratch_dir}: {error}") from error
    return {
        number: Home(history, [node for node in nodes if seen[node].get(number) == history])
        for number, history in newest_of_each(seen.values()).items()
    }


def newest_of_each(surveys: Iterable[Mapping[int, History]]) -> dict[int, History]:
    found = [pair for survey in surveys for pair in survey.items()]
    return dict(sorted(found, key=lambda pair: pair[1].started))


def capacities(remote_config: RemoteConfig) -> dict[Node, float]:
    """How many shards each living node can take."""
    found = {}
    for node in sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"]):
        # A node without CPUs, as the head of a cluster often is, is meant to run nothing.
        if node["Alive"] and node["Resources"].get("CPU"):
            name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
            found[Node(node["NodeID"], name)] = remote_config.capacity_of(node)
    return found


def least_used(
    nodes: Iterable[Node], capacity: Mapping[Node, float], taken: Iterable[Node]
) -> Node | None:
    """None if none of `nodes` has room for one more shard."""
    counts = collections.Counter(taken)
    with_room = (node for node in nodes if counts[node] < capacity.get(node, 0))
    return min(with_room, key=counts.__getitem__, default=None)


def spread(
    shard_count: int, capacity: Mapping[Node, float], homes: Mapping[int, list[Node]]
) -> list[Node]:
    """The node of each shard. Those that have the least choice choose first."""
    if (most := sum(capacity.values())) < shard_count:
        raise ValueError(
            f"The Ray nodes that have a CPU have the labels and resources for {most:.0f} shards, "
            f"but shard_count is {shard_count}. Ask for less in remote_config, or add nodes."
        )
    chosen: dict[int, Node] = {}
    for number in sorted(range(shard_count), key=lambda number: len(homes.get(number, capacity))):
        node = least_used(homes.get(number, capacity), capacity, chosen.values())
        if node is None:
            raise ValueError(
                f"The store of shard {number} is on {homes[number][0].name}, which lacks the "
                "labels or resources for it. Ask for less in remote_config, or use another "
                "scratch_dir."
            )
        chosen[number] = node
    return [chosen[number] for number in range(shard_count)]
