"""Reusing the memory of batches that have been read, or written, and dropped."""

import weakref

import numpy as np

_SMALLEST_RECYCLED_BYTES = 2**17
_MOST_RECYCLED_BYTES = 2**29
_MOST_RECYCLED_BUFFERS = 12


class Recycler:
    """Hands out memory that earlier batches no longer use.

    Faulting in fresh pages costs several times as much as the copy that fills them. Threads share
    it without a lock: a buffer belongs to the one that pops it from the dict.
    """

    def __init__(self) -> None:
        # Each buffer and the array that it was lent as, under a key of that loan, oldest first.
        self._lent: dict[object, tuple[memoryview, weakref.ref[np.ndarray]]] = {}

    def empty(self, size: int) -> np.ndarray:
        # Batches differ a little in size. Pages that stay untouched cost nothing.
        roomy = size + size // 8
        if size < _SMALLEST_RECYCLED_BYTES or roomy > _MOST_RECYCLED_BYTES:
            return np.empty(size, np.uint8)
        for key, (buffer, loan) in self._lent.copy().items():
            is_free = size <= len(buffer) <= 2 * size and loan() is None
            if is_free and self._lent.pop(key, None) is not None:
                break
        else:
            buffer = np.empty(roomy, np.uint8).data
            self._make_room(len(buffer))
        # Views of this array keep it alive, because its base is not an array.
        array = np.frombuffer(buffer, np.uint8, size)
        self._lent[object()] = (buffer, weakref.ref(array))
        return array

    def _make_room(self, size: int) -> None:
        for count, (key, (buffer, _)) in enumerate(reversed(self._lent.copy().items()), 2):
            size += len(buffer)
            if count > _MOST_RECYCLED_BUFFERS or size > _MOST_RECYCLED_BYTES:
                self._lent.pop(key, None)
