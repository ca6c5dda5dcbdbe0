"""Shards: files of encoded planes.

A shard is a header, then a table with an entry for each slot, then the encoded planes. Planes are
appended while it is *open*. Once *sealed*, it never changes.
"""
