"""Which of torchrl's own methods is calling the storage: the one walk of the call stack.

A writer moves its cursor before it calls `storage.set`, and a buffer loads its sampler and writer
after its storage. Neither says who it is, and neither has a hook. The buffers attached to the
storage are no answer: `rb.set_storage` attaches nothing, several buffers may share one storage,
and a direct call must move no writer's cursor.

Only torchrl's own code is matched, because only there do we know what comes before and after the
call. A subclass's method of the same name is left alone, except while it calls `super()`.
"""

import inspect
import sys
from collections.abc import Iterable, Mapping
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

# Enough for decorators and for subclasses of the storage between a writer and `set`.
_WRITER_DEPTH = 8


class LoadCall(NamedTuple):
    buffer: Any
    # The writer's part of the state dict, if that is what this buffer itself is loading.
    writer_state: Mapping[str, Any]


class _Methods:
    """Some of torchrl's methods, to be found on the stack.

    torch.compile runs a copy of a method's code object, so code is compared by where it starts.
    """

    def __init__(self, methods: Iterable[Any]) -> None:
        self._by_line: dict[int, dict[str, CodeType]] = {}
        for method in methods:
            code = inspect.unwrap(method).__code__
            self._by_line.setdefault(code.co_firstlineno, {})[code.co_filename] = code

    def innermost_call(self, depth: int = sys.maxsize) -> tuple[str, dict[str, Any]]:
        """The name and variables of the nearest call within `depth` frames; else `("", {})`."""
        frame: FrameType | None = sys._getframe(3)  # The frames below are the adapter's own.
        by_line = self._by_line
        while frame is not None and depth:
            running = frame.f_code
            if running.co_firstlineno in by_line:
                code = by_line[running.co_firstlineno].get(running.co_filename)
                if code is not None:
                    return code.co_name, frame.f_locals
            frame = frame.f_back
            depth -= 1
        return "", {}


_WRITER_METHODS = [
    vars(writer)[name]
    for writer in (RoundRobinWriter, TensorDictRoundRobinWriter, TensorDictMaxValueWriter)
    for name in ("add", "extend", "write_at")
    if name in vars(writer)
]
# The walk ends at `storage[index] = ...`, which is never how torchrl's writers write.
_WRITES = _Methods([*_WRITER_METHODS, LazyMemmapStorage.__setitem__])
_LOADS = _Methods([ReplayBuffer.loads, ReplayBuffer.load_state_dict])


def calling_writer(storage: Any) -> tuple[Any, bool]:
    """The writer whose own write to `storage` is under way, or None; and if it is `write_at`."""
    name, variables = _WRITES.innermost_call(_WRITER_DEPTH)
    if name and name != "__setitem__":
        writer = variables.get("self")
        if getattr(writer, "_storage", None) is storage:
            return writer, name == "write_at"
    return None, False


def calling_buffer(storage: Any, method: LoadMethod) -> LoadCall | None:
    """The buffer that is loading `storage` in `method`, by itself or as part of an ensemble."""
    name, variables = _LOADS.innermost_call()
    caller = variables.get("self") if name == method else None
    if getattr(caller, "_storage", None) is storage:
        return LoadCall(caller, variables.get("state_dict", {}).get("_writer", {}))
    for member in getattr(caller, "_rbs", None) or ():
        if getattr(member, "_storage", None) is storage:
            return LoadCall(member, {})
    return None
