"""Which of torchrl's own methods is calling the storage: the one walk of the call stack.

A writer moves its cursor before it calls `storage.set`, and a buffer loads its sampler and writer
after its storage. Neither says who it is, and neither has a hook. The buffers attached to the
storage are no answer: `rb.set_storage` attaches nothing, several buffers may share one storage,
and a direct call must move no writer's cursor.

Only torchrl's own code is matched, because only there do we know what comes before and after the
call. A subclass's method of the same name is left alone, except while it calls `super()`, and
so is whatever torchrl's method calls back into, such as `mark_update`.
"""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from torchrl.data import (
    LazyMemmapStorage,
    ReplayBuffer,
    RoundRobinWriter,
    TensorDictMaxValueWriter,
    TensorDictRoundRobinWriter,
)

LoadMethod = Literal["loads", "load_state_dict"]

# Enough for our own frames, decorators and subclasses of the storage between a writer and `set`.
_WRITER_DEPTH = 12


class LoadCall(NamedTuple):
    buffer: Any
    # The writer's part of the state dict, if that is what this buffer itself is loading.
    writer_state: Mapping[str, Any]
    # The checkpoint, if that is what this buffer itself is loading.
    path: Path | None


# By file and line, since torch.compile runs copies of a method's code: the method's name.
_Places = dict[tuple[str, int], str]


def _places(code: CodeType, *attributes: str) -> _Places:
    """The lines of `code` that look up `attributes`, each on the one before."""
    steps = list(dis.get_instructions(code))
    names = [step.argval for step in steps]
    return {
        (code.co_filename, line): code.co_name
        for at, step in enumerate(steps)
        if tuple(names[: at + 1][-len(attributes) :]) == attributes
        for start, end, line in code.co_lines()
        if start <= step.offset < end and line is not None
    }


def _code(method: Any) -> CodeType:
    return inspect.unwrap(method).__code__


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _innermost_call(places: _Places, depth: int | None = None) -> tuple[str, Mapping[str, Any]]:
    """The name and variables of the nearest call within `depth` frames; else `("", {})`."""
    for frame in itertools.islice(_frames(), depth):
        if name := places.get((frame.f_code.co_filename, frame.f_lineno)):
            return name, frame.f_locals
    return "", {}


_WRITES = {
    place: name
    for writer in (RoundRobinWriter, TensorDictRoundRobinWriter, TensorDictMaxValueWriter)
    for name in ("add", "extend", "write_at")
    if name in vars(writer)
    for place in _places(_code(vars(writer)[name]), "_storage", "set")
}
# The walk ends at `storage[index] = ...`, which is never how torchrl's writers write.
_WRITES |= _places(_code(LazyMemmapStorage.__setitem__), "set")
_LOADS = {
    **_places(_code(ReplayBuffer.loads), "_storage", "loads"),
    **_places(_code(ReplayBuffer.load_state_dict), "_storage", "load_state_dict"),
}

_EDITS = {
    place: name
    for name in ("set_", "set_at_", "update_")
    for place in _places(_code(getattr(ReplayBuffer, name)), "_storage")
}


def is_about_to_edit() -> bool:
    """Whether a buffer is taking a view of its storage in order to write through it."""
    return bool(_innermost_call(_EDITS, _WRITER_DEPTH)[0])


def calling_writer(storage: Any) -> tuple[Any, bool]:
    """The writer whose own write to `storage` is under way, or None; and if it is `write_at`."""
    name, variables = _innermost_call(_WRITES, _WRITER_DEPTH)
    if name and name != "__setitem__":
        writer = variables.get("self")
        if getattr(writer, "_storage", None) is storage:
            return writer, name == "write_at"
    return None, False


def calling_buffer(storage: Any, method: LoadMethod) -> LoadCall | None:
    """The buffer that is loading `storage` in `method`, by itself or as part of an ensemble."""
    name, variables = _innermost_call(_LOADS)
    caller = variables.get("self") if name == method else None
    if getattr(caller, "_storage", None) is storage:
        writer_state = variables.get("state_dict", {}).get("_writer", {})
        return LoadCall(caller, writer_state, variables.get("path"))
    for member in getattr(caller, "_rbs", None) or ():
        if getattr(member, "_storage", None) is storage:
            return LoadCall(member, {}, None)
    return None


def is_in_distributed_checkpoint() -> bool:
    """Whether `torch.distributed.checkpoint` is among the callers."""
    modules = (str(frame.f_globals.get("__name__")) for frame in _frames())
    return any(name.startswith("torch.distributed.checkpoint.") for name in modules)
