"""The system calls that Python's `os` lacks. Like those of `os`, they raise OSError."""

import ctypes
import errno
import os
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from typing import Any

_LIBRARY = ctypes.CDLL(None, use_errno=True)


def _bind(name: str, *argument_types: Any, result_type: Any = c_int) -> Any:
    function = getattr(_LIBRARY, name, None)
    if function is not None:
        function.argtypes, function.restype = argument_types, result_type

    def call(*arguments: Any) -> int:
        if function is None:
            raise OSError(errno.ENOSYS, f"This system has no {name}")
        result: int = function(*arguments)
        if result == -1:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        return result

    return call


fallocate = _bind("fallocate", c_int, c_int, c_int64, c_int64)
madvise = _bind("madvise", c_void_p, c_size_t, c_int)
mmap = _bind("mmap", c_void_p, c_size_t, c_int, c_int, c_int, c_int64, result_type=ctypes.c_ssize_t)
munmap = _bind("munmap", c_void_p, c_size_t)
renameat2 = _bind("renameat2", c_int, c_char_p, c_int, c_char_p, c_uint)
sync_file_range = _bind("sync_file_range", c_int, c_int64, c_int64, c_uint)
