"""Which tensorclass or named tuple the rows of a storage come back as.

A store records only a class's name, and two classes may share one: a notebook defines a class
again, or a function makes one at each call. So a container comes back as the first of these that
suits its stored keys:

1. The class in which this storage was given it.
2. The class that the name leads to in a module that is already imported.
3. The only class of that name in this process.

If there is none, it comes back as a plain tensordict or tuple. No name makes us import anything.
"""

import dataclasses
import sys
import uuid
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import xxhash
from tensordict import is_tensorclass

from rbstorage.adapter.compat import tensordicts
from rbstorage.format.schema import Key

# The classes that one storage was given, oldest first, by the container's key and `class_label`.
# None stands for a class of another process, which is not the one that its name leads to.
GivenClasses = dict[tuple[Key, str], type | None]
# The same in a pickle. Each class is its token, and whether its name leads to it.
PickledClasses = dict[tuple[Key, str], tuple[str, bool]]

# A class that was made in a function cannot be pickled. A copy of a storage in the same process, or
# in a fork of it, finds the class again by a random token that stands for that class alone.
_TOKENS: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def class_label(kind: type) -> str:
    """Return what a manifest records of a class: `module:name#digest`, a digest of its fields."""
    return f"{_name(kind)}#{xxhash.xxh32_hexdigest(ascii(_fields(kind)).encode())}"


def have_other_fields(label: str, other: str) -> bool:
    """Return whether two labels are known to differ in their fields. Older ones have no digest."""
    digests = [each.partition("#")[2] for each in (label, other)]
    return all(digests) and digests[0] != digests[1]


def find_class(
    label: str, key: Key, entries: Collection[str], given: GivenClasses, *, is_tuple: bool
) -> type | None:
    """Return the class of the container at `key`, in which the names `entries` are stored."""
    name = label.partition("#")[0]

    def suits(kind: type | None, *, is_own: bool = False) -> bool:
        if kind is None or not (_is_named_tuple(kind) if is_tuple else is_tensorclass(kind)):
            return False
        fields, has_changed = _fields(kind), have_other_fields(label, class_label(kind))
        if is_tuple:
            return len(fields) == len(entries) and not has_changed
        # A field that is None is not stored, and a class may have gained one that has a default.
        lacks_none = is_own or not has_changed or _required_fields(kind) <= set(entries)
        return set(entries) <= set(fields) and lacks_none

    own = [kind for (at, each), kind in given.items() if at == key and each.startswith(f"{name}#")]
    for kind in own:
        if suits(kind, is_own=True):
            return kind
    imported = _imported(name)
    if None not in own and suits(imported):
        return imported
    found = [kind for kind in _classes_named(name) if kind is not imported and suits(kind)]
    return found[0] if len(found) == 1 else None


def pickle_classes(given: GivenClasses) -> PickledClasses:
    """Return `given` as plain data, from which `unpickle_classes` makes it again."""
    return {
        place: ("", False)
        if kind is None
        else (_TOKENS.setdefault(kind, uuid.uuid4().hex), _imported(_name(kind)) is kind)
        for place, kind in given.copy().items()
    }


def unpickle_classes(pickled: PickledClasses) -> GivenClasses:
    """In another process, a class that its name leads to is left to be found by that name."""
    classes = {token: kind for kind, token in list(_TOKENS.items())}
    return {
        place: classes.get(token)
        for place, (token, is_importable) in pickled.items()
        if token in classes or not is_importable
    }


def _name(kind: type) -> str:
    # A spawned worker imports the main script under another name.
    return f"{str(kind.__module__).replace('__mp_main__', '__main__')}:{kind.__qualname__}"


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and isinstance(getattr(kind, "_fields", None), tuple)


def _fields(kind: Any) -> list[str]:
    """A named tuple is stored by position, so only for it does the order of the fields count."""
    if issubclass(kind, tuple):
        return list(kind._fields)  # type: ignore[attr-defined]
    return sorted(tensordicts.field_names(kind))


def _required_fields(kind: Any) -> set[str]:
    return {
        field.name
        for field in dataclasses.fields(kind)
        if field.default is field.default_factory is dataclasses.MISSING
    }


def _imported(name: str) -> type | None:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    return found if isinstance(found, type) else None


def _classes_named(name: str) -> Iterator[type]:
    """Yield each class of this process that has the name, once."""
    qualified_name = name.partition(":")[2]
    pending: list[type] = [object]
    # By id, because a metaclass can make its classes unhashable.
    seen: dict[int, type] = {}
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for kind in subclasses:
            if id(kind) not in seen:
                seen[id(kind)] = kind
                pending.append(kind)
                if kind.__qualname__ == qualified_name and _name(kind) == name:
                    yield kind
