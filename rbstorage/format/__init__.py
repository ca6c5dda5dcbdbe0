"""What the files of a store mean. docs/internals/format.md specifies their bytes.

Only this package knows how an id is packed, what a version changes, and what Zarr needs.
"""
