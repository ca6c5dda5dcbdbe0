"""Reading the state file, the manifest that it names, and the files that stand in for them."""

import contextlib
from collections.abc import Iterator

from rbstorage.errors import CorruptStoreError
from rbstorage.format import versions
from rbstorage.format.durability import sync_files
from rbstorage.format.manifest import Manifest
from rbstorage.format.paths import DIGESTS_FILE, MANIFEST_FILES, SCHEMA_FILE, STATE_FILE
from rbstorage.format.state import MAGIC, STATE_BYTES, State
from rbstorage.snapshot.sources import Folder, StoreFiles, damaged
from rbstorage.system.directory import Directory


@contextlib.contextmanager
def _parsing(source: StoreFiles, name: str) -> Iterator[None]:
    try:
        yield
    except versions.NewerVersionError as error:
        raise CorruptStoreError(f"{source.label(name)} {error}. Upgrade rbstorage.") from None
    except ValueError as error:
        raise damaged(source, name, str(error).rstrip(".")) from None


def read_state(source: StoreFiles) -> State:
    packed = source.read(STATE_FILE, 0, STATE_BYTES)
    state = State.from_buffer_copy(packed.ljust(STATE_BYTES, b"\0"))
    with _parsing(source, STATE_FILE):
        if state.magic == MAGIC:
            versions.check_version(state.version)
        if not packed.startswith(state.packed()) or any(packed[len(state.packed()) :]):
            raise ValueError("its checksum does not match")
        if state.magic != MAGIC or not state.version or state.manifest_slot > 1:
            raise ValueError("it is no state file")
    return state


def read_metadata(source: StoreFiles) -> tuple[State, Manifest]:
    state = read_state(source)
    name = MANIFEST_FILES[state.manifest_slot]
    text = source.read(name, 0, versions.MAX_MANIFEST_BYTES)
    with _parsing(source, name):
        return state, versions.load_manifest(text, state.manifest_digest)


def read_schema(source: StoreFiles) -> Manifest | None:
    """None if there is none that can be read."""
    with contextlib.suppress(ValueError):
        return sync_files.unpack_schema(source.read(SCHEMA_FILE, 0, versions.MAX_MANIFEST_BYTES))
    return None


def read_digests(source: StoreFiles) -> dict[tuple[int, int], int]:
    """By a shard's serial and size."""
    return sync_files.unpack_digests(source.read(DIGESTS_FILE, 0, sync_files.MAX_DIGESTS_BYTES))


def known_digests(source: StoreFiles) -> set[int]:
    return set(read_digests(source).values())


def manifest_in(directory: Directory) -> Manifest | None:
    """None if there is none that can be read."""
    with contextlib.suppress(CorruptStoreError):
        return read_metadata(Folder(directory))[1]
    return None
