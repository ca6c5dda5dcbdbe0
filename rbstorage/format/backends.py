"""What differs between the backends. The memmap one is the plain case; zarr adds to it."""

from dataclasses import replace

from rbstorage.format import files
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.paths import ZARR_METADATA
from rbstorage.format.planes import Layout, PlaneKind
from rbstorage.format.schema import JSON, Field
from rbstorage.format.shards.record import NO_CODEC
from rbstorage.format.state import Tally
from rbstorage.format.zarr_group import group_files
from rbstorage.system.directory import Directory

_FRAMES_IN_A_CHUNK = 4
_LARGEST_CHUNK_BYTES = 2**20
# Of the group's metadata, which repeats that of each array.
_ARRAYS_IN_A_BLOCK = 4


class Backend:
    # Those that it can use. "auto" takes the first that is quick on this machine.
    codecs: tuple[str, ...] = ("delta", "zstd", NO_CODEC)
    # Whether a store keeps for life the codec that it starts with.
    has_fixed_codec = False

    def new_column(
        self, number: int, field: Field, layout: Layout | None, kind: int | None, rows: int
    ) -> Column:
        return Column(number, field, layout, kind, rows, is_zarr=False)

    def new_kind(self, kind: PlaneKind, row_planes: int, codec: str) -> PlaneKind:
        """`kind`, as this backend stores it for rows of `row_planes` planes."""
        return kind

    def codecs_in(self, manifest: Manifest) -> set[str]:
        """The codecs of a store's images."""
        return {each.codec for each in manifest.shards if manifest.kinds[each.kind].plane_bytes}

    def can_resize(self) -> bool:
        """Whether a store's shards also suit a ring of another capacity."""
        return True

    def metadata_files(self, manifest: Manifest, tally: Tally) -> dict[str, bytes]:
        """What other programs need to read a store that no longer changes, in order of writing."""
        return {}

    def metadata_blocks(self, manifest: Manifest) -> int:
        """The disk blocks that those files and their folders take."""
        return 0

    def check_directory(self, directory: Directory) -> None:
        """Raise if a store here would overwrite another program's files."""


class _ZarrBackend(Backend):
    codecs = ("zstd", NO_CODEC)  # Any Zarr reader must be able to decode them.
    has_fixed_codec = True

    def new_column(
        self, number: int, field: Field, layout: Layout | None, kind: int | None, rows: int
    ) -> Column:
        return Column(number, field, layout, kind, rows, is_zarr=True)

    def new_kind(self, kind: PlaneKind, row_planes: int, codec: str) -> PlaneKind:
        if kind.dtype == JSON:
            return kind
        planes = _FRAMES_IN_A_CHUNK * (3 if row_planes % 3 == 0 else 1)
        planes = max(min(planes, _LARGEST_CHUNK_BYTES // kind.plane_bytes), 1)
        return replace(kind, chunk_planes=planes, chunk_zstd=codec != NO_CODEC)

    def codecs_in(self, manifest: Manifest) -> set[str]:
        return {k.chunk_codec for k in manifest.kinds if k.plane_bytes}

    def can_resize(self) -> bool:
        return False  # An array fixes the size of its shards, and that should follow the capacity.

    def metadata_files(self, manifest: Manifest, tally: Tally) -> dict[str, bytes]:
        return group_files(manifest, tally)

    def metadata_blocks(self, manifest: Manifest) -> int:
        arrays = len(manifest.columns) + len(manifest.kinds)
        return 2 * arrays + arrays // _ARRAYS_IN_A_BLOCK

    def check_directory(self, directory: Directory) -> None:
        if directory.exists(ZARR_METADATA) and not files.is_our_group(directory):
            raise RuntimeError(
                f"{directory.path} holds another zarr group. Choose another scratch_dir."
            )


BACKENDS = {"memmap": Backend(), "zarr": _ZarrBackend()}
