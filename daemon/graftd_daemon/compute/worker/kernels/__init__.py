"""Functions that run in the worker. The daemon names them, and never imports them.

A kernel takes the channel's buffer as a uint8 tensor, then its own keyword arguments.
"""
