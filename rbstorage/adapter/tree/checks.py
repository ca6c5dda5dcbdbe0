"""Checking that containers can be built from their tags, which the store takes as opaque text.

It runs before a new key is written and before a checkpoint is loaded, so a read never meets a
tag that it cannot build.
"""

import json
import re
from typing import Any

from rbstorage.adapter.tree.containers import INT_KEY, TENSORDICT
from rbstorage.format.schema import JSON, MAX_AXES, Field, show_key
from rbstorage.snapshot import Snapshot

_DETAILS: dict[str, dict[str, type]] = {
    TENSORDICT: {"batch": list, "names": list, "class": str, "stack": int},
    "tuple": {"class": str},
    "dict": {"key": str},
    "ordereddict": {"key": str},
    "list": {},
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")


def check_containers(snapshot: Snapshot) -> None:
    """Raise unless every row can be put together again."""
    fields = [column.field for column in snapshot.manifest.columns]
    key = unsound_container(fields, len(snapshot.manifest.shape))
    if key is not None:
        raise snapshot.manifest_damaged(f"it has an impossible container for {show_key(key)}")


def unsound_container(fields: list[Field], ndim: int) -> tuple[str, ...] | None:
    """The key of a container that could not hold its fields. Its first field fixes its kind."""
    tags: dict[tuple[str, ...], tuple[str, list[Field]]] = {}
    for field in fields:
        for depth, tag in enumerate(field.containers):
            tags.setdefault(field.key[:depth], (tag, []))[1].append(field)
    for key, (tag, inside) in tags.items():
        try:
            if not _is_sound(tag, len(key), inside, ndim):
                return key
        except (ValueError, RecursionError):
            return key
    return None


def _is_sound(tag: str, depth: int, fields: list[Field], ndim: int) -> bool:
    """`fields` are those inside a container that lies `depth` names from the top."""
    kind, _, text = tag.partition(" ")
    details = json.loads(text) if text else {}
    if kind not in _DETAILS or not isinstance(details, dict):
        return False
    if any(type(value) is not _DETAILS[kind].get(name) for name, value in details.items()):
        return False
    if len({field.containers[depth].startswith(("list", "tuple")) for field in fields}) > 1:
        return False
    names = {field.key[depth] for field in fields if len(field.key) > depth}
    numbered = [field for field in fields if field.containers[depth].endswith(INT_KEY)]
    if numbered and kind not in ("dict", "ordereddict"):
        return False
    if not all(_INTEGER.fullmatch("".join(field.key[depth : depth + 1])) for field in numbered):
        return False
    is_sequence = kind in ("list", "tuple") or "stack" in details
    if is_sequence and names != set(map(str, range(len(names)))):
        return False
    return kind != TENSORDICT or _is_sound_collection(details, depth, fields, ndim)


def _is_sound_collection(
    details: dict[str, Any], depth: int, fields: list[Field], ndim: int
) -> bool:
    batch, names = details.get("batch", []), details.get("names")
    if len(batch) > MAX_AXES or any(
        type(side) is not int or not 0 <= side < 2**31 for side in batch
    ):
        return False
    if names is not None:
        given = [name for name in names if name is not None]
        if len(names) != ndim + len(batch) or any(type(name) is not str for name in given):
            return False
        if len(set(given)) < len(given):
            return False
    inner = [field.containers[depth + 1] for field in fields if len(field.containers) > depth + 1]
    if any(tag.partition(" ")[0] != TENSORDICT for tag in inner):
        return False
    if "stack" in details:
        members = {field.key[depth : depth + 1] for field in fields}
        axis = details["stack"]
        return len(inner) == len(fields) and 0 <= axis < len(batch) and batch[axis] == len(members)
    tensors = (field for field in fields if field.dtype != JSON and not field.is_empty_container)
    return all(
        list(field.shape[: len(batch)]) == batch
        for field in tensors
        if not any('"stack"' in tag for tag in field.containers[depth:])
    )
