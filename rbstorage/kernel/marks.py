"""Marking the ids that rows use, so that the others can be freed."""

import numpy as np

from rbstorage.kernel import selection


def mark(ids: np.ndarray, ranges: np.ndarray, marks: np.ndarray) -> None:
    """Set the mark of each id that is in a range.

    Each row of `ranges` has a first id, a count of ids, and the position of the first one's mark.
    The rows are in the order of their ids.
    """
    selection.functions.mark(ids, ranges, marks)
