"""The scenes that a suite measures, whether they are recorded or filmed."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator

from benchmarks import video
from benchmarks.recordings import Recording, record
from benchmarks.scale import Scale


def load(scale: Scale, names: Iterable[str]) -> Iterator[tuple[str, Recording]]:
    """Those of `names` that `scale` has, one at a time, since some take most of a gigabyte."""
    for name, steps in scale.lengths(names).items():
        if name != video.VIDEO:
            yield name, record(name, steps)
        elif video.is_installed():
            yield name, video.film(steps)
        else:
            print("The video is left out. It needs: pip install av scikit-video", file=sys.stderr)
