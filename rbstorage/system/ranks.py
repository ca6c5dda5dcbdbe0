"""This process's place in a distributed run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Rank:
    index: int  # unique across all nodes, so it can name a directory on a shared volume
    on_node: int  # how many ranks share this node's disk and RAM, this one included

    def directory_in(self, parent: Path) -> Path:
        return parent / f"rank-{self.index}"


def current_rank(environ: Mapping[str, str] = os.environ) -> Rank | None:
    """The rank that torchrun gave this process; None unless there are several ranks."""
    index, world_size = _whole_number(environ, "RANK"), _whole_number(environ, "WORLD_SIZE")
    if index is None or world_size is None or world_size < 2 or index >= world_size:
        return None
    # Some launchers do not say how ranks are spread. Assuming one node never overbooks it.
    on_node = _whole_number(environ, "LOCAL_WORLD_SIZE") or world_size
    return Rank(index, min(on_node, world_size))


def _whole_number(environ: Mapping[str, str], name: str) -> int | None:
    # Scripts set RANK=-1 to mean "not distributed".
    text = environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None
