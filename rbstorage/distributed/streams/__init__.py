"""Several writers on one shard: each write lands once, and no slice joins two writers' rows.

A *stream* is the writes that one thread makes through one handle, in their order. A *seam* is a
place in a shard where a row is not the one that came next in the stream of the row before it.

- `stream`: the writer's side, which names each write.
- `log`: the shard's record of the writes that have landed.
- `ids`, `seams`: marking the seams in the keys that the shard's sampler reads.
"""
