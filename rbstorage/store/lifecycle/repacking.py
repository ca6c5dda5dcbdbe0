"""Moving the time steps that `resume` keeps to the start of the ring, oldest first, in place.

It goes in batches. Each puts some steps in their final places, and the steps that were there into
the places that this frees. So between two batches every kept step is whole somewhere in the ring,
and a later `resume` can start again from there.
"""

from collections.abc import Iterator

import numpy as np

_FREE = -1


def batches_of_moves(
    steps: np.ndarray, ring_steps: int, batch_steps: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The targets and the sources of each batch, which are at most twice `batch_steps`."""
    # Where the step is now that belongs in each place, and the reverse.
    place_of, belongs_in = steps.copy(), np.full(ring_steps, _FREE)
    belongs_in[steps] = np.arange(len(steps))
    for start in range(0, len(steps), batch_steps):
        stop = min(start + batch_steps, len(steps))
        targets, sources = np.arange(start, stop), place_of[start:stop]
        in_the_way = targets[belongs_in[targets] >= stop]
        freed = sources[sources >= stop]
        belongs_in[freed], refilled = _FREE, freed[: len(in_the_way)]
        belongs_in[refilled] = belongs_in[in_the_way]
        place_of[belongs_in[refilled]] = refilled
        targets, sources = np.append(targets, refilled), np.append(sources, in_the_way)
        if (moves := targets != sources).any():
            yield targets[moves], sources[moves]
