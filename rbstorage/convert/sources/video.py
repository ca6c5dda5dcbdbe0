"""The frames of video files, found by their time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np

from rbstorage.convert.source import ConvertError, reading
from rbstorage.errors import CorruptStoreError

# To decode this many frames in vain takes about as long as to seek.
_MOST_SKIPPED = 8


class Camera:
    """One file after another. It goes on from the last frame where it can, and otherwise seeks."""

    def __init__(self, fps: float, size: tuple[int, int] | None) -> None:
        """`size` is the height and width that frames are scaled to."""
        self._period, self._path, self._file = 1 / fps, Path(), None
        self._scaling = (
            {"height": size[0], "width": size[1], "interpolation": "AREA"} if size else {}
        )
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._frame: Any = None
        self._later: Iterator[Any] = iter(())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = self._frame = None

    def read(self, path: Path, times: Sequence[float]) -> np.ndarray:
        """Return the RGB frames, channels last, at `times` in seconds."""
        if not path.is_file():
            raise CorruptStoreError(f"{path} is missing.")
        with reading(path):
            if self._file is None or path != self._path:
                self.close()
                # A file of another format could be a playlist, and name other files or hosts.
                self._path, self._file = path, av.open(str(path.absolute()), format="mp4")
            return np.stack([self._pixels_at(time, self._file) for time in times])

    def _pixels_at(self, time: float, file: Any) -> np.ndarray:
        def frames_to_go() -> float:
            return (time - self._frame.time) / self._period

        if self._frame is None or not -0.5 < frames_to_go() < _MOST_SKIPPED:
            stream = file.streams.video[0]
            file.seek(round(time / stream.time_base), stream=stream)
            self._later = self._decoded(file, stream)
            self._frame = next(self._later, None)
        while self._frame is not None and frames_to_go() > 0.5:
            self._frame = next(self._later, None)
        if self._frame is None or frames_to_go() < -0.5:
            raise CorruptStoreError(f"{self._path} has no frame at {time:.3f} s.")
        if (bits := self._frame.format.components[0].bits) > 8:
            raise ConvertError(
                f"{self._path} has {bits} bits in each channel, as depth may have, but video is "
                "read with 8. Name the other keys with --keys."
            )
        return self._reformatter.reformat(self._frame, format="rgb24", **self._scaling).to_ndarray()

    def _decoded(self, file: Any, stream: Any) -> Iterator[Any]:
        for packet in file.demux(stream):
            # Some decoders would paint over what is missing.
            if packet.is_corrupt:
                raise CorruptStoreError(f"{self._path} is cut short.")
            yield from packet.decode()
