"""The compiled kernel. Everything else about the package is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

# The buffer protocol joined the limited API in 3.11, so 3.10 gets a wheel of its own.
IS_LIMITED = sys.version_info >= (3, 11)

kernel = Extension(
    "rbstorage.kernel._native",
    sorted(glob("rbstorage/kernel/native/**/*.c", recursive=True)),
    depends=sorted(glob("rbstorage/kernel/native/**/*.h", recursive=True)),
    extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_LIMITED else [],
    py_limited_api=IS_LIMITED,
    # Without a compiler the install still succeeds, and the numpy reference takes over.
    optional=True,
)
setup(
    ext_modules=[kernel],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_LIMITED else {},
)
