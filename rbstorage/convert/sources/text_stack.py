"""Reading rows from the one JSON file in which tensordict saves a `NonTensorStack`.

The file may be larger than memory. So it is scanned once for where each value lies, and values are
read from there.
"""

import array
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbstorage.adapter.indexing import Shape
from rbstorage.errors import CorruptStoreError
from rbstorage.format.schema import MAX_VALUE_BYTES
from rbstorage.system import io
from rbstorage.system.directory import Directory

_WINDOW_BYTES = 2**20
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder()


class _Scanner:
    """Goes through JSON text. Its window is Latin-1, so that a character is a byte of the file."""

    def __init__(self, fd: int) -> None:
        self._fd, self._window, self._start, self._at = fd, "", 0, 0

    @property
    def offset(self) -> int:
        return self._start + self._at

    def _read_on(self) -> bool:
        rest = self._window[self._at :]
        if len(rest) > MAX_VALUE_BYTES:
            return False
        more = io.read_at(self._fd, self.offset + len(rest), max(_WINDOW_BYTES, len(rest)))
        self._window, self._start, self._at = rest + more.decode("latin-1"), self.offset, 0
        return bool(more)

    def peek(self) -> str:
        while not (found := _NOT_SPACE.search(self._window, self._at)):
            if not self._read_on():
                raise ValueError("it is cut short")
        self._at = found.start()
        return found[0]

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise ValueError(f"byte {self.offset:,} should be {character!r}")
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
                # A number may go on past the window.
                if self._window[end : end + 1] not in ("", ".", "e", "E"):
                    self._at = end
                    return value
            except json.JSONDecodeError:
                pass
            if not self._read_on():
                raise ValueError(f"the value at byte {self.offset:,} is cut short or is no JSON")

    def spans(self, shape: Shape) -> Iterator[int]:
        """The start and the end of each value in nested lists of `shape`."""
        self.expect("[")
        for place in range(shape[0]):
            if place:
                self.expect(",")
            if len(shape) > 1:
                yield from self.spans(shape[1:])
            else:
                self.peek()
                yield self.offset
                self.value()
                yield self.offset
        self.expect("]")


class TextStack:
    def __init__(self, file: Path, lead: Shape) -> None:
        if not os.path.isfile(file):
            raise CorruptStoreError(f"{file} is missing.")
        self._file, self._opened = file, Directory(file.parent).open_to_read(file.name)
        scanner = _Scanner(self._opened.fd)
        try:
            scanner.expect("{")
            while scanner.value() != "data":
                scanner.expect(":")
                scanner.value()
                scanner.expect(",")
            scanner.expect(":")
            spans = array.array("q", scanner.spans(lead))
        except (ValueError, RecursionError) as error:
            raise CorruptStoreError(
                f"{file} does not hold values in the shape {lead}: {error}."
            ) from None
        self._spans = np.frombuffer(spans, np.int64).reshape(-1, 2)

    def read(self, rows: np.ndarray) -> np.ndarray:
        texts = []
        for start, end in self._spans[rows].tolist():
            text = io.read_at(self._opened.fd, start, end - start)
            if len(text) < end - start:
                raise CorruptStoreError(f"{self._file} was cut short while it was being read.")
            texts.append(b"" if text == b"null" else text)
        return np.array(texts, object)
