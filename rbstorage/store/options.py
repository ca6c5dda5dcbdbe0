"""Pickles from the first release name these classes under this module."""

from rbstorage.options import FrameStack, Options

__all__ = ["FrameStack", "Options"]
