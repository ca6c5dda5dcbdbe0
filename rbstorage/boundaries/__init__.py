"""The rules about episodes, which all front ends share. They need no torch."""

from rbstorage.boundaries.cuts import (
    Cuts,
    end_flags,
    mark_cuts,
    marks,
    rows_in_mid_episode,
    rows_oldest_first,
    set_end_flags,
)
from rbstorage.boundaries.finding import EpisodeRows, find_episodes, unmarked_ends
from rbstorage.boundaries.keys import (
    ADDED_IDS,
    COLLECTOR_IDS,
    END_FLAGS,
    NEXT_DONE,
    NEXT_TRUNCATED,
    SAMPLER_ID_KEYS,
    USUAL_ID_KEYS,
    is_end_flag,
    says_terminated,
    shows_episodes,
    usual_ends,
    with_companions,
)
from rbstorage.boundaries.signs import (
    EpisodeSigns,
    UnknownEpisodesError,
    has_ended,
    signs_of_episodes,
    values_at,
)

__all__ = [
    "ADDED_IDS",
    "COLLECTOR_IDS",
    "END_FLAGS",
    "NEXT_DONE",
    "NEXT_TRUNCATED",
    "SAMPLER_ID_KEYS",
    "USUAL_ID_KEYS",
    "Cuts",
    "EpisodeRows",
    "EpisodeSigns",
    "UnknownEpisodesError",
    "end_flags",
    "find_episodes",
    "has_ended",
    "is_end_flag",
    "mark_cuts",
    "marks",
    "rows_in_mid_episode",
    "rows_oldest_first",
    "says_terminated",
    "set_end_flags",
    "shows_episodes",
    "signs_of_episodes",
    "unmarked_ends",
    "usual_ends",
    "values_at",
    "with_companions",
]
