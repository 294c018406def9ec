"""A corpus that is encoded once, into a folder from which training reads any row at once.

`preparation` drives the work, a shard of rows at a time: `checks` finds the rows that cannot be
learnt, `encoding` turns clips into frames, and `records` turns a row into bytes. `folder` writes
and reads the files, and `sources` tells whether a shard was made from the same data.
"""
