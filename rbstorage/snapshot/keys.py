"""Which keys of a store a user means."""

from collections.abc import Collection, Iterable
from typing import Any

from rbstorage.format.schema import Key, show_keys

_MOST_SHOWN = 40


def keys_named(given: Any, known: Collection[Key]) -> list[Key]:
    """Return those of `known` that `given` names, in their own order. Raises ValueError.

    `given` is one key or several. A key is a name, a tuple of names, or names joined by "." or "/",
    and stands for all the keys under it too. A tuple that names no key is taken as several keys.
    """
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    if is_one or (isinstance(given, tuple) and given and keys_under(given, known)):
        given = [given]
    found: set[Key] = set()
    for each in given:
        if not (under := keys_under(each, known)):
            raise ValueError(
                f"keys has {each!r}, but the rows have only {show_keys(known, _MOST_SHOWN)}."
            )
        found.update(under)
    if not found:
        raise ValueError(f"keys is empty. The rows have {show_keys(known, _MOST_SHOWN)}.")
    return [key for key in known if key in found]


def keys_under(typed: Any, known: Collection[Key]) -> list[Key]:
    """Return the one of `known` that is `typed`, or those nested under it. There may be none."""
    start = _parts(typed)
    found = [key for key in known if start and key[: len(start)] == start]
    if found or not isinstance(typed, str):
        return found
    # Names may have dots and slashes of their own, so the literal reading comes first.
    return [
        key
        for key in known
        if any(typed == mark.join(key[: n + 1]) for n in range(len(key)) for mark in "./")
    ]


def _parts(typed: Any) -> Key:
    """YAML has lists for tuples, and the entries of a pytree are named by numbers."""
    if isinstance(typed, str) or not isinstance(typed, Iterable):
        return (str(typed),)
    return tuple(part for each in typed for part in _parts(each))
