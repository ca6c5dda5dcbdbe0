"""What the files of a store mean. docs/format.md specifies their bytes.

Only this package knows how an id is packed, what a version changes, and what Zarr needs.
"""
