"""Stand-ins for the `os` module, which also get the system calls that the kernel makes."""

import ctypes
import errno
import functools
import mmap
import os
import signal
from ctypes import c_int, c_int64, c_size_t, c_void_p

from rbstorage.kernel import library
from rbstorage.system import atomic_dir, directory, held_directory, io, libc

CALLS = (
    *("open", "close", "pread", "pwritev", "posix_fallocate"),
    *("truncate", "ftruncate", "unlink", "fstat", "fsync"),
    *("link", "mkdir", "rename", "replace", "dup", "write"),
)
LIBC_CALLS = {name: getattr(libc, name) for name in ("fallocate", "mmap", "renameat2")}


class KernelCalls(ctypes.Structure):
    """`SystemCalls` in rbstorage/kernel/native/os.h."""

    _fields_ = tuple((name, c_void_p) for name in ("write", "status", "flush", "populate"))


KERNEL_CALLS = KernelCalls.in_dll(library.LIBRARY, "rbstorage_system_calls")
SIGNATURES = {
    "write": ctypes.CFUNCTYPE(c_int64, c_int, c_void_p, c_size_t, c_int64),
    "status": ctypes.CFUNCTYPE(c_int, c_int, ctypes.POINTER(c_int64)),
    "flush": ctypes.CFUNCTYPE(c_int, c_int),
    "populate": ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t),
}
_CALLBACKS = []  # C holds only their addresses.


def replace_kernel_call(monkeypatch, name, function):
    def call(*arguments):
        try:
            return function(*arguments) or 0
        except OSError as error:
            return -error.errno

    _CALLBACKS.append(SIGNATURES[name](call))
    monkeypatch.setattr(KERNEL_CALLS, name, ctypes.cast(_CALLBACKS[-1], c_void_p).value)


def inject(monkeypatch, stand_in):
    def write(fd, address, size, offset):
        return stand_in.pwritev(fd, [ctypes.string_at(address, size)], offset)

    def status(fd, out):
        found = stand_in.fstat(fd)
        out[0], out[1] = found.st_size, found.st_nlink

    for module in (atomic_dir, directory, held_directory, io):
        monkeypatch.setattr(module, "os", stand_in)
    for name in LIBC_CALLS:
        monkeypatch.setattr(libc, name, getattr(stand_in, name))
    replace_kernel_call(monkeypatch, "write", write)
    replace_kernel_call(monkeypatch, "status", status)
    replace_kernel_call(monkeypatch, "flush", lambda fd: stand_in.close(stand_in.dup(fd)))


def when_column_is_written(rb, number, action):
    """In a child process: run `action`, which must end it, as a write reaches that column."""
    rb.storage._store.view()  # A forked child has yet to map the columns.
    rows, c_library = rb.storage._store._table.arrays[number], ctypes.CDLL(None)
    _CALLBACKS.append(ctypes.CFUNCTYPE(None, c_int)(lambda _: action()))
    c_library.signal(signal.SIGSEGV, _CALLBACKS[-1])
    assert not c_library.mprotect(c_void_p(rows.ctypes.data), c_size_t(rows.nbytes), mmap.PROT_READ)


def before_next_write(monkeypatch, suffix, action):
    """Run `action` once, just before a write to the file whose name ends in `suffix`."""
    actions = [action]

    class Waiting(Intercepted):
        def intercept(self, name, *arguments, **options):
            is_write = name == "pwritev" and actions
            if is_write and os.readlink(f"/proc/self/fd/{arguments[0]}").endswith(suffix):
                actions.pop()()
            return real(name)(*arguments, **options)

    inject(monkeypatch, Waiting())
    return actions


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
