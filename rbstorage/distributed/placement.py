"""Which node gets which shard.

A shard's directory may be on its node's own disk, so the shard goes where its newest store is. Ray
cannot know that, and is told the node.
"""

import collections
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rbstorage.snapshot import manifest_in
from rbstorage.system import paths
from rbstorage.system.directory import Directory

_SHARD_FOLDER = re.compile(r"shard-(\d+)")


class Node(NamedTuple):
    id: str
    # For messages.
    name: str

    @property
    def strategy(self) -> NodeAffinitySchedulingStrategy:
        return NodeAffinitySchedulingStrategy(self.id, soft=False)


def shard_path(parent: str, number: int) -> Path:
    """On the calling node, whose home directory a leading `~` stands for."""
    return paths.expanded(parent) / f"shard-{number}"


def shards_in(parent: str) -> list[int]:
    folder = paths.expanded(parent)
    names = paths.names_in(folder) if paths.is_directory(folder) else ()
    return sorted(int(found[1]) for name in names if (found := _SHARD_FOLDER.fullmatch(name)))


def usable_nodes(remote_config: Mapping[str, Any]) -> list[Node]:
    """A node without CPUs, as the head of a cluster often is, is meant to run nothing."""
    wanted = {"CPU": remote_config.get("num_cpus", 0), **remote_config.get("resources", {})}
    return [
        Node(node["NodeID"], f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})")
        for node in sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"])
        if node["Alive"]
        and all(0 < node["Resources"].get(name, 0) >= amount for name, amount in wanted.items())
    ]


def least_used(nodes: Iterable[Node], taken: Iterable[Node]) -> Node:
    counts = collections.Counter(taken)
    return min(nodes, key=counts.__getitem__)


def _stores_here(scratch_dir: str) -> dict[int, int]:
    """By shard, when a run last took its store up."""
    found = {n: manifest_in(Directory(shard_path(scratch_dir, n))) for n in shards_in(scratch_dir)}
    return {number: each.history.started for number, each in found.items() if each is not None}


def find_stores(nodes: list[Node], scratch_dir: str, timeout: float) -> dict[int, list[Node]]:
    """By shard, the nodes that see its newest store. On a shared file system, all of them do."""
    task = ray.remote(num_cpus=0)(_stores_here)
    tasks = [task.options(scheduling_strategy=n.strategy).remote(scratch_dir) for n in nodes]
    seen = dict(zip(nodes, ray.get(tasks, timeout=timeout), strict=True))
    homes = {}
    for number in {number for stores in seen.values() for number in stores}:
        newest = max(stores.get(number, 0) for stores in seen.values())
        homes[number] = [node for node in nodes if seen[node].get(number) == newest]
    return homes


def spread(shard_count: int, nodes: list[Node], homes: Mapping[int, list[Node]]) -> list[Node]:
    """The node of each shard. Those that have the least choice choose first."""
    chosen: dict[int, Node] = {}
    for number in sorted(range(shard_count), key=lambda number: len(homes.get(number, nodes))):
        chosen[number] = least_used(homes.get(number, nodes), chosen.values())
    return [chosen[number] for number in range(shard_count)]
