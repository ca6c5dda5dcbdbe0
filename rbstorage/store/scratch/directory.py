"""Claiming the scratch directory. Until it is claimed, whatever is in it stays as it is."""

import contextlib
from collections.abc import Iterator

from rbstorage.format import files
from rbstorage.format.backends import BACKENDS
from rbstorage.format.paths import LOCK_FILE
from rbstorage.options import Options
from rbstorage.snapshot import is_blank, manifest_in
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import Header
from rbstorage.store.scratch.lease import Lease, TakenOverError
from rbstorage.store.scratch.location import Location


class ScratchDirectory:
    def __init__(
        self, header: Header, location: Location, catalog: Catalog, options: Options
    ) -> None:
        self.location, self.directory = location, location.directory
        self._own, self._catalog, self._options = header.directory, catalog, options
        self._lease = Lease(header.lease, self.directory, catalog)
        self._has_joined = False
        # For this process, as if the storage had `existsok`.
        self.may_replace = False

    @property
    def is_claimed(self) -> bool:
        return bool(self._own.claimed)

    @contextlib.contextmanager
    def acquired(self) -> Iterator[None]:
        """Keep other runs out from here on, unless the block raises."""
        self.location.acquire()
        try:
            files.put_back(self.directory)  # A run was killed while it replaced the store.
            files.remove_previous(self.directory)
            yield
        except BaseException:
            self.location.release()
            raise

    def has_earlier_store(self) -> bool:
        """Whether an earlier run's rows are here. Raises unless this run may replace what is."""
        with self.acquired():
            BACKENDS[self._options.backend].check_directory(self.directory)
            self.refuse_checkpoint()
            if self.is_blank():
                return False
            if not (self._options.existsok or self.may_replace):
                raise RuntimeError(
                    f"{self.directory.path} holds the store of an earlier run. Call "
                    "rbstorage.resume(rb) before the first write to go on with it, or pass "
                    "existsok=True to overwrite it."
                )
        return True

    def claim(self) -> None:
        """Before the first write: make sure that the directory is ours alone, and empty."""
        if self._own.claimed:
            return
        self.has_earlier_store()
        with self.acquired():
            self.location.take()
            files.remove_store(self.directory)
        self.begin_blank()

    def begin_blank(self) -> None:
        """Claim a directory that has been taken and emptied."""
        self.mark_claimed()
        # On disk before any column, so that a killed first write is known to have left nothing.
        self._catalog.publish(self._catalog.manifest)

    def unclaim(self) -> None:
        self._own.claimed = self._has_joined = False

    def mark_claimed(self) -> None:
        self._own.lock_identity[:] = self.directory.lock_identity()
        self._lease.begin()
        self._own.claimed = True
        self._has_joined = True

    def join(self) -> None:
        """Before each use. It has more to do once in each process, after the claim."""
        self._catalog.close_moved_files()
        if not self._own.claimed:
            self._has_joined = False
            return
        if self._has_joined:
            self._lease.check()
            return
        claimed = tuple(self._own.lock_identity)
        if self.directory.lock_identity() != claimed:
            # That process had to make the directory anew, and the one that we hold is gone.
            with contextlib.suppress(FileNotFoundError):
                found = self.location.reopened(create=False).directory
                if found.lock_identity() == claimed:
                    self.directory.switch_to(found)
        if self.directory.lock_identity() == claimed:
            self._lease.confirm()
        self.location.join()
        self._has_joined = True

    def guard(self) -> None:
        """Before each change. Raises TakenOverError."""
        if self._own.claimed:
            self._lease.check_before_change()

    def is_taken_over(self) -> bool:
        try:
            self.join()
            self.guard()
        except TakenOverError:
            return True
        return False

    def after_fork(self) -> None:
        self._has_joined = False

    def is_blank(self) -> bool:
        """Whether no write ever landed here."""
        return is_blank(self.directory)

    def is_abandoned(self) -> bool:
        """Whether nobody holds the directory and it has no rows; if so, it is now acquired."""
        with contextlib.suppress(OSError):
            if self.directory.exists(LOCK_FILE) and self.location.try_acquire() and self.is_blank():
                return not self._is_checkpoint() and not files.has_previous(self.directory)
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
