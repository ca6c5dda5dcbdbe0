"""The names of one writer's writes."""

import contextlib
import hashlib
import threading
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tensordict import is_leaf_nontensor

from rbstorage.adapter.tree import to_array


class Token(NamedTuple):
    """The name of a write: its stream, and its place in that stream."""

    stream: bytes
    serial: int

    def follows(self, other: "Token") -> bool:
        return self == (other.stream, other.serial + 1)


class Stream(threading.local):
    """Each thread that uses this object has a stream of its own."""

    def __init__(self) -> None:
        self._latest = Token(uuid.uuid4().bytes, 0)
        # The digest of the latest write's rows, if that write has failed.
        self._failed: bytes | None = None

    @contextlib.contextmanager
    def writing(self, data: Any) -> Iterator[Token]:
        """Give the token for a write of `data`.

        If the last write has failed and had the same rows, this one gets the same token. A shard
        that took those rows after all then does not take them again.
        """
        if 0 in getattr(data, "shape", ()):  # A write of no rows leaves no gap in the stream.
            yield Token(uuid.uuid4().bytes, 0)
            return
        if self._failed is None or self._failed != _digest(data):
            self._latest = self._latest._replace(serial=self._latest.serial + 1)
        self._failed = None
        try:
            yield self._latest
        except BaseException:
            self._failed = _digest(data)
            raise


def _digest(data: Any) -> bytes | None:
    """Return a hash of the content, since collectors fill one tensordict over and over.

    Rows that cannot be read have none. They were not sent either.
    """
    digest = hashlib.sha256()
    with contextlib.suppress(Exception):
        leaves = dict(data.items(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor))
        for key in sorted(leaves, key=str):
            leaf = leaves[key]
            digest.update(f"{key} {leaf.shape}".encode())
            if isinstance(leaf, torch.Tensor):
                digest.update(to_array(leaf).tobytes())
            else:
                digest.update(repr(leaf.tolist()).encode())
        return digest.digest()
    return None
