"""The keys by which rows show their episodes."""

import math
import re
from collections.abc import Sequence

from rbstorage.format.manifest import Column
from rbstorage.format.schema import WRITER_KEY, Field, Key, next_key, without_next
from rbstorage.store import Schema

END_FLAGS = ("done", "terminated", "truncated")
# What Stable-Baselines3, CleanRL, D4RL, Dreamer and users' own loops call them.
_TRUNCATION = r"trunc(ated|ations?)?|time_?outs?"
_END = rf"dones?|term(inated|inations?|inals?)?|is_last|{_TRUNCATION}"
_OF_THE_EPISODE = r"((is|was|next|episode|ep|env|game)_)*({})(_flags?)?"
# Flags on the first step of an episode, as Dreamer and torchrl have them.
START_KEYS = (("is_first",), ("is_init",))
NEXT_DONE, NEXT_TRUNCATED = ("next", "done"), ("next", "truncated")
COLLECTOR_IDS = ("collector", "traj_ids")
# Those that a slice sampler looks for if it is given none.
SAMPLER_ID_KEYS: tuple[Key, ...] = (COLLECTOR_IDS, ("episode",))
# Where `convert` and `Episodes.save` number episodes that have no ids. No sampler looks for it
# unasked, so rows that are added later without it are still parted by their flags.
ADDED_IDS = ("episode_id",)
# Those of torchrl's collectors, samplers, data sets and `TrajCounter`, LeRobot's, and their like.
USUAL_ID_KEYS: tuple[Key, ...] = (
    *SAMPLER_ID_KEYS,
    ("traj_ids",),
    ("traj_count",),
    ("episode_index",),
    ADDED_IDS,
    ("traj_id",),
    ("trajectory_id",),
)
# The names of keys that say who made a step, and so stay the same from one episode to the next.
_MAKER = r"(env|worker|actor)(_?(ids?|idx|index))?"
# The place of a step in its episode, as torchrl's `StepCounter` and LeRobot have it.
COUNTER_KEYS = (("step_count",), ("frame_index",))
# False in the rows with which a collector pads its trajectories.
COLLECTOR_MASK = ("collector", "mask")

# The id of those rows.
PADDING_ID = -1


def is_end_flag(field: Field, *, only_truncation: bool = False) -> bool:
    """Whether its name is a usual one: "done" or "episode_done", but not "subtask_done".

    A bool may say that it marks a time limit by any word of its name, unless that has a "not".
    """
    words, name = _TRUNCATION if only_truncation else _END, _name(field.key)
    if re.fullmatch(rf"(is_)?({words})", name):
        return True
    if field.dtype != "bool" or _has_word(name, "no[nt]?"):
        return False
    return _has_word(name, _TRUNCATION) or bool(re.fullmatch(_OF_THE_EPISODE.format(words), name))


def _has_word(name: str, words: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name))


def usual_ends(columns: Sequence[Column], *, only_truncation: bool = False) -> list[Column]:
    """Return the flags that say whether the whole episode ends with a row's own step."""
    flags = {
        column.field.key: column
        for column in columns
        if column.kind is None
        and column.row_bytes
        and is_end_flag(column.field, only_truncation=only_truncation)
    }
    if NEXT_DONE in flags:
        # Others are of the step before, or a source's own: robomimic's "dones" means success.
        return [flags[key] for key in (NEXT_DONE, NEXT_TRUNCATED) if key in flags]
    own = [key for key in flags if next_key(key, flags) not in flags]
    # A nested flag may be that of one agent.
    outermost = [key for key in own if key[:-1] in ((), ("next",))]
    in_info = [key for key in own if key[:-1] in (("info",), ("infos",))]
    return [flags[key] for key in (outermost + in_info if outermost else own)]


def is_maker(field: Field) -> bool:
    """Whether it says which environment, worker or writer made a step."""
    return field.key == WRITER_KEY or (
        "int" in field.dtype and bool(re.fullmatch(_MAKER, _name(field.key)))
    )


def shows_episodes(field: Field) -> bool:
    """Whether it is a usual key, other than an end flag, without which episodes could be joined."""
    usual = (*USUAL_ID_KEYS, *START_KEYS, *COUNTER_KEYS, COLLECTOR_MASK)
    return without_next(field.key) in usual or is_maker(field)


def _name(key: Key) -> str:
    return "".join(key[-1:]).lower()


def scalar_columns(schema: Schema) -> dict[Key, Column]:
    """Return the columns that have one number in each row."""
    return {
        key: column
        for key, column in schema.by_key.items()
        if column.kind is None and math.prod(column.row_shape) == 1
    }


def with_companions(keys: list[Key]) -> list[Key]:
    """Add the flags that go with `keys`. A "done" without "truncated" would read as terminal."""
    others = [(*key[:-1], "truncated") for key in keys if key[-1] == "done"]
    return list(dict.fromkeys(keys + others + [NEXT_DONE] * (NEXT_TRUNCATED in keys)))
