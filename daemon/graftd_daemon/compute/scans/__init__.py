"""Reductions over every element of tensors: statistics, histograms, differences and health.

NumPy does them in the daemon's threads, on chunks that stay in a core's cache, so they need no
worker. The same arithmetic runs in the worker for tensors that are resident on a device.
"""
