"""The rules about episodes, which all front ends share. They need no torch."""

from rbstorage.boundaries.cuts import (
    Cuts,
    end_flags,
    mark_cuts,
    marks,
    rows_oldest_first,
    set_end_flags,
)
from rbstorage.boundaries.finding import (
    EpisodeRows,
    UnknownEpisodesError,
    find_episodes,
    unmarked_ends,
)
from rbstorage.boundaries.keys import (
    ADDED_IDS,
    COLLECTOR_IDS,
    END_FLAGS,
    NEXT_DONE,
    NEXT_TRUNCATED,
    SAMPLER_ID_KEYS,
    START_KEYS,
    USUAL_ID_KEYS,
    is_end_flag,
    shows_episodes,
    with_companions,
)

__all__ = [
    "ADDED_IDS",
    "COLLECTOR_IDS",
    "END_FLAGS",
    "NEXT_DONE",
    "NEXT_TRUNCATED",
    "SAMPLER_ID_KEYS",
    "START_KEYS",
    "USUAL_ID_KEYS",
    "Cuts",
    "EpisodeRows",
    "UnknownEpisodesError",
    "end_flags",
    "find_episodes",
    "is_end_flag",
    "mark_cuts",
    "marks",
    "rows_oldest_first",
    "set_end_flags",
    "shows_episodes",
    "unmarked_ends",
    "with_companions",
]
