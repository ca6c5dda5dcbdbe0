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
_TERMINATION = r"term(inated|inations?|inals?)?"
_END = rf"dones?|is_last|{_TERMINATION}|{_TRUNCATION}"
# What may stand before and after those in the name of a bool that is about the whole episode.
_BEFORE = r"((is|was|has|hit|real|all|next|episode|ep|env|game|time_?limit)[_.])*"
_AFTER = r"(_(flags?|bool|state|step))?"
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
    """Whether its name is a usual one. A bool may be "episode_done", but not "subtask_done"."""
    words = _TRUNCATION if only_truncation else _END
    before, after = (_BEFORE, _AFTER) if field.dtype == "bool" else ("(is_)?", "")
    return bool(re.fullmatch(f"{before}({words}){after}", _name(field.key)))


def says_terminated(key: Key) -> bool:
    """Whether the name of a flag says that no reward follows."""
    return bool(re.fullmatch(f"{_BEFORE}{_TERMINATION}{_AFTER}", _name(key)))


def usual_ends(columns: Sequence[Column], *, only_truncation: bool = False) -> list[Column]:
    """Return the flags that say whether the whole episode ends with a row's own step."""
    flags = {
        column.field.key: column
        for column in columns
        if column.kind is None
        and column.row_bytes
        and is_end_flag(column.field, only_truncation=only_truncation)
    }
    own = [key for key in flags if next_key(key, flags) not in flags]
    # Beside ("next", "done"), another "dones" is a source's own: robomimic's means success.
    # A nested flag may be that of one agent, or of a part of the task.
    outermost = [key for key in own if key[:-1] in ((), ("next",))]
    main = [key for key in (NEXT_DONE, NEXT_TRUNCATED) if key in own] if NEXT_DONE in own else []
    others = [key for key in own if _is_of_whole_episode(flags[key].field)]
    return [flags[key] for key in dict.fromkeys((main or outermost or own) + others)]


def _is_of_whole_episode(flag: Field) -> bool:
    """Whether it counts at any depth. Time limits are often kept among an environment's infos."""
    says_so = is_end_flag(flag, only_truncation=True) or "episode" in _name(flag.key)
    return says_so and flag.dtype == "bool" and math.prod(flag.shape) == 1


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
