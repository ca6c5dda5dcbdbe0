"""The compiled kernel. Everything else about the package is in pyproject.toml.

The kernel is a plain C library, so it needs no Python headers, and one wheel serves every Python.
Where there is no C compiler either, the one in the ziglang package builds it.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = sorted(glob("rbstorage/kernel/native/**/*.c", recursive=True))
HEADERS = sorted(glob("rbstorage/kernel/native/**/*.h", recursive=True))
OPTIONS = ["-std=c11", "-O3", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden"]
# The interpreter supplies Python's functions when it loads the library.
OPTIONS += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
# Left to itself, zig would build for this machine's processor alone.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-s"]


def find_compiler() -> list[str]:
    """Return $CC; or else the first C compiler that can build a threaded library, or zig."""
    if os.environ.get("CC"):  # It may be for another machine, so no other will do.
        return shlex.split(os.environ["CC"])
    trial = b"#include <pthread.h>\n#include <stdatomic.h>\nint one(void) { return 1; }"
    for name in filter(None, (sysconfig.get_config_var("CC"), "cc")):
        command = [*shlex.split(name), *OPTIONS, "-x", "c", "-", "-o", os.devnull]
        try:
            subprocess.run(command, input=trial, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return shlex.split(name)
    return ZIG


COMPILER = find_compiler()


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        target = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        flags = shlex.split(os.environ.get("CFLAGS", ""))
        subprocess.run([*COMPILER, *OPTIONS, *flags, *SOURCES, "-o", target], check=True)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


# On Windows the package installs only to say that it does not run there.
IS_BUILT = sys.platform != "win32"
setup(
    ext_modules=[Extension("rbstorage.kernel.libkernel", SOURCES, depends=HEADERS)] * IS_BUILT,
    setup_requires=["ziglang>=0.13"] * (IS_BUILT and COMPILER is ZIG),
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
