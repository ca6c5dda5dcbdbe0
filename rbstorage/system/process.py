"""This process and the machine that it runs on."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any


def current_id() -> int:
    return os.getpid()


@functools.cache
def boot_id() -> str:
    """Text that differs between machines, and after each restart of one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        import psutil

        return str(round(psutil.boot_time()))


def call_in_forked_children(function: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=function)


def adopt_descriptor(handle: Any) -> int:
    """The descriptor in a `multiprocessing` handle, kept from programs that this one starts."""
    fd: int = handle.detach()
    os.set_inheritable(fd, False)
    return fd
