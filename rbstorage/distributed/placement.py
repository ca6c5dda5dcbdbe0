"""Which node gets which shard.

A shard's directory may be on its node's own disk, so the shard goes where its newest store is. Ray
cannot know that, and is told the node.
"""

import collections
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rbstorage.format.history import History
from rbstorage.format.paths import SAVED_BY_FILE, SNAPSHOT_DIR
from rbstorage.snapshot import Folder, is_blank, manifest_in
from rbstorage.system import atomic_dir, paths
from rbstorage.system.directory import Directory

_SHARD_FOLDER = re.compile(r"shard-(0|[1-9][0-9]*)")
_RESOURCE_OF_OPTION = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}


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
    names = paths.names_in(folder) if paths.is_directory(folder) else ()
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


def find_homes(nodes: list[Node], scratch_dir: str, timeout: float) -> dict[int, Home]:
    task = ray.remote(num_cpus=0)(_stores_in)
    tasks = [task.options(scheduling_strategy=n.strategy).remote(scratch_dir) for n in nodes]
    seen = dict(zip(nodes, ray.get(tasks, timeout=timeout), strict=True))
    return {
        number: Home(history, [node for node in nodes if seen[node].get(number) == history])
        for number, history in newest_of_each(seen.values()).items()
    }


def newest_of_each(surveys: Iterable[Mapping[int, History]]) -> dict[int, History]:
    found = [pair for survey in surveys for pair in survey.items()]
    return dict(sorted(found, key=lambda pair: pair[1].started))


def reserved_by(remote_config: Mapping[str, Any]) -> dict[str, float]:
    """The resources that one actor takes, by Ray's names for them."""
    named = {name: remote_config.get(option) for option, name in _RESOURCE_OF_OPTION.items()}
    amounts = named | (remote_config.get("resources") or {})
    return {name: amount for name, amount in amounts.items() if amount}


def capacities(reserved: Mapping[str, float]) -> dict[Node, float]:
    """How many shards each living node has the resources for."""
    found = {}
    for node in sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"]):
        has = node["Resources"]
        # A node without CPUs, as the head of a cluster often is, is meant to run nothing.
        if node["Alive"] and has.get("CPU"):
            name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
            # Ray counts resources to four decimal places.
            shares = [round(has.get(kind, 0) / amount, 4) // 1 for kind, amount in reserved.items()]
            found[Node(node["NodeID"], name)] = min(shares, default=math.inf)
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
            f"The Ray nodes that have a CPU have the resources for {most:.0f} shards, but "
            f"shard_count is {shard_count}. Reserve less in remote_config, or add nodes."
        )
    chosen: dict[int, Node] = {}
    for number in sorted(range(shard_count), key=lambda number: len(homes.get(number, capacity))):
        node = least_used(homes.get(number, capacity), capacity, chosen.values())
        if node is None:
            raise ValueError(
                f"The store of shard {number} is on {homes[number][0].name}, which lacks the "
                "resources for it. Reserve less in remote_config, or use another scratch_dir."
            )
        chosen[number] = node
    return [chosen[number] for number in range(shard_count)]
