"""The formats that can be written."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from rbstorage.convert.source import Progress, Source
from rbstorage.convert.targets.checkpoint import CheckpointTarget
from rbstorage.convert.targets.memmap import MemmapTarget
from rbstorage.convert.zarr_layout import require_zarr


class Target(Protocol):
    """It is made from a source, and raises ConvertError then if the format cannot hold it."""

    def expected_bytes(self, directory: Path) -> int:
        """Return the size that it will probably have. It leaves `directory` empty again."""

    def least_bytes(self) -> int:
        """With less free disk than this, it is not worth starting."""

    def write(self, directory: Path, progress: Progress) -> None:
        """Fill an empty directory. If it raises, nothing goes on writing there."""


def target_class(name: str) -> Callable[[Source], Target]:
    if name != "zarr":
        return MemmapTarget if name == "memmap" else CheckpointTarget
    require_zarr()
    from rbstorage.convert.targets.zarr_group import ZarrTarget

    return ZarrTarget
