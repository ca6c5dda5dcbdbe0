"""Pickles from the first release name this class under this module."""

from rbstorage.snapshot import Stats

__all__ = ["Stats"]
