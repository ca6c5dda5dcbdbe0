"""The system calls that Python's `os` lacks. Like those of `os`, they raise OSError."""

import ctypes
import errno
import os
import platform
import sys
from ctypes import c_char_p, c_int, c_int64, c_long, c_size_t, c_ssize_t, c_uint, c_void_p
from typing import Any

_LIBRARY = ctypes.CDLL(None, use_errno=True)
_NUMBERS = {
    "x86_64": {"memfd_create": 319},
    "aarch64": {"memfd_create": 279},
    "ppc64le": {"memfd_create": 360},
}


def _bind(name: str, *argument_types: Any, result_type: Any = c_int) -> Any:
    function = getattr(_LIBRARY, name, None)
    if function is not None:
        function.argtypes, function.restype = argument_types, result_type

    def call(*arguments: Any) -> int:
        if function is None:
            raise OSError(errno.ENOSYS, f"This system has no {name}")
        while (result := function(*arguments)) == -1:
            # As in `os`, a call that a signal has interrupted is made again.
            if (code := ctypes.get_errno()) != errno.EINTR:
                raise OSError(code, os.strerror(code))
        return int(result)

    return call


def _bind_by_number(name: str) -> Any:
    """For what an old C library has no function."""
    number = _NUMBERS.get(platform.machine(), {}).get(name) if sys.platform == "linux" else None
    call = _bind("syscall" if number else f"system call {name}", *[c_long] * 7, result_type=c_long)
    return lambda *arguments: call(number, *arguments, *[0] * (6 - len(arguments)))


def memfd_create(name: str, flags: int) -> int:
    """Python builds for old systems, such as conda's, lack `os.memfd_create` on any kernel."""
    text = ctypes.create_string_buffer(name.encode())
    return int(_memfd_create(ctypes.addressof(text), flags))


_memfd_create = (
    _bind("memfd_create", c_void_p, c_uint)
    if hasattr(_LIBRARY, "memfd_create")
    else _bind_by_number("memfd_create")
)
fallocate = _bind("fallocate", c_int, c_int, c_int64, c_int64)
madvise = _bind("madvise", c_void_p, c_size_t, c_int)
mmap = _bind("mmap", c_void_p, c_size_t, c_int, c_int, c_int, c_int64, result_type=c_ssize_t)
munmap = _bind("munmap", c_void_p, c_size_t)
# The C function itself, which reports no error, and runs no Python code.
bare_munmap = _LIBRARY.munmap
renameat2 = _bind("renameat2", c_int, c_char_p, c_int, c_char_p, c_uint)
sync_file_range = _bind("sync_file_range", c_int, c_int64, c_int64, c_uint)
