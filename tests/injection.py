"""Stand-ins for the `os` module, through which `rbstorage.system` does all I/O."""

import errno
import functools
import os

from rbstorage.system import atomic_dir, directory, held_directory, io, libc

CALLS = (
    *("open", "close", "pread", "pwritev", "posix_fallocate"),
    *("truncate", "ftruncate", "unlink", "fstat", "fsync"),
    *("link", "mkdir", "rename", "replace", "dup", "write"),
)
LIBC_CALLS = {name: getattr(libc, name) for name in ("fallocate", "mmap", "renameat2")}


def inject(monkeypatch, stand_in):
    for module in (atomic_dir, directory, held_directory, io):
        monkeypatch.setattr(module, "os", stand_in)
    for name in LIBC_CALLS:
        monkeypatch.setattr(libc, name, getattr(stand_in, name))


def real(name):
    return LIBC_CALLS.get(name) or getattr(os, name)


def failure(code):
    return OSError(code, os.strerror(code))


class Intercepted:
    """Passes each I/O call to `intercept(name, *arguments)`."""

    def __getattr__(self, name):
        if name in CALLS or name in LIBC_CALLS:
            return functools.partial(self.intercept, name)
        return getattr(os, name)


def half_write(fd, buffers, offset):
    data = b"".join(buffers)
    return os.pwrite(fd, data[: len(data) // 2], offset)


class FailsOnce(Intercepted):
    """Fails call `number` with the error `code`; a write first gets half way."""

    def __init__(self, number, code, inner):
        self.number, self.code, self.inner, self.calls = number, code, inner, 0

    def intercept(self, name, *arguments, **options):
        self.calls += 1
        if self.calls != self.number:
            return getattr(self.inner, name)(*arguments, **options)
        if name == "pwritev":
            half_write(*arguments)
        elif name == "close":
            os.close(*arguments)  # Linux frees the descriptor whatever close reports.
        raise failure(self.code)


class FailsFromThenOn(Intercepted):
    """From call `number` on, every call in `names` fails with the error `code`."""

    def __init__(self, number, code, names):
        self.number, self.code, self.names, self.calls = number, code, names, 0

    def intercept(self, name, *arguments, **options):
        self.calls += 1
        if 0 < self.number <= self.calls and name in self.names:
            raise failure(self.code)
        return real(name)(*arguments, **options)


class Quota(Intercepted):
    """While `exceeded`, files under `root` get no new blocks, though statvfs shows plenty.

    A write then fails with EDQUOT. With `short`, it first gets half way and reports no error, and
    only the call after that fails.
    """

    def __init__(self, root, *, short=False):
        self.root, self.short, self.exceeded = f"{root}/", short, False
        self._was_short = False

    def intercept(self, name, *arguments, **options):
        if self.exceeded and name in ("pwritev", "posix_fallocate"):
            path = os.readlink(f"/proc/self/fd/{arguments[0]}")
            has_its_blocks = name == "pwritev" and not path.endswith((".shard", ".0"))
            if path.startswith(self.root) and not has_its_blocks:
                self._was_short = self.short and name == "pwritev" and not self._was_short
                if self._was_short:
                    return half_write(*arguments)
                raise failure(errno.EDQUOT)
        return real(name)(*arguments, **options)


class InPieces(Intercepted):
    """Each read and write moves at most `most` bytes, and none fails."""

    def __init__(self, most):
        self.most = most

    def intercept(self, name, *arguments, **options):
        if name == "pwritev":
            fd, buffers, offset = arguments
            return os.pwrite(fd, b"".join(buffers)[: self.most], offset)
        if name == "write":
            return os.write(arguments[0], arguments[1][: self.most])
        if name == "pread":
            fd, size, offset = arguments
            return os.pread(fd, min(size, self.most), offset)
        return real(name)(*arguments, **options)
