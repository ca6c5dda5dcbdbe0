"""Claiming the scratch directory. Until it is claimed, whatever is in it stays as it is."""

import contextlib

from rbstorage.errors import CorruptStoreError
from rbstorage.format import files
from rbstorage.format.backends import BACKENDS
from rbstorage.format.paths import LOCK_FILE
from rbstorage.options import Options
from rbstorage.snapshot import Folder, manifest_in, read_metadata
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import DirectoryPart
from rbstorage.store.location import Location


class ScratchDirectory:
    def __init__(
        self, own: DirectoryPart, location: Location, catalog: Catalog, options: Options
    ) -> None:
        self.location, self.directory = location, location.directory
        self._own, self._catalog, self._options = own, catalog, options
        self._has_joined = False

    @property
    def is_claimed(self) -> bool:
        return bool(self._own.claimed)

    def claim(self) -> None:
        """Before the first write: make sure that the directory is ours alone, and empty."""
        if self._own.claimed:
            return
        self.location.acquire()
        try:
            self._remove_earlier_store()
        except BaseException:
            self.location.release()
            raise
        self.mark_claimed()
        # On disk before any column, so that a killed first write is known to have left nothing.
        self._catalog.publish(self._catalog.manifest)

    def mark_claimed(self) -> None:
        self._own.lock_identity[:] = self.directory.lock_identity()
        self._own.claimed = True
        self._has_joined = True
        with contextlib.suppress(OSError):
            self.location.record_owner()

    def join(self) -> None:
        """Once in each process, after another has claimed the directory."""
        if self._has_joined or not self._own.claimed:
            return
        claimed = tuple(self._own.lock_identity)
        if self.directory.lock_identity() != claimed:
            # That process had to make the directory anew, and the one that we hold is gone.
            with contextlib.suppress(FileNotFoundError):
                found = self.location.reopened(create=False).directory
                if found.lock_identity() == claimed:
                    self.directory.switch_to(found)
        self.location.join()
        self._has_joined = True

    def after_fork(self) -> None:
        self._has_joined = False

    def _remove_earlier_store(self) -> None:
        BACKENDS[self._options.backend].check_directory(self.directory)
        self.refuse_checkpoint()
        if not self._options.existsok and not self.is_blank():
            raise RuntimeError(
                f"{self.directory.path} holds the store of an earlier run. Call "
                "rbstorage.resume(rb) before the first write to go on with it, or pass "
                "existsok=True to overwrite it."
            )
        files.remove_store(self.directory)

    def is_blank(self) -> bool:
        """Whether no write ever landed here."""
        with contextlib.suppress(CorruptStoreError):
            state, manifest = read_metadata(Folder(self.directory))
            return not state.tally.columns or manifest.role == "loading"
        return not files.has_data(self.directory)

    def is_abandoned(self) -> bool:
        """Whether nobody holds the directory and it has no rows; if so, it is now acquired."""
        with contextlib.suppress(OSError):
            if self.directory.exists(LOCK_FILE) and self.location.try_acquire() and self.is_blank():
                return not self._is_checkpoint()
        return False

    def _is_checkpoint(self) -> bool:
        manifest = manifest_in(self.directory)
        return manifest is not None and manifest.role == "checkpoint"

    def refuse_checkpoint(self) -> None:
        if self._is_checkpoint():
            raise RuntimeError(
                f"{self.directory.path} is a checkpoint, which a run must not change. Choose "
                "another scratch_dir, and read the checkpoint with rb.loads."
            )
