"""Checkpoints that are one ordinary file for each rank of a job, joined lazily into whole tensors.

A reader for each kind fills in a `Layout`, which says where each value is stored. The writer and
`check` need nothing else. The registry imports `names`, so this file imports nothing.
"""
